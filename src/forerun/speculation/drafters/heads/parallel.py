"""Drafts with heads that never see the drafted tokens, as Medusa's do not. So one pass of a head
serves every node of a level of the tree."""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from forerun.backends.backend import Backend, Rows, Weights
from forerun.backends.ops import Ops, Tensor
from forerun.core.cost_model import BatchShape
from forerun.models.heads.network import Heads
from forerun.models.model import Model
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.heads.base import LastStateDrafter, draft_heads
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node

# Nodes of a level that get children. Each costs a ranking of the head's logits.
_WIDEST_LEVEL = 6


@dataclass(eq=False)
class _LevelExpansion(Expansion):
    levels: list[Rows] = field(default_factory=list)  # the logits so far, by depth


class ParallelDrafter(LastStateDrafter[_LevelExpansion]):
    """The drafter for Medusa-style heads.

    Heads that share an LM head run together, so that it is read once.
    """

    sees_its_drafts = False

    def __init__(self, backend: Backend, network: Heads, weights: Weights, base: Model) -> None:
        super().__init__(backend, network, base)

        def heads(depths: list[int], ops: Ops, *states: Tensor) -> list[Tensor]:
            x = network.read_target(ops, *states)
            return [network.stage(depth).finish(ops, x) for depth in depths]

        # By a group's first depth: the heads that share an LM head, then that LM head.
        self._programs = {}
        lm_heads = draft_heads(backend, network, weights)
        all_depths = range(len(network.stages))
        for lm_head, group in groupby(all_depths, lambda depth: network.stage(depth).lm_head):
            depths = list(group)
            self._programs[depths[0]] = (
                backend.compile(partial(heads, depths), weights, input_widths=self._target_widths),
                lm_heads[lm_head],
            )

    def begin(self, batch: DraftBatch, tree: DraftTree) -> _LevelExpansion:
        return _LevelExpansion(tree)

    def can_expand(self, expansion: _LevelExpansion, node: Node) -> bool:
        is_next = expansion.tree.limits.fixed or node.depth == len(expansion.levels)
        return is_next and node.depth < len(self.network.stages)

    def run(self, frontier: Frontier[_LevelExpansion]) -> tuple[Rows, BatchShape]:
        for depth, (heads, lm_head) in self._programs.items():
            due = [
                expansion
                for expansion, nodes in frontier.items()
                if len(expansion.levels) == depth == nodes[0].depth
            ]
            if not due:
                continue
            # The heads' states become rows of one product.
            states = self.backend.concatenate(heads((), *self.last_states(due)))
            logits = self.over_target_ids(lm_head(states))
            for index, expansion in enumerate(due):
                expansion.levels += list(logits[index :: len(due)])
        rows = [each.levels[node.depth] for each, nodes in frontier.items() for node in nodes]
        return rows, BatchShape(len(rows))

    def expand(self, batch: DraftBatch, frontier: Frontier[_LevelExpansion]) -> None:
        """Expands the frontier, and then the other nodes whose logits its pass has computed."""
        super().expand(batch, frontier)
        for depth in range(max(len(expansion.levels) for expansion in frontier)):
            parents, logits = [], []
            for expansion, nodes in frontier.items():
                tree, done, levels = expansion.tree, expansion.nodes, expansion.levels
                if nodes[0].depth <= depth < len(levels):
                    level = [node for node in tree.best_candidates() if node.depth == depth]
                    fresh = [n for n in level[:_WIDEST_LEVEL] if n not in done and tree.is_open(n)]
                    done += fresh
                    parents += [(tree, node) for node in fresh]
                    logits += [levels[depth]] * len(fresh)
            if parents:
                self.offer(batch, parents, logits)
