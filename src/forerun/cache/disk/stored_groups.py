"""How each kind of cache group is kept on disk: which blocks are final, and their bytes."""

import hashlib
from collections import abc
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from forerun.backends.cache_views import Bytes, View, copy_in, copy_out
from forerun.cache.disk.folder import file_name
from forerun.cache.groups import CacheGroup
from forerun.cache.states import StateGroup
from forerun.cache.validity import LaggingGroup
from forerun.core.sequence import Sequence

# The memory of so many blocks of a group: one in each of its tables, or one slot.
Views = abc.Callable[[abc.Sequence[int]], list[View]]
_Group = TypeVar("_Group", bound=CacheGroup | StateGroup, covariant=True)
_MASK_BYTES = 1 << 20


class StoredGroup(Generic[_Group]):
    """A group, with one file for each block hash that it caches."""

    def __init__(self, group: _Group, views: Views, is_drafters: bool = False) -> None:
        self.group = group
        self.pool = group.pool
        self.is_drafters = is_drafters
        self._views = views

    def identify(self, model: bytes, origin: str) -> None:
        """Names the files. `origin` tells this group from all others of the model."""
        shapes = [(str(view.dtype), *view.shape) for view in self.views_at(0)]
        self._model = model
        self._salt = hashlib.sha256(model + f"{origin} {shapes}".encode()).digest()

    @cached_property
    def payload_bytes(self) -> int:
        return sum(view.nbytes for view in self.views_at(0))

    def name(self, block_hash: bytes) -> str:
        return file_name(self._model, hashlib.sha256(self._salt + block_hash).digest())

    def due(self, sequence: Sequence, start: int, has_ended: bool) -> tuple[abc.Iterable[int], int]:
        """The indices of the sequence's blocks, from `start` on, that will not change any more;
        and the `start` for the next call."""
        end = sequence.computed // self.group.block_size
        return range(start, end), end

    def blocks(self, block_hash: bytes) -> list[int]:
        """The ids that hold these contents in memory, or none if any is missing."""
        cached, keys = self.pool.cached, self.group.keys(block_hash)
        return [cached[key] for key in keys] if all(key in cached for key in keys) else []

    def save(self, block_hash: bytes, blocks: abc.Sequence[int], to: Bytes) -> None:
        copy_out(self._views(blocks), to)

    def restore(self, block_hash: bytes, blocks: abc.Sequence[int], source: Bytes) -> None:
        """Undoes `save`, and may spoil the source."""
        copy_in(self._views(blocks), source)

    def publish(self, block_hash: bytes, blocks: abc.Sequence[int]) -> None:
        """Offers restored blocks to the prefix cache in memory."""
        for key, block in zip(self.group.keys(block_hash), blocks, strict=True):
            self.pool.cache_block(block, key)

    def views_at(self, block: int) -> list[View]:
        """The views that a file would fill if every table had this id."""
        return self._views([block] * len(self.group.keys(b"")))


class StoredLaggingGroup(StoredGroup[LaggingGroup]):
    """A drafter's KV, of which only full blocks of exact KV are kept."""

    def due(self, sequence: Sequence, start: int, has_ended: bool) -> tuple[abc.Iterable[int], int]:
        end = min(sequence.computed, self.group.first_invalid(sequence)) // self.group.block_size
        return range(start, end), end

    def blocks(self, block_hash: bytes) -> list[int]:
        return list(filter(self.group.is_exact, super().blocks(block_hash)))

    def publish(self, block_hash: bytes, blocks: abc.Sequence[int]) -> None:
        self.group.mark_exact(*blocks)
        super().publish(block_hash, blocks)


class StoredSnapshots(StoredGroup[StateGroup]):
    """Snapshots of states. The one that rolls along is kept only where its sequence ends.

    A state may hold the last tokens' ids, as an n-gram embedding's does. So it is masked with noise
    from the block's hash, which no file or name gives away.
    """

    def due(self, sequence: Sequence, start: int, has_ended: bool) -> tuple[abc.Iterable[int], int]:
        hashes, rolling = sequence.block_hashes, self.group.rolling(sequence)
        end = min(len(hashes), self.group.length(sequence) // self.group.block_size)
        lasting = [at for at in range(start, end) if hashes[at] != rolling]
        return lasting + ([hashes.index(rolling)] if has_ended and rolling else []), end

    def save(self, block_hash: bytes, blocks: abc.Sequence[int], to: Bytes) -> None:
        super().save(block_hash, blocks, to)
        _mask(to, block_hash)

    def restore(self, block_hash: bytes, blocks: abc.Sequence[int], source: Bytes) -> None:
        _mask(source, block_hash)
        super().restore(block_hash, blocks, source)


AnyStoredGroup = StoredGroup[CacheGroup | StateGroup]


def _mask(memory: Bytes, seed: bytes) -> None:
    noise = np.random.SFC64(int.from_bytes(seed, "little"))
    for start in range(0, len(memory), _MASK_BYTES):
        part = memory[start : start + _MASK_BYTES]
        part ^= noise.random_raw(-(-len(part) // 8)).view(np.uint8)[: len(part)]
