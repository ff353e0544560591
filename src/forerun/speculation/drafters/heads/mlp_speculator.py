"""Drafts with an MLP speculator: the stage for a node's depth reads its parent's state."""

from functools import partial

from forerun.backends.backend import Backend, Rows, Span, Weights
from forerun.backends.ops import Ops, Tensor
from forerun.core.cost_model import BatchShape
from forerun.models.heads.mlp_speculator import MlpSpeculator
from forerun.models.model import Model
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import within
from forerun.speculation.drafters.heads.base import LastStateDrafter
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node


class MlpDrafter(LastStateDrafter):
    def __init__(
        self, backend: Backend, network: MlpSpeculator, weights: Weights, base: Model
    ) -> None:
        super().__init__("mlp_speculator", backend, network, base.vocab_size)

        def stage(index: int, ops: Ops, x: Tensor) -> list[Tensor]:
            x = network.step(ops, index, x)
            return [x, network.logits(ops, index, x)]

        widths = [base.hidden_size] + [network.width] * (len(network.stages) - 1)
        self._stages = [
            backend.compile(partial(stage, index), weights, input_widths=[width])
            for index, width in enumerate(widths)
        ]
        self._table_rows = min(stage.embedding.outputs for stage in network.stages)
        self._states: dict[Node | None, Rows] = {}  # this step's

    def prefill(self, batch: DraftBatch, trees: list[DraftTree]) -> None:
        self._states = {}

    def can_expand(self, tree: DraftTree, node: Node) -> bool:
        return node.depth < len(self._stages) and node.parent in self._states

    def run(self, frontier: Frontier) -> tuple[Rows, BatchShape]:
        waiting = [node for nodes in frontier.values() for node in nodes]
        logits: dict[Node, Rows] = {}
        for depth in {node.depth for node in waiting}:
            nodes = [node for node in waiting if node.depth == depth]
            if depth == 0:
                before = self.last_states(list(frontier))
            else:
                before = self.backend.stack([self._states[node.parent] for node in nodes])
            tokens = within([node.token for node in nodes], self._table_rows)
            states, own_logits = self._stages[depth]([Span(tokens, 0, ())], before)
            self._states.update(zip(nodes, states, strict=True))
            logits.update(zip(nodes, self.over_target_ids(own_logits), strict=True))
        return [logits[node] for node in waiting], BatchShape(len(waiting))
