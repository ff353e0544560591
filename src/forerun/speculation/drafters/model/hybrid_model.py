"""A draft model with recurrent layers, whose states cannot be taken back to an earlier token."""

from dataclasses import dataclass, field, replace

from forerun.backends.backend import Rows, Span
from forerun.cache.states import Advance, StateGroup
from forerun.cache.validity import LaggingGroup
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import Sequence
from forerun.models.runner import Runner
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafter import DraftBatch, VerifiedDraft
from forerun.speculation.drafters.model.small_model import ContextExpansion, SmallModelDrafter
from forerun.speculation.drafters.model.truncated_context import TruncatedContext
from forerun.speculation.planning.pacing import Frontier


@dataclass(frozen=True)
class _HybridContext(TruncatedContext):
    """A context that has been computed as far as its states have come. They go on across the gap,
    and its KV is valid for all other tokens before them."""

    states: StateGroup = field(kw_only=True)

    def _start_of_gap(self, tokens_before: int) -> int:
        if self.skipped:  # the states may have passed it, and cannot return to move it
            return self.gap_start
        size = self.kv.block_size
        return max(size, tokens_before, self.states.length(self.sequence)) // size * size

    def _first_invalid(self) -> int:
        length = self.states.length(self.sequence)
        return self.gap_end if self.gap_start <= length < self.gap_end else length


class HybridModelDrafter(SmallModelDrafter):
    """A draft model that has recurrent states.

    It saves them only after the sequence's own tokens. So each deeper pass runs all the expanded
    nodes again from the root's states, and accepted ones join the next root's pass. Both cost rows
    that mostly hide under the weight stream.
    """

    def __init__(
        self,
        runner: Runner,
        costs: CostModel,
        kv: LaggingGroup,
        vocab_size: int,
        states: StateGroup,
    ) -> None:
        super().__init__(runner, costs, kv, vocab_size)
        self._states = states

    def begin(self, batch: DraftBatch, tree: DraftTree) -> ContextExpansion:
        return replace(super().begin(batch, tree), kept_nodes=1)

    def prefill(self, expansion: ContextExpansion, indices: range) -> BatchShape:
        advances = {expansion: Advance(expansion.tree.sequence, indices.start, indices.stop)}
        spans = self._saving_spans(advances)
        self._forward(spans)
        self._commit(advances)
        return BatchShape.of(spans)

    def run(self, frontier: Frontier[ContextExpansion]) -> tuple[Rows, BatchShape]:
        if any(len(expansion.nodes) > 1 for expansion in frontier):
            return self._run_spans(frontier, list(map(self._drafts_span, frontier)))
        advances = {
            each: Advance(each.tree.sequence, self.uncomputed(each).start, each.tree.start + 1)
            for each in frontier
        }
        result = self._run_spans(frontier, self._saving_spans(advances))
        self._commit(advances)
        return result

    def learn(self, verified: VerifiedDraft, proposal: ContextExpansion) -> None:
        """Keeps nothing: an accepted token's KV is no use without the states after it."""

    def _whole_context(self, sequence: Sequence) -> TruncatedContext:
        return _HybridContext(sequence, self._kv, states=self._states)

    def _drafts_span(self, expansion: ContextExpansion) -> Span:
        tree, stored = expansion.tree, expansion.nodes
        span = span_of(tree, self._kv.tables(tree.sequence), stored, stored[1:])
        return expansion.context.cut(span)._replace(states=self._states.committed(tree.sequence))

    def _saving_spans(self, advances: dict[ContextExpansion, Advance]) -> list[Span]:
        lent = self._states.lend(list(advances.values()))
        return [
            self._span_over(expansion.context, own.start, own.end)._replace(states=states)
            for (expansion, own), states in zip(advances.items(), lent, strict=True)
        ]

    def _commit(self, advances: dict[ContextExpansion, Advance]) -> None:
        for expansion, (sequence, start, end, _) in advances.items():
            self._states.commit(sequence)
            self._mark(expansion.context, start, end)
