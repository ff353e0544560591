"""The target's states, kept for a drafter that has yet to read them."""

from collections.abc import Sequence

from forerun.backends.backend import Backend, Index, Rows, index_of


class HiddenStateStore:
    """Paged by the KV's own block ids, so whatever the prefix cache holds has its states too."""

    def __init__(
        self, backend: Backend, blocks: int, block_size: int, parts: int, width: int
    ) -> None:
        self._slots = backend.new_rows(blocks * block_size, parts * width).reshape(-1, parts, width)
        self._block_size = block_size

    @staticmethod
    def block_bytes(block_size: int, parts: int, width: int) -> int:
        return block_size * parts * width * 4

    def write(self, block_table: Sequence[int], start: int, parts: Sequence[Rows]) -> None:
        slots = self._slots_of(block_table, start, len(parts[0]))
        for part, rows in enumerate(parts):
            self._slots[slots, part] = rows

    def read(self, block_table: Sequence[int], start: int, count: int) -> Rows:
        """[count, parts, width]"""
        return self._slots[self._slots_of(block_table, start, count)]

    def _slots_of(self, block_table: Sequence[int], start: int, count: int) -> Index:
        size = self._block_size
        slots = [block_table[at // size] * size + at % size for at in range(start, start + count)]
        return index_of(slots)
