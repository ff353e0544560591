"""The JSON types that a tool's schema allows for an argument, where the text does not show one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from forerun.chat.chat_request import Json

ALL_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_BY_FIRST_CHARACTER = {"n": "null", "t": "boolean", "f": "boolean", "[": "array", "{": "object"}
_BY_CLASS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def type_of(json_text: str) -> str:
    return "string" if json_text[0] == '"' else _BY_FIRST_CHARACTER.get(json_text[0], "number")


def argument_types(schema: Json, key: str) -> frozenset[str]:
    """All types if the schema does not say. It may be one that no grammar could be made of."""
    objects = list(_branches([schema], schema))
    listed = [part["properties"] for part in objects if isinstance(part.get("properties"), Mapping)]
    given = [properties[key] for properties in listed if key in properties]
    types: set[str] = set()
    for part in _branches(given or [each.get("additionalProperties") for each in objects], schema):
        values = [part["const"]] if "const" in part else _listed(part.get("enum"))
        names = [_BY_CLASS.get(type(value), "number") for value in values]
        names = names or [str(name).lower() for name in _listed(part.get("type"))]
        types.update("number" if name == "integer" else name for name in names)
        if names and part.get("nullable"):
            types.add("null")
    return ALL_TYPES & types or ALL_TYPES


def _branches(schemas: Iterable[Any], root: Json) -> Iterator[Mapping[str, Any]]:
    """The schemas, and all that they combine or refer to."""
    waiting, seen = list(schemas), set()
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [
                part for k in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(k))
            ]
            waiting.append(_target(schema.get("$ref"), root))


def _target(reference: Any, root: Json) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
