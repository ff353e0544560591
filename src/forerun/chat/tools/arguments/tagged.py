"""Arguments in tags that look like XML: a string stands as it is, and any other value as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.chat.chat_request import Json
from forerun.chat.text_cursor import Parsing, Send, TextCursor
from forerun.chat.tools.arguments.literal import JSON, LiteralReader, literal_as_json
from forerun.chat.tools.arguments.rules import TaggedRules, arguments_rule
from forerun.chat.tools.arguments.syntax import JsonSink, as_json
from forerun.chat.tools.arguments.value_types import ALL_TYPES, argument_types, type_of
from forerun.sampling.speller import Speller

_STRING = frozenset({"string"})
_BRACKETS = {"[": "array", "{": "object"}
# A value that may be a string is held back this long, in case it is a number or a constant.
_LONGEST_SCALAR = 40


@dataclass(frozen=True)
class TaggedSyntax:
    """One argument is `before_key`, its key, `before_value`, its value, `closer` and `after`."""

    before_key: str
    before_value: str
    closer: str
    after: str = ""
    padding: str = ""  # on both sides of a value, and no part of it
    before_json: str = ""  # in place of `before_value`, if the tags tell strings from the rest

    @property
    def texts(self) -> tuple[str, ...]:
        return self.before_key, self.before_value, self.closer, self.before_json

    def read(self, cursor: TextCursor, sink: JsonSink, schema: Json, ending: str) -> Parsing[bool]:
        sink.send("{")
        separator = ""
        while (yield from cursor.take_loosely(self.before_key)):
            key = (yield from cursor.word(self.before_value[0] + "\n")).strip()
            if (yield from cursor.take_loosely(self.before_value)):
                types = _STRING if self.before_json else argument_types(schema, key)
            elif self.before_json and (yield from cursor.take_loosely(self.before_json)):
                types = ALL_TYPES - _STRING
            else:
                return False
            sink.confirm()
            sink.send(f"{separator}{as_json(key)}: ")
            yield from cursor.take(self.padding)
            if not (yield from _ValueReader(self, cursor, sink, ending).read(types)):
                return False
            separator = ", "
        is_whole = yield from cursor.look(cursor.take_loosely(ending))
        sink.send("}" * is_whole)
        return is_whole

    def written(self, arguments: Any) -> str:
        texts = []
        for key, value in arguments.items() if isinstance(arguments, Mapping) else ():
            is_text = isinstance(value, str)
            head = f"{self.before_key}{key}{self.before(is_text)}"
            texts.append(f"{head}{value if is_text else as_json(value)}{self.padding}{self.closer}")
        return "".join(text + self.after for text in texts)

    def rule(self, schema: Json, speller: Speller) -> str:
        return arguments_rule(TaggedRules, self, as_json(schema), speller)

    def before(self, is_text: bool) -> str:
        """All that stands between a key and its value."""
        return (
            self.before_value if is_text else self.before_json or self.before_value
        ) + self.padding


class _ValueReader:
    """Reads one value and its closing tag."""

    def __init__(
        self, syntax: TaggedSyntax, cursor: TextCursor, sink: JsonSink, ending: str
    ) -> None:
        self._syntax = syntax
        self._cursor = cursor
        self._sink = sink
        self._ending = ending
        self._closers = (syntax.padding + syntax.closer, syntax.closer)

    def read(self, types: frozenset[str]) -> Parsing[bool]:
        cursor, sink = self._cursor, self._sink
        if types == _STRING:
            return (yield from self._string())
        bracketed = _BRACKETS.get((yield from cursor.look(self._first_character())))
        if bracketed and "string" not in types:
            is_whole = yield from LiteralReader(JSON, cursor, sink).value()
            return is_whole and (yield from cursor.take_loosely(self._syntax.closer))
        if "string" in types and bracketed not in types:
            start = yield from cursor.look(self._start())
            if not start.endswith(self._syntax.closer):
                return (yield from self._string())
        parts: list[str] = []
        if not (yield from self._text(parts.append)):
            return False
        text = "".join(parts)
        value = literal_as_json(text)
        fits = value and ("string" not in types or type_of(value) in types - _STRING)
        sink.send(value if fits else as_json(text))
        return True

    def _first_character(self) -> Parsing[str]:
        yield from self._cursor.skip()
        return (yield from self._cursor.peek())

    def _start(self) -> Parsing[str]:
        """The value with its closing tag, if it is short."""
        text, closer = "", self._syntax.closer
        while len(text) < _LONGEST_SCALAR + len(closer) and not text.endswith(closer):
            if not (character := (yield from self._cursor.peek())):
                break
            text += character
            self._cursor.at += 1
        return text

    def _string(self) -> Parsing[bool]:
        self._sink.send('"')
        is_whole = yield from self._text(self._sink.send_within_string)
        self._sink.send('"' * is_whole)
        return is_whole

    def _text(self, send: Send) -> Parsing[bool]:
        """Nothing is escaped, so a closing tag counts only before an argument or the call's end."""
        cursor = self._cursor
        while tag := (yield from cursor.past(self._closers, send)):
            for following in (self._syntax.before_key, self._ending):
                if (yield from cursor.look(cursor.take_loosely(following, may_be_cut=True))):
                    return True
            send(tag)
        return False
