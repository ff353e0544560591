"""The loop of a block drafter: one pass of its network, and then a tree from that pass's rows."""

from dataclasses import dataclass, field
from typing import TypeVar

from forerun.backends.backend import Backend, Rows
from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter
from forerun.speculation.drafters.block.pacing import BlockPacer
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node

# The LM head scores this many depths together. On a CPU each row of a sketched head costs
# about as much as the first, and a tree often ends before the block does.
_DEPTHS_AT_ONCE = 2


@dataclass(eq=False)
class BlockExpansion(Expansion):
    """An expansion with the rows of its block."""

    depth: int = 0  # how many tokens the block guesses
    hidden: Rows = None  # [depth, width]: what the LM head reads, for each depth
    levels: list[Rows] = field(default_factory=list)  # the logits of the first depths


OwnBlock = TypeVar("OwnBlock", bound=BlockExpansion)


class BlockDrafter(AutoregressiveDrafter[OwnBlock]):
    """A drafter whose root's pass serves every depth. Each node at a depth gets the candidates of
    that depth's row as its children.

    A subclass writes `begin`, `uncomputed`, `prefill`, `run_blocks` and `score`. `costs` are those
    of prefill, and `block_costs` those of a block with its tree.
    """

    def __init__(
        self, name: str, backend: Backend, costs: CostModel, block_costs: CostModel
    ) -> None:
        super().__init__(name, backend, costs)
        self._block_pacer = BlockPacer(name, costs, block_costs)

    def run_blocks(self, expansions: list[OwnBlock]) -> BatchShape:
        """Computes what is still `uncomputed`, and sets each expansion's `hidden`."""
        raise NotImplementedError

    def score(self, hidden: Rows) -> Rows:
        """Runs the LM head."""
        raise NotImplementedError

    def chain(self, waiting: list[tuple[OwnBlock, Node]], logits: list[Rows]) -> Rows:
        """The logits after each node, from those of its depth."""
        return logits

    def shorten(self, expansion: OwnBlock, depth: int) -> None:
        """Learns that no guess beyond this depth is expected to pay."""

    def can_expand(self, expansion: OwnBlock, node: Node) -> bool:
        return node.depth < expansion.depth

    def propose(self, batch: DraftBatch) -> dict[DraftTree, OwnBlock]:
        self._block_pacer.assume_costs(batch)
        begun = [self.begin(batch, tree) for tree in batch.trees]
        begun = [each for each in begun if each.depth > 0]
        fixed = [each for each in begun if each.tree.limits.fixed]
        offered = {each: each.depth for each in begun if not each.tree.limits.fixed}
        planned = self._block_pacer.admit(batch, offered)
        if offered and not planned:
            self._prefill_instalment(batch, list(offered))
        for expansion, depth in planned.items():
            self.shorten(expansion, depth)
        expansions = [*fixed, *planned]
        if not expansions:
            return {}
        for expansion in expansions:
            self._prefill_backlog(batch, expansion)

        started, depth = batch.clock(), 0
        frontier = {each: [each.tree.root] for each in expansions}
        shape = self.run_blocks(expansions)
        while frontier:
            for expansion, nodes in frontier.items():
                expansion.nodes += nodes
            parents = [(each.tree, node) for each, nodes in frontier.items() for node in nodes]
            self.offer(batch, parents, self.run(frontier)[0])
            depth += 1
            deeper = [each for each in frontier if depth < each.depth]
            frontier = self._block_pacer.frontier(batch, deeper, depth)
        self._block_pacer.record(shape, batch.clock() - started)
        return {each.tree: each for each in expansions}

    def run(self, frontier: Frontier[OwnBlock]) -> tuple[Rows, BatchShape]:
        if fresh := [each for each in frontier if each.hidden is None]:
            self.run_blocks(fresh)
        due = {}
        for expansion, nodes in frontier.items():
            start = len(expansion.levels)
            if nodes[0].depth == start:
                limits = expansion.tree.limits
                at_once = limits.fixed or self.backend.has_own_memory
                end = limits.depth if at_once else min(start + _DEPTHS_AT_ONCE, limits.depth)
                due[expansion] = expansion.hidden[start:end]
        if due:
            scored = iter(self.score(self.backend.concatenate(list(due.values()))))
            for expansion, rows in due.items():
                expansion.levels += [next(scored) for _ in range(len(rows))]
        waiting = [(expansion, node) for expansion, nodes in frontier.items() for node in nodes]
        logits = [expansion.levels[node.depth] for expansion, node in waiting]
        return self.chain(waiting, logits), BatchShape(len(waiting))
