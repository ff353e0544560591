"""The tokenizer that a GGUF file's metadata describes."""

from functools import partial
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from forerun.checkpoints.sentencepiece_model import (
    ModelProto,
    PieceType,
    SentencePieceEncoder,
    sentencepiece_core,
)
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
_QWEN35 = "|".join(  # accents count as letters
    (
        _CONTRACTION + "|" + _LEADING + r"[\p{L}\p{M}]+",
        *(r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),
    )
)
_TEKKEN = "|".join((*_CASED, r"\p{N}", _MARKS_AND_SLASHES, _SPACES))
_GPT4O = "|".join(
    (*(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _MARKS_AND_SLASHES, _SPACES)
)
_DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    "|".join(
        (
            r"[!-/:-@\[-`{-~][A-Za-z]+",  # a word after one of ASCII's marks
            *(r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES),
        )
    ),
]
# GGUF only names the patterns that cut a text into words before byte-level BPE.
_PATTERNS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact")},
    **{name: [_LLAMA3] for name in ("llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe")},
    **{name: [_QWEN] for name in ("qwen2", "deepseek-r1-qwen")},
    "qwen35": [_QWEN35],
    "lfm2": [_LLAMA3],
    "tekken": [_TEKKEN],
    "pixtral": [_TEKKEN],
    "glm4": [_LLAMA3],
    "deepseek-v3": _DEEPSEEK_V3,
    "gpt-4o": [_GPT4O],
}
# These take a word that is a token whole, and start a text with a token unless told otherwise.
_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "tekken", "pixtral", "lfm2")
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file names others
# A file names one or two tokens that end an answer, where generation_config.json listed them all,
# so llama.cpp knows the rest by their text. Those for filling in code end a file.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TOKENS = frozenset(
    (
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[e~["),
        "<\uff5cend▁of▁sentence\uff5c>",
        *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>"),
        *("<EOT>", "_<EOT>", "[EOT]", "<end_of_utterance>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    )
)


def end_of_text_ids(metadata: Settings) -> list[int]:
    """The tokens that end generation."""
    own = metadata.under("tokenizer.ggml.")
    tokens = own.items("tokens", str)
    named = [_named_id(own, role) for role in _END_ROLES]
    ends = _END_TOKENS.intersection(tokens)
    if ends >= {"<|return|>", "<|call|>"} or ends >= {"<|calls|>", "<|flush|>"}:
        ends -= {"<|end|>"}  # here it only separates the messages of one answer
    types = dict(enumerate(own.items("token_type", int))) if "token_type" in own.values else {}
    if "</s>" in ends and types.get(tokens.index("</s>")) not in (None, TokenType.CONTROL):
        ends -= {"</s>"}  # Qwen and Gemma have it as a tag of HTML
    return [index for index, token in enumerate(tokens) if index in named or token in ends]


def _named_id(own: Settings, role: str) -> Any:
    usual = _SENTENCEPIECE_IDS if own.values.get("model") == "llama" else {}
    return own.values.get(f"{role}_token_id", usual.get(role, -1))


def read_tokenizer(
    metadata: Settings,
) -> tuple[tokenizers.Tokenizer, SentencePieceEncoder | None, dict[str, Any]]:
    """The tokenizer, its encoder if it needs one, and what its tokenizer_config.json would say."""
    own = metadata.under("tokenizer.ggml.")
    kind, words = own.values.get("model"), own.values.get("pre")
    if kind not in ("llama", "gemma4") and (kind != "gpt2" or str(words) not in _PATTERNS):
        raise ModelError(
            f"{own.name} has an unsupported tokenizer ({kind}, {words}); name the original model "
            "with --tokenizer."
        )
    with refusing(partial(damaged_tokenizer, own.name)):
        tokens: list[str] = own.values["tokens"]
        types = list(own.values.get("token_type") or [TokenType.NORMAL] * len(tokens))
        for index in end_of_text_ids(metadata):
            if tokens[index] in _END_TOKENS:  # some converters leave these as ordinary tokens
                types[index] = TokenType.CONTROL
        vocabulary = {token: index for index, token in enumerate(tokens)}
        build = {"llama": _sentencepiece, "gemma4": _listed_merges, "gpt2": _byte_level}[str(kind)]
        core = build(own, vocabulary)
        # Phi-3's marks swallow the spaces after them, which GGUF does not record.
        strips = kind == "llama" and metadata.values.get("general.architecture") == "phi3"
        _add_whole_tokens(core, tokens, types, strips)
        encoder = _sentencepiece_encoder(own, vocabulary, core) if kind == "llama" else None
        ids = {role: _named_id(own, key) for key, role in _ROLES.items()}
        config: dict[str, Any] = {
            role: tokens[index] for role, index in ids.items() if 0 <= index < len(tokens)
        }
    config["add_bos_token"] = own.flag("add_bos_token", kind == "llama" or words in _WHOLE_WORDS)
    config["add_bos_token"] |= kind == "gemma4"  # it needs one, which early files deny
    config["add_eos_token"] = own.flag("add_eos_token", False)
    config["chat_template"] = {
        "default": metadata.values.get("tokenizer.chat_template"),
        "tool_use": metadata.values.get("tokenizer.chat_template.tool_use"),
    }
    return core, encoder, config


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
    keeps_words = words in (*_WHOLE_WORDS, "glm4")  # GLM's texts start with no token
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=keeps_words))
    if _PATTERNS[words] in ([_QWEN], [_QWEN35]):
        core.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(cut), "isolated") for cut in _PATTERNS[words]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _listed_merges(own: Settings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """Builds Gemma 4's BPE, which has SentencePiece's pieces but merges in place of scores."""
    merges = [tuple(merge.split(" ")) for merge in own.values["merges"]]
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    return sentencepiece_core(model, has_prefix=False, prefix_every_part=False)


def _sentencepiece(own: Settings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """Builds a BPE from SentencePiece's scores.

    SentencePiece joins whichever two neighbours make the token with the best score.
    """
    scores = own.values["scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return sentencepiece_core(model, own.flag("add_space_prefix", True), prefix_every_part=True)


def _sentencepiece_encoder(
    own: Settings, vocabulary: dict[str, int], core: tokenizers.Tokenizer
) -> SentencePieceEncoder:
    """Builds an encoder on SentencePiece itself.

    As llama.cpp, it cuts at every added token, and starts each part with the space prefix.
    """
    bytes_ = {f"<0x{byte:02X}>" for byte in range(256)}
    model = ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = has_bytes = bytes_ <= vocabulary.keys()
    model.normalizer_spec.add_dummy_prefix = own.flag("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    model.pieces.add(piece="<unk>", type=PieceType.UNKNOWN)
    ids, scores = [vocabulary.get("<unk>", 0)], own.values["scores"]
    for token, index in vocabulary.items():
        if token not in ("", "<unk>") and "\0" not in token:  # which SentencePiece refuses
            kind = PieceType.BYTE if has_bytes and token in bytes_ else PieceType.NORMAL
            model.pieces.add(piece=token, score=scores[index], type=kind)
            ids.append(index)
    added = core.get_added_tokens_decoder()
    return SentencePieceEncoder(model, ids, added, inline=(), prefix_every_part=True)
