"""Reads an answer as it arrives, into reasoning, content and tool calls.

The reader is a generator that pauses wherever it cannot yet decide, so the result is the same
however the text is cut.
"""

import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import pydantic_core

from forerun.sampling.structured import END_THINK, THINK
from forerun.server.tools.tool_choice import ToolChoice

_T = TypeVar("_T")
_Reading: TypeAlias = Generator[None, None, _T]  # yields to wait for more text

_BLANKS = " \t\r\n"
# All that JSON can hold outside its strings.
_JSON_CHARACTERS = frozenset(_BLANKS + '{}[],:"0123456789+-.eEtruefalsenull')
_LONGEST_HEAD = 256
# Between a bare name and its arguments.
_MISTRAL_HEAD = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")


@dataclass
class CallPart:
    index: int
    name: str | None  # in a call's first part only
    arguments: str = ""


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class _TextScanner:
    """A place in a text that is still growing."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self) -> _Reading[str]:
        """The next character; none at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str) -> _Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def take(self, word: str) -> _Reading[bool]:
        """Passes the word if it comes next."""
        while not self.text.startswith(word, self.at):
            if self.ended or not word.startswith(self.text[self.at : self.at + len(word)]):
                return False
            yield
        self.at += len(word)
        return True

    def until(self, tag: str, send: Callable[[str], None]) -> _Reading[bool]:
        """Sends the text before the tag, and passes the tag. False if the text ends first."""
        while (found := self.text.find(tag, self.at)) < 0 and not self.ended:
            unsure = range(max(self.at, len(self.text) - len(tag) + 1), len(self.text))
            starts = (start for start in unsure if tag.startswith(self.text[start:]))
            self.send_to(next(starts, len(self.text)), send)
            yield
        self.send_to(len(self.text) if found < 0 else found, send)
        return (yield from self.take(tag))

    def rest(self, send: Callable[[str], None]) -> _Reading[None]:
        while (yield from self.peek()):
            self.send_to(len(self.text), send)

    def brackets(self, send: Callable[[str], None]) -> _Reading[bool]:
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
    """`reasoning` is None, "optional", or "started" if the prompt has opened the tag."""

    def __init__(self, reasoning: str | None, tools: ToolChoice | None) -> None:
        self.calls = 0
        self.is_within_call = False
        self._cursor = _TextScanner()
        self._delta = Delta()
        self._blanks = ""  # held back, and dropped if a tag or a call follows
        self._reading = self._read(reasoning, tools)

    def feed(self, text: str, is_last: bool) -> Delta:
        self._cursor.text += text
        self._cursor.ended = is_last
        next(self._reading, None)
        delta, self._delta = self._delta, Delta()
        return delta

    def _read(self, reasoning: str | None, tools: ToolChoice | None) -> _Reading[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning == "started")
        if tools is None:
            yield from self._cursor.rest(self._send_verbatim)
        elif tools.format.is_bare:
            yield from self._read_bare_calls(tools)
        else:
            yield from self._read_tagged_calls(tools)
        self._delta.content += "" if self.calls else self._blanks

    def _read_reasoning(self, is_started: bool) -> _Reading[None]:
        cursor = self._cursor
        yield from cursor.skip("\n")
        if not (yield from cursor.take(THINK)) and not is_started:
            cursor.at = 0
            return
        yield from cursor.skip("\n")
        yield from cursor.until(END_THINK, self._send_reasoning)
        self._blanks = ""
        yield from cursor.skip("\n")

    def _read_tagged_calls(self, tools: ToolChoice) -> _Reading[None]:
        cursor, format = self._cursor, tools.format
        while (yield from cursor.until(format.opener, self._send_content)):
            if tools.is_certain:
                yield from cursor.take(format.start.removeprefix(format.opener))
                yield from self._stream_calls(tools)
                return
            start = cursor.at
            calls = yield from self._hold_calls(tools)
            yield from cursor.skip(_BLANKS)
            if calls and (
                (yield from cursor.take(format.closer)) or not (yield from cursor.peek())
            ):
                self._send_calls(calls, tools)
                yield from cursor.skip(_BLANKS)
            else:
                self._send_content(format.opener)
                cursor.at = start

    def _read_bare_calls(self, tools: ToolChoice) -> _Reading[None]:
        cursor = self._cursor
        start = cursor.at
        yield from cursor.skip(_BLANKS)
        yield from cursor.take(tools.format.opener)
        if tools.is_certain and (yield from cursor.peek()) == "{":
            yield from self._stream_calls(tools)
            return
        while (yield from cursor.peek()) == "{" and (calls := (yield from self._hold_calls(tools))):
            self._send_calls(calls, tools)
            yield from cursor.skip(_BLANKS + ";,")
            start = cursor.at
        cursor.at = start
        yield from cursor.rest(self._send_content)

    def _stream_calls(self, tools: ToolChoice) -> _Reading[None]:
        """A grammar has seen to it that the rest is calls, written exactly as the format says."""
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

    def _hold_calls(self, tools: ToolChoice) -> _Reading[list[tuple[str, str]]]:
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
            value = pydantic_core.from_json("".join(parts), allow_inf_nan=False)
            given = {"name": name, "arguments": value} if name else value
            return [_call(item, tools) for item in (given if isinstance(given, list) else [given])]
        except ValueError:
            return []

    def _send_calls(self, calls: list[tuple[str, str]], tools: ToolChoice) -> None:
        for name, arguments in calls:
            if not (tools.is_single and self.calls):
                self._start_call(name)
                self._send_arguments(arguments)

    def _start_call(self, name: str) -> None:
        self._delta.calls.append(CallPart(self.calls, name))
        self.calls += 1

    def _send_arguments(self, text: str) -> None:
        if not self._delta.calls:
            self._delta.calls.append(CallPart(self.calls - 1, None))
        self._delta.calls[-1].arguments += text

    def _send_reasoning(self, text: str) -> None:
        self._delta.reasoning += self._before_blanks(text)

    def _send_content(self, text: str) -> None:
        self._delta.content += self._before_blanks(text)

    def _send_verbatim(self, text: str) -> None:
        self._delta.content += text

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
        arguments = pydantic_core.from_json(arguments, allow_inf_nan=False)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return item["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)
