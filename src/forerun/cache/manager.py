"""The one owner of every block table and state slot."""

import sys
from collections import Counter, abc
from functools import partial
from itertools import groupby
from typing import cast

from forerun.backends.backend import BlockTables, KvCache, StateSlots
from forerun.backends.cache_spec import CacheSize, CacheSpec
from forerun.backends.cache_views import LocalKvCache, View
from forerun.cache.block_pool import BlockPool
from forerun.cache.disk.folder import PrefixFolder
from forerun.cache.disk.stored_groups import (
    AnyStoredGroup,
    StoredGroup,
    StoredLaggingGroup,
    StoredSnapshots,
)
from forerun.cache.disk.tier import DiskIdentity, DiskTier
from forerun.cache.groups import CacheGroup
from forerun.cache.prefix import extend_hashes
from forerun.cache.scratch import ScratchSequence
from forerun.cache.states import Advance, SnapshotRule, StateGroup
from forerun.cache.validity import LaggingGroup
from forerun.core.sequence import Sequence

_EVERY_BORDER = SnapshotRule(interval=1)
# Requests that arrive during a load wait no longer than this to be seen.
_IDLE_WAIT_SECONDS = 0.01


class CacheManager:
    """Allocates, shares and frees the blocks and slots of all groups together, and keeps what a
    pass computed for the accepted tokens.

    The target's groups draw on the pools of its `CacheSpec`. A drafter's blocks have another size,
    so each of its groups has a pool of its own, out of the same budget (engine/memory.py).
    """

    def __init__(
        self,
        spec: CacheSpec,
        storage: KvCache,
        size: CacheSize,
        block_size: int,
        caches_prefixes: bool,
        snapshots: SnapshotRule = _EVERY_BORDER,
    ) -> None:
        self.block_size = block_size
        # The budget, in blocks of a sequence: a table's share of the pool in which that is largest.
        tables = Counter(pool for pool, _ in spec.tables)
        self.blocks = max(size.pages[pool] // count for pool, count in tables.items())
        self.caches_prefixes = caches_prefixes
        self._spec, self._storage, self._size = spec, storage, size
        self._snapshots = snapshots
        self._running: set[Sequence] = set()
        self.disk: DiskTier | None = None
        self._stored: list[AnyStoredGroup] = []

        self._target_groups: list[CacheGroup] = []
        pools, first = list(map(BlockPool, size.pages)), 0
        for (pool, window), alike in groupby(spec.tables):
            table_ids = range(first, first := first + len(list(alike)))
            group = CacheGroup(pools[pool], block_size, window, table_ids, storage, [pool])
            self._target_groups.append(group)
            self._stored.append(StoredGroup(group, partial(_pages, storage, spec, table_ids)))
        self.groups = self._target_groups.copy()

        self.state_groups: list[StateGroup] = []
        self._target_states: StateGroup | None = None
        if spec.states:
            slots, interval = size.state_slots, snapshots.interval
            self._target_states = self._add_states(slots, storage, interval, lags=False)
        self._lagging_states: dict[StateGroup, LaggingGroup] = {}  # with the same drafter's KV

    def add_group(
        self, blocks: int, views: abc.Callable[[int], list[View]] | None = None
    ) -> CacheGroup:
        """Adds a group that is written whenever the target computes a token, as hidden states are.
        `views` gives all the memory that goes with a block id, without which no hit is on disk.

        Adding one empties the cache, whose prefixes lack it.
        """
        self.reset()
        self.groups.append(group := CacheGroup(BlockPool(blocks), self.block_size))
        if views:
            self._stored.append(StoredGroup(group, lambda ids: views(*ids), is_drafters=True))
        return group

    def add_lagging_group(self, blocks: int, storage: KvCache, pools: int = 1) -> LaggingGroup:
        """Adds a group for a drafter's KV, and empties the cache."""
        self.reset()
        self.groups.append(group := LaggingGroup(blocks, self.block_size, storage, pools))
        self._stored.append(
            StoredLaggingGroup(group, lambda ids: pages_of(storage, pools, *ids), is_drafters=True)
        )
        return group

    def add_lagging_states(
        self, slots: int, storage: KvCache, snapshot_interval: int, kv: LaggingGroup
    ) -> StateGroup:
        """A group for the states that go with a drafter's KV. They advance when the drafter runs,
        so its passes call `lend` and `commit`."""
        self.reset()
        group = self._add_states(slots, storage, snapshot_interval, lags=True)
        self._lagging_states[group] = kv
        return group

    def keep_on_disk(self, folder: PrefixFolder, identity: DiskIdentity) -> None:
        """Puts a tier behind the prefix cache, for the groups that have been added so far."""
        self.disk = DiskTier(folder, self._stored, identity)

    @property
    def seats(self) -> int:
        """The most sequences that may hold an allocation at once, for want of state slots."""
        return min((group.seats for group in self.state_groups), default=sys.maxsize)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        shares = [1 - group.pool.available / group.pool.count for group in self.groups]
        return max(*shares, *(len(self._running) / group.seats for group in self.state_groups), 0.0)

    def target_tables(self, sequence: Sequence) -> BlockTables:
        """The block tables for a span of the target, in the order of its `CacheSpec`."""
        return [table for group in self._target_groups for table in group.tables(sequence)]

    def target_states(self, sequence: Sequence) -> StateSlots | None:
        """The target's committed states, for a span that only reads them. None if it keeps none."""
        return self._target_states.committed(sequence) if self._target_states else None

    def match_prefix(self, sequence: Sequence) -> int:
        """How many leading tokens are cached, in memory or on disk, in every group that cannot
        lag. The last token never counts, since a hit has no logits."""
        return self._common_hit(sequence, self._target_states, self.disk) * self.block_size

    def load_prefix(self, sequence: Sequence) -> bool:
        """Starts to read what only the disk has of the prefix of a sequence that has a seat to go
        to. Returns whether the sequence is ready for `allocate`, or else `awaits_disk`."""
        disk, states = self.disk, self._target_states
        while disk and not disk.holds_up(sequence):
            in_memory = self._common_hit(sequence, states)
            hit = self._common_hit(sequence, states, disk)
            # A load holds a state slot, so the last seat is its own.
            if disk.is_loading and (hit > in_memory or len(self._running) + 1 >= self.seats):
                disk.hold_up(sequence)
            elif hit == in_memory or not disk.load(sequence, in_memory, hit):
                break
        return not self.awaits_disk(sequence)

    def awaits_disk(self, sequence: Sequence) -> bool:
        return self.disk is not None and self.disk.holds_up(sequence)

    def collect_loads(self, is_idle: bool) -> None:
        """Takes in what has been read from disk. With nothing else to do, it waits a moment."""
        if self.disk:
            self.disk.collect(_IDLE_WAIT_SECONDS * is_idle)

    def allocate(self, sequence: Sequence) -> bool:
        """Gives a sequence the blocks that it needs to go on, or else nothing more than it has.
        One that holds none yet starts from its prefix in memory, which sets its `computed`."""
        is_new = sequence not in self._running
        if is_new:
            sequence.computed = self._common_hit(sequence, self._target_states) * self.block_size
            self._running.add(sequence)
            for group in self.groups:
                group.start(sequence, sequence.computed // self.block_size)
        lacking: dict[BlockPool, int] = {}
        for group in self.groups:
            if blocks := group.shortfall(sequence):
                lacking[group.pool] = lacking.get(group.pool, 0) + blocks
        if any(blocks > pool.available for pool, blocks in lacking.items()):
            if is_new:
                self._free(sequence)
            return False
        if is_new:
            self._start_states(sequence)
            if self.disk:
                self.disk.start(sequence, self.block_size)
        if lacking:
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

    def most_draft_rows(self, roots: int) -> int:
        """The most draft rows in one pass over so many trees.

        Recurrent states set the limit, since they are replayed from a log of its rows.
        """
        return self._size.log_rows - roots if self._target_states else sys.maxsize

    def lend_states(self, advances: abc.Sequence[Advance]) -> list[StateSlots]:
        """`Span.states` for each span of the target's next pass, good until its `commit`."""
        if self._target_states:
            return self._target_states.lend(advances)
        return [StateSlots()] * len(advances)

    def commit(self, sequence: Sequence, end: int, path: abc.Sequence[int] = (0,)) -> None:
        """Keeps what a pass has computed: the tokens before `end`, and then the accepted drafts.

        `path` holds the rows of the accepted path within its draft, from the root's, which is 0
        and lies at index end - 1.
        """
        for group in self._target_groups:
            group.move_path(sequence, end - 1, path)
        if self._target_states:
            self._target_states.commit(sequence, path)
        sequence.computed = end + len(path) - 1
        if self.caches_prefixes:
            extend_hashes(sequence, sequence.computed, self.block_size)
        for group in self.groups:
            if self.caches_prefixes:
                group.cache_blocks(sequence)
            group.trim(sequence)
        if self.disk:
            self.disk.save(sequence)

    def release(self, sequence: Sequence) -> None:
        """Takes back a sequence's blocks, if it has any. Those that are cached stay so."""
        if self.disk:
            self.disk.release(sequence)
        if sequence in self._running:
            self._free(sequence)

    def reset(self) -> None:
        """Forgets every sequence and the prefix cache in memory, whatever state they were in."""
        if self.disk:
            self.disk.reset()
        self._running.clear()
        for group in self._all_groups:
            group.reset()

    def scratch(self, tokens: int) -> ScratchSequence:
        """Resets the cache, and lends room for so many tokens until the next `allocate`."""
        self.reset()
        return ScratchSequence(self._spec, self._storage, self._size, self.block_size, tokens)

    def forget_drafter_kv(self) -> None:
        """Keeps the target's cached prefixes, but has the drafters prefill every prompt again."""
        for group in self.groups:
            if isinstance(group, LaggingGroup):
                group.invalidate_cached()

    @property
    def _all_groups(self) -> list[CacheGroup | StateGroup]:
        return [*self.groups, *self.state_groups]

    def _free(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        for group in self._all_groups:
            group.release(sequence)

    def _add_states(self, slots: int, storage: KvCache, interval: int, lags: bool) -> StateGroup:
        rule = self._snapshots._replace(interval=interval) if self.caches_prefixes else None
        self.state_groups.append(group := StateGroup(slots, self.block_size, storage, rule, lags))
        local = cast(LocalKvCache, storage)
        self._stored.append(StoredSnapshots(group, lambda ids: local.slot(*ids), is_drafters=lags))
        return group

    def _common_hit(
        self, sequence: Sequence, states: StateGroup | None, disk: DiskTier | None = None
    ) -> int:
        """The most leading blocks for which these states and all KV that cannot lag are cached."""
        if not (self.caches_prefixes and sequence.reads_cache):
            return 0
        reusable = len(sequence.tokens) - 1
        extend_hashes(sequence, reusable, self.block_size)
        hit = reusable // self.block_size
        needed: list[CacheGroup | StateGroup] = [group for group in self.groups if not group.lags]
        needed += [states] if states else []
        # What is cached at one length may not be at a shorter one, so this goes round.
        agreeing = turn = 0
        while agreeing < len(needed):
            group = needed[turn % len(needed)]
            has = partial(disk.has, sequence, group) if disk else None
            own = group.longest_hit(sequence.block_hashes, hit, has)
            hit, agreeing, turn = own, agreeing + 1 if own == hit else 1, turn + 1
        return hit

    def _start_states(self, sequence: Sequence) -> None:
        hit = sequence.computed // self.block_size
        if self._target_states:
            junction = self._common_hit(sequence, None, self.disk)
            self._target_states.start(sequence, hit, junction)
        for states, kv in self._lagging_states.items():
            valid = kv.first_invalid(sequence) // self.block_size
            states.start(sequence, states.longest_hit(sequence.block_hashes, valid), junction=valid)


def pages_of(storage: KvCache, pools: int, block: int) -> list[View]:
    """The KV that one block id names in a drafter's storage."""
    return [cast(LocalKvCache, storage).page(pool, block) for pool in range(pools)]


def _pages(
    storage: KvCache, spec: CacheSpec, table_ids: range, blocks: abc.Sequence[int]
) -> list[View]:
    """A block in each of these tables, less any padding, which holds whatever was there before."""
    layers = Counter(place.table for place in spec.places.values())
    return [
        cast(LocalKvCache, storage).page(spec.tables[table].pool, block)[: layers[table]]
        for table, block in zip(table_ids, blocks, strict=True)
    ]
