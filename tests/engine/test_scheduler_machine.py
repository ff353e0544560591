"""The scheduler and the cache manager under random histories, without a model.

The target has full and windowed groups in one or two pools, and perhaps recurrent states. Beside
them lie a drafter's hidden states, and its lagging KV and states. The stand-in for KV or for a
state is the text that it was computed from, so any wrong reuse shows.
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

from forerun.backends.cache_spec import NO_BLOCK, CacheSize, CacheSpec, ConvState, PagedKv
from forerun.cache import groups
from forerun.cache.manager import CacheManager
from forerun.cache.states import Advance, SnapshotRule
from forerun.core.sequence import Sequence
from forerun.engine.scheduler import Scheduler

SETTINGS = settings(
    max_examples=130, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
# Few tokens and common openings make for many shared prefixes.
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4)
OPENINGS = st.sampled_from([[], [0] * 4, [0, 1] * 4, [0, 1] * 8])
WINDOWS = st.sampled_from([(0,), (3,), (0, 2, 2), (0, 1, 5), (4, 4, 0, 4, 7)])  # by layer
LONGEST = 28
SEEN = Counter()


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(groups, "LEAST_CHUNK", 2)


class Storage(dict):
    """Implements `KvCache`: what each (pool, block, offset), each state slot and the log hold."""

    def __init__(self, size):
        self.size = size
        self.states, self.log = {}, {}

    def slot(self, table, index, pool=0):
        assert table[index // self.size] != NO_BLOCK
        return pool, table[index // self.size], index % self.size

    def gather(self, pool, table, sources, start):
        for to, source in enumerate(sources, start):
            self[self.slot(table, to, pool)] = self[self.slot(table, source, pool)]

    def replay(self, source, target, log_rows):
        self.states[target] = self.states[source] + [self.log[row] for row in log_rows]
        SEEN["replays past a snapshot"] += source != target

    def state(self, sequence, slot):
        return [sequence.namespace] if slot == NO_BLOCK else self.states[slot]

    def recur(self, sequence, start, slots, drafts=()):
        before = self.state(sequence, slots.source)
        for count, slot in slots.saves:
            assert slot != slots.source
            self.states[slot] = before + sequence.tokens[start : start + count]
        self.log.update(enumerate(drafts, slots.log))


def text_of(sequence, table_id, tokens):
    return sequence.namespace, table_id, list(tokens)


class Serving(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 4),
        spare=st.integers(0, 6),
        seats=st.integers(1, 4),
        caches=st.sampled_from([True, True, False]),
        windows=WINDOWS,
        pools=st.integers(1, 2),
        slots=st.sampled_from([0, 0, 2, 5, 9, 40]),
        interval=st.sampled_from([1, 3, 99]),
    )
    def start(self, size, spare, seats, caches, windows, pools, slots, interval):
        layers = (PagedKv(at, 1 + at % pools, 1, window) for at, window in enumerate(windows))
        spec = CacheSpec(tuple(layers), (ConvState(0, 1, 1),) if slots else ())
        self.tables, self.is_hybrid = spec.tables, bool(slots)
        self.kv, self.states, self.draft_kv = Storage(size), Storage(size), Storage(size)
        pages = [spare * spare] * len(spec.pages)
        for pool, window in spec.tables:
            pages[pool] += groups.blocks_held(window, LONGEST, size)
        room, snapshots = CacheSize(tuple(pages), slots, 99), SnapshotRule(interval, {1})
        self.cache = cache = CacheManager(spec, self.kv, room, size, caches, snapshots)
        self.state_group = cache.add_group(-(-LONGEST // size) + spare)
        self.draft_group = cache.add_lagging_group(-(-LONGEST // size) + 2, self.draft_kv)
        self.draft_states = cache.add_lagging_states(8 + spare, self.draft_kv, 2, self.draft_group)
        self.scheduler = Scheduler(self.cache, seats)
        self.live = []  # in order of arrival

    @rule(
        opening=OPENINGS,
        ending=TOKENS,
        room=st.sampled_from([8, 8, 5, 2, 1]),
        choices=st.integers(1, 3),
        reads_cache=st.sampled_from([True, True, False]),
        caller=st.integers(0, 2),
        namespace=st.sampled_from([b"", b"", b"other"]),
    )
    def add(self, opening, ending, room, choices, reads_cache, caller, namespace):
        prompt, leader = opening + ending, None
        for _ in range(choices):
            sequence = Sequence(prompt.copy(), len(prompt), len(prompt) + room, None, leader=leader)
            sequence.reads_cache = reads_cache or leader is not None
            sequence.caller, sequence.namespace = caller, namespace
            self.scheduler.add(sequence)
            self.live.append(sequence)
            leader = leader or sequence

    @precondition(lambda self: self.live)
    @rule(
        budget=st.integers(1, 24),
        drafts=st.integers(0, 6),
        news=TOKENS,
        reads=st.booleans(),
        fails=st.sampled_from([False] * 7 + [True]),
    )
    def step(self, budget, drafts, news, reads, fails=False):
        scheduler = self.scheduler
        was_running, preemptions = set(scheduler.running), scheduler.preemptions
        chunks = scheduler.schedule(budget)
        assert chunks or scheduler.preemptions > preemptions, "the engine is never stuck"
        assert sum(chunk.end - chunk.start for chunk in chunks) <= budget
        SEEN["preemptions"] += scheduler.preemptions - preemptions

        for sequence, start, end in chunks:
            assert sequence.computed == start < end <= len(sequence.tokens)
            if sequence not in was_running:
                assert sequence.reads_cache or start == 0
                SEEN["hits"] += start > 0
                SEEN["hits past a window"] += any(0 < own.window < start for own in self.tables)
                SEEN["hits on a snapshot"] += start > 0 and self.is_hybrid
                SEEN["drafter's snapshots"] += self.draft_states.length(sequence) > 0
        rows = {
            sequence: self.cache.reserve_draft(sequence, drafts) if sequence.is_decoding else 0
            for sequence, _, _ in chunks
        }
        lent = self.cache.lend_states([Advance(*chunk, rows[chunk.sequence]) for chunk in chunks])
        paths = {
            chunk: self._run(chunk, rows[chunk.sequence], news, slots)
            for chunk, slots in zip(chunks, lent, strict=True)
        }
        for (sequence, start, end), path in paths.items():
            computed = end + len(path) - 1
            self._compute(self.states, self.state_group, sequence, start, computed)
            if reads and (first := self.draft_states.length(sequence)) < computed:
                [slots] = self.draft_states.lend([Advance(sequence, first, computed)])
                self._compute(self.draft_kv, self.draft_group, sequence, first, computed)
                self.draft_kv.recur(sequence, first, slots)
                self.draft_states.commit(sequence)
                self.draft_group.mark(sequence, first, computed)
            if sequence is chunks[-1].sequence and fails:  # its request failed within the step
                self._remove(sequence)
                continue
            self.cache.commit(sequence, end, path)
            if len(sequence.tokens) == sequence.max_length:
                self._remove(sequence)

    @precondition(lambda self: self.scheduler.running)
    @rule(news=st.lists(st.integers(0, 3), min_size=3, max_size=3))
    def step_with_long_drafts(self, news):
        self.step(LONGEST, 6, news, reads=False)

    @precondition(lambda self: self.live)
    @rule(place=st.integers(0, 20))
    def abort(self, place):
        self._remove(self.live[place % len(self.live)])

    @precondition(lambda self: self.scheduler.running)
    @rule(alone=st.booleans())
    def restart(self, alone):
        self.scheduler.running[-1].runs_alone |= alone
        self.scheduler.restart(self.live)

    @invariant()
    def each_sequence_is_in_one_place_and_each_callers_are_in_order(self):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert len(running) + len(waiting) == len(self.live)
        for caller in range(3):
            own = [each for each in (*running, *waiting) if each.caller == caller]
            assert own == [each for each in self.live if each.caller == caller]
        assert len(running) <= (
            1 if any(s.runs_alone for s in running) else self.scheduler.max_sequences
        )

    @invariant()
    def blocks_are_held_only_for_what_running_sequences_still_need(self):
        held = {group.pool: Counter() for group in self.cache.groups}
        for group in self.cache.groups:
            for sequence in self.scheduler.running:
                for table in group.tables(sequence):
                    own = [block for block in table if block != NO_BLOCK]
                    most = groups.blocks_held(group.window, len(sequence.tokens), group.block_size)
                    assert len(own) <= most
                    held[group.pool].update(own)
                    SEEN["freed"] += len(own) < len(table)
        for pool, counts in held.items():
            assert pool.ref_counts == [counts[block] for block in range(pool.count)]
            assert pool.available == pool.count - len(counts)

    @invariant()
    def what_counts_as_computed_was_computed_from_the_same_text(self):
        for sequence in self.scheduler.running:
            computed, tables = sequence.computed, self.cache.target_tables(sequence)
            for table_id, (pool, window) in enumerate(self.tables):
                seen = range(max(0, computed - window + 1) if window else 0, computed)
                self._check(self.kv, tables[table_id], table_id, sequence, seen, pool)
            self._check(
                self.states, *self.state_group.tables(sequence), 0, sequence, range(computed)
            )
            valid = range(self.draft_group.first_invalid(sequence))
            self._check(self.draft_kv, *self.draft_group.tables(sequence), 0, sequence, valid)

    @invariant()
    def each_sequence_holds_one_slot_with_the_states_of_its_text(self):
        running = self.scheduler.running
        for group in self.cache.state_groups:
            slots = [group.committed(sequence).source for sequence in running]
            assert group.pool.ref_counts == list(map(slots.count, range(group.pool.count)))
            assert group.pool.available == group.pool.count - len({*slots} - {NO_BLOCK})
            for sequence, slot in zip(running, slots, strict=True):
                storage, length = self.kv, sequence.computed
                if group is self.draft_states:
                    storage, length = self.draft_kv, group.length(sequence)
                    assert length <= self.draft_group.first_invalid(sequence)
                expected = [sequence.namespace, *sequence.tokens[:length]]
                assert storage.state(sequence, slot) == expected

    def teardown(self):
        """All finish, and all blocks come back."""
        if not hasattr(self, "cache"):
            return
        for _ in range(2 * LONGEST * len(self.live)):
            if self.live:
                self.step(LONGEST, 2, [1], True)
        assert not self.live and self.cache.usage == 0

    def _run(self, chunk, rows, news, slots):
        """Writes a pass's KV, in which every other draft row is right. Returns their path."""
        sequence, start, end = chunk
        room = sequence.max_length - len(sequence.tokens)
        news = news[: min(room, 1 + rows // 2)] if chunk.reaches_end else []
        sequence.tokens += news
        path = [0, *range(2, 2 * len(news), 2)]
        SEEN["accepted"] += len(path) - 1
        for table_id, table in enumerate(self.cache.target_tables(sequence)):
            pool = self.tables[table_id].pool
            for index in range(start, end + rows):
                own = text_of(sequence, table_id, sequence.tokens[: index + 1])
                self.kv[self.kv.slot(table, index, pool)] = own if index < end else "a wrong draft"
            for depth, row in enumerate(path):
                own = text_of(sequence, table_id, sequence.tokens[: end + depth])
                self.kv[self.kv.slot(table, end - 1 + row, pool)] = own
        if self.is_hybrid:
            right = dict(zip(path, sequence.tokens[end - 1 :], strict=False))
            drafts = [right.get(row, "a wrong draft") for row in range(rows + 1) if rows]
            self.kv.recur(sequence, start, slots, drafts)
        return path

    def _compute(self, storage, group, sequence, start, end):
        [table] = group.tables(sequence)
        for index in range(start, end):
            storage[storage.slot(table, index)] = text_of(sequence, 0, sequence.tokens[: index + 1])

    def _check(self, storage, table, table_id, sequence, indices, pool=0):
        found = [storage.get(storage.slot(table, index, pool)) for index in indices]
        assert found == [text_of(sequence, table_id, sequence.tokens[: at + 1]) for at in indices]

    def _remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)


def test_no_history_loses_a_block_or_reuses_the_wrong_one():
    SEEN.clear()
    run_state_machine_as_test(Serving, settings=SETTINGS)
    kinds = ("preemptions", "hits", "hits past a window", "accepted", "freed")
    kinds += ("hits on a snapshot", "drafter's snapshots", "replays past a snapshot")
    assert min(SEEN[kind] for kind in kinds) > 20, SEEN


def _hashes_without_history(sequence, length, size):
    starts = range(len(sequence.block_hashes) * size, length - size + 1, size)
    sequence.block_hashes += [bytes(sequence.tokens[start : start + size]) for start in starts]


def _a_token_too_early(group, computed):
    return max(0, computed - group.window + 2) // group.block_size if group.window else 0


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("forerun.cache.manager.extend_hashes", _hashes_without_history),
        ("forerun.cache.validity.LaggingGroup._invalidate", lambda *_: None),
        ("forerun.cache.groups.CacheGroup.shortfall", lambda *_: 0),
        ("forerun.cache.groups.CacheGroup._first_needed", _a_token_too_early),
        ("forerun.cache.groups.CacheGroup.move_path", lambda *_: None),
        ("forerun.cache.states.StateGroup.release", lambda *_: None),
        ("forerun.cache.states.StateGroup._move", lambda *_: None),
        ("forerun.cache.block_pool.BlockPool.is_private", lambda *_: True),
    ],
)
def test_it_notices_a_planted_fault(monkeypatch, name, fault):
    monkeypatch.setattr(name, fault)
    hasty = settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises((AssertionError, LookupError)):
        run_state_machine_as_test(Serving, settings=hasty)
