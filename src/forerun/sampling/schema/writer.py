"""Writes a shape as an expression of Lark.

llguidance's own compiler of schemas gets the whole shape if it can enforce it. If not, arrays and
objects are written as rules, and it gets the plain strings and numbers within them.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from forerun.sampling.schema.cases import too_complex
from forerun.sampling.schema.shapes import (
    ArrayShape,
    NumberShape,
    ObjectShape,
    SetShape,
    Shape,
    StringShape,
    UnionShape,
    ValuesShape,
)
from forerun.sampling.syntax.expressions import (
    ANY_TEXT,
    Chars,
    Expr,
    Intersection,
    LarkWriter,
    any_of,
    exactly,
    literal,
    nested,
    suffix,
)
from forerun.sampling.syntax.recognizer import first_bytes

_MOST_UNROLLED_ITEMS = 256  # llguidance writes out an array's items one by one
_MOST_EXACT_NUMBER = 2**53  # and holds a constant as a double
_MOST_OBJECT_STATES = 20_000
_MOST_INLINED = 400  # characters of a rule that several others repeat
_ESCAPED = '"\\\n\r\t\b\f'


class _BeyondCompilerError(Exception):
    """llguidance's compiler of schemas cannot enforce a shape."""


def write_shape(shape: Shape, layout: dict[str, Any]) -> str:
    """The Lark expression for a shape.

    `layout` has llguidance's options for blanks and separators.
    """
    try:
        return _native(shape, layout)
    except _BeyondCompilerError:
        return RuleWriter(layout).grammar(shape)


def _native(root: Shape, layout: dict[str, Any]) -> str:
    names: dict[Shape, str] = {}
    waiting: list[Shape] = []

    def use(shape: Shape | None) -> Any:
        if shape is None:
            return False
        if not isinstance(shape, ArrayShape | ObjectShape | UnionShape) and not (
            isinstance(shape, ValuesShape) and len(shape.values) > 2
        ):
            return define(shape)
        if shape not in names:
            names[shape] = str(len(names))
            waiting.append(shape)
        return {"$ref": f"#/$defs/{names[shape]}"}

    def define(shape: Shape) -> dict[str, Any]:
        match shape:
            case UnionShape():
                return {"anyOf": [use(option) for option in shape.options]}
            case NumberShape():
                return shape.keywords
            case ValuesShape() if not any(map(_is_inexact, shape.values)):
                return {"enum": shape.values}
            case StringShape(patterns=list(patterns)):
                parts = {"allOf": [{"pattern": regex} for regex in patterns]} if patterns else {}
                return {"type": "string", **_counts("Length", shape.least, shape.most), **parts}
            case ArrayShape() if max(shape.least, shape.most or 0) <= _MOST_UNROLLED_ITEMS:
                first = {"prefixItems": list(map(use, shape.first))} if shape.first else {}
                counts = _counts("Items", shape.least, shape.most)
                return {"type": "array", **first, "items": use(shape.rest), **counts}
            case ObjectShape(least=0, most=None, others=[] | [(None, _)]):
                return {
                    "type": "object",
                    "properties": {key: use(value) for key, value in shape.properties.items()},
                    "required": [key for key in shape.properties if key in shape.required],
                    "additionalProperties": use(shape.others[0][1] if shape.others else None),
                }
        if type(shape) is Shape:
            return {}
        raise _BeyondCompilerError

    schema = define(root)
    definitions = {names[shape]: define(shape) for shape in waiting}
    schema = schema | ({"$defs": definitions} if definitions else {}) | {"x-guidance": layout}
    return "%json " + json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _counts(noun: str, least: int, most: int | None) -> dict[str, int]:
    return ({f"min{noun}": least} if least else {}) | ({} if most is None else {f"max{noun}": most})


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _MOST_EXACT_NUMBER


def _spelt(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def _within_quotes(chars: Chars) -> str:
    """Lark's expression for one of the characters, as JSON spells it in a string."""
    if chars.only:
        return literal(json.dumps(chars.only, ensure_ascii=False)[1:-1])
    escapes = [char for char in _ESCAPED if first_bytes(chars) >> ord(char) & 1]
    plain = rf"/{chars.regex}/ & /[^\x22\x5c\x00-\x1f\x7f]/"
    return " | ".join([plain, *(literal(json.dumps(char)[1:-1]) for char in escapes)])


class RuleWriter:
    """Writes a shape as Lark rules.

    It cuts lexemes as llguidance's compiler does, so that the two can stand side by side. A
    subclass can write constants, members and punctuation in another syntax.
    """

    def __init__(self, layout: dict[str, Any]) -> None:
        self._layout = layout
        self._writer = LarkWriter(_within_quotes)
        self._comma = f"/{regex_to_lark(layout.get('item_separator', ','), '')}/"
        self._colon = f"/{regex_to_lark(layout.get('key_separator', ':'), '')}/"
        self._names: dict[Shape, str] = {}
        self._waiting: list[Shape] = []

    def grammar(self, root: Shape) -> str:
        lines = [f"start: {self._use(root)}"]
        lines += [f"{self._names[shape]}: {self._define(shape)}" for shape in self._waiting]
        if blanks := self._layout.get("whitespace_pattern"):
            lines += ['%llguidance {"ignore_once": true}', f"%ignore /{regex_to_lark(blanks, '')}/"]
        return nested("\n".join(lines + self._writer.lines))

    def _use(self, shape: Shape) -> str:
        if shape not in self._names:
            self._names[shape] = f"value_{len(self._names)}"
            self._waiting.append(shape)
        return self._names[shape]

    def _define(self, shape: Shape) -> str:
        match shape:
            case UnionShape():
                return " | ".join(map(self._use, shape.options)) or r"/[^\s\S]/"
            case ValuesShape():
                return self._writer.lexeme(" | ".join(map(_spelt, shape.values)))
            case StringShape(patterns=None):
                return self._string(shape.texts)
            case SetShape():
                return self._set(shape)
            case ArrayShape():
                return self._array(shape)
            case ObjectShape():
                return self._object(shape)
        return self._writer.rule(_native(shape, self._layout))

    def _constant(self, value: Any) -> str:
        return _spelt(value)

    def _member(self, owner: ObjectShape, key: str | Expr, value: Shape) -> str:
        """A key, or any of a set of keys, with its value."""
        name = _spelt(key) if isinstance(key, str) else self._string(key)
        return f"{name} {self._colon} {self._use(value)}"

    def _punctuation(self, owner: ObjectShape) -> tuple[str, str, str]:
        """What stands before, between and after an object's members."""
        return '"{"', self._comma, '"}"'

    def _string(self, texts: Expr) -> str:
        return self._writer.lexeme(f'"\\"" {self._writer.terminal(texts)} "\\""')

    def _set(self, shape: SetShape) -> str:
        """The rule for an array of unique values.

        The rule's parameter has a bit for each value that has been written.
        """
        more = f"more_{self._names[shape]}"
        steps = [
            f"{self._constant(value)} {more}::set_bit({at})"
            for at, value in enumerate(shape.values)
        ]
        options = [f'"" %if bit_count_ge(_, {shape.least})' if shape.least else '""']
        for at, step in enumerate(steps):
            test = f"bit_clear({at})"
            if shape.most < len(steps):
                test = f"and({test}, bit_count_lt(_, {shape.most}))"
            options.append(f"{self._comma} {step} %if {test}")
        if shape.least == len(steps):
            options[0] = f'"" %if is_ones([0:{shape.least}])'
        self._writer.lines.append(f"{more}::_ : {' | '.join(options)}")
        firsts = [
            f"{self._constant(value)} {more}::{1 << at:#x}" for at, value in enumerate(shape.values)
        ]
        return f'"[" ({" | ".join(firsts)}){"" if shape.least else "?"} "]"'

    def _array(self, shape: ArrayShape) -> str:
        first = shape.first or ([shape.rest] if shape.rest else [])
        rest = ""
        if shape.rest and shape.most != len(first):
            most = None if shape.most is None else shape.most - len(first)
            counts = suffix(max(shape.least - len(first), 0), most)
            rest = f"({self._comma} {self._use(shape.rest)}){counts}"
        for at, item in reversed(list(enumerate(first))):
            rest = f"{self._comma if at else ''} {self._use(item)} {rest}"
            rest = rest if at < shape.least else f"{self._writer.rule(rest)}?"
        return f'"[" {rest} "]"'

    def _object(self, shape: ObjectShape) -> str:
        """The rule for an object, built from its last property back.

        `rests` has what can follow so many keys, if anything.
        """
        opener, comma, closer = self._punctuation(shape)
        items = [(key, value) for key, value in shape.properties.items() if value]
        top = min(len(items), max(shape.least, 1) if shape.most is None else shape.most + 1)
        if len(items) * top > _MOST_OBJECT_STATES:
            raise too_complex("it counts too many optional properties")
        rests = [self._other_keys(shape, count) for count in range(top + 1)]
        for key, value in reversed(items):
            item = self._member(shape, key, value)
            for count, without in enumerate(rests):
                after = rests[min(count + 1, top)]
                given = None if after is None else f"{comma if count else ''} {item} {after}"
                if key in shape.required or without is None:
                    rests[count] = given
                elif after == without and count:
                    rest = f"({comma} {item})? {after}"
                    rests[count] = rest if len(rest) < _MOST_INLINED else self._writer.rule(rest)
                elif given:
                    rests[count] = self._writer.rule(f"{given} | {without}")
        return f"{opener} {rests[0]} {closer}"

    def _other_keys(self, shape: ObjectShape, count: int) -> str | None:
        """What can follow so many of the listed keys."""
        comma = self._punctuation(shape)[1]
        least = max(shape.least - count, 0)
        most = None if shape.most is None else shape.most - count
        if most is not None and most < 0:
            return None
        if not shape.others or most == 0:
            return None if least else '""'
        unlisted = Intersection((ANY_TEXT, any_of(map(exactly, shape.properties))), negated=True)
        item = self._writer.rule(
            " | ".join(self._member(shape, keys or unlisted, value) for keys, value in shape.others)
        )
        if count:
            return f"({comma} {item}){suffix(least, most)}"
        counts = suffix(max(least - 1, 0), None if most is None else most - 1)
        more = "" if most == 1 else f"({comma} {item}){counts}"
        return f"({item} {more}){'' if least else '?'}"
