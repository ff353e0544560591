"""Tells the options in a row of `forerun generate` from the user's own columns.

An option is a field that the server honours or refuses, unless its name is an everyday word that
data sets use for other things.
"""

from functools import cache, lru_cache
from typing import Any

from forerun.errors import RequestError
from forerun.prompt_files import PROMPT_KEYS, without_nulls
from forerun.server.protocols.openai.schemas import ChatBody, CompletionBody, parse_body
from forerun.server.protocols.openai.unknown_fields import known_fields, near_miss
from forerun.utils.log import logger

_FIELDS = known_fields(ChatBody) | known_fields(CompletionBody)
# Never options. Where the option has another name, that one serves.
_EVERYDAY_WORDS = {
    **dict.fromkeys(("model", "stream", "stream_options", "request_id", "priority", "suffix")),
    **dict.fromkeys(("options", "audio", "images", "modalities", "functions", "normalize", "lora")),
    **dict.fromkeys(("reasoning", "verbosity")),
    **dict.fromkeys(("think", "thinking"), "enable_thinking"),
    "format": "response_format",
    "regex": "guided_regex",
    "grammar": "guided_grammar",
}
# Options only if the value has the option's type.
_AMBIGUOUS_WORDS = ("tools", "documents", "echo", "prediction")
# A shorter name is one slip away from too many words: top_n, seeds, step.
_SHORTEST_MISSPELT = 8


def options_in(row: dict[str, Any]) -> dict[str, Any]:
    """The row's sampling and chat options. Raises for a column that is a misspelt option."""
    options = {}
    for name, value in without_nulls(row).items():
        if name in PROMPT_KEYS:
            continue
        if name in _EVERYDAY_WORDS or (name in _AMBIGUOUS_WORDS and not _suits(name, value)):
            _note_column(name)
        elif name in _FIELDS:
            options[name] = value
        elif (meant := _option_meant(name)) and _suits(meant, value):
            raise RequestError(
                f"There is no option {name!r}; did you mean {meant!r}? If it is a column of your "
                "own, rename it."
            )
    return options


@lru_cache(1024)
def _option_meant(name: str) -> str | None:
    meant = near_miss(name, ChatBody)
    if meant is None or meant in (*PROMPT_KEYS, *_EVERYDAY_WORDS, *_AMBIGUOUS_WORDS):
        return None
    written, right = ("".join(filter(str.isalnum, each.lower())) for each in (name, meant))
    if written == right:
        return meant
    is_other_word = name.startswith((f"{meant}_", "in_"))  # temperature_c, in_tokens
    return None if is_other_word or len(right) < _SHORTEST_MISSPELT else meant


def _suits(option: str, value: Any) -> bool:
    for kind, prompt in ((ChatBody, {"messages": []}), (CompletionBody, {"prompt": ""})):
        try:
            if option in kind.model_fields:
                parse_body(kind, prompt | {option: value})
                return True
        except RequestError:
            continue
    return False


@cache
def _note_column(name: str) -> None:
    other = _EVERYDAY_WORDS.get(name)
    advice = f" The option is called {other}." if other else ""
    logger.info("The column %r is taken as your own, and not as an option.%s", name, advice)
