"""Decides when a block drafter runs, and how far its tree grows."""

from collections import defaultdict

from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.planning.pacing import Frontier, OwnExpansion, ProbeAllowance, affords

# Nodes of one depth that get children. Each costs a ranking of the logits.
_WIDEST_LEVEL = 4
# Where rows cost in steps, a node may pay only together with so many descendants.
_DEPTHS_AHEAD = 3


class BlockPacer:
    """Weighs what a whole block could add to the planned trees against the time of its one pass."""

    def __init__(self, drafter: str, prefill_costs: CostModel, block_costs: CostModel) -> None:
        self._drafter = drafter
        self._prefill_costs = prefill_costs
        self._block_costs = block_costs
        self._allowance = ProbeAllowance()
        self._rows_a_sequence = 1  # in the last pass

    def assume_costs(self, batch: DraftBatch) -> None:
        self._prefill_costs.assume(batch.target_costs)
        self._block_costs.assume(batch.target_costs)

    def record(self, shape: BatchShape, seconds: float) -> None:
        self._block_costs.record(shape, seconds)
        self._rows_a_sequence = shape.rows // shape.sequences

    def admit(self, batch: DraftBatch, depths: dict[OwnExpansion, int]) -> dict[OwnExpansion, int]:
        """Of expansions whose blocks are so deep, those that are worth a pass, each with the depth
        to which its guesses are expected to be verified."""
        if not depths:
            return {}
        prefill = {
            each: self._prefill_costs.seconds(BatchShape(each.backlog)) if each.backlog else 0.0
            for each in depths
        }
        spread = {
            each: seconds / batch.calibration.tokens_to_come(each.tree.sequence)
            for each, seconds in prefill.items()
        }
        ranked = sorted(depths, key=spread.__getitem__)
        chains = {each: self._chain(batch, each.tree, depths[each]) for each in ranked}
        offered = [node.path_prob for tree in batch.planned for node in tree.candidates]
        prices = batch.prices
        for count in dict.fromkeys((len(ranked), (len(ranked) + 1) // 2, 1)):
            chosen = ranked[:count]
            if not affords(batch, self._seconds(chosen), sum(map(prefill.__getitem__, chosen))):
                continue
            hoped = offered + [p for each in chosen for p in self._news(each.tree, chains[each])]
            seconds = self._seconds(chosen) + sum(map(spread.__getitem__, chosen))
            gain = prices.best(hoped)[0] - prices.best(offered)[0]
            if gain > seconds * prices.tokens_per_second:
                self._allowance.reset()
                least = _least_verified(batch, hoped)
                return {each: sum(p >= least for p in chains[each]) for each in chosen}
        probe = self._seconds(ranked[:1]), prefill[ranked[0]]
        return {ranked[0]: 1} if self._allowance.grants(batch, *probe) else {}

    def frontier(
        self, batch: DraftBatch, expansions: list[OwnExpansion], depth: int
    ) -> Frontier[OwnExpansion]:
        """The nodes at this depth that should get children, whoever offered them: the tip of a
        fixed chain, and in a planned tree those that are likely to be verified themselves."""
        levels: Frontier[OwnExpansion] = {}
        hoped = [node.path_prob for tree in batch.planned for node in tree.candidates]
        for expansion in expansions:
            tree = expansion.tree
            below = (child for node in expansion.nodes for child in node.children.values())
            nodes = [node for node in below if node.depth == depth and tree.is_open(node)]
            levels[expansion] = sorted(nodes, key=lambda node: -node.path_prob)[:_WIDEST_LEVEL]
            if nodes and not tree.limits.fixed:
                best = levels[expansion][0].path_prob
                hoped += [best * p for p in self._chain(batch, tree, _DEPTHS_AHEAD)]
        least = _least_verified(batch, hoped)
        kept = {
            each: [node for node in nodes if each.tree.limits.fixed or node.path_prob >= least]
            for each, nodes in levels.items()
        }
        return {each: nodes for each, nodes in kept.items() if nodes}

    def _chain(self, batch: DraftBatch, tree: DraftTree, length: int) -> list[float]:
        """The chance that the first choices are right down to each depth."""
        greedy = tree.sequence.sampler.rules.greedy
        rate = batch.calibration.first_choice_rate(self._drafter, greedy)
        return [rate ** (depth + 1) for depth in range(min(length, tree.limits.depth))]

    def _news(self, tree: DraftTree, chain: list[float]) -> list[float]:
        """The chances of a block's first and second choices, where no other drafter has them."""
        covered = defaultdict[int, float](float)
        for node in tree.candidates:
            covered[node.depth] += node.path_prob
        firsts = [p * max(0.0, 1 - covered[depth]) for depth, p in enumerate(chain, 1)]
        # A second choice is right in about half as large a share of what is left.
        return firsts + [p * (1 - chain[0]) / 2 for p in firsts]

    def _seconds(self, expansions: list[OwnExpansion]) -> float:
        rows, keys = self._rows_a_sequence, sum(each.keys for each in expansions)
        shape = BatchShape(rows * len(expansions), keys, rows * keys, len(expansions))
        return self._block_costs.seconds(shape)


def _least_verified(batch: DraftBatch, path_probs: list[float]) -> float:
    """The least chance at which one of these candidates gets a row; above 1 if none does."""
    count = batch.prices.best(path_probs)[1]
    return sorted(path_probs)[-count] if count else 2.0
