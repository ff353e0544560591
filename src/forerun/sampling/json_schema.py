"""Checks a JSON Schema before it is compiled, and names the keyword that is at fault."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.errors import OptionError, first_line
from forerun.utils.textfiles import BYTE_ORDER_MARK

MOST_CHARACTERS = 2**18
MOST_DEPTH = 64

# The keywords that hold schemas: one, a list, or a mapping by name.
_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")
# Where the compiler's message does not name the keyword.
_KEYWORD_BY_PHRASE = {
    "Pointer '": "$ref",
    "Resource '": "$ref",
    "regex parse error": "pattern",
    "anyOf is empty": "enum or anyOf",
    "multiple of": "multipleOf",
}


def check_size(text: str, name: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise OptionError(f"{name} is over {MOST_CHARACTERS:,} characters long; shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError(f"{name} holds a lone surrogate; send valid Unicode.") from None


def prepared_schema(given: Any, closed: bool = False) -> dict[str, Any]:
    """A copy. If `closed`, objects that list properties take no others unless they say so."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        if isinstance(given, str):
            check_size(given, "The schema")
            given = json.loads(given.removeprefix(BYTE_ORDER_MARK))
        text = json.dumps(given, ensure_ascii=False, allow_nan=False, default=dict)
    except RecursionError:
        raise _too_deep() from None
    except OptionError:
        raise
    except (TypeError, ValueError) as error:
        raise OptionError(f"The schema is not valid JSON ({first_line(error)}).") from None
    check_size(text, "The schema")
    schema = {} if given is True else json.loads(text)
    if not isinstance(schema, dict):
        raise OptionError("The schema must be a JSON object.")
    _check_depth(schema)
    for part in _schemas_in(schema):
        if closed and "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def keyword_in(message: str) -> str | None:
    return next((word for phrase, word in _KEYWORD_BY_PHRASE.items() if phrase in message), None)


def _too_deep() -> OptionError:
    return OptionError(f"The schema nests over {MOST_DEPTH} levels deep; flatten it with $ref.")


def _check_depth(schema: dict[str, Any]) -> None:
    level: list[Any] = [schema]
    for _ in range(MOST_DEPTH):
        values = (held.values() if isinstance(held, dict) else held for held in level)
        level = [value for group in values for value in group if isinstance(value, dict | list)]
    if level:
        raise _too_deep()


def _schemas_in(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield schema
    for keyword, value in schema.items():
        for part in _held_by(keyword, value):
            if isinstance(part, dict):
                yield from _schemas_in(part)
            elif not isinstance(part, bool):
                raise OptionError(
                    f"The schema's keyword {keyword} holds {part!r:.40}, where a schema belongs."
                )


def _held_by(keyword: str, value: Any) -> list[Any]:
    if keyword in _HOLD_NAMED and isinstance(value, Mapping):
        return list(value.values())
    if keyword in _HOLD_LISTS and isinstance(value, list):
        return value
    return [value] if keyword in _HOLD_ONE else []
