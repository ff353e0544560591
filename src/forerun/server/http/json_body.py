"""Parses a body as strict JSON, and refuses one that would take long to parse or validate."""

import codecs
from typing import Any

import pydantic_core

from forerun.errors import first_line
from forerun.server.http.api_error import ApiError

# Token ids in these are cheap to check, so only their prompts are counted.
_PROMPT_FIELDS = ("prompt", "input", "tokens")


def parse_json(data: bytes, max_items: int) -> Any:
    """Parses a body, and refuses the NaN and lone surrogates that Python's parser takes."""
    _check_structure(data, max_items)
    try:
        value = pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(
            400,
            f"The body is not valid JSON ({first_line(error)}); send UTF-8, without NaN or "
            "lone surrogates.",
        ) from None
    _check_items(value, max_items)
    return value


def _check_structure(data: bytes, limit: int) -> None:
    """Refuses a body with too many values before it is parsed.

    Parsing millions of empty lists would hold up the event loop. This looks only at quotes and
    brackets, and refuses nothing that could pass `_check_items`.
    """
    most = limit + len(_PROMPT_FIELDS) + 1  # the body and its lists of prompts are not counted
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = unescaped.split(b'"', 4 * (most + 1))  # a string with its key has four quotes
    outside_strings = b"".join(parts[::2])
    containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    if max(containers, len(parts) // 4) > most:
        raise ApiError(400, _too_many("The body", limit))


def _too_many(subject: str, limit: int) -> str:
    return f"{subject} holds over {limit:,} JSON values; send fewer or raise --max-body-items."


def _check_items(body: Any, limit: int) -> None:
    """Refuses a parsed body with over `limit` values.

    Validating a few megabytes of tiny values would hold up the event loop for seconds.
    """
    count = 0
    for field, value in body.items() if isinstance(body, dict) else ():
        is_prompts = field in _PROMPT_FIELDS and isinstance(value, list)
        if is_prompts and any(isinstance(item, dict) for item in value[:1]):  # Responses' items
            is_prompts = False
        if is_prompts and value and isinstance(value[0], int):
            continue
        pending = [None] * len(value) if is_prompts else [value]
        while pending:
            item = pending.pop()
            count += 1
            if count > limit:
                raise ApiError(400, _too_many(f"With {field[:100]} the body", limit), field[:100])
            if isinstance(item, dict | list):
                pending += item.values() if isinstance(item, dict) else item
