"""Cache groups: layers that keep the same tokens, with each running sequence's blocks for them."""

from collections import abc
from dataclasses import dataclass, field
from itertools import product

from forerun.backends.backend import BlockTables, KvCache
from forerun.backends.cache_spec import NO_BLOCK
from forerun.cache.block_pool import BlockPool
from forerun.core.sequence import Sequence

# A windowed group always has room to prefill this many tokens beyond the committed ones, which
# runs a CPU near its full rate. Longer chunks take blocks only if there are spare ones.
LEAST_CHUNK = 64

# Whether the block with this hash can be had.
Presence = abc.Callable[[bytes], bool]


def blocks_held(window: int, tokens: int, block_size: int) -> int:
    """The most blocks that one table must hold at once, for a sequence of so many tokens."""
    whole = -(-tokens // block_size)
    # A window need not start where a block does.
    return min(whole, -(-(window + LEAST_CHUNK) // block_size) + 1) if window else whole


@dataclass(slots=True)
class _Allocation:
    """One sequence's blocks in one group. All its tables are equally long."""

    tables: list[list[int]]
    num_freed: int  # leading entries that are NO_BLOCK
    num_cached: int  # leading entries that came from the prefix cache, or were offered to it
    cursors: dict[object, int] = field(default_factory=dict)  # for a lagging group


class CacheGroup:
    """Storage whose tokens are all needed for equally long: for ever, or within a window.

    Its users call `tables`. All else is for `CacheManager`, which keeps the groups in step.
    """

    # Whether its contents may fall behind the committed tokens, and be computed later. If not, a
    # prefix hit needs its blocks.
    lags = False

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        window: int = 0,
        table_ids: range = range(1),
        storage: KvCache | None = None,
        storage_pools: abc.Sequence[int] = (),
    ) -> None:
        """Makes a group over `pool`.

        `table_ids` tell apart the tables that draw on the pool. `storage` is given where draft rows
        are written to it, so that an accepted path has to be moved. The block ids name pages in
        each of its `storage_pools`.
        """
        self.pool = pool
        self.block_size = block_size
        self.window = window
        self._table_ids = table_ids
        self._storage = storage
        self._storage_pools = storage_pools
        self._allocations: dict[Sequence, _Allocation] = {}

    def tables(self, sequence: Sequence) -> BlockTables:
        """The running sequence's block tables, which are not to be changed or kept."""
        return self._allocations[sequence].tables

    def keys(self, block_hash: bytes) -> list[abc.Hashable]:
        """What the pool caches a block's contents under, for each table."""
        return [(block_hash, table_id) for table_id in self._table_ids]

    def is_cached(self, block_hash: bytes) -> bool:
        return all((block_hash, table_id) in self.pool.cached for table_id in self._table_ids)

    def needed_for(self, hit: int) -> range:
        """The indices of the blocks that a sequence needs, to go on after so many."""
        return range(self._first_needed(hit * self.block_size), hit)

    def blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        """The blocks that a sequence holds once it is admitted on this hit."""
        computed = hit * self.block_size
        end = -(-self._least_room(sequence, computed) // self.block_size)
        return (end - self._first_needed(computed)) * len(self._table_ids)

    def longest_hit(self, hashes: list[bytes], limit: int, has: Presence | None = None) -> int:
        """The most leading blocks, up to the limit, after which all that is needed is cached."""
        has = has or self.is_cached
        if not self.window:
            return next((at for at in range(limit) if not has(hashes[at])), limit)
        end = limit
        for at in reversed(range(limit)):
            if not has(hashes[at]):
                end = at
            elif at <= self._first_needed(end * self.block_size):
                return end
        return 0

    def start(self, sequence: Sequence, hit: int) -> None:
        """Gives the sequence tables that share what is cached of its first `hit` blocks."""
        if self.lags:
            hit = self.longest_hit(sequence.block_hashes, hit)
        first = self._first_needed(hit * self.block_size)
        hashes = sequence.block_hashes[first:hit]
        tables = [
            [NO_BLOCK] * first + [self.pool.share((own, table_id)) for own in hashes]
            for table_id in self._table_ids
        ]
        self._allocations[sequence] = _Allocation(tables, first, hit)

    def least_room(self, sequence: Sequence) -> int:
        """The tokens that a running sequence's tables must reach. A window's blocks are taken
        chunk by chunk, and others all at once, so that no prefill runs out halfway."""
        return self._least_room(sequence, sequence.computed)

    def shortfall(self, sequence: Sequence) -> int:
        """The blocks that the sequence lacks for `least_room`."""
        tables = self._allocations[sequence].tables
        lacking = -(-self.least_room(sequence) // self.block_size) - len(tables[0])
        return max(0, lacking) * len(tables)

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Takes available blocks towards room for so many tokens. Returns the room reached."""
        tables, pool, size = self._allocations[sequence].tables, self.pool, self.block_size
        while len(tables[0]) * size < tokens and pool.available >= len(tables):
            for table in tables:
                table.append(pool.take())
        return len(tables[0]) * size

    def move_path(self, sequence: Sequence, start: int, rows: abc.Sequence[int]) -> None:
        """Moves the KV at each index start + rows[i] to start + i: a path becomes a chain."""
        if self._storage and rows and rows[-1] != len(rows) - 1:  # rows ascend from 0
            for pool, table in product(self._storage_pools, self._allocations[sequence].tables):
                self._storage.gather(pool, table, [start + row for row in rows], start)

    def cache_blocks(self, sequence: Sequence) -> None:
        """Offers the full blocks of computed tokens to the prefix cache."""
        held = self._allocations[sequence]
        while held.num_cached < sequence.computed // self.block_size:
            own = sequence.block_hashes[held.num_cached]
            for table_id, table in zip(self._table_ids, held.tables, strict=True):
                self.pool.cache_block(table[held.num_cached], (own, table_id))
            held.num_cached += 1

    def trim(self, sequence: Sequence) -> None:
        """Frees the blocks behind the window, and those that were borrowed for the step."""
        held = self._allocations[sequence]
        while held.num_freed < self._first_needed(sequence.computed):
            for table in held.tables:
                self.pool.free(table[held.num_freed])
                table[held.num_freed] = NO_BLOCK
            held.num_freed += 1
        self._shrink(held, -(-self.least_room(sequence) // self.block_size))

    def release(self, sequence: Sequence) -> None:
        held = self._allocations.pop(sequence)
        self._shrink(held, held.num_freed)

    def reset(self) -> None:
        self._allocations.clear()
        self.pool.reset()

    def _shrink(self, held: _Allocation, blocks: int) -> None:
        """Frees the end of each table, down to so many blocks.

        Later blocks go first, so they are evicted before the prefix that they depend on.
        """
        while len(held.tables[0]) > blocks:
            for table in held.tables:
                self.pool.free(table.pop())

    def _first_needed(self, computed: int) -> int:
        """The first block that the token after so many attends to."""
        return max(0, computed - self.window + 1) // self.block_size if self.window else 0

    def _least_room(self, sequence: Sequence, computed: int) -> int:
        known = len(sequence.tokens)
        return min(known, max(computed, self.window) + LEAST_CHUNK) if self.window else known
