"""The one loop: schedule, draft, run, commit. Plain decoding is a step whose drafts are empty."""

import dataclasses
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import NamedTuple

from forerun.backends.backend import BlockTables, Rows, Span, take_rows
from forerun.backends.readout import RowLogprobs, Wanted, logprobs_of
from forerun.cache.manager import CacheManager
from forerun.cache.scratch import ScratchSequence
from forerun.cache.states import Advance
from forerun.core.cost_model import BatchShape
from forerun.core.sequence import Sequence
from forerun.core.target import TargetModel
from forerun.engine.adapter_store import AdapterStore
from forerun.engine.budget import token_budget
from forerun.engine.input_processor import InputProcessor
from forerun.engine.observers import StepObserver
from forerun.engine.output_processor import CompletionState
from forerun.engine.request import Request
from forerun.engine.scheduler import Chunk, Scheduler
from forerun.engine.stats import EngineStats, StatsLog, TokenCounts
from forerun.errors import EngineError, ForerunError, first_line
from forerun.models.runner import HiddenStates, Runner
from forerun.outputs import Logprob
from forerun.speculation.acceptance import Samples
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import AnyDrafter, VerifiedDraft
from forerun.speculation.planning.planner import StepLoad
from forerun.speculation.speculator import Speculator, StepDrafts
from forerun.utils.log import logger

# Bounds the memory for a prompt's logits.
_SCORED_ROWS_AT_ONCE = 64


class _Result(NamedTuple):
    """One chunk's part of a pass."""

    chunk: Chunk
    tree: DraftTree | None  # None if the chunk stops short of the sequence's end
    states: HiddenStates
    logits: Rows  # of tree.rows
    samples: Samples | None = None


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

        drafts = self._draft(chunks)
        spans = self._spans(chunks, drafts.trees)
        shape = BatchShape.of(spans)
        shape_run = self._less_shortcut(shape, chunks)
        pass_seconds, results = self._run_or_isolate(chunks, spans, drafts.trees)

        verified_drafts: dict[Sequence, VerifiedDraft] = {}
        for request, result in zip(requests, results, strict=True):
            if request.error:
                continue
            with self._failing_alone(request):
                verified = self._commit(result)
                self._share_states(result, verified)
                if verified and result.chunk.sequence in drafts.trees:
                    verified_drafts[result.chunk.sequence] = verified
        self.speculator.learn(drafts, list(verified_drafts.values()), shape, clock() - started)
        committing = clock()
        for request, chunk in zip(requests, chunks, strict=True):
            if not request.error:
                self._commit_to_cache(chunk, verified_drafts.get(chunk.sequence))
        if pass_seconds is not None:  # replaying recurrent states is part of what a draft costs
            costs.record(shape_run, pass_seconds + clock() - committing)
        for request, chunk in zip(requests, chunks, strict=True):
            self._settle(request, chunk.sequence)
        if not self.config.disable_log_stats:
            self._log.write_if_due()
        updated = (r for r, result in zip(requests, results, strict=True) if result.tree or r.error)
        changed = list(dict.fromkeys(updated))
        self.notify(changed)
        return changed

    def _draft(self, chunks: list[Chunk]) -> StepDrafts:
        scheduler = self.scheduler
        decoding: list[Sequence] = [c.sequence for c in chunks if c.sequence.is_decoding]
        upcoming = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_sequences)
        shape = BatchShape.of(map(_span_of, chunks))
        # Sequences that wait for a full batch to drain will not join it.
        load = StepLoad(
            shape, len(decoding), upcoming if shape.rows > len(decoding) else len(decoding)
        )
        most_rows = self.cache.most_draft_rows(len(decoding))
        return self.speculator.draft(decoding, load, self.cache.reserve_draft, most_rows)

    def _spans(self, chunks: list[Chunk], drafts: dict[Sequence, DraftTree]) -> list[Span]:
        """Each chunk with its draft, and with its place in the cache."""
        spans, advances = [], []
        for chunk in chunks:
            tree = drafts.get(chunk.sequence)
            tables = self.cache.target_tables(chunk.sequence)
            spans.append(tree.span(tables) if tree else _span_of(chunk, tables))
            advances.append(Advance(*chunk, draft_rows=len(tree.rows) - 1 if tree else 0))
        lent = self.cache.lend_states(advances)
        return [
            span._replace(states=own, adapter=chunk.sequence.adapter)
            for span, own, chunk in zip(spans, lent, chunks, strict=True)
        ]

    def _run_or_isolate(
        self, chunks: list[Chunk], spans: list[Span], drafts: dict[Sequence, DraftTree]
    ) -> tuple[float | None, list[_Result]]:
        """Runs the target's pass.

        If the pass fails, each chunk runs again alone, so that only the one at fault fails. A pass
        writes only to its own rows' KV and to lent slots, so it can be repeated.

        Returns its seconds, unless it failed, and its results.
        """
        try:
            return self._run(chunks, spans, drafts)
        except EngineError:
            raise
        except Exception as error:
            self.runner.backend.wait()  # fails too if the device is lost
            logger.warning("A pass failed (%s); its requests run one by one.", first_line(error))
        results = [_Result(chunk, None, HiddenStates(None, []), None) for chunk in chunks]
        for index, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
            with self._failing_alone(self._owners[chunk.sequence][0]):
                shape = self._less_shortcut(BatchShape.of([span]), [chunk])
                seconds, [results[index]] = self._run([chunk], [span], drafts)
                self.speculator.planner.costs.record(shape, seconds)
        return None, results

    def _run(
        self, chunks: list[Chunk], spans: list[Span], drafts: dict[Sequence, DraftTree]
    ) -> tuple[float, list[_Result]]:
        """One timed pass over all chunks. Only rows that can give a next token get logits."""
        trees = []
        for chunk in chunks:
            tree = drafts.get(chunk.sequence)
            if chunk.reaches_end:
                tree = tree or self.speculator.empty_tree(chunk.sequence)
            trees.append(tree)
        ends = list(accumulate(len(span.tokens) for span in spans))
        counts = [len(tree.rows) if tree else 0 for tree in trees]
        scored = [row for end, n in zip(ends, counts, strict=True) for row in range(end - n, end)]

        started = self.speculator.clock()
        shortcut, unread = self.runner.shortcut, self._unread_rows(chunks)
        if shortcut and any(unread):
            read = [len(span.tokens) - count for span, count in zip(spans, unread, strict=True)]
            states = HiddenStates(shortcut.forward(spans, read), [])
        else:
            states = self.runner.forward(spans)
        logits, samples = states.hidden[:0], None
        if scored:
            sampled = [tree for tree in trees if tree]
            hidden = take_rows(self.runner.backend, states.hidden, scored)
            logits = self.runner.logits(
                hidden, [t.sequence.adapter for t in sampled for _ in t.rows]
            )
            samples = self.speculator.rule.sample(sampled, logits, self._wanted(sampled))
        self.runner.backend.wait()
        seconds = self.speculator.clock() - started

        results = []
        for i, logits_end in enumerate(accumulate(counts)):
            own_states = states.pick(slice(ends[i] - len(spans[i].tokens), ends[i]))
            own_logits = logits[logits_end - counts[i] : logits_end]
            results.append(_Result(chunks[i], trees[i], own_states, own_logits, samples))
        return seconds, results

    def _wanted(self, trees: list[DraftTree]) -> Wanted:
        """What the requests and the drafters will ask of these trees' logits."""
        requests = [self._owners[tree.sequence][0] for tree in trees]
        tops = [r.params.logprobs or 0 for r in requests if _needs_logprobs(r)]
        drafters = self.speculator.drafter_set.all()
        return Wanted(max([0, *tops, *(drafter.reads_top for drafter in drafters)]), bool(tops))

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
        chunk, tree, _, logits, samples = result
        sequence = chunk.sequence
        request, choice = self._owners[sequence]
        if request.pooler:
            request.pooler.add(self.runner.backend.to_numpy(result.states.hidden), chunk.start)
        elif not sequence.reads_cache:
            self._score_prompt(request, result)
        if tree is None:
            return None
        if sequence.generated == 0 and sequence.leader is None:
            self._tokens.prompt += sequence.prompt_length
            self._tokens.cached_prompt += sequence.cached_tokens or 0
        if len(sequence.tokens) >= sequence.max_length:  # the request asks only for a prefill
            choice.finish_reason = "length"
            return None

        assert samples
        accepted_path = self.speculator.rule.verify(tree, logits, samples)
        top = request.params.logprobs or 0
        for node, token in zip(accepted_path.path, accepted_path.tokens, strict=True):
            logprobs = None
            if _needs_logprobs(request):
                logprobs = self._named(token, samples.logprobs(node, token, top))
            child = node.children.get(token)
            choice.append(
                token, child.drafter if child in accepted_path.path and child else None, logprobs
            )
            self._tokens.generated += 1
            if choice.finish_reason:
                break

        request.metrics.last_token_time = time.time()
        request.metrics.first_token_time = request.metrics.first_token_time or time.time()
        return VerifiedDraft(tree, accepted_path, logits, samples)

    def _share_states(self, result: _Result, verified: VerifiedDraft | None) -> None:
        """Shows drafters and observers the hidden states of the chunk and the accepted drafts."""
        chunk = result.chunk
        accepted = verified.accepted_path.path[1:] if verified else []
        rows = [*range(chunk.end - chunk.start), *(node.row or 0 for node in accepted)]
        self.speculator.observe(chunk.sequence, chunk.start, result.states, rows)
        for observer in self._observers:
            if observer.aux_layers is not None:
                observer.on_hidden_states(chunk.sequence, chunk.start, result.states.pick(rows))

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

    def _score_prompt(self, request: Request, result: _Result) -> None:
        """Computes a chunk's prompt logprobs.

        Row i gives the logprobs of prompt token i + 1. A preempted prompt skips those it has.
        """
        prompt, scores, chunk = request.prompt_token_ids, request.prompt_logprobs, result.chunk
        end = min(chunk.end, len(prompt) - 1)
        top = request.params.prompt_logprobs or 0
        for first in range(len(scores) - 1, end, _SCORED_ROWS_AT_ONCE):
            last = min(end, first + _SCORED_ROWS_AT_ONCE)
            hidden = result.states.hidden[first - chunk.start : last - chunk.start]
            tokens = prompt[first + 1 : last + 1]
            logits = self.runner.logits(hidden, [chunk.sequence.adapter] * len(tokens))
            found = logprobs_of(self.runner.backend, logits, tokens, top)
            scores += map(self._named, tokens, found)
        chunk.sequence.reads_cache = len(scores) == len(prompt)

    def _named(self, token: int, logprobs: RowLogprobs) -> dict[int, Logprob]:
        """One row's logprobs: the token's own first, then the top ones, each with its text."""
        logprob, rank, top = logprobs
        text_of = self.input_processor.tokenizer.token_text
        found = {token: Logprob(logprob, rank, text_of(token))}
        for place, (other, other_logprob) in enumerate(top, 1):
            found.setdefault(other, Logprob(other_logprob, place, text_of(other)))
        return found

    @contextmanager
    def _failing_alone(self, request: Request) -> Iterator[None]:
        try:
            yield
        except EngineError:  # no request is at fault, and none can go on
            raise
        except Exception as error:
            self.runner.backend.wait()
            request.error = error
            if not isinstance(error, ForerunError):
                logger.exception("Request %r failed.", request.id)


def _needs_logprobs(request: Request) -> bool:
    return request.params.logprobs is not None or request.picks_best


def _span_of(chunk: Chunk, tables: BlockTables = ()) -> Span:
    """The chunk without drafts. Sizing a pass needs no tables."""
    return Span(chunk.sequence.tokens[chunk.start : chunk.end], chunk.start, tables)
