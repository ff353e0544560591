"""How much of each KV block a drafter has filled."""

from collections.abc import Sequence


class Ledger:
    """A drafter shares the target's block ids but may lag, so a cached block can hold the
    target's KV and none of the drafter's. The block pool clears a block's entry on reuse."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self._filled = [0] * blocks  # leading slots that are valid
        self.block_size = block_size

    def clear(self, block: int) -> None:
        self._filled[block] = 0

    def valid_length(self, block_table: Sequence[int]) -> int:
        for index, block in enumerate(block_table):
            if self._filled[block] < self.block_size:
                return index * self.block_size + self._filled[block]
        return len(block_table) * self.block_size

    def mark(self, block_table: Sequence[int], start: int, end: int) -> None:
        """Indices [start, end) are now valid, as all before them are."""
        size = self.block_size
        for index in range(start // size, -(-end // size)):
            block = block_table[index]
            self._filled[block] = max(self._filled[block], min(size, end - index * size))
