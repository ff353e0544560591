"""The part of a sequence that a draft model reads.

Reading a long prompt can take a draft model longer than it then saves. So it may leave out the
middle. Instructions and a text's main points tend to stand at either end, and prompt lookup still
sees all of it.
"""

from dataclasses import dataclass, replace

from forerun.backends.backend import Span
from forerun.cache.validity import Cursor, ValidSlots
from forerun.core.sequence import Sequence


@dataclass(frozen=True)
class TruncatedContext:
    """A sequence without its tokens [gap_start, gap_end), which are whole blocks. Indices are
    the sequence's own, except in the spans that `cut` returns."""

    sequence: Sequence
    whole: Cursor  # in KV that was computed from all the tokens before it
    head: Cursor  # in the same, and KV that was computed across a gap
    tail: Cursor  # likewise, from the gap's end
    gap_start: int = 0
    gap_end: int = 0

    @classmethod
    def without_gap(
        cls, sequence: Sequence, whole: ValidSlots, rough: ValidSlots
    ) -> "TruncatedContext":
        head = Cursor(rough, sequence)
        return cls(sequence, Cursor(whole, sequence), head, head)

    @property
    def skipped(self) -> int:
        return self.gap_end - self.gap_start

    def backlog(self, end: int) -> int:
        """The unread tokens before `end`, which lies past the gap."""
        first = self._first_unread()
        return max(0, end - first - (self.skipped if first < self.gap_start else 0))

    def unread(self, end: int) -> range:
        """The first run of those tokens."""
        first = self._first_unread()
        return range(min(first, end), self.gap_start if first < self.gap_start else end)

    def shortened(self, end: int, most_tokens: int) -> "TruncatedContext":
        """With a gap that leaves about this many tokens before `end`, half on each side of it.
        What has been read at the start is kept too."""
        size = self.whole.valid_slots.block_size
        gap_start = max(1, most_tokens // 2 // size, self.whole.position() // size) * size
        gap_end = (end - most_tokens // 2) // size * size
        if gap_end <= max(gap_start, self.gap_end):
            return self
        tail = Cursor(self.head.valid_slots, self.sequence, gap_end)
        return replace(self, tail=tail, gap_start=gap_start, gap_end=gap_end)

    def cut(self, span: Span) -> Span:
        """The span as the draft model runs it. It must lie on one side of the gap."""
        if not self._follows_gap(span.start):
            return span
        table, size = self.sequence.block_table, self.whole.valid_slots.block_size
        kept = table[: self.gap_start // size] + table[self.gap_end // size :]
        parents = [parent - self.skipped for parent in span.parents]
        return Span(span.tokens, span.start - self.skipped, kept, parents, self.skipped)

    def mark(self, start: int, end: int) -> None:
        """Tokens [start, end) have been read."""
        self.head.valid_slots.mark(self.sequence.block_table, start, end)
        if not self._follows_gap(start):
            self.whole.valid_slots.mark(self.sequence.block_table, start, end)

    def _follows_gap(self, index: int) -> bool:
        return index >= self.gap_end > 0

    def _first_unread(self) -> int:
        if not self.skipped:
            return self.whole.position()
        first = self.head.position()
        return first if first < self.gap_start else self.tail.position()
