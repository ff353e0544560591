"""Reads a JSON Schema as a user gives it, and checks its size."""

import json
from typing import Any

from forerun.errors import OptionError, first_line
from forerun.utils.textfiles import BYTE_ORDER_MARK

MOST_CHARACTERS = 2**18
MOST_DEPTH = 64

# Where the compiler's message does not name the keyword.
_KEYWORD_BY_PHRASE = {
    "regex parse error": "pattern",
    "regex is empty": "pattern",
    "Regex is empty": "pattern",
    "multiple of": "multipleOf",
}


def check_size(text: str, name: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise OptionError(f"{name} is over {MOST_CHARACTERS:,} characters long; shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OptionError(f"{name} holds a lone surrogate; send valid Unicode.") from None


def prepared_schema(given: Any) -> dict[str, Any]:
    """A plain copy of a mapping, of its text, or of a pydantic model's schema."""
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
