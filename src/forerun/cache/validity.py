"""How much of each KV block a drafter has filled."""

from collections import abc

from forerun.core.sequence import Sequence


class ValidSlots:
    """A drafter shares the target's block ids but may lag, so a cached block can hold the
    target's KV and none of the drafter's. The block pool clears a block's entry on reuse."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self._filled = [0] * blocks  # leading slots that are valid
        self.block_size = block_size

    def clear(self, block: int) -> None:
        self._filled[block] = 0

    def filled(self, block: int) -> int:
        return self._filled[block]

    def mark(self, block_table: abc.Sequence[int], start: int, end: int) -> None:
        """Indices [start, end) are now valid, as all before them are."""
        size = self.block_size
        for index in range(start // size, -(-end // size)):
            block = block_table[index]
            self._filled[block] = max(self._filled[block], min(size, end - index * size))


class Cursor:
    """Follows a sequence's first invalid slot from `start` on, which begins a block. A full block
    stays full while the sequence holds it, so each is looked at once."""

    def __init__(self, valid_slots: ValidSlots, sequence: Sequence, start: int = 0) -> None:
        self.valid_slots = valid_slots
        self._sequence = sequence
        self._table = sequence.block_table
        self._first_block = self._block = start // valid_slots.block_size

    def position(self) -> int:
        table, size = self._sequence.block_table, self.valid_slots.block_size
        if table is not self._table:  # the sequence was preempted
            self._table, self._block = table, self._first_block
        while self._block < len(table):
            if (filled := self.valid_slots.filled(table[self._block])) < size:
                return self._block * size + filled
            self._block += 1
        return self._block * size
