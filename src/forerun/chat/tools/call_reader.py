"""Reads tool calls in any format as they are written, and sends their arguments as JSON.

A call is held back until its first value begins. Up to then a text that turns out to be no call
is left for the content. After that a garbled call stays open: its JSON lacks the last brace, so
no client can take it for a whole one.
"""

import json
import uuid
from collections.abc import Callable

from forerun.chat.chat_request import Tool
from forerun.chat.events import ArgumentsDelta, CallStart, Event
from forerun.chat.text_cursor import BLANKS, Parsing, TextCursor
from forerun.chat.tools.arguments.literal import JSON, LiteralReader, literal_as_json
from forerun.chat.tools.arguments.syntax import JsonSink
from forerun.chat.tools.formats.tool_format import ToolFormat
from forerun.chat.tools.tool_choice import ToolChoice

# Mistral's templates refuse any other length.
_CALL_ID_LENGTH = 9
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")


class _Call(JsonSink):
    """A call that is being read. The cursor has a mark before it until it is confirmed."""

    def __init__(self, start: Callable[[str], Callable[[str], None]]) -> None:
        super().__init__()
        self.name = ""
        self.is_whole = False
        self._start = start
        self._send: Callable[[str], None] | None = None

    @property
    def is_confirmed(self) -> bool:
        return self._send is not None

    def send(self, text: str) -> None:
        (self._send or self.parts.append)(text)

    def confirm(self) -> None:
        if not self._send:
            self._send = self._start(self.name)
            self._send("".join(self.parts))


class CallReader:
    """The reader of one answer's calls."""

    def __init__(
        self, cursor: TextCursor, tools: ToolChoice, send: Callable[[Event], None]
    ) -> None:
        self.count = 0
        self.are_whole = True
        format = tools.format
        self._formats = (format,) if tools.needs_grammar else (format, *format.variants)
        self.openers = tuple(dict.fromkeys(each.opener for each in self._formats))
        self._cursor = cursor
        self._tools = tools
        self._send = send
        # A name after those that extend it.
        functions = sorted(tools.functions, key=lambda function: -len(function.name))
        self._functions = {function.name: function for function in functions}

    def read(self) -> Parsing[bool]:
        """Reads the calls that start here. If there is none, the cursor stays."""
        for format in self._formats:
            if (yield from self._calls(format)):
                return True
        return False

    def read_message(self, recipient: str) -> Parsing[bool]:
        """As `read`, at the start of a message whose header names a recipient."""
        format = self._tools.format
        if format.opener:
            return (yield from self.read())
        names = (recipient.removeprefix("functions."), recipient)
        function = next(filter(None, map(self._functions.get, names)), None)
        if not function:
            return False
        call = self._begin()
        yield from self._arguments(call, function, format)
        return self._end(call)

    def _calls(self, format: ToolFormat) -> Parsing[bool]:
        call = self._begin()
        if (yield from self._opening(format)):
            yield from self._call(call, format)
        if not self._end(call):
            return False
        while call.is_whole:
            call = self._begin()
            if (yield from self._separator(format)):
                yield from self._call(call, format)
            if not self._end(call):
                yield from self._closing(format)
                break
        return True

    def _opening(self, format: ToolFormat) -> Parsing[bool]:
        cursor = self._cursor
        if not ((yield from cursor.take_loosely(format.opener)) or format.is_bare):
            return False
        if format.is_json_object:  # models put such calls in a list or not, whatever the format
            yield from cursor.take_loosely("[")
            return True
        return (yield from cursor.take_loosely(format.start.removeprefix(format.opener)))

    def _separator(self, format: ToolFormat) -> Parsing[bool]:
        if (yield from self._cursor.take_loosely(format.between)):
            return True
        if format.is_json_object:
            yield from self._cursor.skip(BLANKS + ",;")
        return format.is_json_object

    def _closing(self, format: ToolFormat) -> Parsing[None]:
        for text in ("]" * format.is_json_object, format.end, format.closer):
            yield from self._cursor.take_loosely(text, may_be_cut=True)

    def _call(self, call: _Call, format: ToolFormat) -> Parsing[None]:
        cursor = self._cursor
        if format.is_json_object:
            yield from self._json_call(call, format)
        elif (yield from cursor.take_loosely(format.before_name)):
            yield from cursor.skip()
            for function in self._functions.values():
                if (yield from cursor.attempt(self._head(function.name, format))):
                    yield from self._arguments(call, function, format)
                    break
            if call.is_whole:
                yield from cursor.take_loosely(format.after_arguments, may_be_cut=True)

    def _head(self, name: str, format: ToolFormat) -> Parsing[bool]:
        cursor = self._cursor
        if not (yield from cursor.take(name)):
            return False
        if format.before_id and (yield from cursor.take(format.before_id)):
            yield from cursor.word(BLANKS + "<[{")
        return (yield from cursor.take_loosely(format.before_arguments))

    def _json_call(self, call: _Call, format: ToolFormat) -> Parsing[None]:
        """An object with a name and arguments, in any order and perhaps among other keys."""
        cursor, held = self._cursor, dict[str, str]()
        sign = "{"
        while (yield from cursor.take_loosely(sign)):
            sign, sink = ",", JsonSink()
            reader = LiteralReader(JSON, cursor, sink)
            if (key := (yield from reader.key(":"))) is None:
                return
            yield from cursor.skip()
            function = self._named(held)
            is_object = key in _ARGUMENT_KEYS and (yield from cursor.peek()) == "{"
            if function and is_object and not call.is_whole:
                yield from self._arguments(call, function, format)
                if not call.is_whole:
                    return
            elif (yield from reader.value()):
                held[key] = "".join(sink.parts)
            else:
                return
        if (yield from cursor.take_loosely("}")) and not call.is_whole:
            given = next((held[k] for k in _ARGUMENT_KEYS if k in held), "{}" * (len(held) == 1))
            arguments = literal_as_json(json.loads(given)) if given.startswith('"') else given
            if (function := self._named(held)) and arguments.startswith("{"):
                call.name, call.is_whole = function.name, True
                call.send(arguments)
                call.confirm()

    def _named(self, held: dict[str, str]) -> Tool | None:
        name = next((held[key] for key in _NAME_KEYS if key in held), "")
        return self._functions.get(name[1:-1]) if name.startswith('"') else None

    def _arguments(self, call: _Call, function: Tool, format: ToolFormat) -> Parsing[None]:
        call.name = function.name
        if self._tools.is_certain:
            call.confirm()
        schema, ending = function.parameters or {}, format.after_arguments
        call.is_whole = yield from format.arguments.read(self._cursor, call, schema, ending)
        if call.is_whole:
            call.confirm()

    def _begin(self) -> _Call:
        self._cursor.mark()
        return _Call(self._start)

    def _start(self, name: str) -> Callable[[str], None]:
        """Announces a call, and returns what takes its arguments."""
        self._cursor.keep()
        if self._tools.is_single and self.count:
            return lambda text: None
        index, self.count = self.count, self.count + 1
        self._send(CallStart(index, uuid.uuid4().hex[:_CALL_ID_LENGTH], name))
        return lambda text: self._send(ArgumentsDelta(index, text))

    def _end(self, call: _Call) -> bool:
        """Whether it was a call. If not, the cursor goes back."""
        if not call.is_confirmed:
            self._cursor.rewind()
        elif not call.is_whole:
            self.are_whole = False
        return call.is_confirmed
