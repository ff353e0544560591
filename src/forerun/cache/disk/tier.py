"""The prefix cache's second tier, behind the one in memory.

A block is queued for the disk as soon as it is cached. A waiting sequence whose prefix is longer on
disk has it read into the cache, and is then admitted on an ordinary hit.
"""

import hashlib
import time
from collections import Counter, abc
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from forerun.cache.block_pool import BlockPool
from forerun.cache.disk.folder import PrefixFolder, file_bytes
from forerun.cache.disk.page_in import page_in
from forerun.cache.disk.prefix_load import Piece, PrefixLoad
from forerun.cache.disk.stored_groups import AnyStoredGroup
from forerun.cache.disk.writer import BlockWriter
from forerun.cache.groups import CacheGroup
from forerun.cache.states import StateGroup
from forerun.core.sequence import Sequence
from forerun.utils.log import logger

# A step waits this long for a load that it has started, so that a short one costs no step.
_PATIENCE_SECONDS = 0.005
# A sequence loads again after a damaged file or an eviction, but not for ever.
_MOST_LOADS = 8
# Each block counts as used this much before the one that it follows, so tails are evicted first.
_NS_A_BLOCK = 1000


class DiskIdentity(NamedTuple):
    """All that the bits of a block depend on, beside its sequence's tokens and namespace."""

    model: str
    drafter: str = ""  # for its own groups alone
    drafter_works: abc.Callable[[], bool] = lambda: True  # one that has failed fills no blocks


@dataclass(frozen=True)
class DiskStats:
    """The counters of the prefix cache on disk."""

    queried_tokens: int = 0  # of prompts, which memory did not have
    hit_tokens: int = 0  # those of them that were read from disk
    used_bytes: int = 0  # by all who share the folder


@dataclass(slots=True)
class _Search:
    """What is known of a waiting sequence's files."""

    found: set[tuple[AnyStoredGroup, bytes]] = field(default_factory=set)
    unreadable: set[tuple[AnyStoredGroup, bytes]] = field(default_factory=set)
    loads: int = 0
    in_memory: int | None = None  # the blocks of its hit before the first load
    read_bytes: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class _Saved:
    """How far a running sequence's blocks have been queued."""

    last_use: int  # of its first block. One time serves all, however long the answer takes.
    ends: list[int]  # by group


class DiskTier:
    """Moves blocks between `CacheManager`'s groups and a folder. One load runs at a time, so
    sequences that share a prefix read it once."""

    def __init__(
        self, folder: PrefixFolder, groups: abc.Sequence[AnyStoredGroup], identity: DiskIdentity
    ) -> None:
        self._folder, self._identity = folder, identity
        self._model = hashlib.sha256(identity.model.encode()).digest()
        self._stored = {stored.group: stored for stored in groups}
        self._writer = BlockWriter(folder)
        for number, stored in enumerate(groups):
            stored.identify(self._model, f"{number} {identity.drafter * stored.is_drafters}")
            stored.pool.on_eviction = partial(self._writer.rescue, stored.pool)
        self._load: tuple[Sequence, PrefixLoad] | None = None
        self._held_up: set[Sequence] = set()  # by that load
        self._searches: dict[Sequence, _Search] = {}
        self._saved: dict[Sequence, _Saved] = {}
        self._queried_tokens = self._hit_tokens = 0
        self._is_in_use = False
        self._writer.submit(self._prepare)

    @property
    def is_loading(self) -> bool:
        return self._load is not None

    def stats(self) -> DiskStats:
        return DiskStats(self._queried_tokens, self._hit_tokens, self._folder.used_bytes)

    def has(self, sequence: Sequence, group: CacheGroup | StateGroup, block_hash: bytes) -> bool:
        """Whether a waiting sequence can have this block, from memory or from disk."""
        if group.is_cached(block_hash):
            return True
        if group not in self._stored:
            return False
        search, stored = self._search(sequence), self._stored[group]
        if (stored, block_hash) in search.unreadable:
            return False
        if (stored, block_hash) not in search.found:
            name = stored.name(block_hash)
            if not (self._writer.has(name) or self._folder.has(name)):
                return False
            search.found.add((stored, block_hash))
        return True

    def holds_up(self, sequence: Sequence) -> bool:
        return sequence in self._held_up

    def hold_up(self, sequence: Sequence) -> None:
        """Has a sequence wait for the load in progress."""
        self._held_up.add(sequence)

    def load(self, sequence: Sequence, in_memory: int, hit: int) -> bool:
        """Starts to read what a hit of so many blocks lacks, if the sequence will then fit."""
        search = self._search(sequence)
        if search.loads == _MOST_LOADS:
            return False
        pieces, needs = self._hold_cached(sequence, hit)
        if any(count > pool.available for pool, count in needs.items()):
            _free(pieces)
            return False
        for piece in pieces:
            if piece.is_wanted:
                keys = piece.stored.group.keys(piece.block_hash)
                piece.blocks = [piece.stored.pool.take() for _ in keys]
        search.loads += 1
        search.in_memory = in_memory if search.in_memory is None else search.in_memory
        self._load = sequence, PrefixLoad(self._folder, self._writer, pieces)
        self.hold_up(sequence)
        self._load[1].start()
        self.collect(_PATIENCE_SECONDS)
        return True

    def collect(self, seconds: float = 0.0) -> None:
        """Hands a load's blocks to the cache, if it is done within so long."""
        if not (self._load and self._load[1].wait(seconds)):
            return
        (sequence, load), self._load = self._load, None
        self._held_up.clear()
        search = self._search(sequence)
        search.seconds += load.ended - load.started
        for piece in load.pieces:
            if piece.is_read:
                piece.stored.publish(piece.block_hash, piece.blocks)
                search.read_bytes += file_bytes(piece.stored.payload_bytes)
            elif piece.is_wanted:
                search.unreadable.add((piece.stored, piece.block_hash))
        _free(load.pieces)

    def start(self, sequence: Sequence, block_size: int) -> None:
        """Takes note of a sequence that has been admitted."""
        search = self._search(sequence)
        del self._searches[sequence]
        self._saved[sequence] = _Saved(time.time_ns(), [0] * len(self._stored))
        read = 0 if search.in_memory is None else sequence.computed - search.in_memory * block_size
        read = max(0, read)
        if sequence.cached_tokens is None and sequence.leader is None:  # as the engine counts
            self._queried_tokens += sequence.prompt_length - sequence.computed + read
            self._hit_tokens += read
        if read:
            logger.info(
                "Read %d of a prompt's %d tokens from disk (%.1f MB in %.2f s).",
                *(read, len(sequence.tokens), search.read_bytes / 1e6, search.seconds),
            )

    def save(self, sequence: Sequence, has_ended: bool = False) -> None:
        """Queues a running sequence's blocks that have become final. Those that have a file
        already are only marked as used."""
        saved, is_queued = self._saved[sequence], False
        for number, stored in enumerate(self._stored.values()):
            indices, saved.ends[number] = stored.due(sequence, saved.ends[number], has_ended)
            if indices and (not stored.is_drafters or self._identity.drafter_works()):
                for at in indices:
                    last_use = saved.last_use - at * _NS_A_BLOCK
                    is_queued |= self._writer.add(stored, sequence.block_hashes[at], last_use)
        if is_queued:
            self._writer.wake()

    def release(self, sequence: Sequence) -> None:
        """Lets go of a sequence, before the groups do."""
        if sequence in self._saved:
            self.save(sequence, has_ended=True)
            del self._saved[sequence]
        if self._load and self._load[0] is sequence:
            self._load[1].cancel()
            self.collect()
        self._held_up.discard(sequence)
        self._searches.pop(sequence, None)

    def reset(self) -> None:
        """Forgets every sequence, before the groups are reset. The files stay."""
        if self._load:
            self._load[1].cancel()
        self._load = None
        for each in (self._held_up, self._searches, self._saved):
            each.clear()

    def flush(self) -> None:
        """Returns once all that is queued has been written."""
        self._writer.flush()

    def clear(self) -> bool:
        """Deletes this model's files, and returns whether that worked."""
        self._writer.discard()
        return self._writer.submit(partial(self._folder.delete_model, self._model)).result()

    def _prepare(self) -> None:
        """Uses the writer's time before the first request."""
        self._folder.trim()
        for _ in page_in(list(self._stored.values()), self._folder.bytes_of(self._model)):
            if self._is_in_use:
                return

    def _search(self, sequence: Sequence) -> _Search:
        self._is_in_use = True
        if sequence not in self._searches:
            self._searches[sequence] = _Search()
        return self._searches[sequence]

    def _hold_cached(self, sequence: Sequence, hit: int) -> tuple[list[Piece], Counter[BlockPool]]:
        """The pieces of a hit, of which those in memory are now held. With them come the blocks
        that each pool must still give, for the others and for the rest of the sequence."""
        pieces, needs, hashes = [], Counter[BlockPool](), sequence.block_hashes
        for group, stored in self._stored.items():
            own_hit = hit
            if group.lags:
                own_hit = group.longest_hit(hashes, hit, partial(self.has, sequence, group))
            needs[group.pool] += group.blocks_to_start(sequence, own_hit)
            for at in group.needed_for(own_hit):
                keys = group.keys(hashes[at]) if group.is_cached(hashes[at]) else []
                pieces.append(Piece(stored, hashes[at], [*map(group.pool.share, keys)], not keys))
                needs[group.pool] -= len(keys)
        return pieces, needs


def _free(pieces: abc.Sequence[Piece]) -> None:
    """Later blocks go first, so they are evicted before the prefix that they depend on."""
    for piece in reversed(pieces):
        for block in piece.blocks:
            piece.stored.pool.free(block)
