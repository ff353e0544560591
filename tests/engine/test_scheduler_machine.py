"""The scheduler, the block pool and a drafter's ledger under random histories, without a model.

A slot's stand-in for KV is the text that it was computed from, so any wrong reuse shows.
"""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from forerun.cache.block_pool import BlockPool
from forerun.cache.validity import Cursor
from forerun.core.sequence import Sequence
from forerun.engine.scheduler import Scheduler

SETTINGS = settings(
    max_examples=60, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
# Few tokens and common openings make for many shared prefixes.
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4)
OPENINGS = st.sampled_from([[], [0] * 4, [0, 1] * 4])
LONGEST = 20
SEEN = Counter()


class Serving(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 4),
        spare=st.integers(0, 4),
        seats=st.integers(1, 4),
        caches=st.booleans(),
    )
    def start(self, size, spare, seats, caches):
        self.pool = BlockPool(-(-LONGEST // size) + spare, size)
        self.scheduler = Scheduler(self.pool, seats, caches)
        self.valid_slots = self.pool.new_valid_slots()
        self.kv, self.draft_kv = {}, {}  # by (block, offset)
        self.bookmarks = {}  # of the live sequences, in order of arrival

    @rule(
        opening=OPENINGS,
        ending=TOKENS,
        room=st.integers(1, 8),
        choices=st.integers(1, 3),
        reads_cache=st.booleans(),
    )
    def add(self, opening, ending, room, choices, reads_cache):
        prompt, leader = opening + ending, None
        for _ in range(choices):
            sequence = Sequence(prompt.copy(), len(prompt), len(prompt) + room, None, leader=leader)
            sequence.reads_cache = reads_cache or leader is not None
            self.scheduler.add(sequence)
            self.bookmarks[sequence] = Cursor(self.valid_slots, sequence)
            leader = leader or sequence

    @precondition(lambda self: self.bookmarks)
    @rule(budget=st.integers(1, 24), drafts=st.integers(0, 6), news=TOKENS, reads=st.booleans())
    def step(self, budget, drafts, news, reads):
        scheduler, oldest = self.scheduler, next(iter(self.bookmarks))
        was_running, preemptions = set(scheduler.running), scheduler.preemptions
        chunks = scheduler.schedule(budget)
        assert chunks[0].sequence is oldest, "nobody starves"
        assert sum(chunk.end - chunk.start for chunk in chunks) <= budget
        SEEN["preemptions"] += scheduler.preemptions - preemptions

        for sequence, start, end in chunks:
            assert sequence.computed == start < end <= len(sequence.tokens)
            if sequence not in was_running:
                assert sequence.reads_cache or start == 0
                SEEN["hits"] += start > 0
        rows = {
            sequence: scheduler.reserve_draft_rows(sequence, drafts) if sequence.is_decoding else 0
            for sequence, _, _ in chunks
        }
        for sequence, start, end in chunks:
            self._compute(self.kv, sequence, start, end)
            for index in range(end, end + rows[sequence]):
                self.kv[self._slot(sequence, index)] = "a draft"
        for chunk in chunks:
            self._commit(chunk, news[: 1 + rows[chunk.sequence]], reads)

    @precondition(lambda self: self.bookmarks)
    @rule(place=st.integers(0, 20))
    def abort(self, place):
        self._remove(list(self.bookmarks)[place % len(self.bookmarks)])

    @precondition(lambda self: self.scheduler.running)
    @rule(alone=st.booleans())
    def restart(self, alone):
        self.scheduler.running[-1].runs_alone |= alone
        self.scheduler.restart(list(self.bookmarks))

    @invariant()
    def each_sequence_is_in_one_place_in_order_of_arrival(self):
        running = self.scheduler.running
        assert [*running, *self.scheduler.waiting] == list(self.bookmarks)
        assert len(running) <= (
            1 if any(s.runs_alone for s in running) else self.scheduler.max_sequences
        )

    @invariant()
    def blocks_are_held_only_for_the_tokens_of_running_sequences(self):
        held = {block for sequence in self.bookmarks for block in sequence.block_table}
        assert self.pool.available == self.pool.count - len(held)
        assert not any(sequence.block_table for sequence in self.scheduler.waiting)
        for sequence in self.scheduler.running:
            assert len(sequence.block_table) <= self.pool.blocks_for(len(sequence.tokens))

    @invariant()
    def what_counts_as_computed_was_computed_from_the_same_text(self):
        for sequence in self.scheduler.running:
            read = self.bookmarks[sequence].position()
            assert read == Cursor(self.valid_slots, sequence).position()
            for kv, end in ((self.kv, sequence.computed), (self.draft_kv, read)):
                found = [kv.get(self._slot(sequence, index)) for index in range(end)]
                assert found == [sequence.tokens[: index + 1] for index in range(end)]

    def teardown(self):
        """All finish, and all blocks come back."""
        if not hasattr(self, "pool"):
            return
        for _ in range(LONGEST * len(self.bookmarks)):
            if self.bookmarks:
                self.step(LONGEST, 2, [1], True)
        assert not self.bookmarks and self.pool.available == self.pool.count

    def _commit(self, chunk, news, drafter_reads):
        sequence, computed = chunk.sequence, chunk.end
        if chunk.reaches_end:
            sequence.tokens += news[: sequence.max_length - len(sequence.tokens)]
            computed = len(sequence.tokens) - 1
            self._compute(self.kv, sequence, chunk.end, computed)
            SEEN["accepted"] += computed - chunk.end
        if drafter_reads and (read := self.bookmarks[sequence].position()) < computed:
            self._compute(self.draft_kv, sequence, read, computed)
            self.valid_slots.mark(sequence.block_table, read, computed)
        self.scheduler.advance(sequence, computed)
        if len(sequence.tokens) == sequence.max_length:
            self._remove(sequence)

    def _compute(self, kv, sequence, start, end):
        for index in range(start, end):
            kv[self._slot(sequence, index)] = sequence.tokens[: index + 1]

    def _slot(self, sequence, index):
        place, offset = divmod(index, self.pool.block_size)
        return sequence.block_table[place], offset

    def _remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.bookmarks[sequence]


def test_no_history_loses_a_block_or_reuses_the_wrong_one():
    SEEN.clear()
    run_state_machine_as_test(Serving, settings=SETTINGS)
    assert min(SEEN[kind] for kind in ("preemptions", "hits", "accepted")) > 20


def _hashes_without_history(hashes, tokens, length, size):
    starts = range(len(hashes) * size, length - size + 1, size)
    hashes += [bytes(tokens[start : start + size]) for start in starts]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("forerun.engine.scheduler.extend_hashes", _hashes_without_history),
        ("forerun.cache.validity.ValidSlots.clear", lambda *_: None),
        ("forerun.cache.block_pool.BlockPool.can_start", lambda *_: True),
    ],
)
def test_it_notices_a_planted_fault(monkeypatch, name, fault):
    monkeypatch.setattr(name, fault)
    hasty = settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises((AssertionError, IndexError)):
        run_state_machine_as_test(Serving, settings=hasty)
