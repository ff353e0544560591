"""Finds a model's tokenizer, in whichever files it comes.

tokenizer.json and GGUF are read with the tokenizers library alone. Importing transformers takes
seconds, and imports torch where that is installed, so only the older files go through it.
"""

import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from forerun.checkpoints.chat_template import find_chat_templates
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.stored import damaged_tokenizer, leading_bytes
from forerun.checkpoints.text_encoders import TextEncoder
from forerun.errors import refusing
from forerun.utils.log import make_printable
from forerun.utils.textfiles import read_text

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SIDE_FILES = (
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "config.json",
)


class TokenizerFiles(NamedTuple):
    """What a tokenizer's files hold, whatever their format."""

    core: tokenizers.Tokenizer
    encoder: TextEncoder | None  # where the core does not give the model's own ids
    named_tokens: dict[str, str]  # by role
    # Whether BOS goes before a text and EOS after it, where the files say so outside the core.
    adds: dict[str, bool]  # by role
    chat_templates: dict[str, str]  # by name
    folder: Path | None  # from which transformers can read the same tokenizer


def has_tokenizer(repository: Repository) -> bool:
    return repository.gguf is not None or _main_file(repository) is not None


def read_tokenizer_files(repository: Repository) -> TokenizerFiles:
    folder = None
    encoder: TextEncoder | None = None
    if repository.gguf:
        from forerun.checkpoints.gguf.tokenizer import read_tokenizer

        core, encoder, config = read_tokenizer(repository.gguf.metadata)
    else:
        path = _main_file(repository)
        if path is None:
            raise repository.missing("tokenizer.json, tokenizer.model or vocab.json")
        leading_bytes(path)
        folder = path.parent
        config = repository.json("special_tokens_map.json") | repository.json(
            "tokenizer_config.json"
        )
        if path.name == "tokenizer.json":
            core = _read_json(path, config)
        else:
            core, roles = _convert(repository, path)
            config |= roles
        if path.name == "tokenizer.model":
            from forerun.checkpoints.sentencepiece_model import read_sentencepiece

            with refusing(partial(damaged_tokenizer, path)):
                post_processor = core.post_processor
                core, encoder = read_sentencepiece(path.read_bytes(), core, config)
                core.post_processor = post_processor
            folder = None
    with refusing(partial(damaged_tokenizer, repository.name)):
        named = {role: _text_of(config[role]) for role in ROLES if config.get(role)}
    said = {role: config.get(f"add_{role}") for role in ("bos_token", "eos_token")}
    adds = {role: value for role, value in said.items() if isinstance(value, bool)}
    return TokenizerFiles(
        core, encoder, named, adds, find_chat_templates(repository, config), folder
    )


def _main_file(repository: Repository) -> Path | None:
    return next(filter(None, map(repository.find, _MAIN_FILES)), None)


def _read_json(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    text = read_text(path)
    with refusing(partial(damaged_tokenizer, path)):
        core = tokenizers.Tokenizer.from_str(text)
        # Fine-tunes sometimes list their new tokens in tokenizer_config.json alone.
        listed = config.get("added_tokens_decoder") or {}
        known = core.get_added_tokens_decoder()
        new = [listed[index] for index in sorted(listed, key=int) if int(index) not in known]
        core.add_tokens([tokenizers.AddedToken(**token) for token in new])
    return core


def _convert(repository: Repository, path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Converts an older tokenizer through transformers, and gives its special tokens by role.

    How these files are read depends on the tokenizer's class, which transformers knows.
    """
    if path.name == "vocab.json":
        repository.require("merges.txt")
    for name in ("config.json", "added_tokens.json"):
        repository.find(name)  # downloads it beside the others
    with refusing(partial(damaged_tokenizer, path)):
        converted = open_with_transformers(path.parent)
        return converted.backend_tokenizer, {role: getattr(converted, role) for role in ROLES}


def open_with_transformers(folder: Path) -> Any:
    import transformers

    for handler in logging.getLogger("transformers").handlers:  # its warnings quote the files
        handler.addFilter(make_printable)
    # AutoTokenizer may replace the rules in tokenizer.json with its class's, and give other ids.
    is_whole = (folder / "tokenizer.json").is_file()
    loader = transformers.PreTrainedTokenizerFast if is_whole else transformers.AutoTokenizer
    # transformers reads only plain UTF-8, so it is given clean copies.
    with tempfile.TemporaryDirectory() as clean:
        for path in (folder / name for name in (*_MAIN_FILES, *_SIDE_FILES)):
            if path.is_file():
                data = path.read_bytes() if path.suffix == ".model" else read_text(path).encode()
                Path(clean, path.name).write_bytes(data)
        opened = loader.from_pretrained(clean, trust_remote_code=False)
    opened.name_or_path = str(folder)
    return opened


def _text_of(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise ValueError(f"a special token is {token!r:.40}, not text")
    return text
