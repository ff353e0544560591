"""The target's hidden states, kept for a drafter that has yet to read them."""

from collections import abc
from dataclasses import dataclass, field

from forerun.backends.backend import Backend, Index, KvCache, Rows, index_of
from forerun.cache.manager import CacheManager, pages_of
from forerun.core.sequence import DrafterState, Sequence


class HiddenStateStore:
    """A group of the cache with `parts` vectors for each token, so a prefix hit has them too."""

    def __init__(
        self, backend: Backend, cache: CacheManager, blocks: int, parts: int, width: int
    ) -> None:
        rows = backend.new_rows(blocks * cache.block_size, parts * width)
        self._group = cache.add_group(blocks, lambda block: [rows.reshape(blocks, -1)[block]])
        self._slots = rows.reshape(-1, parts, width)

    @staticmethod
    def block_bytes(block_size: int, parts: int, width: int) -> int:
        return block_size * parts * width * 4

    def write(self, sequence: Sequence, start: int, parts: abc.Sequence[Rows]) -> None:
        slots = self._slots_of(sequence, start, len(parts[0]))
        for part, rows in enumerate(parts):
            self._slots[slots, part] = rows

    def read(self, sequence: Sequence, start: int, count: int) -> Rows:
        """The states of so many tokens, [count, parts, width], which may be a view."""
        return self._slots[self._slots_of(sequence, start, count)]

    def _slots_of(self, sequence: Sequence, start: int, count: int) -> Index:
        [table], size = self._group.tables(sequence), self._group.block_size
        return index_of(
            [table[at // size] * size + at % size for at in range(start, start + count)]
        )


@dataclass(slots=True)
class _Unread:
    """One sequence's newest states."""

    pieces: list[Rows] = field(default_factory=list)  # of the last tokens before `end`
    first: int = 1  # the first index that the drafter has no KV for; index 0 needs none
    end: int = 0


class UnreadStates:
    """The states that a drafter has yet to read, if it fills each block's KV once the target has.

    The KV of a token needs the state before it. So each block of `group` keeps its last token's
    state, for a sequence that starts from the prefix cache. The drafter's KV has the same blocks.
    """

    def __init__(
        self,
        backend: Backend,
        cache: CacheManager,
        blocks: int,
        width: int,
        kv: KvCache,
        pools: int,
    ) -> None:
        self._backend = backend
        self._last_of_block = last = backend.new_rows(blocks, width)
        self.group = cache.add_group(blocks, lambda at: [last[at], *pages_of(kv, pools, at)])
        self._unread = DrafterState(lambda _: _Unread())

    @staticmethod
    def block_bytes(width: int) -> int:
        return width * 4

    def add(self, sequence: Sequence, start: int, states: Rows) -> bool:
        """Takes the states of the tokens from `start` on. Returns whether they complete a block."""
        own, size = self._up_to(sequence, start), self.group.block_size
        own.pieces.append(states)
        own.end += len(states)
        if start // size == own.end // size:
            return False
        completed = self.group.tables(sequence)[0][start // size : own.end // size]
        self._last_of_block[index_of(list(completed))] = states[size - 1 - start % size :: size]
        return True

    def indices(self, sequence: Sequence, end: int | None = None) -> range:
        """The indices that lack KV, among the `end` tokens that the target has computed."""
        own = self._unread.of(sequence) if end is None else self._up_to(sequence, end)
        return range(min(own.first, own.end), own.end)

    def take(self, sequence: Sequence, indices: range) -> Rows:
        """The state before each of these indices, which from now on count as having KV."""
        own = self._unread.of(sequence)
        states = self._backend.concatenate(own.pieces)
        # The newest stays, for the next root. A copy lets go of a long chunk's memory.
        own.pieces, own.first = [self._backend.concatenate([states[-1:]])], indices.stop
        return states[len(states) - (own.end - indices.start + 1) :][: len(indices)]

    def _up_to(self, sequence: Sequence, end: int) -> _Unread:
        """The sequence's states. One that does not go on where it was starts at a block's border:
        from the prefix cache, or from nothing."""
        own = self._unread.of(sequence)
        if own.end != end:
            blocks = self.group.tables(sequence)[0][: end // self.group.block_size]
            own.pieces = [self._last_of_block[block : block + 1] for block in blocks[-1:]]
            own.first, own.end = max(1, end), end
        return own
