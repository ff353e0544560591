"""Drafts with PARD: an ordinary causal model that was tuned to guess several tokens at once. It
reads the root and then copies of a mask token, and each of those rows guesses the next token."""

from dataclasses import dataclass, field
from itertools import accumulate

from forerun.backends.backend import Rows
from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.block.base import BlockDrafter, BlockExpansion
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.drafters.model.small_model import ContextExpansion, SmallModelDrafter

# Its authors train with 8 guesses a pass, and serve with up to this many.
_PLANNED_DEPTH = 12


@dataclass(eq=False)
class PardExpansion(BlockExpansion):
    """A block with the draft model's own expansion, which holds its context."""

    own: ContextExpansion = field(kw_only=True)


class PardDrafter(BlockDrafter[PardExpansion]):
    """The drafter for a PARD model. `model` keeps its KV, as for any draft model."""

    def __init__(
        self, model: SmallModelDrafter, mask_token: int, block_costs: CostModel, vocab_size: int
    ) -> None:
        super().__init__("pard", model.backend, model.costs, block_costs)
        self.advice = model.advice
        self._model = model
        self._mask_token = mask_token
        self._vocab_size = vocab_size
        runner = model.runner
        network = runner.model
        self._head = DraftHead(runner.backend, runner.weights, network.logits, network.hidden_size)

    def takes(self, tree: DraftTree) -> bool:
        return self._model.takes(tree)

    def begin(self, batch: DraftBatch, tree: DraftTree) -> PardExpansion:
        own, limits = self._model.begin(batch, tree), tree.limits
        depth = limits.depth if limits.fixed else min(limits.depth, _PLANNED_DEPTH)
        depth = min(depth, self._model.runner.model.max_length - tree.start)
        return PardExpansion(tree, own.backlog, own.skipped, depth=depth, own=own)

    def shorten(self, expansion: PardExpansion, depth: int) -> None:
        expansion.depth = min(expansion.depth, depth + 2)

    def uncomputed(self, expansion: PardExpansion) -> range:
        return self._model.uncomputed(expansion.own)

    def prefill(self, expansion: PardExpansion, indices: range) -> BatchShape:
        return self._model.prefill(expansion.own, indices)

    def run_blocks(self, expansions: list[PardExpansion]) -> BatchShape:
        masks = {each.own: [self._mask_token] * (each.depth - 1) for each in expansions}
        hidden, spans = self._model.run_ahead(masks)
        ends = accumulate(len(span.tokens) for span in spans)
        for expansion, end in zip(expansions, ends, strict=True):
            expansion.hidden = hidden[end - expansion.depth : end]
        return BatchShape.of(spans)

    def score(self, hidden: Rows) -> Rows:
        return self._head(hidden)[:, : self._vocab_size]
