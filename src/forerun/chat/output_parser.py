"""Parses an answer, as it arrives, into events: reasoning, text and tool calls.

The parser is a generator that pauses wherever it cannot yet decide, so the result is the same
however the text is cut.
"""

import json
import re
import uuid
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from forerun.chat.events import ArgumentsDelta, CallStart, Event, ReasoningDelta, TextDelta
from forerun.chat.tools.tool_choice import ToolChoice
from forerun.sampling.structured import END_THINK, THINK

_T = TypeVar("_T")
_Parsing: TypeAlias = Generator[None, None, _T]  # yields to wait for more text

_BLANKS = " \t\r\n"
# All that JSON can hold outside its strings.
_JSON_CHARACTERS = frozenset(_BLANKS + '{}[],:"0123456789+-.eEtruefalsenull')
_LONGEST_HEAD = 256
# Between a bare name and its arguments.
_MISTRAL_HEAD = re.compile(r"([^\[{]*[^\[{\s])\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
# Mistral's templates refuse any other length.
_CALL_ID_LENGTH = 9


class _TextScanner:
    """A cursor in a text that is still growing."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self) -> _Parsing[str]:
        """The next character; none at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str) -> _Parsing[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def take(self, word: str) -> _Parsing[bool]:
        """Passes the word if it comes next."""
        while not self.text.startswith(word, self.at):
            if self.ended or not word.startswith(self.text[self.at : self.at + len(word)]):
                return False
            yield
        self.at += len(word)
        return True

    def until(self, tag: str, send: Callable[[str], None]) -> _Parsing[bool]:
        """Sends the text before the tag, and passes the tag. False if the text ends first."""
        while (found := self.text.find(tag, self.at)) < 0 and not self.ended:
            unsure = range(max(self.at, len(self.text) - len(tag) + 1), len(self.text))
            starts = (start for start in unsure if tag.startswith(self.text[start:]))
            self.send_to(next(starts, len(self.text)), send)
            yield
        self.send_to(len(self.text) if found < 0 else found, send)
        return (yield from self.take(tag))

    def rest(self, send: Callable[[str], None]) -> _Parsing[None]:
        while (yield from self.peek()):
            self.send_to(len(self.text), send)

    def brackets(self, send: Callable[[str], None]) -> _Parsing[bool]:
        """Sends the JSON object or list that starts here. False if the text ends within it.

        It gives up at what cannot be JSON, or each false start would read all the text again.
        """
        depth, in_string, is_escaped = 0, False, False
        while (yield from self.peek()):
            for place in range(self.at, len(self.text)):
                character = self.text[place]
                if in_string:
                    in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                    continue
                if character not in _JSON_CHARACTERS:
                    self.send_to(place, send)
                    return False
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
                if depth == 0:
                    self.send_to(place + 1, send)
                    return True
            self.send_to(len(self.text), send)
        return False

    def send_to(self, end: int, send: Callable[[str], None]) -> None:
        start, self.at = self.at, end
        send(self.text[start:end])


class OutputParser:
    """The streaming reasoning and tool-call parser of one answer.

    `reasoning` is None, "optional", or "started" if the prompt has opened the tag.
    """

    def __init__(self, reasoning: str | None, tools: ToolChoice | None) -> None:
        self.calls = 0
        self.is_within_call = False
        self.reasoning_start = 0  # the reasoning's place in the text, between its tags
        self.reasoning_end: int | None = 0  # None while it is open
        self._cursor = _TextScanner()
        self._events: list[Event] = []
        self._text_ranges: list[tuple[int, int]] = []
        self._undecided: int | None = None  # the start of what may be a tag or a call, or text
        self._blanks = ""  # held back, and dropped if a tag or a call follows
        self._parsing = self._read(reasoning, tools)

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._events, self._text_ranges = [], []
        self._cursor.text += text
        self._cursor.ended = is_last
        next(self._parsing, None)
        return self._events

    def text_ranges(self, text: str, is_last: bool) -> list[tuple[int, int]]:
        """As `feed`, but says only where the answer's own text is. Stop strings apply there."""
        self.feed(text, is_last)
        return self._text_ranges

    @property
    def settled(self) -> int:
        """The position in the text before which all is decided to be content, or not to be."""
        return self._cursor.at if self._undecided is None else self._undecided

    def _read(self, reasoning: str | None, tools: ToolChoice | None) -> _Parsing[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning == "started")
        if tools is None:
            yield from self._cursor.rest(self._send_verbatim)
        elif tools.format.is_bare:
            yield from self._read_bare_calls(tools)
        else:
            yield from self._read_tagged_calls(tools)
        if not self.calls:
            self._send(TextDelta(self._blanks))
        yield from self._cursor.rest(lambda _: None)  # what a model adds after enforced calls

    def _read_reasoning(self, is_started: bool) -> _Parsing[None]:
        cursor = self._cursor
        self._undecided = 0
        yield from cursor.skip("\n")
        has_tag = yield from cursor.take(THINK)
        self._undecided = None
        if not (has_tag or is_started):
            cursor.at = 0
            return
        self.reasoning_start, self.reasoning_end = cursor.at if has_tag else 0, None
        yield from cursor.skip("\n")
        if (yield from cursor.until(END_THINK, self._send_reasoning)):
            self.reasoning_end = cursor.at - len(END_THINK)
        self._blanks = ""
        yield from cursor.skip("\n")

    def _read_tagged_calls(self, tools: ToolChoice) -> _Parsing[None]:
        cursor, format = self._cursor, tools.format
        while (yield from cursor.until(format.opener, self._send_content)):
            if tools.is_certain:
                yield from cursor.take(format.start.removeprefix(format.opener))
                yield from self._stream_calls(tools)
                return
            start = cursor.at
            self._undecided = start - len(format.opener)
            calls = yield from self._hold_calls(tools)
            yield from cursor.skip(_BLANKS)
            if calls and (
                (yield from cursor.take(format.closer)) or not (yield from cursor.peek())
            ):
                self._send_calls(calls, tools)
                self._undecided = None
                yield from cursor.skip(_BLANKS)
            else:
                cursor.at, self._undecided = start, None
                self._send_content(format.opener)

    def _read_bare_calls(self, tools: ToolChoice) -> _Parsing[None]:
        cursor = self._cursor
        start = self._undecided = cursor.at
        yield from cursor.skip(_BLANKS)
        yield from cursor.take(tools.format.opener)
        if tools.is_certain and (yield from cursor.peek()) == "{":
            self._undecided = None
            yield from self._stream_calls(tools)
            return
        while (yield from cursor.peek()) == "{" and (calls := (yield from self._hold_calls(tools))):
            self._send_calls(calls, tools)
            self._undecided = None
            yield from cursor.skip(_BLANKS + ";,")
            start = self._undecided = cursor.at
        cursor.at, self._undecided = start, None
        yield from cursor.rest(self._send_content)

    def _stream_calls(self, tools: ToolChoice) -> _Parsing[None]:
        """Streams tool calls that a grammar has held to the exact format."""
        cursor, format = self._cursor, tools.format
        while (yield from cursor.take(format.before_name)):
            name: list[str] = []
            if not (yield from cursor.until(format.before_arguments, name.append)):
                return
            self._start_call("".join(name))
            self.is_within_call = True
            self.is_within_call = not (yield from cursor.brackets(self._send_arguments))
            if not (yield from cursor.take(format.after_arguments + format.between)):
                return

    def _hold_calls(self, tools: ToolChoice) -> _Parsing[list[tuple[str, str]]]:
        """The names and arguments of the calls that start here; none if any is garbled."""
        cursor = self._cursor
        yield from cursor.skip(_BLANKS)
        name, parts = None, list[str]()
        if (yield from cursor.peek()) not in "{[":
            start = cursor.at
            while cursor.at < start + _LONGEST_HEAD and (yield from cursor.peek()) not in ("{", ""):
                cursor.at += 1
            head = _MISTRAL_HEAD.fullmatch(cursor.text, start, cursor.at)
            if not head or (yield from cursor.peek()) != "{":
                return []
            name = head[1]
        if not (yield from cursor.brackets(parts.append)):
            return []
        try:
            value = json.loads("".join(parts))
            given = {"name": name, "arguments": value} if name else value
            return [_call(item, tools) for item in (given if isinstance(given, list) else [given])]
        except (ValueError, RecursionError):
            return []

    def _send_calls(self, calls: list[tuple[str, str]], tools: ToolChoice) -> None:
        for name, arguments in calls:
            if not (tools.is_single and self.calls):
                self._start_call(name)
                self._send_arguments(arguments)

    def _start_call(self, name: str) -> None:
        self._events.append(CallStart(self.calls, uuid.uuid4().hex[:_CALL_ID_LENGTH], name))
        self.calls += 1

    def _send_arguments(self, text: str) -> None:
        self._send(ArgumentsDelta(self.calls - 1, text))

    def _send_reasoning(self, text: str) -> None:
        self._send(ReasoningDelta(self._before_blanks(text)))

    def _send_content(self, text: str) -> None:
        self._note_text(text)
        self._send(TextDelta(self._before_blanks(text)))

    def _send_verbatim(self, text: str) -> None:
        self._note_text(text)
        self._send(TextDelta(text))

    def _note_text(self, text: str) -> None:
        """Records the range of the content that the cursor has just passed."""
        self._text_ranges.append((self._cursor.at - len(text), self._cursor.at))

    def _send(self, delta: ReasoningDelta | TextDelta | ArgumentsDelta) -> None:
        if delta.text:
            self._events.append(delta)

    def _before_blanks(self, text: str) -> str:
        text = self._blanks + text
        kept = text.rstrip(_BLANKS)
        self._blanks = text[len(kept) :]
        return kept


def _call(item: Any, tools: ToolChoice) -> tuple[str, str]:
    names = [function.name for function in tools.functions]
    if not isinstance(item, dict) or item.get("name") not in names:
        raise ValueError("no such tool")
    arguments = item.get("arguments", item.get("parameters", {} if len(item) == 1 else None))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # fails for a lone surrogate
    return item["name"], text
