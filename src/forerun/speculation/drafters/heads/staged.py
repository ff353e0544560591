"""Drafts with heads whose stage for a node's depth reads its token and its parent's state, as an
MLP speculator's do."""

from functools import partial

from forerun.backends.backend import Backend, Rows, Span, Weights
from forerun.backends.ops import Ops, Tensor
from forerun.core.cost_model import BatchShape
from forerun.models.heads.network import Heads
from forerun.models.model import Model
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import within
from forerun.speculation.drafters.heads.base import LastStateDrafter, StateExpansion, draft_heads
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node


class StagedDrafter(LastStateDrafter[StateExpansion]):
    """The drafter for MLP-speculator heads, with one program for each depth."""

    def __init__(self, backend: Backend, network: Heads, weights: Weights, base: Model) -> None:
        super().__init__(backend, network, base)

        def program(depth: int, ops: Ops, *inputs: Tensor) -> list[Tensor]:
            stage = network.stage(depth)
            x = stage.step(ops, inputs[0] if depth else network.read_target(ops, *inputs))
            last = stage.finish(ops, x)
            return [x] if last is x else [x, last]

        widths = [self._target_widths, *([stage.width] for stage in network.stages[1:])]
        self._programs = [
            backend.compile(partial(program, depth), weights, input_widths=own)
            for depth, own in enumerate(widths)
        ]
        self._heads = draft_heads(backend, network, weights)

    def begin(self, batch: DraftBatch, tree: DraftTree) -> StateExpansion:
        return StateExpansion(tree)

    def can_expand(self, expansion: StateExpansion, node: Node) -> bool:
        return node.depth < len(self._programs) and node.parent in expansion.states

    def run(self, frontier: Frontier[StateExpansion]) -> tuple[Rows, BatchShape]:
        waiting = [(expansion, node) for expansion, nodes in frontier.items() for node in nodes]
        logits: dict[Node, Rows] = {}
        for depth in {node.depth for _, node in waiting}:
            level = [(expansion, node) for expansion, node in waiting if node.depth == depth]
            if depth == 0:
                before = self.last_states([expansion for expansion, _ in level])
            else:
                before = [self.backend.stack([each.states[node.parent] for each, node in level])]
            tokens = within([node.token for _, node in level], self.network.table_rows)
            results = self._programs[depth]([Span(tokens, 0, ())], *before)
            own_logits = self._heads[self.network.stage(depth).lm_head](results[-1])
            rows = zip(level, results[0], self.over_target_ids(own_logits), strict=True)
            for (expansion, node), state, row in rows:
                expansion.states[node], logits[node] = state, row
        return [logits[node] for _, node in waiting], BatchShape(len(waiting))
