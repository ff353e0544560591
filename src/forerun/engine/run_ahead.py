"""Starts the next plain pass on a device before the host has read this one's tokens.

The device then works while the host commits and schedules. Only the model runs ahead: its logits
are sampled in their own step, so penalties and grammars see every token. A pass writes only its own
rows' KV, so one that turns out not to be wanted is dropped.
"""

from typing import NamedTuple

from forerun.backends.backend import Rows, Span, take_rows
from forerun.cache.manager import CacheManager
from forerun.core.sequence import Sequence
from forerun.engine.scheduler import Chunk, Scheduler
from forerun.models.runner import HiddenStates, Runner
from forerun.speculation.acceptance import Samples
from forerun.speculation.speculator import Speculator

# No drafts can join a pass that has started. So after this many in a row, the drafters get a step.
_LONGEST_RUN = 8


class StartedPass(NamedTuple):
    """The outputs of a pass, which the device may still be working on."""

    states: HiddenStates
    logits: Rows


class RunAhead:
    """The pass that was started in the last step, if any."""

    def __init__(self, cache: CacheManager, scheduler: Scheduler, speculator: Speculator) -> None:
        self._speculator = speculator
        self._cache = cache
        self._scheduler = scheduler
        self._started: StartedPass | None = None
        self._rows: dict[tuple[Sequence, int], int] = {}  # by the sequence and the row's index
        self._preemptions = 0
        self._undrafted_steps = 0  # in a row, in which the drafters could have drafted
        self._run_length = 0

    def drop(self) -> None:
        self._started, self._rows = None, {}

    def take(self, runner: Runner, chunks: list[Chunk]) -> StartedPass | None:
        """The started pass's rows for these chunks, if it has them all."""
        started, rows = self._started, self._rows
        self.drop()
        # A preempted sequence may have come back with other blocks.
        is_current = started and self._preemptions == self._scheduler.preemptions
        places = [rows.get((chunk.sequence, chunk.start), -1) for chunk in chunks if is_current]
        if not started or min(places, default=-1) < 0:
            self._run_length = 0
            return None
        self._run_length += 1
        hidden, aux = started.states
        taken = [take_rows(runner.backend, part, places) for part in (started.logits, hidden, *aux)]
        return StartedPass(HiddenStates(taken[1], taken[2:]), taken[0])

    def start(
        self, runner: Runner, chunks: list[Chunk], spans: list[Span], samples: Samples
    ) -> bool:
        """Starts the pass that follows this one, if it is foreseeable. Says whether it did."""
        queue, scheduler = runner.backend.queue, self._scheduler
        if not (queue and queue.runs_behind) or self._cache.state_groups:  # states need a commit
            return False
        is_plain = all(len(span.tokens) == 1 for span in spans) and len(spans) == len(samples)
        if not self._run_length:
            self._undrafted_steps = self._undrafted_steps + 1 if is_plain else 0
        is_drafts_turn = self._run_length >= min(self._undrafted_steps - 1, _LONGEST_RUN)
        has_newcomers = scheduler.waiting and len(scheduler.running) < scheduler.max_sequences
        if not is_plain or has_newcomers:
            return False
        lengths = {self._speculator.fixed_length(chunk.sequence) for chunk in chunks}
        if lengths - {0, None} or (None in lengths and is_drafts_turn):
            return False

        following: list[Span] = []
        rows = {}
        for (sequence, _, end), span, token in zip(chunks, spans, samples.pending(), strict=True):
            if end + 1 < sequence.max_length:
                if not self._cache.reserve_draft(sequence, 1):
                    return False
                rows[sequence, end] = len(following)
                following.append(Span([token], end, span.block_tables, adapter=span.adapter))
        if not following:
            return False
        states = runner.forward(following)
        logits = runner.logits(states.hidden, [span.adapter for span in following])
        self._started, self._rows = StartedPass(states, logits), rows
        self._preemptions = scheduler.preemptions
        return True
