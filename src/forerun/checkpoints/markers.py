"""Markers: the tokens that give a prompt its structure, which a user's text must not produce."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby

from tokenizers import AddedToken

TextRange = tuple[int, int]  # start and end, in characters

_BRACKETED = re.compile(r"[<\[◁].*\w.*[>\]▷]|<\|.+\|>|\uff5c\w+\uff5c")
# Some vocabularies hold these whole, only because web pages are full of them.
_HTML = re.compile(
    r"<!DOCTYPE>|</?(a|b|i|u|s|p|em|br|hr|h[1-6]|t[dhr]|[ou]l|li|img|div|span|su[bp]|code|strong"
    r"|html|body|table|thead|tbody|tfoot|caption|blockquote)/?>"
)


def is_marker(token: AddedToken) -> bool:
    """Whether an added token is special, or looks like a tag.

    Files often leave a tag such as <tool_call> unflagged, so that decoding shows it.
    """
    text = token.content.strip()
    looks_like_one = _BRACKETED.fullmatch(text) and not _HTML.fullmatch(text)
    return bool(text and (token.special or looks_like_one))


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of the strings. It is a trie, so their number costs no time."""

    def branches(rests: list[str]) -> str:
        if len(rests) == 1:
            return re.escape(rests[0])
        options = [
            re.escape(first) + branches([rest[1:] for rest in group]) if first else ""
            for first, group in groupby(rests, lambda rest: rest[:1])
        ]
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    ordered = sorted(set(strings), reverse=True)  # a string after those that extend it
    return re.compile(branches(ordered) if ordered else "(?!)")


def cut_markers(text: str, markers: re.Pattern[str]) -> list[str]:
    """The text in parts, cut after the first character of every marker in it."""
    parts, at = [], 0
    while match := markers.search(text, at):
        parts.append(text[at : match.start() + 1])
        at = match.start() + 1
    return [*parts, text[at:]]


def without_blanks(text: str, start: int, end: int) -> TextRange:
    """A token's range, less the blanks that it swallows on either side."""
    found = text[start:end]
    return end - len(found.lstrip()), start + len(found.rstrip())


class TextRanges:
    """A set of positions in a text, kept as sorted ranges that do not overlap."""

    def __init__(self, ranges: Iterable[Sequence[int]] = ()) -> None:
        self.ranges: list[TextRange] = []
        for start, end in sorted(map(tuple, ranges)):
            if self.ranges and start < self.ranges[-1][1]:
                self.ranges[-1] = self.ranges[-1][0], max(end, self.ranges[-1][1])
            elif start < end:
                self.ranges.append((start, end))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def overlaps(self, start: int, end: int) -> bool:
        at = self._first_past(start)
        return at < len(self.ranges) and self.ranges[at][0] < end

    def within(self, start: int, end: int) -> "TextRanges":
        """The same positions, counted in text[start:end]."""
        near = self.ranges[self._first_past(start) : self._first_past(end) + 1]
        return TextRanges((max(a, start) - start, min(b, end) - start) for a, b in near)

    def _first_past(self, position: int) -> int:
        return bisect_right(self.ranges, position, key=lambda found: found[1])
