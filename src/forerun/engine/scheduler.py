"""Decides which tokens each step computes. It does no tensor work.

There are no prefill and decode phases. Each sequence's computed tokens chase its known tokens,
under one budget a step, first come first served.
"""

from collections import OrderedDict
from typing import NamedTuple

from forerun.cache.block_pool import BlockPool, extend_hashes
from forerun.core.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int

    @property
    def reaches_end(self) -> bool:
        """Whether its last row gives the sequence's next token."""
        return self.end == len(self.sequence.tokens)


class Scheduler:
    def __init__(self, pool: BlockPool, max_sequences: int, caches_prefixes: bool) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._caches_prefixes = caches_prefixes

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
        self.pool.shrink(sequence.block_table, 0)

    def clear(self) -> None:
        self.waiting.clear()
        self.running.clear()
        self.pool.reset()

    def restart(self, sequences: list[Sequence]) -> None:
        """Trusts no block table. These are computed again, as after a preemption."""
        self.clear()
        for sequence in sequences:
            sequence.block_table = []
            self.add(sequence)

    def schedule(self, budget: int) -> list[Chunk]:
        preempted = self._make_room()
        chunks: list[Chunk] = []
        while budget:
            is_next_running = len(chunks) < len(self.running)
            if not is_next_running and (preempted or not self._has_seat() or not self._admit()):
                break
            sequence = self.running[len(chunks)]
            count = min(budget, len(sequence.tokens) - sequence.computed)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            budget -= count
        return chunks

    def reserve_draft_rows(self, sequence: Sequence, rows: int) -> int:
        """Lends spare blocks until `advance`. Drafts never cause a preemption."""
        known = len(sequence.tokens)
        return min(rows, self.pool.grow(sequence.block_table, known + rows) - known)

    def advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        size = self.pool.block_size
        if self._caches_prefixes:
            extend_hashes(
                sequence.block_hashes, sequence.tokens, computed, size, sequence.namespace
            )
            for index in range(sequence.num_cached_blocks, computed // size):
                self.pool.cache_block(sequence.block_table[index], sequence.block_hashes[index])
            sequence.num_cached_blocks = computed // size
        self.pool.shrink(sequence.block_table, len(sequence.tokens))

    def _make_room(self) -> bool:
        """Gives each running sequence blocks for its tokens, at the cost of the newest ones."""
        before = self.preemptions
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence.block_table, len(sequence.tokens)) >= len(sequence.tokens):
                index += 1
                continue
            newest = self.running.pop()
            self.pool.shrink(newest.block_table, 0)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            self.preemptions += 1
        return self.preemptions > before

    def _has_seat(self) -> bool:
        """For the first in line."""
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        pair = (self.running[0], next(iter(self.waiting))) if self.running else ()
        return not any(sequence.runs_alone for sequence in pair)

    def _admit(self) -> bool:
        sequence = next(iter(self.waiting))
        prefix = []
        if self._caches_prefixes and sequence.reads_cache:
            leader = sequence.leader
            if leader in self.running and leader and leader.computed < leader.prompt_length:
                return False
            # The last token is always computed, for its logits.
            reusable = len(sequence.tokens) - 1
            extend_hashes(
                sequence.block_hashes,
                sequence.tokens,
                reusable,
                self.pool.block_size,
                sequence.namespace,
            )
            prefix = self.pool.cached_prefix(sequence.block_hashes)
        if not self.pool.can_start(prefix, len(sequence.tokens)):
            return False
        sequence.block_table = self.pool.start(prefix, len(sequence.tokens))
        sequence.num_cached_blocks = len(prefix)
        sequence.computed = len(prefix) * self.pool.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True
