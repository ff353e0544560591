"""Judges the fields that a body does not declare. Clients add fields all the time, so an unknown
one is accepted, unless it looks like a misspelling of one that we have."""

import re
from collections.abc import Iterator
from functools import cache

from forerun.errors import RequestError
from forerun.server.protocols.openai.dialects import (
    ALIASES,
    COMPOUND,
    HARMLESS,
    LOOKALIKES,
    ONLY_AT,
)
from forerun.server.protocols.openai.schemas import Body, ChatBody, CompletionBody, EmbeddingBody
from forerun.utils.log import logger

_MOST_LOGGED = 256
_LONGEST_NAME = 100
# Shorter names are a slip away from too many words.
_SHORTEST_WITH_ONE_SLIP, _SHORTEST_WITH_TWO = 4, 11
_logged: set[str] = set()


@cache
def known_fields(kind: type[Body]) -> frozenset[str]:
    """Every name that the route honours or refuses."""
    return frozenset([*kind.model_fields, *ALIASES, *COMPOUND, *ONLY_AT])


def check_undeclared(body: Body) -> None:
    only_at = {**ONLY_AT, **body.only_at}
    for name, value in (body.model_extra or {}).items():
        is_harmless = name in HARMLESS or name in body.without_effect
        if value is None or is_harmless or value in only_at.get(name, ()):
            continue
        if name == "chat_template":
            raise RequestError("A request cannot set chat_template; use --chat-template.", name)
        if name in only_at:
            raise RequestError(f"{name} is not supported by forerun; leave it out.", name)
        if meant := near_miss(name, type(body)):
            raise RequestError(f"There is no field {name!r}; did you mean {meant!r}?", name)
        log_once(f"The request field {name[:_LONGEST_NAME]!r} is not known, and is ignored.")


def near_miss(name: str, kind: type[Body]) -> str | None:
    """The field that was probably meant. A field of another route or server is no misspelling."""
    if len(name) > _LONGEST_NAME or name in _real_names():
        return None
    written = _letters(name)
    for slips, shortest in enumerate((2, _SHORTEST_WITH_ONE_SLIP, _SHORTEST_WITH_TWO)):
        for letters, field in _spellings(kind).items():
            if len(letters) >= shortest and _is_within(written, letters, slips):
                return field
    return None


@cache
def _real_names() -> frozenset[str]:
    ours = known_fields(ChatBody) | known_fields(CompletionBody) | known_fields(EmbeddingBody)
    return ours | HARMLESS | LOOKALIKES


@cache
def _spellings(kind: type[Body]) -> dict[str, str]:
    aliases = [
        alias for alias, name in ALIASES.items() if name in kind.model_fields and "_" in alias
    ]
    return {_letters(field): field for field in [*kind.model_fields, *aliases]}


def _letters(name: str) -> str:
    """What max_tokens, maxTokens and max-tokens have in common."""
    return re.sub(r"[\s_-]", "", name).lower()


def _is_within(one: str, other: str, slips: int) -> bool:
    """Whether the edit distance is at most `slips`.

    A slip is a letter that is missing, extra, wrong, or swapped with the next.
    """
    if one == other or not slips or abs(len(one) - len(other)) > slips:
        return one == other
    return any(_is_within(a, b, slips - 1) for a, b in _after_a_slip(one, other))


def _after_a_slip(one: str, other: str) -> Iterator[tuple[str, str]]:
    while one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    yield from ((one[1:], other), (one, other[1:]), (one[1:], other[1:]))
    if one[1::-1] == other[:2]:
        yield one[2:], other[2:]


def log_once(message: str) -> None:
    """Warns of something in a request that is passed over. Clients cannot fill the log with it."""
    if message not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(message)
        is_last = len(_logged) == _MOST_LOGGED
        logger.warning(
            "%s%s", message, " No more unknown fields will be logged." if is_last else ""
        )
