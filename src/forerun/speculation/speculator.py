"""Runs the drafters and the planner before each pass of the target, and teaches them after it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from forerun.config.engine import EngineConfig
from forerun.errors import EngineError, first_line
from forerun.log import logger
from forerun.models.runner import States
from forerun.speculation.acceptance import Exact
from forerun.speculation.calibration import Calibration
from forerun.speculation.context import Context
from forerun.speculation.costs import CostModel, Work
from forerun.speculation.draft import DraftTree, Limits
from forerun.speculation.drafter import BatchDrafter, Outcome, Round
from forerun.speculation.planner import MOST_ROWS_A_TREE, Load, Planner, RowPrices
from forerun.speculation.review import Review

# Asks for KV room for so many draft rows of a sequence, and says for how many there is.
Reserve = Callable[[Context, int], int]


@dataclass
class Lineup:
    """The drafters, in the order in which they run: a costly one builds on the cheap ones."""

    planned: list[BatchDrafter] = field(default_factory=list)  # when the size is automatic
    fixed: list[BatchDrafter] = field(default_factory=list)  # when it is fixed
    chosen: list[BatchDrafter] = field(default_factory=list)  # those that the user asked for

    def all(self) -> list[BatchDrafter]:
        return list(dict.fromkeys(self.planned + self.fixed))

    def drop(self, drafter: BatchDrafter) -> None:
        for drafters in (self.planned, self.fixed, self.chosen):
            if drafter in drafters:
                drafters.remove(drafter)


class Speculator:
    def __init__(
        self,
        config: EngineConfig,
        lineup: Lineup,
        rule: Exact,
        costs: CostModel,
        vocab_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.lineup = lineup
        self.rule = rule
        self.clock = clock
        self.planner = Planner(costs)
        self._calibration = Calibration()
        self.review = Review(self._calibration)
        self._config = config
        self._vocab_size = vocab_size
        self._shown: dict[BatchDrafter, set[DraftTree]] = {}  # in this step

    def empty_tree(self, context: Context) -> DraftTree:
        return self._tree(context, Limits())

    def draft(self, contexts: list[Context], load: Load, reserve: Reserve) -> list[DraftTree]:
        """A tree for each decoding sequence, pruned to the rows that are worth verifying."""
        self._shown = {}
        depths = {context: self._depth(context, load) for context in contexts}
        drafting = [context for context in contexts if depths[context] > 0]
        trees: dict[Context, DraftTree] = {}
        for context in drafting:
            if self._fixed_length(context) is not None:
                rows = reserve(context, depths[context])
                trees[context] = self._tree(context, Limits(rows, rows, fixed=True))
        fixed = list(trees.values())

        automatic = [context for context in drafting if context not in trees]
        prices = None
        if automatic and self.lineup.planned:
            fixed_rows = sum(tree.limits.rows for tree in fixed)
            prices = self.planner.prices(load, fixed_rows, len(automatic))
        if prices:
            least_reach = prices.least_row_price
            for context in automatic:
                rows = reserve(context, MOST_ROWS_A_TREE)
                limits = Limits(min(rows, depths[context]), rows, False, least_reach)
                trees[context] = self._tree(context, limits)
        planned = list(trees.values())[len(fixed) :]

        self._run_drafters(fixed, planned, prices or RowPrices())
        for tree in fixed:
            tree.keep(tree.candidates)
        if prices:
            self.planner.prune(planned, prices)
        return [trees.get(context) or self.empty_tree(context) for context in contexts]

    def observe(self, context: Context, start: int, states: States, rows: list[int]) -> None:
        """These rows of a pass are now the sequence's tokens from `start` on."""
        for drafter in self.lineup.all():
            if drafter.reads_states:
                with self._guard(drafter):
                    drafter.observe(context, start, states.pick(rows))

    def learn(self, outcomes: list[Outcome], load: Load, work: Work, step_seconds: float) -> None:
        """`work` is the pass as it ran, drafts included."""
        lengths = {self._fixed_length(outcome.tree.context) for outcome in outcomes}
        if lengths <= {0} or not self.lineup.all():
            return
        for drafter, trees in self._shown.items():
            with self._guard(drafter):
                for outcome in outcomes:
                    if outcome.tree in trees:
                        drafter.learn(outcome)

        costs = self.planner.costs
        token_seconds = costs.seconds(Work(load.decoding, load.work.keys)) / load.decoding
        extra_seconds = max(0.0, costs.seconds(work) - costs.seconds(load.work))
        row_seconds = extra_seconds / max(1, work.rows - load.work.rows)
        for outcome in outcomes:
            self.review.credit(outcome, token_seconds, row_seconds)
        self.review.stats.seconds += step_seconds
        if load.decoding == load.work.rows:
            tokens = sum(len(outcome.verdict.tokens) for outcome in outcomes)
            self.planner.record_step(load, tokens, step_seconds)
        self._judge(outcomes, step_seconds)

    def finish(self, context: Context) -> None:
        self._calibration.learn_length(context)
        for drafter in self.lineup.all():
            with self._guard(drafter):
                drafter.finish(context)

    def warn_of_idle_options(self, context: Context) -> None:
        length = self._fixed_length(context)
        drafters = self.lineup.planned if length is None else self.lineup.fixed
        if length and not drafters:
            self.review.warn_once(
                "request's length",
                "A request set num_speculative_tokens, but speculation is off in this engine.",
            )
        if context.prediction and (length == 0 or all(d.name != "prediction" for d in drafters)):
            self.review.warn_once(
                "request's prediction",
                "A request's prediction goes unused, because num_speculative_tokens is fixed; "
                "leave that unset.",
            )

    def _tree(self, context: Context, limits: Limits) -> DraftTree:
        return DraftTree(context, limits, self._calibration, self._vocab_size)

    def _fixed_length(self, context: Context) -> int | None:
        own = context.sampler.rules.params.num_speculative_tokens
        return self._config.num_speculative_tokens if own is None else own

    def _depth(self, context: Context, load: Load) -> int:
        crowd = self._config.speculative_disable_by_batch_size
        if crowd and load.decoding >= crowd:
            return 0
        # The target adds one token of its own to whatever it accepts.
        depth = context.max_length - len(context.tokens) - 1
        if self._config.speculative_max_model_len:
            depth = min(depth, self._config.speculative_max_model_len - len(context.tokens))
        length = self._fixed_length(context)
        return min(depth, MOST_ROWS_A_TREE if length is None else length)

    def _run_drafters(
        self, fixed: list[DraftTree], planned: list[DraftTree], prices: RowPrices
    ) -> None:
        decoded = self.review.stats.seconds
        for drafter in self.lineup.all():
            trees = planned.copy() if drafter in self.lineup.planned else []
            if fixed and drafter in self.lineup.fixed:
                brake = self.review.brakes[drafter.name]
                if brake.allows(decoded):
                    trees += fixed[:1] if brake.engaged else fixed
            if trees := [tree for tree in trees if drafter.takes(tree)]:
                self._shown[drafter] = set(trees)
                self.review.stats.drafters[drafter.name].steps += 1
                keeps = self.rule.needs_distributions
                with self._guard(drafter):
                    drafter.propose(
                        Round(trees, planned, prices, self._calibration, self.clock, keeps, decoded)
                    )

    def _judge(self, outcomes: list[Outcome], step_seconds: float) -> None:
        by_name = {drafter.name: drafter for drafter in self._shown}
        for outcome in outcomes:
            tree = outcome.tree
            if tree.limits.fixed and len(tree.rows) > 1:
                self.review.judge_chain(outcome, by_name[str(tree.rows[1].drafter)], step_seconds)
        for drafter in self.lineup.chosen:
            if drafter in self._shown:
                fixed = any(tree.limits.fixed for tree in self._shown[drafter])
                self.review.judge_worth(drafter, fixed)

    @contextmanager
    def _guard(self, drafter: BatchDrafter) -> Iterator[None]:
        """Times a drafter, and drops it if it fails: no answer depends on it."""
        started = self.clock()
        try:
            yield
        except EngineError:  # a rank has gone, which is not the drafter's fault
            raise
        except Exception as error:
            self.lineup.drop(drafter)
            logger.error(
                "The drafter %s failed and is dropped (%s: %s). Requests go on without it.",
                drafter.name,
                type(error).__name__,
                first_line(error),
            )
            logger.debug("The drafter's failure:", exc_info=True)
        self.review.stats.drafters[drafter.name].seconds += self.clock() - started
