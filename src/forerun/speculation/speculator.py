"""Runs the drafters and the planner before each pass of the target, and teaches them after it."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun.config.engine import EngineConfig
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import Sequence
from forerun.errors import EngineError, first_line
from forerun.models.runner import HiddenStates
from forerun.speculation.acceptance import Exact
from forerun.speculation.draft import DraftLimits, DraftTree
from forerun.speculation.drafter import AnyDrafter, DraftBatch, VerifiedDraft
from forerun.speculation.drafters.linear.drafter import LinearDrafter
from forerun.speculation.monitor import DrafterMonitor
from forerun.speculation.planning.calibration import Calibration
from forerun.speculation.planning.planner import MOST_ROWS_A_TREE, Planner, RowPrices, StepLoad
from forerun.speculation.stats import DrafterStats, SpeculationStats
from forerun.utils.log import logger

# Asks for KV room for so many draft rows of a sequence, and says for how many there is.
Reserve = Callable[[Sequence, int], int]
_NO_DRAFT = DraftLimits()


@dataclass
class DrafterSet:
    """The drafters, in the order in which they run: a costly one builds on the cheap ones."""

    planned: list[AnyDrafter] = field(default_factory=list)  # when the size is automatic
    fixed: list[AnyDrafter] = field(default_factory=list)  # when it is fixed
    chosen: list[AnyDrafter] = field(default_factory=list)  # those that the user asked for
    warmable: LinearDrafter | None = None  # the one of `planned` that `forerun warm` prepares

    def all(self) -> list[AnyDrafter]:
        return list(dict.fromkeys(self.planned + self.fixed))

    def drop(self, drafter: AnyDrafter) -> None:
        for drafters in (self.planned, self.fixed, self.chosen):
            if drafter in drafters:
                drafters.remove(drafter)


class StepDrafts(NamedTuple):
    """What `Speculator.draft` made in one step, to be handed back to `Speculator.learn`."""

    load: StepLoad
    trees: dict[Sequence, DraftTree]
    shown: dict[AnyDrafter, list[DraftTree]]  # the trees that each drafter could add to
    proposals: dict[AnyDrafter, Mapping[DraftTree, Any]]  # of those that did not fail


class Speculator:
    """The drafters, the planner and the monitor, behind the calls that a step makes."""

    def __init__(
        self,
        config: EngineConfig,
        drafter_set: DrafterSet,
        rule: Exact,
        costs: CostModel,
        vocab_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafter_set = drafter_set
        self.rule = rule
        self.clock = clock
        self.planner = Planner(costs)
        self._calibration = Calibration()
        self.monitor = DrafterMonitor(self._calibration)
        self._config = config
        self._vocab_size = vocab_size
        self._drafter_seconds = 0.0  # since the step began
        self._drafts_rest = False  # no planned tree could pay in this step
        self._staked_seconds: float | None = None  # on this step's planned trees, if it has any

    def stats(self) -> SpeculationStats:
        """A snapshot, with an entry for every drafter that was loaded."""
        stats = self.monitor.stats.snapshot()
        stats.plain_step_seconds = self.planner.costs.seconds(BatchShape(1))
        loaded = [drafter.name for drafter in self.drafter_set.chosen + self.drafter_set.all()]
        names = dict.fromkeys([*loaded, *stats.drafters])
        stats.drafters = {name: stats.drafters.get(name) or DrafterStats() for name in names}
        for name, own in stats.drafters.items():
            breaker = self.monitor.breakers.get(name)
            if name not in loaded:
                own.state = "failed"
            elif breaker and breaker.engaged:
                own.state = "suspended"
        return stats

    def refresh(self) -> None:
        """Takes up what warming has made since the start. Call it only between requests."""
        if drafter := self.drafter_set.warmable:
            with self._guard(drafter):
                drafter.refresh()

    def empty_tree(self, sequence: Sequence) -> DraftTree:
        return DraftTree(sequence, _NO_DRAFT, self._calibration, self._vocab_size)

    def draft(
        self,
        sequences: list[Sequence],
        load: StepLoad,
        reserve: Reserve,
        most_rows: int = sys.maxsize,
    ) -> StepDrafts:
        """A tree for each decoding sequence, pruned to the rows that are worth verifying. All
        together have at most `most_rows` beside their roots."""
        started = self.clock()
        depths = {sequence: self._depth(sequence, load) for sequence in sequences if most_rows}
        drafting = [sequence for sequence, depth in depths.items() if depth > 0]
        trees: dict[Sequence, DraftTree] = {}
        for sequence in drafting:
            if self.fixed_length(sequence) is not None:
                rows = reserve(sequence, min(depths[sequence], most_rows))
                most_rows -= rows
                trees[sequence] = self._tree(sequence, DraftLimits(rows, rows, fixed=True))
        fixed = list(trees.values())

        automatic = [sequence for sequence in drafting if sequence not in trees]
        prices = None
        if automatic and self.drafter_set.planned:
            is_untried = any(map(self.monitor.is_untried, self.drafter_set.chosen))
            self.planner.limit.lend_for_trial(is_untried)
            fixed_rows = sum(tree.limits.rows for tree in fixed)
            most_rows = min(most_rows, MOST_ROWS_A_TREE * len(automatic))
            prices = self.planner.prices(load, fixed_rows, most_rows)
            if is_untried and not prices:
                prices = self.planner.trial_prices(load)
        self._drafts_rest = bool(automatic) and not prices
        if prices:
            min_path_prob = prices.least_row_price
            for sequence in automatic:
                rows = reserve(sequence, MOST_ROWS_A_TREE)
                limits = DraftLimits(min(rows, depths[sequence]), rows, False, min_path_prob)
                trees[sequence] = self._tree(sequence, limits)
        planned = list(trees.values())[len(fixed) :]
        for sequence in sequences:
            if sequence not in trees:
                trees[sequence] = self.empty_tree(sequence)

        drafts = StepDrafts(load, trees, {}, {})
        self._drafter_seconds = 0.0
        if fixed or planned:
            self._run_drafters(drafts, fixed, planned, prices or RowPrices(), started)
        for tree in fixed:
            tree.keep(tree.candidates)
        if prices:
            self.planner.prune(planned, prices)
        elif automatic and (self.planner.limit.rests or load.shape.rows == 1):
            for drafter in self.drafter_set.chosen:  # a long rest is reported like any other
                self.monitor.stats.drafters[drafter.name].steps += 1
                self.monitor.judge_worth(drafter, fixed=False)
        self._staked_seconds = self.clock() - started if prices and not fixed else None
        return drafts

    def observe(
        self, sequence: Sequence, start: int, states: HiddenStates, rows: list[int]
    ) -> None:
        """Shows the drafters the states of `rows`, which are the tokens from `start` on."""
        # It can miss a step, and in a crowd its copies of the states would cost 0.3% for nothing.
        excused = self.drafter_set.warmable if self._drafts_rest else None
        for drafter in self.drafter_set.all():
            if drafter.reads_states and drafter is not excused:
                with self._guard(drafter):
                    drafter.observe(sequence, start, states.pick(rows))

    def learn(
        self,
        drafts: StepDrafts,
        verified_drafts: list[VerifiedDraft],
        shape: BatchShape,
        step_seconds: float,
    ) -> None:
        """Teaches the drafters, the monitor and the planner a step's outcome.

        `shape` is the pass as it ran, drafts included.
        """
        lengths = {self.fixed_length(verified.tree.sequence) for verified in verified_drafts}
        if lengths <= {0} or not self.drafter_set.all():
            return
        started, load = self.clock(), drafts.load
        self.monitor.stats.seconds += step_seconds - self._drafter_seconds  # those count already
        tokens = sum(len(verified.accepted_path.tokens) for verified in verified_drafts)
        if load.decoding == load.shape.rows:
            self.planner.record_step(load, tokens, step_seconds)
        if self._staked_seconds is None and not drafts.shown:  # a rest must cost next to nothing
            self.planner.limit.record(0.0, load.decoding)
            return
        for drafter, proposals in drafts.proposals.items():
            with self._guard(drafter):
                for verified in verified_drafts:
                    if verified.tree in proposals:
                        drafter.learn(verified, proposals[verified.tree])

        costs = self.planner.costs
        plain = BatchShape(load.decoding, load.shape.keys, sequences=load.decoding)
        token_seconds = costs.seconds(plain) / load.decoding
        extra_seconds = max(0.0, costs.seconds(shape) - costs.seconds(load.shape))
        row_seconds = extra_seconds / max(1, shape.rows - load.shape.rows)
        for verified in verified_drafts:
            self.monitor.credit(verified, token_seconds, row_seconds)
        self._judge(drafts, verified_drafts, step_seconds)

        saved = 0.0
        if self._staked_seconds is not None:
            spent = self._staked_seconds + extra_seconds + self.clock() - started
            lost = max(spent / token_seconds, self.planner.seen_excess(load, step_seconds))
            saved = tokens - len(verified_drafts) - lost
        self.planner.limit.record(saved / load.decoding, load.decoding)

    def finish(self, sequence: Sequence) -> None:
        self._calibration.learn_length(sequence)
        chosen = [self.monitor.stats.drafters[drafter.name] for drafter in self.drafter_set.chosen]
        self.planner.limit.renew(chosen)
        for drafter in self.drafter_set.all():
            with self._guard(drafter):
                drafter.finish(sequence)

    def warn_of_idle_options(self, sequence: Sequence) -> None:
        length = self.fixed_length(sequence)
        drafters = self.drafter_set.planned if length is None else self.drafter_set.fixed
        if length and not drafters:
            self.monitor.warn_once(
                "request's length",
                "A request set num_speculative_tokens, but speculation is off in this engine.",
            )
        if sequence.prediction and (length == 0 or all(d.name != "prediction" for d in drafters)):
            self.monitor.warn_once(
                "request's prediction",
                "A request's prediction goes unused, because num_speculative_tokens is fixed; "
                "leave that unset.",
            )

    def _tree(self, sequence: Sequence, limits: DraftLimits) -> DraftTree:
        return DraftTree(sequence, limits, self._calibration, self._vocab_size)

    def fixed_length(self, sequence: Sequence) -> int | None:
        own = sequence.sampler.rules.params.num_speculative_tokens
        return self._config.num_speculative_tokens if own is None else own

    def _depth(self, sequence: Sequence, load: StepLoad) -> int:
        crowd = self._config.speculative_disable_by_batch_size
        if crowd and load.decoding >= crowd:
            return 0
        # The target adds one token of its own to whatever it accepts.
        depth = sequence.max_length - len(sequence.tokens) - 1
        if self._config.speculative_max_model_len:
            depth = min(depth, self._config.speculative_max_model_len - len(sequence.tokens))
        length = self.fixed_length(sequence)
        return min(depth, MOST_ROWS_A_TREE if length is None else length)

    def _run_drafters(
        self,
        drafts: StepDrafts,
        fixed: list[DraftTree],
        planned: list[DraftTree],
        prices: RowPrices,
        started: float,
    ) -> None:
        decoded = self.monitor.stats.seconds
        for drafter in self.drafter_set.all():
            trees = planned.copy() if drafter in self.drafter_set.planned else []
            if fixed and drafter in self.drafter_set.fixed:
                breaker = self.monitor.breakers[drafter.name]
                if breaker.allows(decoded):
                    trees += fixed[:1] if breaker.engaged else fixed
            if trees := [tree for tree in trees if drafter.takes(tree)]:
                drafts.shown[drafter] = trees
                self.monitor.stats.drafters[drafter.name].steps += 1
                keeps = self.rule.needs_distributions
                with self._guard(drafter):
                    drafts.proposals[drafter] = drafter.propose(
                        DraftBatch(
                            trees,
                            planned,
                            prices,
                            self._calibration,
                            self.clock,
                            keeps,
                            decoded,
                            started + prices.spare_seconds,
                            self.planner.costs,
                            drafter in self.drafter_set.chosen and self.monitor.is_untried(drafter),
                        )
                    )

    def _judge(
        self, drafts: StepDrafts, verified_drafts: list[VerifiedDraft], step_seconds: float
    ) -> None:
        by_name = {drafter.name: drafter for drafter in drafts.shown}
        for verified in verified_drafts:
            tree = verified.tree
            if tree.limits.fixed and len(tree.rows) > 1:
                self.monitor.judge_chain(verified, by_name[str(tree.rows[1].drafter)], step_seconds)
        for drafter in self.drafter_set.chosen:
            if drafter in drafts.shown:
                fixed = any(tree.limits.fixed for tree in drafts.shown[drafter])
                self.monitor.judge_worth(drafter, fixed)
                self.planner.limit.trust(self.monitor.stats.drafters[drafter.name])

    @contextmanager
    def _guard(self, drafter: AnyDrafter) -> Iterator[None]:
        """Times a drafter, and drops it if it fails: no answer depends on it."""
        started = self.clock()
        try:
            yield
        except EngineError:  # a rank has gone, which is not the drafter's fault
            raise
        except Exception as error:
            self.drafter_set.drop(drafter)
            logger.error(
                "The drafter %s failed and is dropped (%s: %s). Requests go on without it.",
                drafter.name,
                type(error).__name__,
                first_line(error),
            )
            logger.debug("The drafter's failure:", exc_info=True)
        seconds, stats = self.clock() - started, self.monitor.stats
        stats.drafters[drafter.name].seconds += seconds
        stats.seconds += seconds
        self._drafter_seconds += seconds
