"""Finds stop strings in an answer as it grows. Positions count characters of the answer's text."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol


class AnswerScanner(Protocol):
    """Tells an answer's own text from its reasoning and its tool calls."""

    @property
    def settled(self) -> int:
        """The position before which no later range can start."""

    def text_ranges(self, text: str, is_last: bool) -> list[tuple[int, int]]:
        """Takes more text. Returns the ranges that are now known to be the answer's own."""


class StopScope(NamedTuple):
    """Keeps stop strings out of reasoning and tool calls."""

    scanner: Callable[[], AnswerScanner]
    # The tags that end those. A stop string that holds one asks to stop there, so it is exempt.
    closers: Sequence[str]


class StopMatch(NamedTuple):
    """A stop string that was found, with its range in the answer's text."""

    end: int  # first, so that the least match is the one that ends first
    start: int
    stop: str


class _Window:
    """The end of a text, as far as a stop string could start in it."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._kept = max(map(len, stops), default=1) - 1
        self._text = ""
        self._positions: list[int] = []  # of each character
        self._end = 0

    def add(self, text: str, start: int, is_hidden: bool = False) -> list[StopMatch]:
        """The matches that this text completes. Hidden text takes no room in the answer."""
        if not (text and self._stops):
            return []
        old = len(self._text) if start == self._end else 0  # no match spans a gap
        self._end = start if is_hidden else start + len(text)
        new = [start] * len(text) if is_hidden else range(start, self._end)
        text, positions = self._text[:old] + text, [*self._positions[:old], *new, self._end]
        cut = max(0, len(text) - self._kept)
        self._text, self._positions = text[cut:], positions[cut:-1]
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        return [
            StopMatch(positions[at + len(stop)], positions[at], stop)
            for at, stop in found
            if at >= 0
        ]

    def settled(self, length: int) -> int:
        """Where a stop string may have begun, if the answer is known up to `length`."""
        if length == self._end:
            for at, position in enumerate(self._positions):
                ending = self._text[at:]
                if any(stop.startswith(ending) for stop in self._stops):
                    return position
        return length


class StopStrings:
    """One choice's matcher. `hidden` are the special tokens' texts that the answer leaves out."""

    def __init__(self, stops: list[str], hidden: Collection[str], scope: StopScope | None) -> None:
        exempt = [*hidden, *scope.closers] if scope else [""]
        anywhere = [stop for stop in stops if any(tag in stop for tag in exempt)]
        scoped = [stop for stop in stops if stop not in anywhere]
        self._anywhere, self._scoped = _Window(anywhere), _Window(scoped)
        self._scanner = scope.scanner() if scope and scoped else None

    def find(self, text: str, start: int, hidden: str, is_last: bool) -> StopMatch | None:
        """The stop string that the newest token completes, if any.

        That token added text[start:], or was left out and reads `hidden`.
        """
        found = self._anywhere.add(hidden, start, is_hidden=True)
        found += self._anywhere.add(text[start:], start)
        if self._scanner:
            for begin, end in self._scanner.text_ranges(text[start:], is_last):
                found += self._scoped.add(text[begin:end], begin)
        return min(found, default=None)

    def settled(self, length: int) -> int:
        """How much of the answer no stop string can cut off any more."""
        known = self._scanner.settled if self._scanner else length
        return min(self._anywhere.settled(length), self._scoped.settled(known))
