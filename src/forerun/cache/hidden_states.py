"""The target's hidden states, kept for a drafter that has yet to read them."""

from collections import abc

from forerun.backends.backend import Backend, Index, Rows, index_of
from forerun.cache.manager import CacheManager
from forerun.core.sequence import Sequence


class HiddenStateStore:
    """A group of the cache with `parts` vectors for each token, so a prefix hit has them too."""

    def __init__(
        self, backend: Backend, cache: CacheManager, blocks: int, parts: int, width: int
    ) -> None:
        self._group = cache.add_group(blocks)
        rows = backend.new_rows(blocks * cache.block_size, parts * width)
        self._slots = rows.reshape(-1, parts, width)

    @staticmethod
    def block_bytes(block_size: int, parts: int, width: int) -> int:
        return block_size * parts * width * 4

    def write(self, sequence: Sequence, start: int, parts: abc.Sequence[Rows]) -> None:
        slots = self._slots_of(sequence, start, len(parts[0]))
        for part, rows in enumerate(parts):
            self._slots[slots, part] = rows

    def read(self, sequence: Sequence, start: int, count: int) -> Rows:
        """The states of so many tokens, [count, parts, width], which may be a view."""
        return self._slots[self._slots_of(sequence, start, count)]

    def _slots_of(self, sequence: Sequence, start: int, count: int) -> Index:
        [table], size = self._group.tables(sequence), self._group.block_size
        return index_of(
            [table[at // size] * size + at % size for at in range(start, start + count)]
        )
