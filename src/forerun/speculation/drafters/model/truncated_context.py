"""The part of a sequence that a draft model attends to.

Prefilling a long prompt can take a draft model longer than it then saves. So it may leave out the
middle. Instructions and a text's main points tend to stand at either end, and prompt lookup still
sees all of it.
"""

from dataclasses import dataclass, replace

from forerun.backends.backend import Span
from forerun.cache.validity import LaggingGroup
from forerun.core.sequence import Sequence


@dataclass(frozen=True)
class TruncatedContext:
    """A sequence without its tokens [gap_start, gap_end), which are whole blocks. Indices are
    the sequence's own, except in the spans that `cut` returns."""

    sequence: Sequence
    kv: LaggingGroup
    gap_start: int = 0
    gap_end: int = 0

    @property
    def skipped(self) -> int:
        return self.gap_end - self.gap_start

    def backlog(self, end: int) -> int:
        """How many tokens before `end`, which lies past the gap, have no KV yet."""
        first = self._first_invalid()
        return max(0, end - first - (self.skipped if first < self.gap_start else 0))

    def uncomputed(self, end: int) -> range:
        """The first run of the tokens that `backlog` counts."""
        first = self._first_invalid()
        return range(min(first, end), self.gap_start if first < self.gap_start else end)

    def shortened(self, end: int, most_tokens: int) -> "TruncatedContext":
        """With a gap that leaves about this many tokens before `end`, half on each side of it.
        What has been computed at the start is kept too."""
        size, gap_start = self.kv.block_size, self._start_of_gap(most_tokens // 2)
        gap_end = (end - most_tokens // 2) // size * size
        if gap_end <= max(gap_start, self.gap_end):
            return self
        return replace(self, gap_start=gap_start, gap_end=gap_end)

    def cut(self, span: Span) -> Span:
        """The span as the draft model runs it. It must lie on one side of the gap."""
        if self.is_exact(span.start):
            return span
        before, after = self.gap_start // self.kv.block_size, self.gap_end // self.kv.block_size
        kept = [[*table[:before], *table[after:]] for table in span.block_tables]
        parents = [parent - self.skipped for parent in span.parents]
        return Span(span.tokens, span.start - self.skipped, kept, parents, self.skipped)

    def is_exact(self, index: int) -> bool:
        """Whether KV at this index is computed from all the tokens before it."""
        return not index >= self.gap_end > 0

    def _start_of_gap(self, tokens_before: int) -> int:
        size = self.kv.block_size
        return max(size, tokens_before, self.kv.first_invalid(self.sequence)) // size * size

    def _first_invalid(self) -> int:
        first = self.kv.first_invalid(self.sequence, exact=not self.skipped)
        if not self.skipped or first < self.gap_start:
            return first
        return self.kv.first_invalid(self.sequence, self.gap_end, exact=False)
