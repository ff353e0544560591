"""Divides the cache's budget among pools of pages, state slots, the log and the drafter."""

from bisect import bisect
from operator import le, mul
from typing import NamedTuple

from forerun.backends.cache_spec import CacheSize
from forerun.cache.groups import blocks_held
from forerun.cache.states import SLOTS_A_SEQUENCE, SNAPSHOTS_A_TURN
from forerun.core.target import Footprint, TargetModel
from forerun.speculation.planning.planner import MOST_ROWS_A_TREE

# Unlike pools are sized for sequences of this many tokens, with this many draft rows a step.
_TYPICAL_TOKENS = 2048
_TYPICAL_DRAFT_ROWS = 4


class MemoryPlan(NamedTuple):
    """How the cache's budget is divided, and the longest sequence that it holds."""

    target: CacheSize
    drafter_blocks: int  # in each of the drafter's groups
    drafter_slots: int
    max_model_len: int
    paging: str = ""  # what it costs that some experts stay on the disk, if any do


class CacheSizer:
    """Plans for sequences of up to `most_tokens`. Each plan is room for one longest sequence, and
    beside it for so many blocks of typical ones."""

    def __init__(self, target: TargetModel, drafter: Footprint, most_tokens: int) -> None:
        self._config, self._spec = target.config, target.cache_spec
        self._own, self._drafter = target.footprint(target.source, target.precision), drafter
        self._most_tokens = most_tokens
        size, pages = target.config.block_size, self._spec.pages
        self._page_bytes = [target.backend.block_bytes(p, size, target.precision) for p in pages]
        # Of a block in every table.
        self.block_bytes = drafter.block_bytes
        self.block_bytes += sum(self._page_bytes[pool] for pool, _ in self._spec.tables)
        # Within one pool a page serves whichever table needs it, so its division cannot be wrong.
        self.has_unlike_pools = bool(len(pages) > 1 or self._own.slot_bytes or drafter.slot_bytes)
        self._typical_blocks = -(-min(_TYPICAL_TOKENS, most_tokens) // size)

    def bytes_of(self, plan: MemoryPlan) -> int:
        (pages, slots, log_rows), drafter_blocks, drafter_slots, _ = plan[:4]
        own, drafter = self._own, self._drafter
        states = slots * own.slot_bytes + log_rows * own.log_row_bytes
        drafters = drafter_blocks * drafter.block_bytes + drafter_slots * drafter.slot_bytes
        return int(sum(map(mul, pages, self._page_bytes))) + states + drafters

    def bytes_for(self, tokens: int) -> int:
        """The bytes of the least plan that runs a sequence of so many tokens."""
        return self.bytes_of(self._plan(tokens, 0))

    def divide(self, budget: int) -> MemoryPlan:
        """The plan for a budget in bytes.

        It first makes room for the longest sequence that fits. Unless its length was asked for,
        that gets only half where it would leave other pools too small for a batch.
        """
        room = budget
        if self.has_unlike_pools and not self._config.max_model_len:
            room = min(budget, (budget + self.bytes_for(1)) // 2)
        longest = bisect(range(1, self._most_tokens + 1), room, key=self.bytes_for)
        extras = range(1, budget + 1)
        extra = bisect(extras, budget, key=lambda n: self.bytes_of(self._plan(longest, n)))
        plan = self._plan(longest, extra)
        return self._with_longest(plan) if self.has_unlike_pools else plan

    def with_blocks(self, blocks: int) -> MemoryPlan:
        """The plan with so many blocks in every table, and the states that go with them."""
        if not self.has_unlike_pools:
            return self.divide(blocks * self.block_bytes)
        plan = self._plan(0, max(blocks, 2 * self._typical_blocks))
        pages = self._by_pool([blocks] * len(self._spec.tables))
        target = plan.target._replace(pages=pages)
        return self._with_longest(plan._replace(target=target, drafter_blocks=blocks))

    def _plan(self, longest: int, extra_blocks: int) -> MemoryPlan:
        config, size = self._config, self._config.block_size
        typical = self._typical_blocks if self.has_unlike_pools else 1
        tables = [
            blocks_held(window, longest, size)
            + blocks_held(window, typical * size, size) * extra_blocks // typical
            for _, window in self._spec.tables
        ]
        slots = self._slots(self._own, extra_blocks)
        seats = min(slots // SLOTS_A_SEQUENCE, config.max_num_seqs)
        rows = max(_TYPICAL_DRAFT_ROWS, config.num_speculative_tokens or 0)
        log_rows = seats + max(MOST_ROWS_A_TREE, seats * rows) if slots else 0
        return MemoryPlan(
            CacheSize(self._by_pool(tables), slots, log_rows),
            -(-longest // size) + extra_blocks,
            self._slots(self._drafter, extra_blocks),
            longest,
        )

    def _slots(self, model: Footprint, extra_blocks: int) -> int:
        if not model.slot_bytes:
            return 0
        each = SLOTS_A_SEQUENCE
        if self._config.enable_prefix_caching:
            each += SNAPSHOTS_A_TURN + self._typical_blocks // model.snapshot_interval
        return SLOTS_A_SEQUENCE + each * extra_blocks // self._typical_blocks

    def _by_pool(self, blocks_by_table: list[int]) -> tuple[int, ...]:
        pages = [0] * len(self._page_bytes)
        for (pool, _), blocks in zip(self._spec.tables, blocks_by_table, strict=True):
            pages[pool] += blocks
        return tuple(pages)

    def _with_longest(self, plan: MemoryPlan) -> MemoryPlan:
        """The plan, with `max_model_len` set to the longest sequence that its pages hold."""

        def is_too_long(tokens: int) -> bool:
            least = self._plan(tokens, 0)
            fits = all(map(le, least.target.pages, plan.target.pages))
            return not fits or least.drafter_blocks > plan.drafter_blocks

        lengths = range(1, self._most_tokens + 1)
        return plan._replace(max_model_len=bisect(lengths, False, key=is_too_long))
