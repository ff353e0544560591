"""A cursor in a text that is still growing, for parsers that are generators.

Each method pauses wherever it cannot yet decide, so a result is the same however the text is cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from forerun.checkpoints.markers import any_of

_T = TypeVar("_T")
Parsing: TypeAlias = Generator[None, None, _T]  # yields to wait for more text
Send: TypeAlias = Callable[[str], None]

BLANKS = " \t\r\n"
_LONGEST_WORD = 512
# The parts of a format's text between which models add or leave out blanks.
_PARTS = re.compile(r"<[^<>\s]*>?|[^<\s]+")


class TextCursor:
    """A position in a growing text. It keeps only the text that it can still come back to."""

    def __init__(self) -> None:
        self.at = 0  # counted from the start of the whole text
        self._text = ""
        self._dropped = 0  # the characters before `_text`
        self._has_ended = False
        self._marks: list[int] = []

    def extend(self, text: str, is_last: bool) -> None:
        self._text = self._text[self.settled - self._dropped :] + text
        self._dropped, self._has_ended = self.settled, is_last

    @property
    def settled(self) -> int:
        """The position before which the cursor will not go back."""
        return self._marks[0] if self._marks else self.at

    def mark(self) -> None:
        """Remembers the position, until `keep` or `rewind`. Marks nest."""
        self._marks.append(self.at)

    def keep(self) -> None:
        self._marks.pop()

    def rewind(self) -> None:
        self.at = self._marks.pop()

    def attempt(self, parsing: Parsing[_T]) -> Parsing[_T]:
        """Runs a parser, and goes back if its result is false."""
        self.mark()
        result = yield from parsing
        (self.keep if result else self.rewind)()
        return result

    def look(self, parsing: Parsing[_T]) -> Parsing[_T]:
        """Runs a parser, and goes back."""
        self.mark()
        result = yield from parsing
        self.rewind()
        return result

    def peek(self, count: int = 1) -> Parsing[str]:
        """The next characters; fewer at the end."""
        while len(found := self._ahead(count)) < count and not self._has_ended:
            yield
        return found

    def skip(self, characters: str = BLANKS) -> Parsing[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def take(self, word: str, may_be_cut: bool = False) -> Parsing[bool]:
        """Passes the word if it comes next. With `may_be_cut`, the text may end within it."""
        while (found := self._ahead(len(word))) != word:
            if not word.startswith(found) or (self._has_ended and not may_be_cut):
                return False
            if self._has_ended:
                break
            yield
        self.at += len(found)
        return True

    def take_loosely(self, text: str, may_be_cut: bool = False) -> Parsing[bool]:
        """As `take`, with any blanks or none before each tag and word, and none after the last."""
        self.mark()
        for part in _PARTS.findall(text):
            yield from self.skip()
            if not (yield from self.take(part, may_be_cut)):
                self.rewind()
                return False
        self.keep()
        return True

    def word(self, ends: str) -> Parsing[str]:
        """Passes the text before any of the characters `ends`, or as much as a word can be."""
        characters: list[str] = []
        while len(characters) < _LONGEST_WORD and (found := (yield from self.peek())) not in ends:
            characters.append(found)
            self.at += 1
        return "".join(characters)

    def until(self, tags: tuple[str, ...], send: Send) -> Parsing[str]:
        """Sends the text before the first tag, and returns that tag; none if the text ends first.

        The cursor stops in front of the tag. A tag may hold another only at its end.
        """
        whole, begun, longest = _patterns(tags)
        while not (found := whole.search(self._text, self.at - self._dropped)):
            near_end = max(self.at - self._dropped, len(self._text) - longest)
            unsure = None if self._has_ended else begun.search(self._text, near_end)
            self._send_to(unsure.start() if unsure else len(self._text), send)
            if self._has_ended:
                return ""
            yield
        self._send_to(found.start(), send)
        return found[0]

    def past(self, tags: tuple[str, ...], send: Send) -> Parsing[str]:
        """As `until`, and passes the tag."""
        tag = yield from self.until(tags, send)
        self.at += len(tag)
        return tag

    def rest(self, send: Send) -> Parsing[None]:
        yield from self.until((), send)

    def _ahead(self, count: int) -> str:
        start = self.at - self._dropped
        return self._text[start : start + count]

    def _send_to(self, end: int, send: Send) -> None:
        text = self._text[self.at - self._dropped : end]
        self.at += len(text)
        send(text)


def ignore(text: str) -> None:
    """A `Send` that drops the text."""


def parse_whole(text: str, parser: Callable[[TextCursor], Parsing[bool]]) -> bool:
    """Whether a parser succeeds on a finished text, and leaves only blanks."""
    cursor = TextCursor()
    cursor.extend(text, True)
    try:
        next(parser(cursor))
    except StopIteration as end:
        return bool(end.value) and not text[cursor.at :].strip(BLANKS)
    raise AssertionError("a parser waited at the end of the text")


@lru_cache(maxsize=256)
def _patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for a whole tag and for the start of one at the text's end, and the most length."""
    starts = any_of(tag[:length] for tag in tags for length in range(1, len(tag)))
    return any_of(tags), re.compile(rf"(?:{starts.pattern})\Z"), max(map(len, tags), default=0)
