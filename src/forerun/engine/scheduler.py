"""Decides which tokens each step computes. It does no tensor work.

There are no prefill and decode phases. Each sequence's computed tokens chase its known tokens,
under one budget a step. One caller's sequences are served first come, first served, and callers
take turns:

- A free seat goes to the caller that holds the fewest.
- Half of a step's prefill goes to the shortest prompts.
- In each step the smallest newcomer may overtake. If there is no room for it, it preempts a
  sequence whose caller holds several seats, or one that has far more to do.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from forerun.cache.manager import CacheManager
from forerun.core.sequence import Sequence
from forerun.engine.waiting_queue import WaitingQueue

# A sequence's size is the work that it has left, in decoded tokens. A prompt token costs about
# this much of one, and an answer is taken to end after so many more, whatever its limit.
_PREFILL_COST = 0.25
_USUAL_ANSWER = 128
# Overtaking is paid for from this share of the work done, so that it starves nobody. No more is
# saved up than this, which is thereby the largest size that can overtake.
_OVERTAKING_SHARE = 0.5
_MOST_CREDIT = 512.0


class Chunk(NamedTuple):
    """The tokens [start, end) of a sequence, which one step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def reaches_end(self) -> bool:
        """Whether its last row gives the sequence's next token."""
        return self.end == len(self.sequence.tokens)


class Scheduler:
    """The running and waiting sequences. A seat is one of the `max_sequences` places to run."""

    def __init__(self, cache: CacheManager, max_sequences: int) -> None:
        self.max_sequences = min(max_sequences, cache.seats)  # each needs its state slots
        self.preemptions = 0
        self._cache = cache
        self.clear()

    def add(self, sequence: Sequence) -> None:
        if not (self.running or self.waiting):
            self._credit = _MOST_CREDIT
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self._leave_queue(sequence)
        elif sequence in self.running:
            self._leave_seat(sequence)
        self._cache.release(sequence)

    def clear(self) -> None:
        """Drops every sequence, and the prefix cache."""
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # in order of admission
        self._seats: Counter[Hashable] = Counter()  # of the callers that hold any
        self._uncached: dict[Sequence, int] = {}  # of waiting sequences: tokens to prefill
        self._credit = _MOST_CREDIT
        self._cache.reset()

    def restart(self, sequences: list[Sequence]) -> None:
        """Drops all block tables and queues these sequences again, as after a preemption."""
        self.clear()
        for sequence in sequences:
            self.add(sequence)

    def schedule(self, budget: int) -> list[Chunk]:
        """The next step's chunks: at most `budget` tokens, for which the cache has room."""
        self._cache.collect_loads(is_idle=not self.running)
        may_admit = self._make_room() and bool(self.waiting)
        if may_admit:
            self._overtake(budget)
        chunks = self._chunks_of_running(budget)
        budget -= sum(chunk.end - chunk.start for chunk in chunks)
        admitted = self._admit_in_turn() if may_admit else iter(())
        while budget and (sequence := next(admitted, None)):
            start = sequence.computed
            chunks.append(Chunk(sequence, start, self._reach(sequence, start + budget)))
            budget -= chunks[-1].end - start
        if self._credit < _MOST_CREDIT:
            work = sum(max(1, (end - start) * _PREFILL_COST) for _, start, end in chunks)
            self._credit = min(_MOST_CREDIT, self._credit + _OVERTAKING_SHARE * work)
        return chunks

    def _make_room(self) -> bool:
        """Gives each running sequence its blocks. Returns False if that took a preemption."""
        before = self.preemptions
        for sequence in self.running.copy():
            if self.preemptions > before and sequence in self.waiting:
                continue
            while not self._cache.allocate(sequence):
                if self._preempt(self.running) is sequence:
                    break
        return self.preemptions == before

    def _chunks_of_running(self, budget: int) -> list[Chunk]:
        """Divides the budget among the running sequences.

        Decoding comes first, then the short prompts' half of the rest, then all in order.
        """
        prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
        decoding = [sequence for sequence in self.running if sequence.is_decoding][:budget]
        ends = {sequence: len(sequence.tokens) for sequence in decoding}

        def grant(sequences: list[Sequence], rows: int) -> int:
            left = rows
            for sequence in sequences:
                before = ends.get(sequence, sequence.computed)
                if left:
                    ends[sequence] = self._reach(sequence, before + left)
                    left -= ends[sequence] - before
            return rows - left

        if prefilling:
            budget -= len(decoding)
            rivals = [each for each in prefilling if each.caller != prefilling[0].caller]
            shorter = [each for each in rivals if _pending(each) < _pending(prefilling[0])]
            budget -= grant(sorted(shorter, key=_pending), -(-budget // 2))
            grant(prefilling, budget)
        return [Chunk(each, each.computed, ends[each]) for each in self.running if each in ends]

    def _reach(self, sequence: Sequence, end: int) -> int:
        """As far towards `end` as the sequence's tokens and the spare blocks go."""
        return self._cache.reserve(sequence, min(end, len(sequence.tokens)))

    def _admit_in_turn(self) -> Iterator[Sequence]:
        """Admits waiting sequences one by one. The first that does not fit holds up the others,
        since they would take the room that it waits for."""
        if len(self.running) >= self.max_sequences:
            return
        seats = self._seats
        turns = [(seats[head.caller], at, head) for at, head in enumerate(self.waiting.heads())]
        heapq.heapify(turns)
        while turns:
            held, place, sequence = heapq.heappop(turns)
            if self._awaits_leader(sequence):
                continue
            if not self._admit(sequence, self.max_sequences):
                if self._cache.awaits_disk(sequence):
                    continue
                return
            yield sequence
            if following := self.waiting.head_of(sequence.caller):
                heapq.heappush(turns, (held + 1, place, following))

    def _overtake(self, budget: int) -> None:
        """Admits the smallest sequence among the callers that hold no seat, if it is its due."""
        seats, heads = self._seats, self.waiting.heads()
        newcomers = [h for h in heads if h.caller not in seats and not self._cache.awaits_disk(h)]
        if not newcomers or any(each.runs_alone for each in (*self.running[:1], heads[0])):
            return
        sequence = min(newcomers, key=self._size)
        size = self._size(sequence)
        prefills = [_pending(each) for each in self.running if not each.is_decoding]
        # Interleaving prompts of about one length would only delay them both.
        has_peer = any(budget // 2 < rest < 2 * self._uncached[sequence] for rest in prefills)
        if size > self._credit or has_peer or sequence.runs_alone:
            return

        # Each running sequence needs a row of the budget.
        most_seats = min(self.max_sequences, budget)
        displaced: dict[Sequence, int] = {}  # with the tokens that each had computed
        while not (is_admitted := self._admit(sequence, most_seats)):
            yielding = [s for s in self.running if seats[s.caller] > 1 or self._size(s) >= 2 * size]
            if not yielding or self._cache.awaits_disk(sequence):
                break
            victim = self._preempt(yielding)
            displaced[victim] = victim.computed
        if displaced or (is_admitted and (prefills or sequence is not newcomers[0])):
            lost = sum(computed - self._cache.match_prefix(s) for s, computed in displaced.items())
            self._credit -= size + _PREFILL_COST * lost

    def _admit(self, sequence: Sequence, most_seats: int) -> bool:
        is_barred = self.running and (sequence.runs_alone or self.running[0].runs_alone)
        if is_barred or len(self.running) >= most_seats:
            return False
        if not (self._cache.load_prefix(sequence) and self._cache.allocate(sequence)):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._leave_queue(sequence)
        self.running.append(sequence)
        self._seats[sequence.caller] += 1
        return True

    def _preempt(self, candidates: list[Sequence]) -> Sequence:
        """Sends back the newest candidate of the caller that holds the most seats."""
        victim = max(reversed(candidates), key=lambda sequence: self._seats[sequence.caller])
        self._leave_seat(victim)
        self._cache.release(victim)
        self.waiting.prepend(victim)
        self.preemptions += 1
        return victim

    def _awaits_leader(self, sequence: Sequence) -> bool:
        """Whether another choice is prefilling the prompt that this one will find in the cache."""
        leader = sequence.leader
        if not (leader and self._cache.caches_prefixes):
            return False
        return leader.computed < leader.prompt_length and leader in self.running

    def _leave_seat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._seats[sequence.caller] -= 1
        if not self._seats[sequence.caller]:
            del self._seats[sequence.caller]

    def _size(self, sequence: Sequence) -> float:
        if sequence not in self._uncached and sequence in self.waiting:
            self._uncached[sequence] = len(sequence.tokens) - self._cache.match_prefix(sequence)
        answer = min(_USUAL_ANSWER, sequence.max_length - len(sequence.tokens))
        return _PREFILL_COST * self._uncached.get(sequence, _pending(sequence)) + answer

    def _leave_queue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._uncached.pop(sequence, None)


def _pending(sequence: Sequence) -> int:
    """A running sequence's tokens that are still to be computed."""
    return len(sequence.tokens) - sequence.computed
