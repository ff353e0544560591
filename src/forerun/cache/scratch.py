"""Room in a cache for passes that belong to no request: measurements and calibrations."""

from collections import Counter, abc

from forerun.backends.backend import KvCache, Span, StateSlots
from forerun.backends.cache_spec import NO_BLOCK, CacheSize, CacheSpec
from forerun.errors import OptionError


class ScratchSequence:
    """Lays out one sequence of up to so many tokens in storage that nothing else is using. Every
    layer keeps all of them."""

    def __init__(
        self, spec: CacheSpec, storage: KvCache, size: CacheSize, block_size: int, tokens: int
    ) -> None:
        blocks, used = -(-tokens // block_size), Counter[int]()
        self._tables = []
        for pool, _ in spec.tables:
            self._tables.append(range(used[pool], used[pool] + blocks))
            used[pool] += blocks
            if used[pool] > size.pages[pool]:
                raise OptionError(f"The KV cache cannot keep all of {tokens:,} tokens; use fewer.")
        self._storage = storage
        self._log_rows = size.log_rows if spec.states else None
        self._length = 0
        self._slot, self._spare_slot = NO_BLOCK, 0

    @staticmethod
    def size_for(spec: CacheSpec, block_size: int, tokens: int) -> CacheSize:
        """The size of a cache that holds just one such sequence, without drafts."""
        tables = Counter(pool for pool, _ in spec.tables)
        pages = tuple(count * -(-tokens // block_size) for count in tables.values())
        return CacheSize(pages, 2 if spec.states else 0)

    def extend(self, tokens: abc.Sequence[int]) -> Span:
        """The span of the next tokens. Spans must run in order, each in a pass of its own."""
        states = StateSlots(self._slot, [(len(tokens), self._spare_slot)])
        span = Span(tokens, self._length, self._tables, states=states)
        self._length += len(tokens)
        self._slot, self._spare_slot = self._spare_slot, 1 - self._spare_slot
        return span

    def draft(self, tokens: abc.Sequence[int]) -> Span:
        """The span of a root and a chain of drafts, as a step would run it. The sequence stays."""
        if self._log_rows is not None and len(tokens) > self._log_rows:
            raise OptionError(f"The cache has room for drafts of {self._log_rows} rows; use fewer.")
        saving = StateSlots(self._slot, [(1, self._spare_slot)])
        states = StateSlots(self._slot, log=0) if tokens[1:] else saving
        return Span(tokens, self._length, self._tables, states=states)

    def replay(self, rows: int) -> None:
        """Does the work of committing the last `draft`, of so many rows. This is only for timing,
        since it takes the states beyond the KV."""
        if rows > 1 and self._log_rows is not None:
            slot = 1 - self._spare_slot
            self._storage.replay(slot, slot, range(rows))
