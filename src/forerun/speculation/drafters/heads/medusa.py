"""Drafts with Medusa heads. A head never sees the tokens before its own, so one pass of it
serves every node of a level of the tree."""

from functools import partial

from forerun.backends.backend import Backend, Rows, Weights
from forerun.backends.ops import Ops, Tensor
from forerun.core.cost_model import BatchShape
from forerun.models.heads.medusa import Medusa
from forerun.models.model import Model
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.heads.base import LastStateDrafter
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node

# Nodes of a level that get children. Each costs a ranking of the head's logits.
_WIDEST_LEVEL = 6


class MedusaDrafter(LastStateDrafter):
    def __init__(self, backend: Backend, network: Medusa, weights: Weights, base: Model) -> None:
        super().__init__("medusa", backend, network, base.vocab_size)

        def heads(group: range, ops: Ops, x: Tensor) -> list[Tensor]:
            return [network.head(ops, index, x) for index in group]

        def logits(index: int, ops: Ops, x: Tensor) -> list[Tensor]:
            return [network.logits(ops, index, x)]

        compile = partial(backend.compile, weights=weights, input_widths=[base.hidden_size])
        # By a group's first head: the heads that share a projection, then that projection.
        self._programs = {
            group[0]: (compile(partial(heads, group)), compile(partial(logits, index)))
            for index, group in enumerate(network.groups())
        }
        self._heads = len(network.blocks)
        self._levels: dict[DraftTree, list[Rows]] = {}  # this step's logits, by head

    def prefill(self, batch: DraftBatch, trees: list[DraftTree]) -> None:
        self._levels = {tree: [] for tree in trees}

    def can_expand(self, tree: DraftTree, node: Node) -> bool:
        is_next = tree.limits.fixed or node.depth == len(self._levels[tree])
        return is_next and node.depth < self._heads

    def run(self, frontier: Frontier) -> tuple[Rows, BatchShape]:
        for depth, (heads, projection) in self._programs.items():
            trees = [
                tree
                for tree, nodes in frontier.items()
                if len(self._levels[tree]) == depth == nodes[0].depth
            ]
            if not trees:
                continue
            # The heads' states become rows of one product, which reads the projection once.
            states = self.backend.concatenate(heads((), self.last_states(trees)))
            logits = self.over_target_ids(projection((), states)[0])
            for index, tree in enumerate(trees):
                self._levels[tree] += list(logits[index :: len(trees)])
        rows = [
            self._levels[tree][node.depth] for tree, nodes in frontier.items() for node in nodes
        ]
        return rows, BatchShape(len(rows))

    def expand(self, batch: DraftBatch, frontier: Frontier) -> None:
        """Then offers all else that the pass has made free."""
        super().expand(batch, frontier)
        for tree, nodes in frontier.items():
            done, levels = self.expanded[tree], self._levels[tree]
            for depth in range(nodes[0].depth, len(levels)):
                level = [node for node in tree.best_candidates() if node.depth == depth]
                fresh = [n for n in level[:_WIDEST_LEVEL] if n not in done and tree.is_open(n)]
                if fresh:
                    done += fresh
                    parents = [(tree, node) for node in fresh]
                    self.offer(batch, parents, [levels[depth]] * len(fresh))
