"""Takes the logic out of a schema: `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies.

What is left is a list of cases, of which a value must fit one. A case is a list of parts, all of
which the value must fit. A part has only keywords about the value itself, or about what it holds.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from forerun.errors import OptionError
from forerun.sampling.schema.document import (
    TYPES,
    Keywords,
    Schema,
    SchemaDocument,
    identity,
    refusal,
    type_of,
)

Case = tuple[Keywords, ...]

_MOST_STEPS = 500_000  # a second or two
_MOST_COMBINATIONS = 1024
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_CONDITION = ("if", "then", "else")
_LOGIC = {"$ref", "allOf", "anyOf", "oneOf", "not", *_CONDITION, *_DEPENDENCIES}
# Each bound with the type that it is about, its opposite, and what to add to get that one's value.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}


class _Derived(dict[str, Any]):
    """A schema that stands for some logic. To name a property in it is not to declare one."""


def too_complex(reason: str) -> OptionError:
    return OptionError(f"The schema is too complex: {reason}; simplify it.")


class CaseFinder:
    """Expands schemas into their cases, within a budget of steps.

    A part may hold `not`, with just an `enum` or just a `pattern` in it.
    """

    def __init__(self, root: Keywords) -> None:
        self._document = SchemaDocument(root)
        self._cases: dict[tuple[int, bool], list[Case]] = {}
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise too_complex("its parts combine in too many ways")

    def cases(self, schemas: Iterable[Schema], loosely: bool = False) -> list[Case]:
        """Cases that only valid values fit or, `loosely`, that all valid values fit."""
        return self._product(self._cases_of(schema, loosely) for schema in schemas)

    def _product(self, factors: Iterable[list[Case]]) -> list[Case]:
        found: list[Case] = [()]
        for cases in factors:
            if min(len(found), len(cases)) > 1 and len(found) * len(cases) > _MOST_COMBINATIONS:
                raise too_complex("its anyOf, oneOf, if and dependencies combine in too many ways")
            self.spend(len(found) * len(cases) * (1 + len(found[0]) // 8 if found else 1))
            found = [
                tuple({id(part): part for part in (*old, *new)}.values()) if old else new
                for old in found
                for new in cases
            ]
        return found

    def _cases_of(self, schema: Schema, loosely: bool) -> list[Case]:
        if isinstance(schema, bool):
            return [()] if schema else []
        key = id(schema), loosely
        if key not in self._cases:
            # For a schema that refers to itself without a step into the value.
            self._cases[key] = [()] if loosely else []
            keywords = self._document.keywords(schema)
            cases = self._product(self._factors(keywords, loosely, isinstance(schema, _Derived)))
            if "unevaluatedProperties" in keywords and not loosely:
                cases = [_with_rest(case, keywords["unevaluatedProperties"]) for case in cases]
            self._cases[key] = cases
        return self._cases[key]

    def _factors(self, keywords: Keywords, loosely: bool, is_derived: bool) -> Iterator[list[Case]]:
        """One list of cases for each keyword with logic; their product is the schema's.

        They come in the keywords' order, which is that of the properties in the answer.
        """
        own = {k: v for k, v in keywords.items() if k not in _LOGIC}
        own_place = "properties" if "properties" in own else next(iter(own), None)
        for keyword, value in keywords.items():
            if keyword == own_place:
                yield [(_Derived(own) if is_derived else own,)]
            if keyword in ("$ref", "allOf"):
                yield self.cases(value if keyword == "allOf" else [value], loosely)
            elif keyword == "anyOf" or (keyword == "oneOf" and loosely):
                yield self._union(value, loosely)
            elif keyword in ("$dynamicRef", "$recursiveRef"):
                raise refusal(keyword, "use $ref")
        if not loosely:
            yield from self._narrowing_factors(keywords)

    def _narrowing_factors(self, keywords: Keywords) -> Iterator[list[Case]]:
        if "oneOf" in keywords:
            yield self._union(self._kept_apart(keywords["oneOf"]))
        if "not" in keywords:
            negated = keywords["not"]
            inner = self._document.keywords(negated) if isinstance(negated, dict) else {}
            if list(inner) == ["pattern"]:
                yield [({"type": ["string"], "not": inner},)]
            elif list(inner) == ["enum"]:
                yield [({"not": inner},)]
            else:
                yield self.cases([self._negation(negated, "not")])
        if "if" in keywords:
            test, then, otherwise = (keywords.get(keyword, True) for keyword in _CONDITION)
            yield self._union([_both(test, then), _both(self._negation(test, "if"), otherwise)])
        for keyword in _DEPENDENCIES:
            for name, needs in keywords.get(keyword, {}).items():
                needs = {"required": needs} if isinstance(needs, list) else needs
                yield self._union([_without(name), _both(_with(name), needs)])
        if any(type_of(value) in ("array", "object") for value in keywords.get("enum", ())):
            yield self._union(map(_spelt_out, keywords["enum"]))

    def _union(self, schemas: Iterable[Schema], loosely: bool = False) -> list[Case]:
        return [case for schema in schemas for case in self._cases_of(schema, loosely)]

    def _negation(self, schema: Schema, keyword: str) -> Schema:
        """A schema that only values fit which do not fit this one."""
        if isinstance(schema, bool):
            return not schema
        self.spend(1)
        ways: list[Schema] = []
        for name, value in self._document.keywords(schema).items():
            if name in _OPPOSITES:
                kind, opposite, step = _OPPOSITES[name]
                ways.append({"type": kind, opposite: value + step})
            elif name == "type":
                taken = {
                    *value,
                    *(("integer", "number") if {"integer", "number"} & {*value} else ()),
                }
                ways.append({"type": [kind for kind in TYPES if kind not in taken]})
            elif name in ("enum", "pattern"):
                ways.append({"not": {name: value}})
            elif name == "required":
                ways += [_both({"type": "object"}, _without(key)) for key in value]
            elif name == "properties":
                ways += [_with(key, self._negation(item, keyword)) for key, item in value.items()]
            elif name in ("$ref", "allOf"):
                parts = value if name == "allOf" else [value]
                ways += [self._negation(part, keyword) for part in parts]
            elif name == "anyOf":
                ways.append(_both(*(self._negation(part, keyword) for part in value)))
            elif name == "not":
                ways.append(value)
            else:
                raise refusal(keyword, f"what breaks a {name} within it cannot be told")
        return {"anyOf": ways}

    def _kept_apart(self, branches: list[Schema]) -> Iterator[Schema]:
        """Each branch of a `oneOf`, narrowed so that what fits it fits no other."""
        loose = [self.cases([branch], loosely=True) for branch in branches]
        listed = [values_of(case) for cases in loose for case in cases]
        values = [value for found in listed for value in found or ()]
        if None not in listed and len(set(map(identity, values))) == len(values):
            yield from branches
            return
        for at, own in enumerate(loose):
            more: list[Schema] = []
            for other_at, other in enumerate(loose):
                if other_at != at and not self._are_disjoint(own, other):
                    apart = self._key_that_parts(own, other)
                    apart = apart or self._negation(branches[other_at], "oneOf")
                    more += [] if apart in more else [apart]
            yield _both(branches[at], *more)

    def _key_that_parts(self, own: list[Case], other: list[Case]) -> Schema:
        """A key to require or to forbid, so that an object of one's own is not the other's."""
        if not all("object" in types_of(case) for case in own):
            return False
        for name in dict.fromkeys(name for case in own for name in names_in(case, "properties")):
            if self._are_disjoint(self._property(own, name), self._property(other, name)):
                return _with(name)  # a tag
        for name in names_in(other[0], "required"):
            if all(name in names_in(case, "required") for case in other) and not any(
                name in names_in(case, "required") for case in own
            ):
                return _both({"type": "object"}, _without(name))
        return False

    def _property(self, cases: list[Case], name: str) -> list[Case]:
        """Loose cases for a property's value."""
        found = []
        for case in cases:
            schemas = [
                part.get("properties", {}).get(name, part.get("additionalProperties", True))
                for part in case
                if name in part.get("properties", {}) or "patternProperties" not in part
            ]
            found += self.cases(schemas, loosely=True)
        return found

    def _are_disjoint(self, ones: list[Case], others: list[Case], depth: int = 3) -> bool:
        """Whether it is plain that no value fits both."""
        return all(self._exclude(one, other, depth) for one in ones for other in others)

    def _exclude(self, one: Case, other: Case, depth: int) -> bool:
        self.spend(1)
        both = (*one, *other)
        kinds = set(types_of(both))
        if (values := values_of(both)) is not None:
            kinds &= set(map(type_of, values))
        if kinds != {"object"} or not depth:
            return not kinds
        return any(
            self._are_disjoint(self._property([one], key), self._property([other], key), depth - 1)
            for key in names_in(both, "required")
        )


def types_of(case: Case) -> list[str]:
    """The types that every part allows. Where `number` is, `integer` is too."""
    allowed = [part["type"] for part in case if "type" in part]
    return [
        kind
        for kind in TYPES
        if all(kind in own or (kind == "integer" and "number" in own) for own in allowed)
    ]


def values_of(case: Case) -> list[Any] | None:
    """The values that every `enum` lists, if there is one."""
    enums = [{identity(value): value for value in part["enum"]} for part in case if "enum" in part]
    return [v for k, v in enums[0].items() if all(k in enum for enum in enums)] if enums else None


def names_in(case: Case, keyword: str) -> list[str]:
    return list(dict.fromkeys(name for part in case for name in part.get(keyword, ())))


def declared(case: Case) -> Case:
    """The parts that the schema's author wrote."""
    return tuple(part for part in case if not isinstance(part, _Derived))


def held(case: Case, keyword: str) -> list[Any]:
    return [part[keyword] for part in case if keyword in part]


def bounds(case: Case, noun: str) -> tuple[int, float]:
    """The least and the most `Length`, `Items` or `Properties`."""
    return max(held(case, f"min{noun}"), default=0), min(held(case, f"max{noun}"), default=math.inf)


def _both(*schemas: Schema) -> Schema:
    return {"allOf": list(schemas)}


def _with(name: str, value: Schema = True) -> Schema:
    listed = {} if value is True else {"properties": {name: value}}
    return _Derived(type="object", required=[name], **listed)


def _without(name: str) -> Schema:
    return _Derived(properties={name: False})


def _with_rest(case: Case, rest: Schema) -> Case:
    """The case with `unevaluatedProperties` applied.

    That keyword is `additionalProperties` to all the parts together.
    """
    if held(declared(case), "additionalProperties"):
        return case
    keywords = ("properties", "patternProperties")
    listed = {
        keyword: dict.fromkeys(names_in(declared(case), keyword), True) for keyword in keywords
    }
    return (*case, listed | {"additionalProperties": rest})


def _spelt_out(value: Any) -> Schema:
    """A schema for just this value, in which no `enum` holds an array or an object."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return _Derived(type="object", properties=properties, **closed)
    return {"const": value, "type": type_of(value)}
