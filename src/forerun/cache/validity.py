"""A drafter's KV, which may lag behind the target's, and the count of its valid slots."""

from collections import abc

from forerun.backends.backend import BlockTables, KvCache
from forerun.cache.block_pool import BlockPool
from forerun.cache.groups import CacheGroup
from forerun.core.sequence import Sequence

# For each block, how many of its leading slots are valid.
ValidSlots = list[int]


class LaggingGroup(CacheGroup):
    """A group whose blocks are held and cached like any others, but filled only when the drafter
    chooses to run. So a prefix hit may bring KV for some of its tokens, or for none.

    KV is exact if it was computed from all the tokens before it, and approximate if a draft model
    left some of them out. Exact KV also counts as approximate.
    """

    lags = True

    def __init__(self, blocks: int, block_size: int, storage: KvCache, pools: int) -> None:
        """Makes a group over storage that has so many pools, unwindowed, of so many blocks."""
        pool = BlockPool(blocks, self._invalidate)
        super().__init__(pool, block_size, storage=storage, storage_pools=range(pools))
        self._exact: ValidSlots = [0] * blocks
        self._approximate: ValidSlots = [0] * blocks

    def tables(self, sequence: Sequence) -> BlockTables:
        return [*super().tables(sequence)] * len(self._storage_pools)

    def first_invalid(self, sequence: Sequence, start: int = 0, exact: bool = True) -> int:
        """The first index without valid KV, from `start` on, which begins a block."""
        held, size = self._allocations[sequence], self.block_size
        table, valid = held.tables[0], self._exact if exact else self._approximate
        # A full block stays full while the sequence holds it, so a cursor passes each once.
        at = held.cursors.get((start, exact), start // size)
        while at < len(table) and valid[table[at]] == size:
            at += 1
        held.cursors[start, exact] = at
        return at * size + (valid[table[at]] if at < len(table) else 0)

    def mark(self, sequence: Sequence, start: int, end: int, exact: bool = True) -> None:
        """Records that indices [start, end) are valid, as are those before them in their block."""
        table, size = self.tables(sequence)[0], self.block_size
        for at in range(start // size, -(-end // size)):
            block, count = table[at], min(size, end - at * size)
            self._approximate[block] = max(self._approximate[block], count)
            if exact:
                self._exact[block] = max(self._exact[block], count)
            else:  # a drafter whose states lag further than its KV writes over valid slots
                self._exact[block] = min(self._exact[block], max(0, start - at * size))

    def is_exact(self, block: int) -> bool:
        """Whether all of a block's slots hold exact KV."""
        return self._exact[block] == self.block_size

    def mark_exact(self, block: int) -> None:
        self._exact[block] = self._approximate[block] = self.block_size

    def keep_path(
        self, sequence: Sequence, start: int, rows: abc.Sequence[int], exact: bool = True
    ) -> None:
        """Keeps the drafter's own KV for accepted tokens, which lies at start + rows[i]."""
        self.move_path(sequence, start, rows)
        self.mark(sequence, start, start + len(rows), exact)

    def invalidate_cached(self) -> None:
        """Marks all cached blocks as invalid, so later prompts are prefilled again.

        No sequence may be running.
        """
        for block in self.pool.cached.values():
            self._invalidate(block)

    def _invalidate(self, block: int) -> None:
        self._exact[block] = self._approximate[block] = 0
