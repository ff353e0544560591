"""Drafts with heads that attend over KV of their own, as EAGLE's and MTP layers do.

The row in slot s pairs token s with the state before it, so slot 0 has none. For the sequence's
own tokens that is the target's state. For a draft it is the heads' guess, so an accepted draft's
row is not kept, but computed again from the true state.
"""

from itertools import accumulate

from forerun.backends.backend import Backend, BlockTables, KvCache, Rows, Span, Weights, take_rows
from forerun.backends.ops import Ops, Tensor
from forerun.cache.hidden_states import HiddenStateStore
from forerun.cache.validity import LaggingGroup
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import Sequence
from forerun.models.heads.network import Heads
from forerun.models.model import Model
from forerun.models.runner import HiddenStates
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.autoregressive import within
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.drafters.heads.base import HeadsDrafter, StateExpansion
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node


class AttendingDrafter(HeadsDrafter[StateExpansion]):
    """A drafter whose heads have KV, and one stage for every depth.

    A subclass writes `uncomputed`, and the four methods that follow. Both passes give each row's
    state, and then what its LM head reads if that is something else.
    """

    def tables(self, sequence: Sequence) -> BlockTables:
        raise NotImplementedError

    def compute_known(self, runs: list[tuple[Sequence, range]]) -> tuple[list[Rows], list[Span]]:
        """A pass over sequences' own tokens at these indices, whose KV then stays valid."""
        raise NotImplementedError

    def compute_drafts(self, spans: list[Span], before: Rows) -> list[Rows]:
        """A pass over drafted tokens, given the states of their parents."""
        raise NotImplementedError

    def logits(self, x: Rows) -> Rows:
        raise NotImplementedError

    def begin(self, batch: DraftBatch, tree: DraftTree) -> StateExpansion:
        expansion = StateExpansion(tree)
        expansion.backlog = len(self.uncomputed(expansion))
        return expansion

    def can_expand(self, expansion: StateExpansion, node: Node) -> bool:
        return node.parent in expansion.states

    def run(self, frontier: Frontier[StateExpansion]) -> tuple[Rows, BatchShape]:
        waiting = [(expansion, node) for expansion, nodes in frontier.items() for node in nodes]
        if waiting[0][1].parent is None:
            runs = [
                (each.tree.sequence, range(self.uncomputed(each).start, each.tree.start + 1))
                for each in frontier
            ]
            computed, spans = self.compute_known(runs)
            roots = [end - 1 for end in accumulate(len(span.tokens) for span in spans)]
            results = [take_rows(self.backend, rows, roots) for rows in computed]
        else:
            spans = [
                span_of(each.tree, self.tables(each.tree.sequence), each.nodes, fresh)
                for each, fresh in frontier.items()
            ]
            before = self.backend.stack([each.states[node.parent] for each, node in waiting])
            results = self.compute_drafts(spans, before)
        for (expansion, node), state in zip(waiting, results[0], strict=True):
            expansion.states[node] = state
        return self.over_target_ids(self.logits(results[-1])), BatchShape.of(spans)


class KvHeadsDrafter(AttendingDrafter):
    """The drafter for EAGLE-style heads.

    `store` keeps the target's states until they are prefilled.
    """

    def __init__(
        self,
        backend: Backend,
        network: Heads,
        weights: Weights,
        base: Model,
        costs: CostModel,
        kv: tuple[KvCache, LaggingGroup],
        store: HiddenStateStore,
    ) -> None:
        super().__init__(backend, network, base, costs)
        [stage] = network.stages
        cache, self._kv = kv

        def from_target(ops: Ops, *states: Tensor) -> list[Tensor]:
            return [stage.step(ops, network.read_target(ops, *states))]

        def from_own(ops: Ops, x: Tensor) -> list[Tensor]:
            return [stage.step(ops, x)]

        self._from_target = backend.compile(from_target, weights, cache, self._target_widths)
        self._from_own = backend.compile(from_own, weights, cache, [stage.width])
        self._head = DraftHead(backend, weights, stage.logits, stage.width)
        self._store = store
        self._max_length = network.max_length or base.max_length

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        self._store.write(sequence, start, self._states_read(states))

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and tree.start <= self._max_length

    def can_expand(self, expansion: StateExpansion, node: Node) -> bool:
        fits = expansion.tree.start + node.depth <= self._max_length
        return fits and node.parent in expansion.states

    def uncomputed(self, expansion: StateExpansion) -> range:
        tree = expansion.tree
        return range(min(max(1, self._kv.first_invalid(tree.sequence)), tree.start), tree.start)

    def prefill(self, expansion: StateExpansion, indices: range) -> BatchShape:
        return BatchShape.of(self.compute_known([(expansion.tree.sequence, indices)])[1])

    def tables(self, sequence: Sequence) -> BlockTables:
        return self._kv.tables(sequence)

    def compute_drafts(self, spans: list[Span], before: Rows) -> list[Rows]:
        return self._from_own(list(map(self._embeddable, spans)), before)

    def logits(self, x: Rows) -> Rows:
        return self._head(x)

    def compute_known(self, runs: list[tuple[Sequence, range]]) -> tuple[list[Rows], list[Span]]:
        spans = [
            self._embeddable(Span(each.tokens[at.start : at.stop], at.start, self._kv.tables(each)))
            for each, at in runs
        ]
        before = self.backend.concatenate(
            [self._store.read(sequence, at.start - 1, len(at)) for sequence, at in runs]
        )
        states = self._from_target(spans, *before.swapaxes(0, 1))
        for sequence, at in runs:
            # From one slot earlier, so that the empty slot 0 counts as filled.
            self._kv.mark(sequence, at.start - 1, at.stop)
        return states, spans

    def _embeddable(self, span: Span) -> Span:
        return span._replace(tokens=within(span.tokens, self.network.table_rows))
