"""Decides when a costly drafter runs: its next pass, a probe, or a rest."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.expansion import Expansion
from forerun.speculation.tree import Node

OwnExpansion = TypeVar("OwnExpansion", bound=Expansion)  # a drafter's own kind
# Nodes for a drafter to look beyond, by tree.
Frontier = dict[OwnExpansion, list[Node]]

_PROBING_SHARE = 0.01
_PASSES_AHEAD = 6
_LEAST_INSTALMENT = 64  # tokens
# Of the time to spare. The rest is for the first drafts, without which a prefill is wasted.
_PREFILL_SHARE = 0.7
_WIDTHS = (1, 2, 4, 8)  # nodes a tree that one pass may expand


def affords(batch: DraftBatch, pass_seconds: float, prefill_seconds: float = 0.0) -> bool:
    """Whether the loss limit has room for a drafter's pass, and for the prefill before it."""
    return batch.clock() + pass_seconds + prefill_seconds / _PREFILL_SHARE <= batch.deadline


class ProbeAllowance:
    """The time budget for trying a resting drafter again.

    A resting drafter teaches nothing, so it may use a small share of the time to try again.
    """

    def __init__(self) -> None:
        self._since: float | None = None

    def allows(self, now: float, seconds: float) -> bool:
        """Whether a probe of so many seconds should be made now.

        Call it at each step of a rest.

        `now` counts only time spent decoding, or each request after a pause would pay for a probe.
        """
        if self._since is None:
            self._since = now
        if (now - self._since) * _PROBING_SHARE < seconds:
            return False
        self.reset()
        return True

    def grants(self, batch: DraftBatch, pass_seconds: float, prefill_seconds: float) -> bool:
        """`allows`, for a planned tree, whose probes must also keep within the loss limit."""
        return affords(batch, pass_seconds, prefill_seconds) and (
            batch.is_trial or self.allows(batch.seconds_decoded, pass_seconds + prefill_seconds)
        )

    def reset(self) -> None:
        self._since = None


class CircuitBreaker:
    """Suspends a drafter on a fixed length whose first token is hardly ever accepted."""

    WINDOW = 64
    LEAST_RATE = 0.05
    # A failed retry is followed by at least this many steps without drafts.
    _LEAST_REST = 32

    def __init__(self) -> None:
        self.engaged = False
        self._outcomes: deque[bool] = deque(maxlen=self.WINDOW)
        self._allowance = ProbeAllowance()
        self._retry_seconds = 0.0
        self._rested = 0

    def allows(self, now: float) -> bool:
        if not self.engaged or self._outcomes[-1]:
            return True
        self._rested += 1
        return self._rested > self._LEAST_REST and self._allowance.allows(now, self._retry_seconds)

    def record(self, accepted: bool, seconds: float) -> None:
        """Records whether a chain's first token was accepted.

        `seconds` is what the step took: a retry is expected to cost as much.
        """
        self._outcomes.append(accepted)
        hits = sum(self._outcomes)
        self.engaged = len(self._outcomes) == self.WINDOW and hits < self.LEAST_RATE * self.WINDOW
        self._retry_seconds = seconds
        self._rested = 0


class Pacer:
    """Weighs what a drafter's next pass could add to the planned trees against its time."""

    def __init__(self, drafter: str, costs: CostModel, usual_rate: float) -> None:
        self._drafter = drafter
        self._usual_rate = usual_rate
        self._costs = costs
        self._allowance = ProbeAllowance()

    def admit(self, batch: DraftBatch, offered: list[OwnExpansion]) -> list[OwnExpansion]:
        """The expansions that are worth drafting for, given the prefill that each still needs."""
        if not offered:
            return []
        prefill = {each: self._prefill_seconds(each.backlog) for each in offered}
        spread = {
            each: seconds / batch.calibration.tokens_to_come(each.tree.sequence)
            for each, seconds in prefill.items()
        }
        ranked = sorted(offered, key=spread.__getitem__)
        for count in dict.fromkeys((len(ranked), (len(ranked) + 1) // 2, 1)):
            roots = {each: [each.tree.root] for each in ranked[:count]}
            pass_seconds = self._costs.seconds(BatchShape(count))
            if not affords(batch, pass_seconds, sum(prefill[each] for each in roots)):
                continue
            if self._surplus(batch, roots, sum(spread[each] for each in roots)) > 0:
                self._allowance.reset()
                return ranked[:count]
        probe = self._costs.seconds(BatchShape(1)), prefill[ranked[0]]
        return ranked[:1] if self._allowance.grants(batch, *probe) else []

    def instalment(self, batch: DraftBatch, expansion: Expansion) -> int:
        """The tokens to prefill now of a backlog that would pay, but cannot be afforded at once."""
        spare = _PREFILL_SHARE * (batch.deadline - batch.clock())
        seconds = self._prefill_seconds(expansion.backlog)
        if expansion.backlog < 2 * _LEAST_INSTALMENT or seconds <= spare:
            return 0
        tokens = int(expansion.backlog * spare / seconds) if seconds else 0
        if tokens < _LEAST_INSTALMENT:
            return 0
        spread = seconds / batch.calibration.tokens_to_come(expansion.tree.sequence)
        return tokens if self._surplus(batch, {expansion: [expansion.tree.root]}, spread) > 0 else 0

    def next_frontier(
        self,
        batch: DraftBatch,
        expansions: list[OwnExpansion],
        can_expand: Callable[[OwnExpansion, Node], bool],
    ) -> Frontier[OwnExpansion]:
        """The nodes that the next pass should expand; none if it would not pay."""
        if not expansions or not affords(batch, self._costs.seconds(BatchShape(1))):
            return {}
        waiting = {}
        for expansion in expansions:
            tree, done = expansion.tree, expansion.nodes
            nodes = [
                node
                for node in tree.best_candidates()
                if node not in done and tree.is_open(node) and can_expand(expansion, node)
            ]
            if nodes := nodes[: tree.limits.rows + 1 - len(done)]:
                waiting[expansion] = nodes
        # Likeliest first, so that a node's parent is expanded with it, if not before.
        ranked = [(expansion, node) for expansion, nodes in waiting.items() for node in nodes]
        ranked.sort(key=lambda entry: -entry[1].path_prob)

        best: Frontier[OwnExpansion] = {}
        best_surplus = 0.0
        counts = (1, *(width * len(waiting) for width in _WIDTHS)) if ranked else ()
        for count in {min(count, len(ranked)) for count in counts}:
            frontier: Frontier[OwnExpansion] = {}
            for expansion, node in ranked[:count]:
                frontier.setdefault(expansion, []).append(node)
            if (surplus := self._surplus(batch, frontier)) > best_surplus:
                best, best_surplus = frontier, surplus
        return best

    def _surplus(
        self, batch: DraftBatch, frontier: Frontier[OwnExpansion], extra_seconds: float = 0.0
    ) -> float:
        """Expected tokens from a pass over the frontier, less the price of its time.

        Where costs climb in steps, one pass may pay only together with those after it.
        """
        hoped, tips = [], []
        rows = keys = pairs = 0
        for expansion, nodes in frontier.items():
            greedy = expansion.tree.sequence.sampler.rules.greedy
            rate = batch.calibration.first_choice_rate(self._drafter, greedy, self._usual_rate)
            for node in nodes:
                # A second choice is right in about half as large a share of what is left.
                hoped += [node.unclaimed * rate, node.unclaimed * (1 - rate) * rate / 2]
                tips.append((node.unclaimed * rate, rate))
            own_rows = len(nodes) + expansion.repeated_rows
            rows += own_rows
            keys += expansion.keys
            pairs += expansion.keys * own_rows

        prices = batch.prices
        shape = BatchShape(rows, keys, pairs, len(frontier))
        pass_price = self._costs.seconds(shape) * prices.tokens_per_second
        path_probs = [node.path_prob for tree in batch.planned for node in tree.candidates]
        spent = prices.best(path_probs)[0] + extra_seconds * prices.tokens_per_second
        for _ in range(_PASSES_AHEAD):
            path_probs += hoped
            spent += pass_price
            surplus = prices.best(path_probs)[0] - spent
            tips = [(path_prob * rate, rate) for path_prob, rate in tips]
            hoped = [path_prob for path_prob, _ in tips]
            if surplus > 0 or sum(hoped) < pass_price:
                break
        return surplus

    def _prefill_seconds(self, tokens: int) -> float:
        """The time to prefill so many tokens, beyond the pass that they share with the root."""
        if not tokens:
            return 0.0
        return max(
            0.0, self._costs.seconds(BatchShape(tokens + 1)) - self._costs.seconds(BatchShape(1))
        )
