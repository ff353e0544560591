"""A language model as the drafter."""

from collections.abc import Callable
from itertools import accumulate

from forerun.backends.backend import Rows, Span, take_rows
from forerun.cache.manager import CacheManager
from forerun.core.cost_model import BatchShape, CostModel
from forerun.models.runner import Runner
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import AutoregressiveDrafter, within
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import Frontier, OwnExpansion
from forerun.speculation.tree import Node


class ModelDrafter(AutoregressiveDrafter[OwnExpansion]):
    """Runs a language model over spans that a subclass lays out."""

    advice = "It seldom agrees with the model; use a smaller model of the same family and tuning"

    def __init__(self, name: str, runner: Runner, costs: CostModel, vocab_size: int) -> None:
        super().__init__(name, runner.backend, costs)
        self.runner = runner
        self.head: Callable[[Rows], Rows] = runner.logits  # a cheaper one may take its place
        self._vocab_size = vocab_size

    def span(self, expansion: OwnExpansion, nodes: list[Node]) -> Span:
        """A span whose last rows are the nodes'."""
        raise NotImplementedError

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and tree.start < self.runner.model.max_length

    def can_expand(self, expansion: OwnExpansion, node: Node) -> bool:
        return expansion.tree.start + node.depth < self.runner.model.max_length

    def run(self, frontier: Frontier[OwnExpansion]) -> tuple[Rows, BatchShape]:
        spans = [self.span(expansion, nodes) for expansion, nodes in frontier.items()]
        return self._run_spans(frontier, spans)

    def _run_spans(
        self, frontier: Frontier[OwnExpansion], spans: list[Span]
    ) -> tuple[Rows, BatchShape]:
        hidden = self._forward(spans)
        ends = accumulate(len(span.tokens) for span in spans)
        rows = [
            row
            for end, nodes in zip(ends, frontier.values(), strict=True)
            for row in range(end - len(nodes), end)
        ]
        logits = self.head(take_rows(self.backend, hidden, rows))
        # Ids that only pad the drafter's vocabulary must never be offered.
        return logits[:, : self._vocab_size], BatchShape.of(spans)

    def _forward(self, spans: list[Span]) -> Rows:
        size = self.runner.model.vocab_size
        known = [span._replace(tokens=within(span.tokens, size)) for span in spans]
        return self.runner.forward(known).hidden


class SelfDrafter(ModelDrafter[Expansion]):
    """A cheaper form of the target that reads the target's KV. Its rows go where the target's
    pass will overwrite them, and it never has anything to prefill."""

    def __init__(self, name: str, runner: Runner, costs: CostModel, cache: CacheManager) -> None:
        super().__init__(name, runner, costs, runner.model.vocab_size)
        self._cache = cache

    def begin(self, batch: DraftBatch, tree: DraftTree) -> Expansion:
        is_recurrent = self._cache.target_states(tree.sequence) is not None
        return Expansion(tree, kept_nodes=0) if is_recurrent else Expansion(tree)

    def span(self, expansion: Expansion, nodes: list[Node]) -> Span:
        tree, stored = expansion.tree, expansion.nodes
        tables = self._cache.target_tables(tree.sequence)
        if states := self._cache.target_states(tree.sequence):
            # No state is kept for a draft, so each pass starts again from the root.
            span = span_of(tree, tables, stored, stored)._replace(states=states)
        else:
            span = span_of(tree, tables, stored, nodes)
        return span._replace(adapter=tree.sequence.adapter)
