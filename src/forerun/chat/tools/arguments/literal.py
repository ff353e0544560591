"""Arguments as one nested literal: JSON, Python's keywords, or Gemma's JSON with bare keys.

One reader takes all three, and forgives what models mix up: single quotes, True and None, a last
comma, and raw newlines or unknown escapes in a string.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.chat.chat_request import Json
from forerun.chat.text_cursor import BLANKS, Parsing, Send, TextCursor, parse_whole
from forerun.chat.tools.arguments.rules import LiteralRules, arguments_rule, json_rule
from forerun.chat.tools.arguments.syntax import JsonSink, as_json
from forerun.sampling.speller import Speller

_MOST_DEPTH = 100
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]+")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_PYTHON_ESCAPES = _ESCAPES | {"a": "\a", "v": "\v", "\n": ""}
_HEX_DIGITS, _PYTHON_HEX_DIGITS = {"u": 4}, {"u": 4, "x": 2, "U": 8}


@dataclass(frozen=True)
class LiteralSyntax:
    """JSON, or one of its relatives."""

    is_python: bool = False  # (key="text", other=True)
    raw_quote: str = ""  # stands around strings that have no escapes; keys are bare and sorted

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.raw_quote,)

    def read(self, cursor: TextCursor, sink: JsonSink, schema: Json, ending: str) -> Parsing[bool]:
        yield from cursor.skip()
        opener = "(" if self.is_python else "{"
        if not (yield from cursor.take(opener)):
            return False
        return (yield from LiteralReader(self, cursor, sink).items(opener, is_object=True))

    def written(self, arguments: Any) -> str:
        if self.is_python and isinstance(arguments, Mapping):
            return f"({', '.join(f'{k}={self._value(v)}' for k, v in arguments.items())})"
        return self._value(arguments)

    def rule(self, schema: Json, speller: Speller) -> str:
        if self == JSON:
            return json_rule(schema)
        return arguments_rule(LiteralRules, self, as_json(schema), speller)

    def _value(self, value: Any) -> str:
        quote = self.raw_quote
        if isinstance(value, Mapping) and quote:
            keys = sorted(value, key=str.lower)
            return "{" + ",".join(f"{key}:{self._value(value[key])}" for key in keys) + "}"
        if isinstance(value, Mapping):
            items = (f"{as_json(key)}: {self._value(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        if isinstance(value, list | tuple):
            return f"[{(',' if quote else ', ').join(map(self._value, value))}]"
        if isinstance(value, str):
            return f"{quote}{value}{quote}" if quote else as_json(value)
        return repr(value) if self.is_python else as_json(value)


JSON = LiteralSyntax()
PYTHON = LiteralSyntax(is_python=True)


class LiteralReader:
    """Reads literals, and sends them as JSON that is spaced as by json.dumps."""

    def __init__(self, syntax: LiteralSyntax, cursor: TextCursor, sink: JsonSink) -> None:
        self._syntax = syntax
        self._cursor = cursor
        self._sink = sink
        self._depth = 0

    def value(self) -> Parsing[bool]:
        cursor, sink = self._cursor, self._sink
        yield from cursor.skip()
        if (first := (yield from cursor.peek())) in _CLOSERS:
            cursor.at += 1
            return (yield from self.items(first, is_object=first == "{"))
        if quote := (yield from self._quote()):
            sink.confirm()
            sink.send('"')
            is_whole = yield from self._string(quote, sink.send_within_string)
            sink.send('"' * is_whole)
            return is_whole
        scalar = _scalar((yield from cursor.attempt(self._scalar_word())))
        if scalar:
            sink.confirm()
            sink.send(scalar)
        return bool(scalar)

    def items(self, opener: str, is_object: bool) -> Parsing[bool]:
        """The rest of an object or a list, after its bracket."""
        cursor, sink, closer = self._cursor, self._sink, _CLOSERS[opener]
        self._depth += 1
        sink.send("{" if is_object else "[")
        separator = ""
        while not (yield from cursor.take_loosely(closer)):
            if self._depth > _MOST_DEPTH:
                return False
            sink.send(separator)
            if is_object:
                if (key := (yield from self.key("=" if opener == "(" else ":"))) is None:
                    return False
                sink.send(f"{as_json(key)}: ")
            if not (yield from self.value()):
                return False
            yield from cursor.skip()
            if not ((yield from cursor.take(",")) or (yield from cursor.peek()) == closer):
                return False
            separator = ", "
        self._depth -= 1
        sink.send("}" if is_object else "]")
        return True

    def key(self, sign: str) -> Parsing[str | None]:
        """A key, which is passed with the sign after it."""
        cursor, parts = self._cursor, list[str]()
        yield from cursor.skip()
        if quote := (yield from self._quote()):
            if not (yield from self._string(quote, parts.append)):
                return None
        elif sign == "=" or self._syntax.raw_quote:
            parts.append((yield from cursor.word(sign + "<{}\n" + "()," * (sign == "="))).strip())
        return "".join(parts) if parts and (yield from cursor.take_loosely(sign)) else None

    def _scalar_word(self) -> Parsing[str]:
        word = yield from self._cursor.word(BLANKS + ",]})<")
        return word if _scalar(word) else ""

    def _quote(self) -> Parsing[str]:
        long_quotes = ('"""', "'''") if self._syntax.is_python else ()
        for quote in (self._syntax.raw_quote, *long_quotes, '"', "'"):
            if quote and (yield from self._cursor.take(quote)):
                return quote
        return ""

    def _string(self, quote: str, send: Send) -> Parsing[bool]:
        cursor = self._cursor
        if quote == self._syntax.raw_quote:
            return bool((yield from cursor.past((quote,), send)))
        while tag := (yield from cursor.past((quote, "\\"), send)):
            if tag == quote:
                # Some templates teach Python's strings without escapes.
                if not self._syntax.is_python or (yield from cursor.look(self._ends_value())):
                    return True
                send(quote)
            elif (character := (yield from self._escaped())) is None:
                return False
            else:
                send(character)
        return False

    def _ends_value(self) -> Parsing[bool]:
        yield from self._cursor.skip()
        return (yield from self._cursor.peek()) in ",:)]}"

    def _escaped(self) -> Parsing[str | None]:
        """What the escape after a backslash stands for. None if it is no character."""
        cursor, is_python = self._cursor, self._syntax.is_python
        escapes = _PYTHON_ESCAPES if is_python else _ESCAPES
        if (letter := (yield from cursor.peek())) in escapes:
            cursor.at += 1
            return escapes[letter]
        count = (_PYTHON_HEX_DIGITS if is_python else _HEX_DIGITS).get(letter)
        if not count or (code := (yield from self._code(letter, count))) is None:
            return "\\"
        if 0xD800 <= code < 0xDC00 and (low := (yield from self._code("\\u", 4)) or 0) >= 0xDC00:
            return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00) if low < 0xE000 else None
        return None if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _code(self, prefix: str, count: int) -> Parsing[int | None]:
        text = yield from self._cursor.peek(len(prefix) + count)
        digits = text[len(prefix) :]
        if not (text.startswith(prefix) and len(digits) == count and _HEX.fullmatch(digits)):
            return None
        self._cursor.at += len(text)
        return int(digits, 16)


def literal_as_json(text: str) -> str:
    """The JSON for a text that is one literal, or else nothing."""
    sink = JsonSink()
    is_literal = parse_whole(text, lambda cursor: LiteralReader(JSON, cursor, sink).value())
    return "".join(sink.parts) if is_literal else ""


def _scalar(word: str) -> str:
    is_number = _NUMBER.fullmatch(word) and (
        word.strip("-").isdigit() or math.isfinite(float(word))
    )
    return word if is_number else _CONSTANTS.get(word, "")
