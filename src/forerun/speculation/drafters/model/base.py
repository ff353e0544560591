"""A language model as the drafter.

As it stands here, it is a cheaper form of the target that reads the target's KV. Its rows go where
the target's pass will overwrite them, and there is never anything to catch up on.
"""

from itertools import accumulate

from forerun.backends.backend import Rows, Span, index_of
from forerun.core.cost_model import BatchShape, CostModel
from forerun.models.runner import Runner
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter, within
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node


class ModelDrafter(AutoregressiveDrafter):
    advice = "It seldom agrees with the model; use a smaller model of the same family and tuning"

    def __init__(self, name: str, runner: Runner, costs: CostModel, vocab_size: int) -> None:
        super().__init__(name, runner.backend, costs)
        self.runner = runner
        self._vocab_size = vocab_size

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and self.can_expand(tree, tree.root)

    def can_expand(self, tree: DraftTree, node: Node) -> bool:
        return tree.start + node.depth < self.runner.model.max_length

    def span(self, tree: DraftTree, nodes: list[Node]) -> Span:
        """Its last rows are the nodes'."""
        return span_of(tree, self.expanded[tree], nodes)

    def run(self, frontier: Frontier) -> tuple[Rows, BatchShape]:
        spans = [self.span(tree, nodes) for tree, nodes in frontier.items()]
        hidden = self._forward(spans)
        ends = accumulate(len(span.tokens) for span in spans)
        rows = [
            row
            for end, nodes in zip(ends, frontier.values(), strict=True)
            for row in range(end - len(nodes), end)
        ]
        logits = self.runner.logits(hidden[index_of(rows)])
        # Ids that only pad the drafter's vocabulary must never be offered.
        return logits[:, : self._vocab_size], BatchShape.of(spans)

    def _forward(self, spans: list[Span]) -> Rows:
        size = self.runner.model.vocab_size
        known = [span._replace(tokens=within(span.tokens, size)) for span in spans]
        return self.runner.forward(known).hidden
