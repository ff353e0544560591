"""The part of a sequence that a draft model reads.

Reading a long prompt can take a draft model longer than it then saves. So it may leave out the
middle. Instructions and a text's main points tend to stand at either end, and prompt lookup still
sees all of it.
"""

from dataclasses import dataclass, replace

from forerun.backends.backend import Span
from forerun.speculation.context import Context
from forerun.speculation.ledger import Ledger


@dataclass(frozen=True)
class Excerpt:
    """A sequence without its tokens [gap_start, gap_end), which are whole blocks. Indices are
    the sequence's own, except in the spans that `cut` returns."""

    context: Context
    whole: Ledger  # KV that was computed from all the tokens before it
    rough: Ledger  # the same, and KV that was computed across a gap
    gap_start: int = 0
    gap_end: int = 0

    @property
    def skipped(self) -> int:
        return self.gap_end - self.gap_start

    @property
    def block_table(self) -> list[int]:
        table, size = self.context.block_table, self.whole.block_size
        return table[: self.gap_start // size] + table[self.gap_end // size :]

    def backlog(self, end: int) -> int:
        """The unread tokens before `end`, which lies past the gap."""
        return max(0, end - self.skipped - self._read_count())

    def unread(self, end: int) -> range:
        """The first run of those tokens."""
        count = self._read_count()
        if count < self.gap_start:
            return range(count, self.gap_start)
        return range(min(end, count + self.skipped), end)

    def shortened(self, end: int, most_tokens: int) -> "Excerpt":
        """With a gap that leaves about this many tokens before `end`, half on each side of it.
        What has been read at the start is kept too."""
        size = self.whole.block_size
        read = self.whole.valid_length(self.context.block_table)
        gap_start = max(1, most_tokens // 2 // size, read // size) * size
        gap_end = (end - most_tokens // 2) // size * size
        if gap_end <= max(gap_start, self.gap_end):
            return self
        return replace(self, gap_start=gap_start, gap_end=gap_end)

    def cut(self, span: Span) -> Span:
        """The span as the draft model runs it. It must lie on one side of the gap."""
        if not self._follows_gap(span.start):
            return span
        parents = [parent - self.skipped for parent in span.parents]
        return Span(span.tokens, span.start - self.skipped, self.block_table, parents, self.skipped)

    def mark(self, start: int, end: int) -> None:
        """Tokens [start, end) have been read."""
        self.rough.mark(self.context.block_table, start, end)
        if not self._follows_gap(start):
            self.whole.mark(self.context.block_table, start, end)

    def _follows_gap(self, index: int) -> bool:
        return index >= self.gap_end > 0

    def _read_count(self) -> int:
        return (self.rough if self.skipped else self.whole).valid_length(self.block_table)
