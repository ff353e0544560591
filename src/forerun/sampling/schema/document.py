"""A schema's document: where its references lead, and its keywords, checked and in one spelling."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from forerun.errors import OptionError

Schema = dict[str, Any] | bool
Keywords = dict[str, Any]

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# No answer is this long, so a higher maximum forbids nothing.
_ENDLESS = 2**24
_BASE = "https://schema.invalid/"

_SCHEMA, _SCHEMAS, _NAMED = "a schema", "a list of schemas", "a mapping of schemas"
_COUNT, _NUMBER, _TEXT = "a count", "a number", "a string"
_LIST, _NAMES, _MAPPING, _FLAG = "a list", "a list of names", "a mapping", "true or false"
# What each keyword holds. Any other is an annotation.
_HOLDS = {
    keyword: kind
    for kind, keywords in {
        _SCHEMA: "items additionalProperties propertyNames contains not if then else "
        "unevaluatedItems unevaluatedProperties",
        _SCHEMAS: "allOf anyOf oneOf prefixItems",
        _NAMED: "properties patternProperties",
        _COUNT: "minLength maxLength minItems maxItems minProperties maxProperties "
        "minContains maxContains",
        _NUMBER: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        _TEXT: "$ref $dynamicRef $recursiveRef pattern format contentEncoding",
        _LIST: "enum",
        _NAMES: "required type",
        _MAPPING: "dependencies dependentRequired dependentSchemas",
        _FLAG: "uniqueItems",
    }.items()
    for keyword in keywords.split()
}


def refusal(keyword: str, reason: str) -> OptionError:
    return OptionError(f"The schema's keyword {keyword} is invalid or not supported: {reason}.")


class SchemaDocument:
    """A root schema with its references resolved.

    Schemas are known by identity, so the caches keep alive those that they are asked about.
    """

    def __init__(self, root: Keywords) -> None:
        self._bases: dict[int, str] = {}
        self._named: dict[str, Keywords] = {_BASE: root}
        self._keywords: dict[int, tuple[Keywords, Keywords]] = {}
        self._index(root, _BASE)
        self._base = self._bases[id(root)]

    def keywords(self, schema: Keywords) -> Keywords:
        """A schema's constraining keywords, in their order and as the latest draft spells them.

        `type` is a list, `const` is an `enum`, and `$ref` holds the schema that it refers to.
        """
        if id(schema) not in self._keywords:
            found = {k: _checked(k, v) for k, v in _respelt(schema).items() if k in _HOLDS}
            if "$ref" in found:
                found["$ref"] = self._target(found["$ref"], self._bases.get(id(schema), self._base))
            kept = {k: v for k, v in found.items() if not _is_idle(k, v, found)}
            self._keywords[id(schema)] = schema, kept
        return self._keywords[id(schema)][1]

    def _index(self, schema: Keywords, base: str) -> None:
        if isinstance(name := schema.get("$id", schema.get("id")), str):
            base, anchor = _joined(base, name)
            self._named.setdefault(f"{base}#{anchor}" if anchor else base, schema)
        if isinstance(anchor := schema.get("$anchor", ""), str) and anchor:
            self._named.setdefault(f"{base}#{anchor}", schema)
        self._bases[id(schema)] = base
        for part in _schemas_in(schema):
            self._index(part, base)

    def _target(self, reference: str, base: str) -> Schema:
        address, fragment = _joined(base, reference)
        is_anchor = fragment and not fragment.startswith("/")
        found: Any = self._named.get(f"{address}#{fragment}" if is_anchor else address)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(found, list):
                found = {str(at): item for at, item in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        if not isinstance(found, dict | bool):
            raise refusal("$ref", f"{reference!r:.80} names no schema within this one")
        return found


def _joined(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return address, fragment


def _schemas_in(schema: Keywords) -> Iterator[Keywords]:
    for keyword, value in schema.items():
        kind = _NAMED if keyword in ("$defs", "definitions") else _HOLDS.get(keyword)
        if kind in (_NAMED, _MAPPING) and isinstance(value, dict):
            value = list(value.values())
        if kind in (_SCHEMA, _SCHEMAS, _NAMED, _MAPPING):
            held = value if isinstance(value, list) else [value]
            yield from (part for part in held if isinstance(part, dict))


def _respelt(given: Keywords) -> Keywords:
    # Serializers write null for a keyword that is not set.
    schema = {keyword: value for keyword, value in given.items() if value is not None}
    if "const" in given:
        listed = _checked("enum", schema.get("enum", [given["const"]]))
        schema["enum"] = [value for value in listed if identity(value) == identity(given["const"])]
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = (
            schema["items"],
            schema.get("additionalItems", True),
        )
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    # Draft 3 marks a required property within it.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    properties = _checked("properties", schema.get("properties", {}))
    more = [k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True]
    # A union's reader needs its tag, even where the tag has a default.
    if isinstance(tag := schema.get("discriminator"), dict):
        more += [name] if isinstance(name := tag.get("propertyName"), str) else []
    if more:
        schema["required"] = _checked("required", schema.get("required", [])) + more
    return schema


def _checked(keyword: str, value: Any) -> Any:
    kind = _HOLDS[keyword]
    if kind in (_COUNT, _NUMBER):
        fits = type(value) in (int, float) and (kind == _NUMBER or (value >= 0 and not value % 1))
    elif kind in (_SCHEMAS, _NAMES):
        item: Any = str if kind == _NAMES else dict | bool
        fits = isinstance(value, list) and all(isinstance(part, item) for part in value)
    elif kind == _NAMED:
        fits = isinstance(value, dict) and all(isinstance(v, dict | bool) for v in value.values())
    elif kind == _MAPPING:
        fits = isinstance(value, dict) and all(
            isinstance(v, dict | bool | list) for v in value.values()
        )
    else:
        types: Any = {_SCHEMA: dict | bool, _TEXT: str, _LIST: list, _FLAG: bool}
        fits = isinstance(value, types[kind])
    if not fits:
        raise OptionError(
            f"The schema's keyword {keyword} holds {value!r:.40}, where {kind} belongs."
        )
    if keyword == "type" and (unknown := set(value) - set(TYPES)):
        raise refusal(keyword, f"there is no such type: {min(unknown):.40}")
    if keyword == "multipleOf" and value <= 0:
        raise refusal(keyword, "it must be over 0")
    return int(value) if kind == _COUNT else value


def _is_idle(keyword: str, value: Any, schema: Keywords) -> bool:
    if keyword in ("if", "then", "else"):
        return "if" not in schema or not ("then" in schema or "else" in schema)
    if keyword in ("minContains", "maxContains"):
        return "contains" not in schema
    if keyword == "contains":
        return schema.get("minContains") == 0 and "maxContains" not in schema
    if _HOLDS[keyword] == _COUNT:
        return bool(value >= _ENDLESS if keyword.startswith("max") else value == 0)
    return keyword in ("uniqueItems", "required") and not value


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def identity(value: Any) -> Any:
    """A hashable key, equal for values that are equal in JSON, where 1 is 1.0 but is not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return type_of(value), tuple(map(identity, value)) if isinstance(value, list) else value
