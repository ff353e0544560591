"""The one owner of every block table."""

from collections import abc
from itertools import groupby

from forerun.backends.backend import BlockTables, KvCache
from forerun.backends.cache_spec import CacheSpec
from forerun.cache.block_pool import BlockPool
from forerun.cache.groups import CacheGroup
from forerun.cache.prefix import extend_hashes
from forerun.cache.validity import LaggingGroup
from forerun.core.sequence import Sequence
from forerun.errors import OptionError


class CacheManager:
    """Allocates, shares and frees the blocks of all groups together, and moves accepted KV.

    The target's groups draw on one pool of `pages` blocks. A drafter's blocks have another size,
    so each of its groups has a pool of its own, out of the same budget (engine/memory.py).
    """

    def __init__(
        self, spec: CacheSpec, storage: KvCache, pages: int, block_size: int, caches_prefixes: bool
    ) -> None:
        self.block_size = block_size
        # The budget, in blocks of a sequence that keeps all its KV.
        self.blocks = pages // len(spec.table_windows)
        self._table_count = len(spec.table_windows)
        self.caches_prefixes = caches_prefixes
        self._running: set[Sequence] = set()
        self._target_groups: list[CacheGroup] = []
        pool, first = BlockPool(pages), 0
        for window, alike in groupby(spec.table_windows):
            table_ids = range(first, first := first + len(list(alike)))
            self._target_groups.append(CacheGroup(pool, block_size, window, table_ids, storage))
        self.groups = self._target_groups.copy()

    def add_group(self, blocks: int) -> CacheGroup:
        """A group that is written whenever the target computes a token, as its hidden states are.
        Adding one empties the cache, whose prefixes lack it."""
        self.reset()
        self.groups.append(CacheGroup(BlockPool(blocks), self.block_size))
        return self.groups[-1]

    def add_lagging_group(self, blocks: int, storage: KvCache) -> LaggingGroup:
        """A group for a drafter's KV."""
        self.reset()
        self.groups.append(group := LaggingGroup(blocks, self.block_size, storage))
        return group

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(1 - group.pool.available / group.pool.count for group in self.groups)

    def target_tables(self, sequence: Sequence) -> BlockTables:
        """The block tables for a span of the target, in the order of its `CacheSpec`."""
        return [table for group in self._target_groups for table in group.tables(sequence)]

    def match_prefix(self, sequence: Sequence) -> int:
        """How many leading tokens are cached in every group that cannot lag. The last token never
        counts, since a hit has no logits."""
        if not (self.caches_prefixes and sequence.reads_cache):
            return 0
        reusable = len(sequence.tokens) - 1
        extend_hashes(sequence, reusable, self.block_size)
        hit, needed = reusable // self.block_size, [g for g in self.groups if not g.lags]
        # A window that is cached at one length may not be at a shorter one, so this goes round.
        agreeing = turn = 0
        while agreeing < len(needed):
            own = needed[turn % len(needed)].longest_hit(sequence.block_hashes, hit)
            hit, agreeing, turn = own, agreeing + 1 if own == hit else 1, turn + 1
        return hit * self.block_size

    def allocate(self, sequence: Sequence) -> bool:
        """Gives a sequence the blocks that it needs to go on, or else nothing more than it has.
        One that holds none yet starts from its cached prefix, which sets its `computed`."""
        is_new = sequence not in self._running
        if is_new:
            sequence.computed = self.match_prefix(sequence)
            self._running.add(sequence)
            for group in self.groups:
                group.start(sequence, sequence.computed // self.block_size)
        lacking: dict[BlockPool, int] = {}
        for group in self.groups:
            if blocks := group.shortfall(sequence):
                lacking[group.pool] = lacking.get(group.pool, 0) + blocks
        if not lacking:
            return True
        if any(blocks > pool.available for pool, blocks in lacking.items()):
            if is_new:
                self.release(sequence)
            return False
        for group in self.groups:
            group.grow(sequence, group.least_room(sequence))
        return True

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Lends spare blocks until `commit`, towards room for the indices before `end`. Returns
        the end that there is room for."""
        for group in self.groups:
            end = min(end, group.grow(sequence, end))
        return end

    def reserve_draft(self, sequence: Sequence, rows: int) -> int:
        """Lends room for up to so many draft rows, and says for how many. Drafts take only spare
        blocks, so they never cause a preemption."""
        known = len(sequence.tokens)
        return self.reserve(sequence, known + rows) - known

    def commit(self, sequence: Sequence, end: int, path: abc.Sequence[int] = (0,)) -> None:
        """Keeps what a pass has computed: the tokens before `end`, and then the accepted drafts.

        `path` holds the rows of the accepted path within its draft, from the root's, which is 0
        and lies at index end - 1.
        """
        for group in self._target_groups:
            group.move_path(sequence, end - 1, path)
        sequence.computed = end + len(path) - 1
        if self.caches_prefixes:
            extend_hashes(sequence, sequence.computed, self.block_size)
        for group in self.groups:
            if self.caches_prefixes:
                group.cache_blocks(sequence)
            group.trim(sequence)

    def release(self, sequence: Sequence) -> None:
        """Takes back a sequence's blocks, if it has any. Those that are cached stay so."""
        if sequence in self._running:
            self._running.remove(sequence)
            for group in self.groups:
                group.release(sequence)

    def reset(self) -> None:
        """Forgets every sequence and the prefix cache, whatever state they were in."""
        self._running.clear()
        for group in self.groups:
            group.reset()

    def scratch_tables(self, tokens: int) -> BlockTables:
        """Tables with room for so many tokens, for passes that belong to no sequence. It resets
        the cache, and they are good until the next `allocate`."""
        blocks = -(-tokens // self.block_size)
        if blocks > self.blocks:
            raise OptionError(f"The KV cache cannot keep all of {tokens:,} tokens; use fewer.")
        self.reset()
        starts = range(0, blocks * self._table_count, blocks)
        return [range(start, start + blocks) for start in starts]

    def forget_drafter_kv(self) -> None:
        """Keeps the target's cached prefixes, but has the drafters prefill every prompt again."""
        for group in self.groups:
            if isinstance(group, LaggingGroup):
                group.invalidate_cached()
