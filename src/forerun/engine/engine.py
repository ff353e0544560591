"""The one loop: schedule, draft, run, commit. Plain decoding is a step whose drafts are empty."""

import dataclasses
import time
from collections.abc import Generator
from itertools import accumulate, islice
from typing import NamedTuple

from forerun.backends.backend import Rows, Span, take_rows
from forerun.backends.readout import Wanted
from forerun.cache.manager import CacheManager
from forerun.cache.scratch import ScratchSequence
from forerun.cache.states import Advance
from forerun.core.cost_model import BatchShape
from forerun.core.sequence import Sequence
from forerun.core.target import TargetModel
from forerun.engine.adapter_store import AdapterStore
from forerun.engine.budget import token_budget
from forerun.engine.input_processor import InputProcessor
from forerun.engine.logprobs import named_logprobs, score_prompt
from forerun.engine.observers import StepObserver
from forerun.engine.output_processor import CompletionState
from forerun.engine.request import Request
from forerun.engine.run_ahead import RunAhead, StartedPass
from forerun.engine.scheduler import Chunk, Scheduler
from forerun.engine.stats import EngineStats, StatsLog, TokenCounts
from forerun.errors import EngineError, ForerunError, first_line
from forerun.models.runner import HiddenStates, Runner
from forerun.speculation.acceptance import Samples
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import AnyDrafter, VerifiedDraft
from forerun.speculation.planning.planner import StepLoad
from forerun.speculation.speculator import Speculator, StepDrafts
from forerun.utils.log import logger


class _Result(NamedTuple):
    """One chunk's part of a pass. Cutting its rows out takes time, so that waits for a reader."""

    chunk: Chunk
    tree: DraftTree | None  # None if the chunk stops short of the sequence's end
    states: HiddenStates  # of the whole pass
    first_row: int
    samples: Samples | None = None

    @property
    def hidden(self) -> Rows:
        """The chunk's own states, without its draft's."""
        return self.states.hidden[self.first_row :][: self.chunk.end - self.chunk.start]


class Engine:
    """A loaded model with its requests. One thread at a time may step or change it, while any
    thread may use `config`, `target`, `tokenizer`, `input_processor`, `adapters` and `stats`."""

    def __init__(
        self,
        target: TargetModel,
        runner: Runner,
        input_processor: InputProcessor,
        cache: CacheManager,
        speculator: Speculator,
    ) -> None:
        self.target = target
        self.config = target.config
        self.runner = runner
        self.input_processor = input_processor
        self.adapters = AdapterStore(target)
        self.cache = cache
        self.scheduler = Scheduler(cache, self.config.max_num_seqs)
        self.speculator = speculator
        self._ahead = RunAhead(cache, self.scheduler, speculator)
        self.tokenizer = target.tokenizer
        self._tokens = TokenCounts()
        self._log = StatsLog(self.stats, self._tokens)
        self._observers: list[StepObserver] = []
        self._owners: dict[Sequence, tuple[Request, CompletionState]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._owners)

    @property
    def tokens_computed(self) -> int:
        """Prompt and generated tokens so far: for an observer, which `stats` would slow down."""
        return self._tokens.prompt + self._tokens.generated

    @property
    def drafters(self) -> list[AnyDrafter]:
        """The drafters that the user asked for, less any that have failed."""
        return self.speculator.drafter_set.chosen.copy()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            tokens=dataclasses.replace(self._tokens),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
            kv_usage=self.cache.usage,
            kv_blocks=self.cache.blocks,
            block_size=self.cache.block_size,
            speculation=self.speculator.stats(),
            disk=self.cache.disk.stats() if self.cache.disk else None,
        )

    def add_observer(self, observer: StepObserver) -> None:
        if observer.aux_layers is not None:
            self._ahead.drop()
            old = self.runner
            self.runner = Runner(
                old.backend, old.model, old.weights, old.cache, aux_layers=observer.aux_layers
            )
        self._observers.append(observer)

    def notify(self, requests: list[Request]) -> None:
        """Tells the observers of requests that have changed. `step` does so for its own."""
        for observer in self._observers:
            observer.on_requests(requests)

    def forget_drafter_prefills(self) -> None:
        """Keeps the target's cached prefixes, but has the drafters prefill every prompt again."""
        self.cache.forget_drafter_kv()

    def scratch(self, tokens: int) -> ScratchSequence:
        """Resets the engine, and lends room for spans that are given to `runner` itself."""
        self.reset()
        return self.cache.scratch(tokens)

    def add(self, request: Request) -> None:
        """Queues a request. Those of one `Sequence.caller` run in the order of these calls."""
        if not self.busy:
            self._log.restart()
        self.speculator.warn_of_idle_options(request.choices[0].sequence)
        for choice in request.choices:
            self._owners[choice.sequence] = request, choice
            self.scheduler.add(choice.sequence)

    def abort(self, request: Request) -> None:
        for choice in request.choices:
            if self._owners.pop(choice.sequence, None):
                self.scheduler.remove(choice.sequence)
                choice.sequence.drafter_states.clear()

    def reset(self) -> None:
        """Drops every request and the prefix cache in memory. This mends any half-finished step."""
        self._owners.clear()
        self._ahead.drop()
        self.scheduler.clear()

    def recover(self, error: Exception) -> None:
        """Recovers from a step that raised outside any one request.

        The requests that it may have been working on start again, one at a time, and one that meets
        a failure even then gets the error.
        """
        suspects = self.scheduler.running or list(islice(self.scheduler.waiting, 1))
        for sequence in suspects:
            if sequence.runs_alone and sequence in self._owners:
                self._owners[sequence][0].error = error
            sequence.runs_alone = True
        self._owners = {
            sequence: (request, choice)
            for sequence, (request, choice) in self._owners.items()
            if not (request.error or choice.finish_reason)
        }
        self._ahead.drop()
        self.scheduler.restart([choice.sequence for _, choice in self._owners.values()])

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Steps until the requests are done, and yields what each step returns."""
        try:
            for request in requests:
                self.add(request)
            while self.busy:
                updated = self.step()
                for request in updated:
                    if request.error:
                        raise request.error
                yield updated
        except GeneratorExit:
            for request in requests:
                self.abort(request)
            raise
        except BaseException:  # Ctrl-C can land between any two lines of the bookkeeping
            self.reset()
            raise

    def step(self) -> list[Request]:
        """Runs one step, and returns the requests that gained tokens, ended or failed."""
        clock, costs = self.speculator.clock, self.speculator.planner.costs
        started = clock()
        budget = token_budget(self.config.max_num_batched_tokens, self.scheduler, costs)
        chunks = self.scheduler.schedule(budget)
        if not chunks:
            return []
        requests = [self._owners[chunk.sequence][0] for chunk in chunks]
        for request in requests:
            request.metrics.first_scheduled_time = (
                request.metrics.first_scheduled_time or time.time()
            )

        started_pass = self._ahead.take(self.runner, chunks)
        drafts = self._draft(chunks, has_room=not started_pass)
        spans = self._spans(chunks, drafts.trees)
        shape = BatchShape.of(spans)
        shape_run = self._less_shortcut(shape, chunks)
        pass_seconds, results = self._run_or_isolate(chunks, spans, drafts.trees, started_pass)
        are_states_read = self._are_states_read()

        verified_drafts: dict[Sequence, VerifiedDraft] = {}
        for request, result in zip(requests, results, strict=True):
            if request.error:
                continue
            try:
                verified = self._commit(result)
                if are_states_read:
                    self._share_states(result, verified)
                if verified and result.chunk.sequence in drafts.trees:
                    verified_drafts[result.chunk.sequence] = verified
            except Exception as error:
                self._fail_alone(request, error)
        self.speculator.learn(drafts, list(verified_drafts.values()), shape, clock() - started)
        committing = clock()
        for request, chunk in zip(requests, chunks, strict=True):
            if not request.error:
                self._commit_to_cache(chunk, verified_drafts.get(chunk.sequence))
        # Replaying recurrent states is part of what a draft costs.
        if pass_seconds is not None and not started_pass:
            costs.record(shape_run, pass_seconds + clock() - committing)
        for request, chunk in zip(requests, chunks, strict=True):
            self._settle(request, chunk.sequence)
        if not self.config.disable_log_stats:
            self._log.write_if_due()
        updated = (r for r, result in zip(requests, results, strict=True) if result.tree or r.error)
        changed = list(dict.fromkeys(updated))
        self.notify(changed)
        return changed

    def _draft(self, chunks: list[Chunk], has_room: bool) -> StepDrafts:
        scheduler = self.scheduler
        decoding: list[Sequence] = [c.sequence for c in chunks if c.sequence.is_decoding]
        upcoming = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_sequences)
        shape = BatchShape.of_runs((start, end - start) for _, start, end in chunks)
        # Sequences that wait for a full batch to drain will not join it.
        load = StepLoad(
            shape, len(decoding), upcoming if shape.rows > len(decoding) else len(decoding)
        )
        most_rows = self.cache.most_draft_rows(len(decoding)) if has_room else 0
        return self.speculator.draft(decoding, load, self.cache.reserve_draft, most_rows)

    def _spans(self, chunks: list[Chunk], drafts: dict[Sequence, DraftTree]) -> list[Span]:
        """Each chunk with its draft, and with its place in the cache."""
        spans = []
        for sequence, start, end in chunks:
            tree, tables = drafts.get(sequence), self.cache.target_tables(sequence)
            if tree and len(tree.rows) > 1:
                spans.append(tree.span(tables)._replace(adapter=sequence.adapter))
            else:
                tokens = sequence.tokens[start:end]
                spans.append(Span(tokens, start, tables, adapter=sequence.adapter))
        if not self.cache.state_groups:
            return spans
        advances = [
            Advance(*chunk, draft_rows=span.start + len(span.tokens) - chunk.end)
            for chunk, span in zip(chunks, spans, strict=True)
        ]
        lent = self.cache.lend_states(advances)
        return [span._replace(states=own) for span, own in zip(spans, lent, strict=True)]

    def _run_or_isolate(
        self,
        chunks: list[Chunk],
        spans: list[Span],
        drafts: dict[Sequence, DraftTree],
        started: StartedPass | None,
    ) -> tuple[float | None, list[_Result]]:
        """Runs the target's pass.

        If the pass fails, each chunk runs again alone, so that only the one at fault fails. A pass
        writes only to its own rows' KV and to lent slots, so it can be repeated.

        Returns its seconds, unless it failed, and its results.
        """
        try:
            return self._run(chunks, spans, drafts, started, may_run_ahead=True)
        except EngineError:
            raise
        except Exception as error:
            self._ahead.drop()
            self.runner.backend.wait()  # fails too if the device is lost
            logger.warning("A pass failed (%s); its requests run one by one.", first_line(error))
        results = [_Result(chunk, None, HiddenStates(None, []), 0) for chunk in chunks]
        for index, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
            try:
                shape = self._less_shortcut(BatchShape.of([span]), [chunk])
                seconds, [results[index]] = self._run([chunk], [span], drafts)
                self.speculator.planner.costs.record(shape, seconds)
            except Exception as error:
                self._fail_alone(self._owners[chunk.sequence][0], error)
        return None, results

    def _run(
        self,
        chunks: list[Chunk],
        spans: list[Span],
        drafts: dict[Sequence, DraftTree],
        started: StartedPass | None = None,
        may_run_ahead: bool = False,
    ) -> tuple[float, list[_Result]]:
        """One timed pass over all chunks, unless the last step has `started` it."""
        trees = [
            drafts.get(chunk.sequence) or self.speculator.empty_tree(chunk.sequence)
            if chunk.reaches_end
            else None
            for chunk in chunks
        ]
        sampled = [tree for tree in trees if tree]
        borders = list(accumulate((len(span.tokens) for span in spans), initial=0))

        began, samples = self.speculator.clock(), None
        states, logits = started or self._start_pass(chunks, spans, trees, borders[1:])
        if sampled:
            samples = self.speculator.rule.sample(sampled, logits, self._wanted(sampled))
        if not (
            samples and may_run_ahead and self._ahead.start(self.runner, chunks, spans, samples)
        ):
            self.runner.backend.wait()
        if samples:
            samples.wait()
        parts = zip(chunks, trees, borders, strict=False)
        results = [_Result(chunk, tree, states, first, samples) for chunk, tree, first in parts]
        return self.speculator.clock() - began, results

    def _start_pass(
        self, chunks: list[Chunk], spans: list[Span], trees: list[DraftTree | None], ends: list[int]
    ) -> StartedPass:
        """Runs the model. Only rows that can give a next token get logits."""
        runner, unread = self.runner, self._unread_rows(chunks)
        if runner.shortcut and any(unread):
            read = [len(span.tokens) - count for span, count in zip(spans, unread, strict=True)]
            states = HiddenStates(runner.shortcut.forward(spans, read), [])
        else:
            states = runner.forward(spans)
        scored: list[int] = []
        adapters = []
        for tree, end in zip(trees, ends, strict=True):
            if tree:
                scored += range(end - len(tree.rows), end)
                adapters += [tree.sequence.adapter] * len(tree.rows)
        if not scored:
            return StartedPass(states, None)
        hidden = take_rows(runner.backend, states.hidden, scored)
        return StartedPass(states, runner.logits(hidden, adapters))

    def _wanted(self, trees: list[DraftTree]) -> Wanted:
        """What the requests and the drafters will ask of these trees' logits."""
        requests = [self._owners[tree.sequence][0] for tree in trees]
        tops = [r.params.logprobs or 0 for r in requests if _needs_logprobs(r)]
        drafters = self.speculator.drafter_set.all()
        return Wanted(max([0, *tops, *(drafter.reads_top for drafter in drafters)]), bool(tops))

    def _are_states_read(self) -> bool:
        return any(drafter.reads_states for drafter in self.speculator.drafter_set.all()) or any(
            observer.aux_layers is not None for observer in self._observers
        )

    def _unread_rows(self, chunks: list[Chunk]) -> list[int]:
        """How many leading rows of each chunk take the runner's shortcut, since nothing reads
        their hidden states. The list is empty if none does."""
        if (
            not self.runner.shortcut
            or any(d.reads_states and d.reads_prompt for d in self.speculator.drafter_set.all())
            or any(observer.aux_layers is not None for observer in self._observers)
        ):
            return []
        unread = []
        for chunk in chunks:
            sequence = chunk.sequence
            is_read = self._owners[sequence][0].pooler or not sequence.reads_cache
            unread.append(0 if is_read else chunk.end - chunk.start - chunk.reaches_end)
        return unread

    def _less_shortcut(self, shape: BatchShape, chunks: list[Chunk]) -> BatchShape:
        """The shape of a whole pass that costs as much, so that prefill does not make the rows of
        drafts look cheap."""
        if not (shortcut := self.runner.shortcut):
            return shape
        saved = int(shortcut.saving * sum(self._unread_rows(chunks)))
        share = 1 - saved / shape.rows
        return shape._replace(rows=shape.rows - saved, pairs=int(shape.pairs * share))

    def _commit(self, result: _Result) -> VerifiedDraft | None:
        chunk, tree, _, _, samples = result
        sequence = chunk.sequence
        request, choice = self._owners[sequence]
        if request.pooler:
            request.pooler.add(self.runner.backend.to_numpy(result.hidden), chunk.start)
        elif not sequence.reads_cache:
            score_prompt(self.runner, self.tokenizer, request, chunk, result.hidden)
        if tree is None:
            return None
        if sequence.generated == 0 and sequence.leader is None:
            self._tokens.prompt += sequence.prompt_length
            self._tokens.cached_prompt += sequence.cached_tokens or 0
        if len(sequence.tokens) >= sequence.max_length:  # the request asks only for a prefill
            choice.finish_reason = "length"
            return None

        assert samples
        accepted_path = self.speculator.rule.verify(tree, samples)
        top, needs_logprobs = request.params.logprobs or 0, _needs_logprobs(request)
        for node, token in zip(accepted_path.path, accepted_path.tokens, strict=True):
            logprobs = None
            if needs_logprobs:
                logprobs = named_logprobs(self.tokenizer, token, samples.logprobs(node, token, top))
            child = node.children.get(token)
            choice.append(
                token, child.drafter if child in accepted_path.path and child else None, logprobs
            )
            self._tokens.generated += 1
            if choice.finish_reason:
                break

        request.metrics.last_token_time = time.time()
        request.metrics.first_token_time = request.metrics.first_token_time or time.time()
        return VerifiedDraft(tree, accepted_path, samples)

    def _share_states(self, result: _Result, verified: VerifiedDraft | None) -> None:
        """Shows drafters and observers the hidden states of the chunk and the accepted drafts."""
        (sequence, start, end), first = result.chunk, result.first_row
        accepted = verified.accepted_path.path[1:] if verified else []
        rows = [*range(first, first + end - start), *(first + (node.row or 0) for node in accepted)]
        self.speculator.observe(sequence, start, result.states, rows)
        for observer in self._observers:
            if observer.aux_layers is not None:
                observer.on_hidden_states(sequence, start, result.states.pick(rows))

    def _commit_to_cache(self, chunk: Chunk, verified: VerifiedDraft | None) -> None:
        sequence = chunk.sequence
        # An answer may end before its accepted path does.
        kept = verified.accepted_path.path[: len(sequence.tokens) - chunk.end] if verified else []
        self.cache.commit(sequence, chunk.end, [node.row or 0 for node in kept] or [0])

    def _settle(self, request: Request, sequence: Sequence) -> None:
        """Lets go of what has failed or ended."""
        if request.error:
            self.abort(request)
        elif self._owners[sequence][1].finish_reason:
            del self._owners[sequence]
            self.scheduler.remove(sequence)
            self.speculator.finish(sequence)
            sequence.drafter_states.clear()
            if request.finished:
                request.metrics.finished_time = time.time()

    def _fail_alone(self, request: Request, error: Exception) -> None:
        """Fails one request with the error that is being handled."""
        if isinstance(error, EngineError):  # no request is at fault, and none can go on
            raise error
        self.runner.backend.wait()
        request.error = error
        if not isinstance(error, ForerunError):
            logger.exception("Request %r failed.", request.id)


def _needs_logprobs(request: Request) -> bool:
    return request.params.logprobs is not None or request.picks_best
