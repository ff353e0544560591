"""Works out the shape of a schema's values, by merging the parts of each of its cases."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from forerun.sampling.schema.cases import (
    Case,
    CaseFinder,
    bounds,
    declared,
    held,
    names_in,
    types_of,
    values_of,
)
from forerun.sampling.schema.document import Keywords, Schema, identity, refusal, type_of
from forerun.sampling.schema.scalars import number_shape, pattern_texts, string_shape, values_shape
from forerun.sampling.schema.shapes import (
    ANY,
    ArrayShape,
    NumberShape,
    ObjectShape,
    SetShape,
    Shape,
    StringShape,
    UnionShape,
    UnsatisfiableError,
    ValuesShape,
)
from forerun.sampling.syntax.expressions import (
    ANY_TEXT,
    Expr,
    Intersection,
    any_of,
    exactly,
)
from forerun.sampling.syntax.recognizer import Recognizer

MOST_SET_VALUES = 64  # the bits of a rule's parameter in llguidance
_MOST_NESTING = 40  # deeper shapes wait their turn, which spares the stack
_MOST_OVERLAPPING_PATTERNS = 4
_STEPS_OF_A_REGEX = 100
_STRING = {"type": "string"}


class ShapeBuilder:
    """Builds the `Shape` of one schema.

    If `closed`, an object whose parts list properties takes no others, unless one says so.
    """

    def __init__(self, root: Keywords, closed: bool) -> None:
        self._root = root
        self._closed = closed
        self._finder = CaseFinder(root)
        self._shapes: dict[Any, Shape | UnsatisfiableError] = {}
        self._nesting = 0
        self._waiting: list[tuple[UnionShape, list[Case]]] = []

    def build(self) -> Shape:
        shape = self._shape([self._root])
        for union, cases in self._waiting:
            union.options = self._options(cases)
        return shape

    def _shape(self, schemas: Sequence[Schema]) -> Shape:
        """The values that fit all the schemas."""
        cases = self._finder.cases(schemas)
        if () in cases:
            return ANY
        key = tuple(tuple(map(id, case)) for case in cases)
        if key not in self._shapes:
            union = self._shapes[key] = UnionShape()
            self._nesting += 1
            try:
                if self._nesting > _MOST_NESTING and cases:
                    self._waiting.append((union, cases))
                else:
                    union.options = self._options(cases)
                    self._shapes[key] = union.options[0] if len(union.options) == 1 else union
            except UnsatisfiableError as error:
                self._shapes[key] = error
            finally:
                self._nesting -= 1
        if isinstance(found := self._shapes[key], UnsatisfiableError):
            raise UnsatisfiableError(*found.args)
        return found

    def _shape_if_any(self, schemas: Sequence[Schema]) -> Shape | None:
        with suppress(UnsatisfiableError):
            return self._shape(schemas)
        return None

    def _options(self, cases: list[Case]) -> list[Shape]:
        options, reason = [], 'it allows no value, like false or {"not": {}}'
        for case in cases:
            kinds, values = types_of(case), values_of(case)
            if values is not None:
                values = [value for value in values if type_of(value) in kinds]
                # Arrays and objects that are listed have been spelt out in parts of their own.
                if kinds not in (["array"], ["object"]) or not values:
                    kinds = ["enum"]
            for kind in kinds:
                if kind == "integer" and "number" in kinds:
                    continue
                self._finder.spend(len(case))
                try:
                    options.append(self._of_kind(case, kind, values or []))
                except UnsatisfiableError as error:
                    reason = str(error)
        if not options:
            raise UnsatisfiableError(reason)
        return options

    def _of_kind(self, case: Case, kind: str, values: list[Any]) -> Shape:
        if held(case, "pattern") or held(case, "not"):
            self._finder.spend(_STEPS_OF_A_REGEX)
        if kind in ("enum", "null", "boolean"):
            listed: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
            return values_shape(case, listed.get(kind, values))
        if kind in ("integer", "number"):
            return number_shape(case, kind)
        if kind == "string":
            return string_shape(case)
        if any(kind in map(type_of, negated.get("enum", ())) for negated in held(case, "not")):
            raise refusal("not", f"a given {kind} cannot be ruled out")
        return self._array(case) if kind == "array" else self._object(case)

    def _array(self, case: Case) -> Shape:
        least, most = bounds(case, "Items")
        if any(schema not in (True, {}) for schema in held(case, "contains")) or held(
            case, "maxContains"
        ):
            raise refusal("contains", "give the items that must be there as prefixItems")
        if held(case, "contains"):
            least = max(least, 1, *held(case, "minContains"))

        count = max(map(len, held(case, "prefixItems")), default=0)
        shapes: list[Shape] = []
        for at in range(count + 1):
            schemas = [
                part["prefixItems"][at]
                if at < len(part.get("prefixItems", ()))
                else part.get("items", True)
                for part in case
            ]
            schemas += held(case, "unevaluatedItems") if at == count else []
            if at >= most or not (
                shape := (self._shape if at < least else self._shape_if_any)(schemas)
            ):
                most = min(most, at)
                break
            shapes.append(shape)
        if least > most:
            raise UnsatisfiableError(f"minItems {least} is over maxItems {most}")
        if held(case, "uniqueItems") and most > 1:
            return _set(shapes[0] if not count else ANY, least, most)
        rest = shapes[count] if len(shapes) > count else None
        return ArrayShape(shapes[:count], rest, least, _limit(most))

    def _object(self, case: Case) -> Shape:
        required = names_in(case, "required")
        listed = names_in(case, "properties")
        patterns = names_in(case, "patternProperties")
        # pydantic writes the pattern of a dict's keys as patternProperties alone.
        is_closed = not held(case, "additionalProperties") and (
            self._closed if held(declared(case), "properties") else bool(patterns)
        )
        keys: Expr = ANY_TEXT
        names = [*listed, *required]
        if schemas := held(case, "propertyNames"):
            shape = self._shape_if_any([_STRING, *schemas]) or UnionShape()
            keys = _texts(shape)
            if (values := _listed(shape, math.inf)) is not None:
                names = [*listed, *([] if is_closed and listed else values), *required]
                is_closed = True

        self._finder.spend(len(names) * (len(case) + len(patterns)))
        texts = {pattern: pattern_texts(pattern, "patternProperties")[0] for pattern in patterns}
        tests = {pattern: Recognizer(expr) for pattern, expr in texts.items() if names}
        key_test = Recognizer(keys) if names and keys is not ANY_TEXT else None
        properties: dict[str, Shape | None] = {}
        for name in dict.fromkeys(names):
            matched = [pattern for pattern, test in tests.items() if test.takes(name)]
            schemas = _schemas_of_key(case, name, matched)
            schemas += [False] if key_test and not key_test.takes(name) else []
            try:
                properties[name] = self._shape(schemas)
            except UnsatisfiableError as error:
                if name in required:
                    reason = f"the property {name!r:.60} is required, but {error}"
                    raise UnsatisfiableError(reason[-300:]) from None
                properties[name] = None

        others = list(self._other_keys(case, keys, texts, list(properties), is_closed))
        least, most = bounds(case, "Properties")
        room = math.inf if others else sum(map(bool, properties.values()))
        if max(least, len(required)) > min(most, room):
            raise UnsatisfiableError(
                "no object has as many keys as minProperties and maxProperties"
            )
        least = least if least > len(required) else 0
        return ObjectShape(
            properties, set(required), others, least, None if most >= room else int(most)
        )

    def _other_keys(
        self, case: Case, keys: Expr, patterns: dict[str, Expr], names: list[str], is_closed: bool
    ) -> Iterator[tuple[Expr | None, Shape]]:
        """The keys that are not listed, divided by the patterns that they match."""
        most = len(patterns) if len(patterns) <= _MOST_OVERLAPPING_PATTERNS else 1
        for count in range(int(is_closed), most + 1):
            for matched in combinations(patterns, count):
                if not (shape := self._shape_if_any(_schemas_of_key(case, None, matched))):
                    continue
                if keys is ANY_TEXT and not patterns:
                    yield None, shape
                    continue
                self._finder.spend(_STEPS_OF_A_REGEX * (1 + len(patterns)))
                expr = Intersection((keys, any_of(map(exactly, names))), negated=True)
                for pattern, texts in patterns.items():
                    expr = Intersection((expr, texts), negated=pattern not in matched)
                if not Recognizer(expr).is_empty():
                    yield expr, shape


def _schemas_of_key(case: Case, name: str | None, matched: Sequence[str]) -> list[Schema]:
    schemas = []
    for part in case:
        own = [part["properties"][name]] if name in part.get("properties", ()) else []
        own += [value for key, value in part.get("patternProperties", {}).items() if key in matched]
        schemas += own or [part.get("additionalProperties", True)]
    return schemas


def _limit(most: float) -> int | None:
    return None if most == math.inf else int(most)


def _texts(shape: Shape) -> Expr:
    """The strings of a shape that has nothing else."""
    if isinstance(shape, UnionShape):
        return any_of(map(_texts, shape.options))
    if isinstance(shape, ValuesShape):
        return any_of(map(exactly, shape.values))
    assert isinstance(shape, StringShape)
    return shape.texts


def _listed(shape: Shape, most: float) -> list[Any] | None:
    """All the shape's values, if they are few."""
    values: list[Any] | None = None
    match shape:
        case ValuesShape():
            values = shape.values
        case UnionShape():
            parts = [_listed(option, most) for option in shape.options]
            if None not in parts:
                values = list({identity(v): v for part in parts for v in part or ()}.values())
        case NumberShape(keywords={"type": "integer", "minimum": low, "maximum": high, **more}):
            if not more and high - low < most:
                values = list(range(int(low), int(high) + 1))
    return values if values is not None and len(values) <= most else None


def _set(item: Shape, least: int, most: float) -> SetShape:
    if not (values := _listed(item, MOST_SET_VALUES)):
        raise refusal(
            "uniqueItems",
            f"the items must come from at most {MOST_SET_VALUES} values; use a list, not a set",
        )
    if least > len(values):
        raise UnsatisfiableError(f"minItems is {least}, but uniqueItems allows {len(values)}")
    return SetShape(values, least, int(min(most, len(values))))
