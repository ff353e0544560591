"""Parses an answer, as it arrives, into events: reasoning, text and tool calls.

The parser is a generator that pauses wherever it cannot yet decide, so the result is the same
however the text is cut.
"""

import re
from dataclasses import replace
from itertools import groupby

from forerun.chat.events import CallStart, Event, Finish, ReasoningDelta, TextDelta
from forerun.chat.text_cursor import BLANKS, Parsing, TextCursor, ignore
from forerun.chat.tools.call_reader import CallReader
from forerun.chat.tools.tool_choice import ToolChoice
from forerun.sampling.reasoning import THINK_TAGS, ReasoningFormat

_BODY = "<|message|>"  # ends a message's header
_HEADER_STARTS = ("to=", "<|channel|>", _BODY)
_RECIPIENT = re.compile(r"to=([^<]*?)(?:\s+(?:json|code))?\s*(?:<|$)")


class OutputParser:
    """The streaming reasoning and tool-call parser of one answer.

    `reasoning` is None, "optional", or "started" if the prompt has opened the tag.
    """

    def __init__(
        self,
        reasoning: str | None,
        tools: ToolChoice | None,
        format: ReasoningFormat = THINK_TAGS,
    ) -> None:
        # Where the text holds reasoning, without the tags. The end is None while it is open.
        self.reasoning_ranges: list[tuple[int, int | None]] = []
        self._format = format
        self._cursor = TextCursor()
        self._events: list[Event] = []
        self._calls = CallReader(self._cursor, tools, self._events.append) if tools else None
        self._text_ranges: list[tuple[int, int]] = []
        self._blanks: list[str] = []  # held back, and dropped if a tag or a call follows
        self._parsing = self._read(reasoning, tools)

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._events.clear()
        self._text_ranges = []
        self._cursor.extend(text, is_last)
        next(self._parsing, None)
        return _merged(self._events)

    def text_ranges(self, text: str, is_last: bool) -> list[tuple[int, int]]:
        """As `feed`, but says only where the answer's own text is. Stop strings apply there."""
        self.feed(text, is_last)
        return self._text_ranges

    @property
    def settled(self) -> int:
        """The position in the text before which all is decided to be content, or not to be."""
        return self._cursor.settled

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and the arguments of each are valid JSON."""
        return bool(self._calls and self._calls.count and self._calls.are_whole)

    def _read(self, reasoning: str | None, tools: ToolChoice | None) -> Parsing[None]:
        cursor, format, closers = self._cursor, self._format, tuple[str, ...]()
        if format.has_channels:
            yield from self._read_messages(reasoning == "started")
            return
        has_reasoned = reasoning and (yield from self._read_reasoning(reasoning == "started"))
        tags = format.answer_tags
        if has_reasoned and tags and (yield from cursor.take_loosely(tags[0])):
            closers = tags[1:]
        if tools and self._calls:
            yield from self._read_calls_and_text(tools, self._calls, closers)
        else:
            while (yield from cursor.past(closers, self._send_verbatim)):
                pass

    def _read_reasoning(self, is_started: bool) -> Parsing[bool]:
        cursor = self._cursor
        has_tag = yield from cursor.attempt(self._take_opener())
        if has_tag or is_started:
            yield from self._read_thought()
            yield from cursor.skip("\n")
        return has_tag or is_started

    def _take_opener(self) -> Parsing[bool]:
        yield from self._cursor.skip("\n")
        return (yield from self._cursor.take(self._format.opener.rstrip()))

    def _read_thought(self) -> Parsing[None]:
        cursor, closer, start = self._cursor, self._format.closer, self._cursor.at
        self.reasoning_ranges.append((start, None))
        yield from cursor.skip("\n")
        if (yield from cursor.past((closer,), self._send_reasoning)):
            self.reasoning_ranges[-1] = start, cursor.at - len(closer)
        self._blanks = []

    def _read_calls_and_text(
        self, tools: ToolChoice, calls: CallReader, closers: tuple[str, ...]
    ) -> Parsing[None]:
        cursor = self._cursor
        if tools.is_required:
            yield from calls.read()
            yield from cursor.rest(ignore)  # what a model adds after enforced calls
            return
        openers = calls.openers
        if tools.format.is_bare or tools.answer:  # then only a whole answer can be calls
            openers = ()
            if (yield from calls.read()):
                yield from cursor.skip(BLANKS + ";,")
        while not (tools.needs_grammar and calls.count) and (
            tag := (yield from cursor.until((*openers, *closers), self._send_content))
        ):
            if tag in openers and (yield from calls.read()):
                yield from cursor.skip()
                continue
            cursor.at += len(tag)
            if tag in openers:
                self._send_content(tag)
        if not calls.count:
            self._events.append(TextDelta("".join(self._blanks)))
        yield from cursor.rest(ignore)

    def _read_messages(self, is_started: bool) -> Parsing[None]:
        """Reads a reply in which each message has a header that says whom it is for."""
        cursor, format = self._cursor, self._format
        header = format.opener if is_started else (yield from self._read_header())
        while True:
            recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
            if recipient and self._calls and (yield from self._calls.read_message(recipient)):
                send = ignore if self._calls.are_whole else self._send_verbatim
                yield from cursor.past((format.closer,), send)
            elif re.search(rf"{re.escape(format.opener.removesuffix(_BODY))}\b", f" {header}"):
                if self.reasoning_ranges:
                    self._send_reasoning("\n")
                yield from self._read_thought()
            else:
                yield from cursor.past((format.closer,), self._send_verbatim)
            yield from cursor.take_loosely(format.next_message, may_be_cut=True)
            if not (yield from cursor.peek()):
                return
            header = yield from self._read_header()

    def _read_header(self) -> Parsing[str]:
        """The header that starts here. A message that the prompt has begun has none."""
        parts: list[str] = []
        for start in _HEADER_STARTS:
            if (yield from self._cursor.look(self._cursor.take_loosely(start))):
                yield from self._cursor.past((_BODY,), parts.append)
                break
        return "".join(parts)

    def _send_reasoning(self, text: str) -> None:
        self._events.append(ReasoningDelta(self._before_blanks(text)))

    def _send_content(self, text: str) -> None:
        self._note_text(text)
        self._events.append(TextDelta(self._before_blanks(text)))

    def _send_verbatim(self, text: str) -> None:
        self._note_text(text)
        self._events.append(TextDelta(text))

    def _note_text(self, text: str) -> None:
        """Records the range of the content that the cursor has just passed."""
        self._text_ranges.append((self._cursor.at - len(text), self._cursor.at))

    def _before_blanks(self, text: str) -> str:
        kept = text.rstrip(BLANKS)
        held = "".join(self._blanks) if kept else ""
        if kept:
            self._blanks = []
        self._blanks.append(text[len(kept) :])
        return held + kept


def _merged(events: list[Event]) -> list[Event]:
    """The events with each run of deltas as one, and none that is empty."""
    merged: list[Event] = []
    filled = (event for event in events if getattr(event, "text", True))
    for _, group in groupby(filled, type):
        first, *rest = group
        if isinstance(first, CallStart | Finish):
            merged += [first, *rest]
        else:
            texts = (getattr(event, "text", "") for event in rest)
            merged.append(replace(first, text=first.text + "".join(texts)))
    return merged
