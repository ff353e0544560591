"""The states of convolutions and recurrences: each sequence's slot, and snapshots for others."""

from collections import abc
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from forerun.backends.backend import KvCache, StateSlots
from forerun.backends.cache_spec import NO_BLOCK
from forerun.cache.block_pool import BlockPool
from forerun.cache.groups import Presence
from forerun.cache.prefix import extend_hashes
from forerun.core.sequence import Sequence

# The committed slot, and the one that a pass saves into.
SLOTS_A_SEQUENCE = 2
# Those that an exchange usually leaves, beside the periodic ones.
SNAPSHOTS_A_TURN = 4


class SnapshotRule(NamedTuple):
    """The block borders at which states are kept for later prompts."""

    interval: int  # in blocks, between the periodic ones
    turn_ends: abc.Set[int] = frozenset()  # the tokens that end a message

    def prompt_borders(self, sequence: Sequence, start: int, block_size: int) -> set[int]:
        """Where later prompts are likely to part from this one, in blocks: within its last tokens,
        which open the answer and which templates rewrite, and on either side of its last message.
        Nothing before index `start` is looked at."""
        last, tokens = sequence.prompt_length - 1, sequence.tokens
        ends = (at + 1 for at in range(last, start - 1, -1) if tokens[at] in self.turn_ends)
        return {at // block_size for at in (last, last - block_size, *islice(ends, 2))}


class Advance(NamedTuple):
    """One sequence's part of a pass: its tokens [start, end), or a root and so many draft rows."""

    sequence: Sequence
    start: int
    end: int
    draft_rows: int = 0


@dataclass(slots=True)
class _Position:
    """Where one running sequence's states stand."""

    slot: int  # NO_BLOCK before its first token
    length: int  # the tokens that the states have seen, or passed over
    borders: set[int]  # in blocks: its lasting snapshots, beside the periodic ones
    rolling: bytes | None = None  # the key of a snapshot that only lasts until its next one
    is_exact: bool = True  # no token was passed over
    # For the pass in progress: slots by the length that each is saved at, and the root's log row.
    lent: dict[int, int] = field(default_factory=dict)
    log: int = NO_BLOCK


class StateGroup:
    """Slots that each hold all the states of a model after some token.

    A state cannot be taken back to an earlier token, so a prefix hit needs a snapshot: a slot in
    the prefix cache under the hash of the block after which it was saved. Each sequence leaves
    those of `SnapshotRule`, and one that rolls along at its last border.

    At most `seats` sequences run, so each can always have its slots. Snapshots take what is left.
    """

    def __init__(
        self, slots: int, block_size: int, storage: KvCache, rule: SnapshotRule | None, lags: bool
    ) -> None:
        """Makes a pool of so many slots. Without a rule there are no snapshots. If the states are a
        drafter's they lag, and a prefix hit can do without them."""
        self.lags = lags
        self.pool = BlockPool(slots)
        self.seats = slots // SLOTS_A_SEQUENCE
        self.block_size = block_size
        self._storage = storage
        self._rule = rule
        self._positions: dict[Sequence, _Position] = {}

    def committed(self, sequence: Sequence) -> StateSlots:
        """The committed states, for a span of drafts alone, of which nothing is kept."""
        return StateSlots(self._positions[sequence].slot)

    def length(self, sequence: Sequence) -> int:
        """The index of the token that follows the committed states."""
        return self._positions[sequence].length

    def rolling(self, sequence: Sequence) -> bytes | None:
        """The hash of the snapshot that the sequence's next one will replace."""
        return self._positions[sequence].rolling

    def keys(self, block_hash: bytes) -> list[abc.Hashable]:
        return [block_hash]

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self.pool.cached

    def needed_for(self, hit: int) -> range:
        """The index of the block whose snapshot a sequence needs, to go on after so many."""
        return range(max(0, hit - 1), hit)

    def blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        return min(hit, 1)

    def longest_hit(self, hashes: list[bytes], limit: int, has: Presence | None = None) -> int:
        """The most leading blocks, up to the limit, after which there is a snapshot."""
        has = has or self.is_cached
        return next((at for at in range(limit, 0, -1) if has(hashes[at - 1])), 0)

    def start(self, sequence: Sequence, hit: int, junction: int) -> None:
        """Starts from the snapshot after `hit` blocks. The KV matched for `junction` blocks: two
        prompts have parted there, so a third may."""
        slot = self.pool.share(sequence.block_hashes[hit - 1]) if hit else NO_BLOCK
        length, borders = hit * self.block_size, {junction}
        if self._rule:
            borders |= self._rule.prompt_borders(sequence, length, self.block_size)
        self._positions[sequence] = _Position(slot, length, borders)

    def lend(self, advances: abc.Sequence[Advance]) -> list[StateSlots]:
        """Slots and log rows for each span of one pass, until its `commit`.

        A span with drafts saves nothing, and logs its root too. Replaying in place then moves
        fewer bytes than saving the root's states and reading them again.
        """
        # Every sequence has its own slot before any snapshot gets one.
        own_slots = [self.pool.take() for _ in advances]
        lent, log = [], 0
        for (sequence, start, end, draft_rows), own in zip(advances, own_slots, strict=True):
            position = self._positions[sequence]
            position.is_exact &= start == position.length
            inner = [at for at in self._snapshots_due(sequence, start, end) if at < end]
            del inner[: max(0, len(inner) - self.pool.available)]
            position.lent = {at: self.pool.take() for at in inner} | {end: own}
            if draft_rows:
                position.log, saves, log = log, [], log + 1 + draft_rows
            else:
                position.log = NO_BLOCK
                saves = [(at - start, slot) for at, slot in position.lent.items()]
            lent.append(StateSlots(position.slot, saves, position.log))
        return lent

    def commit(self, sequence: Sequence, path: abc.Sequence[int] = (0,)) -> None:
        """Moves on to the states that the pass has saved, or along these rows of its draft."""
        position = self._positions[sequence]
        lent, position.lent = position.lent, {}
        if position.log != NO_BLOCK:
            self.pool.free(*lent.values())  # it was only held so that the replay finds one
            self._replay(sequence, [position.log + row for row in path])
            return
        for length, slot in lent.items():
            self._move(position, length, slot)
            if self._snapshots_due(sequence, length - 1, length):
                self._cache_snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        if position := self._positions.pop(sequence, None):
            for slot in (position.slot, *position.lent.values()):
                if slot != NO_BLOCK:
                    self.pool.free(slot)

    def reset(self) -> None:
        self._positions.clear()
        self.pool.reset()

    def _replay(self, sequence: Sequence, log_rows: list[int]) -> None:
        """Applies the accepted rows to the states, from the log.

        It stops at each snapshot, and goes on from there into another slot.
        """
        position, pool = self._positions[sequence], self.pool
        start, end = position.length, position.length + len(log_rows)
        due = self._snapshots_due(sequence, start, end)
        for stop in sorted({*due, end}):
            slot = position.slot if pool.is_private(position.slot) else pool.take()
            rows = log_rows[position.length - start : stop - start]
            self._storage.replay(position.slot, slot, rows)
            self._move(position, stop, slot)
            if stop in due and (stop == end or pool.available):
                self._cache_snapshot(sequence)

    def _move(self, position: _Position, length: int, slot: int) -> None:
        if position.slot not in (slot, NO_BLOCK):
            self.pool.free(position.slot)
        position.length, position.slot = length, slot

    def _snapshots_due(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The lengths in (start, end] that should have a snapshot, and have none."""
        position, size = self._positions[sequence], self.block_size
        borders = range(start // size + 1, end // size + 1)
        if not (borders and self._rule and position.is_exact):
            return []
        extend_hashes(sequence, end, size)
        wanted = (at for at in borders if at == borders[-1] or self._lasts(position, at))
        return [at * size for at in wanted if sequence.block_hashes[at - 1] not in self.pool.cached]

    def _lasts(self, position: _Position, border: int) -> bool:
        assert self._rule
        return border in position.borders or border % self._rule.interval == 0

    def _cache_snapshot(self, sequence: Sequence) -> None:
        """Offers the committed slot to the prefix cache."""
        position, hashes = self._positions[sequence], sequence.block_hashes
        border = position.length // self.block_size
        if position.rolling:
            self.pool.forget(position.rolling)
        position.rolling = None if self._lasts(position, border) else hashes[border - 1]
        self.pool.cache_block(position.slot, hashes[border - 1])
        # The next turn needs the prompt's snapshots, however long this answer takes.
        for earlier in sorted(position.borders):
            if 0 < earlier < border:
                self.pool.touch(hashes[earlier - 1])
