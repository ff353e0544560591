"""Chooses how many candidates the target verifies.

Time is priced in tokens: a second costs what the engine has lately been making in one. A choice
is then worth its expected tokens less the price of its time, and taking the best such choice at
every step gives the most tokens a second in the long run. The price never falls below the rate
of plain decoding, so nothing is chosen that is expected to be slower than that.

While the expectations are wrong, a `LossLimit` bounds the damage.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, cycle, islice, takewhile
from typing import NamedTuple

from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.draft import DraftTree
from forerun.speculation.planning.loss_limit import LossLimit

MOST_ROWS_A_TREE = 32
_MOST_ROWS_A_STEP = 192
# In tokens: the Python that handles a row, and a margin for doubt.
_LEAST_ROW_PRICE = 0.02
# Where rows cost nearly a token each, not even a sure guess is worth making.
_HOPELESS_PRICE = 0.85
_STEPS_REMEMBERED = 32
# A row count that once measured dear is never chosen, so nothing would ever correct that. This
# share of the time goes to steps with so many more rows than usual; 0 stands for a plain step.
_PROBING_SHARE = 0.005
_PROBE_ROWS = (2, 1, 0, 4)
# An engine's first steps are plain, since every price is a difference from their time.
_FIRST_PLAIN_STEPS = 2
_CLOCK_NOISE = 1.1  # a step that takes so many times as long may have lost nothing
# In plain steps: costly drafters leave this much of the loss limit to the cheap ones.
_RESERVE = 0.1
_TRIAL_PASS_STEPS = 6.0  # the most that a trial pass may take with its prefill


class StepLoad(NamedTuple):
    """The work of a step before any drafts."""

    shape: BatchShape  # the step without any draft
    decoding: int  # sequences in the step that are past their prompt
    upcoming: int  # sequences that will decode together once the queue has been prefilled


@dataclass(frozen=True)
class RowPrices:
    """What time and extra draft rows cost in this step, in tokens."""

    tokens_per_second: float = 0.0
    totals: list[float] = field(default_factory=lambda: [0.0])  # of 0, 1, ... rows, in tokens
    spare_seconds: float = math.inf  # that drafters' passes may take
    stake: float = math.inf  # the most that rows may cost, times the chance that all are rejected

    @cached_property
    def least_row_price(self) -> float:
        return min((total / rows for rows, total in enumerate(self.totals) if rows), default=1.0)

    def best(self, path_probs: Iterable[float]) -> tuple[float, int]:
        """The surplus in tokens of the best number of candidates to verify, and that number.

        Costs climb in steps, so every number is compared.
        """
        ranked = sorted(path_probs, reverse=True)
        risk = 1 - ranked[0] if ranked else 1.0
        surpluses = [
            gain - price
            for gain, price in zip(accumulate(ranked, initial=0.0), self.totals, strict=False)
            if price * risk <= self.stake
        ]
        surplus = max(surpluses)
        return surplus, surpluses.index(surplus)


class Planner:
    """Prices draft rows, and prunes the trees to those that pay.

    It reads no clock: it is told what each step took.
    """

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.limit = LossLimit()
        self._steps = 0
        self._first_seconds: dict[int, float] = {}  # of the first plain steps, by their rows
        # Fading sums over recent steps, in units of a plain step.
        self._tokens = 1.0
        self._time = 1.0
        self._usual_rows = 0.0  # draft rows in recent steps
        self._chosen_rows = 0  # in this step
        self._most_rows_tried = 0
        self._probes = cycle(_PROBE_ROWS)
        self._next_probe = next(self._probes)
        self._probe_savings = 0.0  # seconds
        self._probe_rate: float | None = None  # the price of time, while this step is a probe

    def seen_excess(self, load: StepLoad, seconds: float) -> float:
        """In tokens, how much longer a step took by the clock than the first plain ones.

        It serves while the costs are still guesses. After that it is 0, since the clock is noisy.
        """
        plain_seconds = self._first_seconds.get(load.shape.rows)
        if self._steps > _STEPS_REMEMBERED or not plain_seconds or load.decoding < load.shape.rows:
            return 0.0
        return (seconds / plain_seconds - _CLOCK_NOISE) * load.decoding

    def prices(self, load: StepLoad, fixed_rows: int, most_rows: int) -> RowPrices | None:
        """The prices of up to so many rows.

        None when no candidate could pay, so that no drafter need run.
        """
        self._probe_rate = None
        if self._steps < _FIRST_PLAIN_STEPS or self.limit.rests:
            return None
        sequences = max(load.decoding, load.upcoming)
        keys = load.shape.keys if sequences == load.shape.rows else 0
        plain_seconds = self.costs.seconds(BatchShape(sequences, keys, keys, sequences))
        rate = sequences / plain_seconds * max(1.0, self._tokens / self._time)

        # Until a row count has been tried, its cost is a guess.
        most_rows = min(_MOST_ROWS_A_STEP, most_rows, 2 * self._most_rows_tried + load.decoding)
        curve = islice(self.costs.hopeful_seconds(load.shape), fixed_rows, None)
        # The first row is always on offer, or dear rows could never earn their own room.
        seconds = list(islice(curve, min(2, most_rows + 1)))
        affordable = seconds[0] + self.limit.room * plain_seconds
        seconds += takewhile(affordable.__ge__, islice(curve, most_rows + 1 - len(seconds)))
        if load.decoding == load.shape.rows and not fixed_rows:
            seconds = self._probe(load, seconds, rate)
        totals = [(own - seconds[0]) * rate + _LEAST_ROW_PRICE * n for n, own in enumerate(seconds)]
        spare_seconds = (self.limit.room - _RESERVE) * plain_seconds
        prices = RowPrices(rate, totals, spare_seconds, self.limit.stake * plain_seconds * rate)
        return prices if prices.least_row_price < _HOPELESS_PRICE else None

    def trial_prices(self, load: StepLoad) -> RowPrices:
        """Prices with time for a drafter's pass and no row. Its guess is judged all the same."""
        plain_seconds = self.costs.seconds(load.shape)
        return RowPrices(load.decoding / plain_seconds, [0.0], _TRIAL_PASS_STEPS * plain_seconds)

    def prune(self, trees: list[DraftTree], prices: RowPrices) -> None:
        """Shares out the rows: the batch's likeliest candidates get them, in whichever tree."""
        offered = {tree: tree.best_candidates() for tree in trees}
        ranked = sorted(
            (node for nodes in offered.values() for node in nodes), key=lambda node: -node.path_prob
        )
        _, count = prices.best(node.path_prob for node in ranked)
        chosen = set(ranked[:count])
        self._chosen_rows, self._most_rows_tried = count, max(count, self._most_rows_tried)
        for tree, nodes in offered.items():
            tree.keep(chosen.intersection(nodes))

    def record_step(self, load: StepLoad, tokens: int, seconds: float) -> None:
        """Updates the price of time from a step in which every sequence was decoding."""
        self._steps += 1
        if self._steps <= _FIRST_PLAIN_STEPS:
            self._first_seconds[load.shape.rows] = seconds
        plain_seconds = self.costs.seconds(load.shape)
        tokens_each = tokens / load.decoding
        # A drafter's prefill is a one-off that says nothing about the steps to come.
        time = min(seconds / plain_seconds, tokens_each + 1)
        keep = 1 - 1 / _STEPS_REMEMBERED
        self._tokens = self._tokens * keep + tokens_each
        self._time = self._time * keep + time
        self._probe_savings += _PROBING_SHARE * seconds
        if self._probe_rate is None:
            self._usual_rows += (self._chosen_rows - self._usual_rows) / 8
        else:
            self._probe_savings -= max(0.0, seconds - tokens / self._probe_rate)
        self._chosen_rows, self._probe_rate = 0, None

    def _probe(self, load: StepLoad, seconds: list[float], rate: float) -> list[float]:
        """The costs as they are or, when a probe can be afforded, as it pretends they are."""
        usual = min(round(self._usual_rows), len(seconds) - 1)
        wanted = min(usual + self._next_probe, len(seconds) - 1) if self._next_probe else 0
        if self._probe_savings < seconds[0] / 4:
            return seconds
        self._probe_savings -= seconds[0] / 4
        self._probe_rate = rate
        self._next_probe = next(self._probes)
        if not wanted:
            return seconds[:1]
        self.costs.doubt(beyond_rows=load.shape.rows + usual)
        return seconds[:1] * (wanted + 1)
