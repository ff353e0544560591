"""The tokenizer that a GGUF file's metadata describes."""

from functools import partial
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import damaged_tokenizer
from forerun.errors import ModelError, refusing

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEADING = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _CONTRACTION + "|" + _LEADING + r"\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_CASED = f"{_LEADING}{_UPPER}*{_LOWER}+", f"{_LEADING}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join((_WORDS, r"\p{N}{1,3}", _MARKS, _SPACES))
_QWEN = "|".join((_WORDS, r"\p{N}", _MARKS, _SPACES))
_TEKKEN = "|".join((*_CASED, r"\p{N}", _MARKS_AND_SLASHES, _SPACES))
_GPT4O = "|".join(
    (*(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _MARKS_AND_SLASHES, _SPACES)
)
# GGUF only names the patterns that cut a text into words before byte-level BPE.
_PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    **{name: [_LLAMA3] for name in ("llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe")},
    **{name: [_QWEN] for name in ("qwen2", "deepseek-r1-qwen")},
    "tekken": [_TEKKEN],
    "gpt-4o": [_GPT4O],
}
# These take a word that is a token whole, and start a text with a token unless told otherwise.
_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "tekken")
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file names one or two tokens that end an answer, where generation_config.json listed them all.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


def end_of_text_ids(metadata: Settings) -> list[int]:
    own = metadata.under("tokenizer.ggml.")
    named = [own.values.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = enumerate(own.items("tokens", str))
    return [index for index, token in tokens if index in named or token in _TURN_ENDS]


def read_tokenizer(metadata: Settings) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer, and what its tokenizer_config.json would say."""
    own = metadata.under("tokenizer.ggml.")
    kind, words = own.values.get("model"), own.values.get("pre")
    if kind != "llama" and (kind != "gpt2" or str(words) not in _PATTERNS):
        raise ModelError(
            f"{own.name} has an unsupported tokenizer ({kind}, {words}); name the original model "
            "with --tokenizer."
        )
    with refusing(partial(damaged_tokenizer, own.name)):
        tokens: list[str] = own.values["tokens"]
        types = own.values.get("token_type") or [TokenType.NORMAL] * len(tokens)
        build = _sentencepiece if kind == "llama" else _byte_level
        core = build(own, {token: index for index, token in enumerate(tokens)})
        # Phi-3's marks swallow the spaces after them, which GGUF does not record.
        strips = kind == "llama" and metadata.values.get("general.architecture") == "phi3"
        _add_whole_tokens(core, tokens, types, strips)
        ids = {role: own.values.get(f"{key}_token_id", -1) for key, role in _ROLES.items()}
        config = {role: tokens[index] for role, index in ids.items() if 0 <= index < len(tokens)}
        if own.flag("add_bos_token", kind == "llama" or words in _WHOLE_WORDS):
            first = [{"id": "first", "ids": [ids["bos_token"]], "tokens": [config["bos_token"]]}]
            core.post_processor = processors.TemplateProcessing("first $A", None, first)
    return core, config | {"chat_template": metadata.values.get("tokenizer.chat_template")}


def _add_whole_tokens(
    core: tokenizers.Tokenizer, tokens: list[str], types: list[int], strips: bool
) -> None:
    specials = {TokenType.CONTROL, TokenType.UNKNOWN}
    core.add_tokens(
        [
            AddedToken(
                token,
                special=kind in specials,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, types, strict=True)
            if kind in specials or kind == TokenType.USER_DEFINED
        ]
    )


def _byte_level(own: Settings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    words = own.values["pre"]
    merges = [tuple(merge.split(" ")) for merge in own.values["merges"]]
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words in _WHOLE_WORDS))
    if _PATTERNS[words] == [_QWEN]:
        core.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(cut), "isolated") for cut in _PATTERNS[words]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(own: Settings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    scores = own.values["scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    core = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if own.flag("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    core.normalizer = normalizers.Sequence(encoding)
    core.decoder = decoders.Sequence(decoding)
    return core
