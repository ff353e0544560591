"""A language model with KV of its own, which must prefill a sequence before it drafts for it."""

from dataclasses import dataclass, field
from itertools import takewhile

from forerun.backends.backend import Rows, Span
from forerun.cache.validity import LaggingGroup
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import DrafterState, Sequence
from forerun.models.runner import Runner
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafter import DraftBatch, VerifiedDraft
from forerun.speculation.drafters.autoregressive import PREFILL_ROWS
from forerun.speculation.drafters.model.base import ModelDrafter
from forerun.speculation.drafters.model.truncated_context import TruncatedContext
from forerun.speculation.expansion import Expansion
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node

# Under the planner, prefill may take this share of the time that the answer is expected to.
_PREFILL_SHARE = 0.08
_MIN_PREFILL_TOKENS = 64
# And this share of the time that the loss limit has to spare.
_SPARE_SHARE = 0.6


@dataclass
class _ContextInUse:
    """The context of the drafter's last pass over a sequence."""

    context: TruncatedContext


@dataclass(eq=False)
class ContextExpansion(Expansion):
    """An expansion with the part of the sequence that the draft model attends to."""

    context: TruncatedContext = field(kw_only=True)


class SmallModelDrafter(ModelDrafter[ContextExpansion]):
    """A draft model. Its KV is a lagging group of the cache."""

    def __init__(self, runner: Runner, costs: CostModel, kv: LaggingGroup, vocab_size: int) -> None:
        super().__init__("model", runner, costs, vocab_size)
        self._kv = kv
        self._state = DrafterState(lambda sequence: _ContextInUse(self._whole_context(sequence)))

    def begin(self, batch: DraftBatch, tree: DraftTree) -> ContextExpansion:
        context = self._state.of(tree.sequence).context
        backlog = context.backlog(tree.start)
        # A fixed chain never depends on timing, so for that nothing is left out.
        if not tree.limits.fixed and backlog > _MIN_PREFILL_TOKENS:
            affordable = self._affordable_tokens(batch, tree.sequence)
            if backlog > affordable:
                context = context.shortened(tree.start, affordable)
                backlog = context.backlog(tree.start)
        return ContextExpansion(tree, backlog, context.skipped, context=context)

    def uncomputed(self, expansion: ContextExpansion) -> range:
        return expansion.context.uncomputed(expansion.tree.start)

    def prefill(self, expansion: ContextExpansion, indices: range) -> BatchShape:
        span = self._span_over(expansion.context, indices.start, indices.stop)
        self._forward([span])
        self._mark(expansion.context, indices.start, indices.stop)
        return BatchShape.of([span])

    def span(self, expansion: ContextExpansion, nodes: list[Node]) -> Span:
        tree, context = expansion.tree, expansion.context
        if nodes[0] is tree.root:
            return self._span_over(context, self.uncomputed(expansion).start, tree.start + 1)
        return context.cut(span_of(tree, self._kv.tables(tree.sequence), expansion.nodes, nodes))

    def run(self, frontier: Frontier[ContextExpansion]) -> tuple[Rows, BatchShape]:
        result = super().run(frontier)
        for expansion, nodes in frontier.items():
            tree = expansion.tree
            if nodes[0] is tree.root:
                self._mark(expansion.context, self.uncomputed(expansion).start, tree.start + 1)
        return result

    def run_ahead(self, fillers: dict[ContextExpansion, list[int]]) -> tuple[Rows, list[Span]]:
        """The roots' pass, with these tokens after each root, whose KV is not kept. Returns the
        hidden states of all its rows, and its spans."""
        spans = []
        for expansion, tokens in fillers.items():
            span = self.span(expansion, [expansion.tree.root])
            spans.append(span._replace(tokens=[*span.tokens, *tokens]))
        hidden = self._forward(spans)
        for each in fillers:
            self._mark(each.context, self.uncomputed(each).start, each.tree.start + 1)
        return hidden, spans

    def learn(self, verified: VerifiedDraft, proposal: ContextExpansion) -> None:
        """Keeps the drafter's KV for the accepted tokens that it has already computed."""
        tree, stored = verified.tree, proposal.nodes
        kept = verified.accepted_path.path[: len(tree.sequence.tokens) - tree.start]
        rows = [stored.index(node) for node in takewhile(stored.__contains__, kept)]
        self._kv.keep_path(tree.sequence, tree.start, rows, proposal.context.is_exact(tree.start))

    def _whole_context(self, sequence: Sequence) -> TruncatedContext:
        return TruncatedContext(sequence, self._kv)

    def _affordable_tokens(self, batch: DraftBatch, sequence: Sequence) -> int:
        chunk_price = self.costs.seconds(BatchShape(PREFILL_ROWS)) * batch.prices.tokens_per_second
        if not chunk_price:  # nothing has been measured yet
            return PREFILL_ROWS
        allowance = _PREFILL_SHARE * batch.calibration.tokens_to_come(sequence)
        spare = _SPARE_SHARE * batch.prices.spare_seconds * batch.prices.tokens_per_second
        allowance = min(allowance, spare)
        return max(_MIN_PREFILL_TOKENS, int(allowance / chunk_price * PREFILL_ROWS))

    def _span_over(self, context: TruncatedContext, start: int, end: int) -> Span:
        sequence = context.sequence
        return context.cut(Span(sequence.tokens[start:end], start, self._kv.tables(sequence)))

    def _mark(self, context: TruncatedContext, start: int, end: int) -> None:
        """Records that these tokens were computed in this context, which is then the one in use."""
        self._kv.mark(context.sequence, start, end, context.is_exact(start))
        self._state.of(context.sequence).context = context
