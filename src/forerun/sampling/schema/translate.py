"""Translates a JSON Schema into an expression of Lark."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from forerun.errors import OptionError
from forerun.sampling.schema.builder import ShapeBuilder
from forerun.sampling.schema.cases import too_complex
from forerun.sampling.schema.document import refusal
from forerun.sampling.schema.shapes import Shape, UnsatisfiableError
from forerun.sampling.schema.writer import write_shape
from forerun.sampling.syntax.expressions import UnsupportedSyntaxError

_MOST_WRITTEN_CHARACTERS = 2**21


# A client sends the same tools with each message.
@lru_cache(maxsize=128)
def schema_rule(schema: str, closed: bool, layout: str) -> str:
    """The Lark expression for a schema's values.

    `schema` is JSON, and so is `layout`, which has llguidance's options for blanks.
    """
    return written_schema(
        json.loads(schema), closed, partial(write_shape, layout=json.loads(layout))
    )


def written_schema(schema: dict[str, Any], closed: bool, write: Callable[[Shape], str]) -> str:
    """What `write` makes of a schema's shape, with each fault as an error for the user."""
    try:
        rule = write(ShapeBuilder(schema, closed).build())
    except UnsatisfiableError as error:
        raise OptionError(f"The schema is invalid, as no text can match it: {error}.") from None
    except UnsupportedSyntaxError as error:
        raise refusal("pattern", str(error)) from None
    except RecursionError:
        raise too_complex("its references or its patterns' groups nest too deep") from None
    if len(rule) > _MOST_WRITTEN_CHARACTERS:
        raise too_complex(f"its grammar is over {_MOST_WRITTEN_CHARACTERS:,} characters long")
    return rule
