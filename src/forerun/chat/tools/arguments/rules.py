"""Writes a tool's schema as a grammar for arguments that are not JSON."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from forerun.chat.chat_request import Json
from forerun.chat.tools.arguments.syntax import as_json
from forerun.sampling.schema.shapes import (
    ANY,
    ArrayShape,
    NumberShape,
    ObjectShape,
    Shape,
    StringShape,
    UnionShape,
    ValuesShape,
)
from forerun.sampling.schema.translate import written_schema
from forerun.sampling.schema.writer import RuleWriter, write_shape
from forerun.sampling.speller import Speller
from forerun.sampling.structured import ONE_LINE, StructuredOutputsParams
from forerun.sampling.syntax.expressions import ANY_TEXT, Expr, LarkWriter, literal

if TYPE_CHECKING:
    from forerun.chat.tools.arguments.literal import LiteralSyntax
    from forerun.chat.tools.arguments.tagged import TaggedSyntax

_ANY_VALUE = [
    ValuesShape([True, False, None]),
    NumberShape({"type": "number"}),
    StringShape(0, None, ANY_TEXT, []),
    ArrayShape([], ANY, 0, None),
    ObjectShape({}, set(), [(None, ANY)], 0, None),
]
_COMPACT = ONE_LINE | {"item_separator": ",", "key_separator": ":"}
_BARE_KEY = r"/[A-Za-z_][0-9A-Za-z_.-]{0,255}/"


def json_rule(schema: Json) -> str:
    return StructuredOutputsParams(json=schema, disable_additional_properties=True).json_rule()


# A client sends the same tools with each message.
@lru_cache(maxsize=256)
def arguments_rule(
    rules: type["_ArgumentRules"], syntax: Any, schema: str, speller: Speller
) -> str:
    writer = rules(syntax, speller)
    return written_schema(json.loads(schema), True, writer.arguments)


class _ArgumentRules(RuleWriter):
    """What the syntaxes share: an outermost object of its own kind, bare keys and raw strings."""

    def __init__(self, syntax: Any, speller: Speller, layout: Json = ONE_LINE) -> None:
        super().__init__(layout)
        self._speller = speller
        self._outermost: list[Shape] = []

    def arguments(self, root: Shape) -> str:
        # Copies, since a schema may also hold itself as a value.
        self._outermost = [replace(s) for s in _options(root) if isinstance(s, ObjectShape)]
        return self.grammar(UnionShape(self._outermost))

    def _bare_key(self, key: str | Expr) -> str:
        if isinstance(key, str):
            return literal(key)
        return self._writer.lexeme(f"{self._writer.terminal(key)} & {_BARE_KEY}")

    def _raw(self, texts: str, closer: str, padding: str = "") -> str:
        """One of the terminal's texts, and the tag that closes it, which it cannot hold."""
        holding = self._writer.lexeme(f"/(?s:.*)/ {literal(closer)} /(?s:.*)/")
        body = self._writer.lexeme(f"{texts} & ~{holding}")
        # The lexer never backs up, so the text and its closer are one lexeme, as far as can be.
        plain, rest = self._speller.split(padding + closer)
        lexeme = self._writer.lexeme(f"{body} {literal(plain)}") if plain else body
        return f"{lexeme} {self._speller.spell(rest)}"


class LiteralRules(_ArgumentRules):
    """The rules for Python's keywords, or for Gemma's literals."""

    def __init__(self, syntax: "LiteralSyntax", speller: Speller) -> None:
        super().__init__(syntax, speller, _COMPACT if syntax.raw_quote else ONE_LINE)
        self._quote = syntax.raw_quote
        if self._quote:
            self._writer = LarkWriter()

    def _define(self, shape: Shape) -> str:
        match shape:
            case ValuesShape():
                return " | ".join(map(self._constant, shape.values))
            case StringShape() if self._quote:
                return self._quoted(self._writer.terminal(shape.texts))
            case ObjectShape() if self._quote:
                keys = sorted(shape.properties, key=str.lower)
                return self._object(
                    replace(shape, properties={k: shape.properties[k] for k in keys})
                )
        return super()._define(UnionShape(_ANY_VALUE) if type(shape) is Shape else shape)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(literal(value)) if self._quote else literal(as_json(value))
        return literal(as_json(value) if self._quote else repr(value))

    def _quoted(self, texts: str) -> str:
        return f"{self._speller.spell(self._quote)} {self._raw(texts, self._quote)}"

    def _member(self, owner: ObjectShape, key: str | Expr, value: Shape) -> str:
        if self._quote or owner in self._outermost:
            return (
                f"{self._bare_key(key)} {literal(':' if self._quote else '=')} {self._use(value)}"
            )
        return super()._member(owner, key, value)

    def _punctuation(self, owner: ObjectShape) -> tuple[str, str, str]:
        is_call = owner in self._outermost and not self._quote
        return ('"("', self._comma, '")"') if is_call else super()._punctuation(owner)


class TaggedRules(_ArgumentRules):
    """The rules for arguments in tags."""

    def __init__(self, syntax: "TaggedSyntax", speller: Speller) -> None:
        super().__init__(syntax, speller)
        self._syntax = syntax
        self._writer = LarkWriter()

    def _member(self, owner: ObjectShape, key: str | Expr, value: Shape) -> str:
        syntax, spell = self._syntax, self._speller.spell
        texts, others = [], []
        for option in _options(value):
            if isinstance(option, StringShape):
                texts.append(self._writer.terminal(option.texts))
            elif isinstance(option, ValuesShape):
                texts += [literal(each) for each in option.values if isinstance(each, str)]
                rest = [each for each in option.values if not isinstance(each, str)]
                # Many templates show a constant as Python prints it.
                others += sorted({literal(show(each)) for each in rest for show in (as_json, repr)})
            else:
                others.append(write_shape(option, ONE_LINE))
        values = []
        if texts:
            raw = self._raw(self._writer.lexeme(" | ".join(texts)), syntax.closer, syntax.padding)
            values.append(f"{spell(syntax.before(True))} {raw}")
        if others:
            value_rule = self._writer.rule(" | ".join(others))
            closer = spell(syntax.padding + syntax.closer)
            values.append(f"{spell(syntax.before(False))} {value_rule} {closer}")
        either = self._writer.rule(" | ".join(values) or r"/[^\s\S]/")
        return f"{spell(syntax.before_key)} {self._bare_key(key)} {either} {spell(syntax.after)}"

    def _punctuation(self, owner: ObjectShape) -> tuple[str, str, str]:
        return "", "", ""


def _options(shape: Shape) -> Iterator[Shape]:
    """The shapes that a value can have, none of which is a union."""
    waiting, seen = [shape], {shape}
    for each in waiting:
        if isinstance(each, UnionShape) or type(each) is Shape:
            options = each.options if isinstance(each, UnionShape) else _ANY_VALUE
            waiting += [option for option in options if option not in seen]
            seen.update(options)
        else:
            yield each
