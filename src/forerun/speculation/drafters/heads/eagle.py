"""Drafts with EAGLE heads.

The row in slot s pairs token s with the state before it, so slot 0 has none. For the sequence's
own tokens that is the target's state. For a draft it is the heads' guess, so an accepted draft's
row is not kept, but computed again from the true state.
"""

from itertools import accumulate

from forerun.backends.backend import Backend, KvCache, Rows, Span, Weights
from forerun.backends.ops import Ops, Tensor
from forerun.cache.validity import Cursor
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import Sequence
from forerun.models.heads.eagle import Eagle, Eagle3
from forerun.models.runner import HiddenStates
from forerun.speculation.draft import DraftTree, span_of
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafter_spec import DrafterResources
from forerun.speculation.drafters.autoregressive import PREFILL_ROWS, SHORT_BACKLOG, within
from forerun.speculation.drafters.heads.base import HeadsDrafter
from forerun.speculation.drafters.heads.hidden_state_store import HiddenStateStore
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node


def parts_read(network: Eagle) -> int:
    """How many of the target's states a token the heads read."""
    return len(network.aux_layers) or 1


class EagleDrafter(HeadsDrafter):
    network: Eagle

    def __init__(
        self,
        backend: Backend,
        network: Eagle,
        weights: Weights,
        cache: KvCache,
        costs: CostModel,
        store: HiddenStateStore,
        resources: DrafterResources,
    ) -> None:
        base = resources.runner.model
        name = "eagle3" if isinstance(network, Eagle3) else "eagle"
        super().__init__(name, backend, costs, network, base.vocab_size)

        def from_target(ops: Ops, *states: Tensor) -> list[Tensor]:
            return [network.step(ops, network.read_target(ops, *states))]

        def from_own(ops: Ops, x: Tensor) -> list[Tensor]:
            return [network.step(ops, x)]

        def logits(ops: Ops, x: Tensor) -> list[Tensor]:
            return [network.logits(ops, x)]

        target_widths = [base.hidden_size] * parts_read(network)
        self._from_target = backend.compile(from_target, weights, cache, target_widths)
        self._from_own = backend.compile(from_own, weights, cache, [network.width])
        self._logits = backend.compile(logits, weights, input_widths=[network.width])
        self._store = store
        self._valid_slots = resources.new_valid_slots()
        self._states: dict[Node | None, Rows] = {}  # this step's

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        aux_hidden_states = states.aux_hidden_states[: len(self.network.aux_layers)]
        self._store.write(sequence.block_table, start, aux_hidden_states or [states.hidden])

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and tree.start <= self.network.max_length

    def can_expand(self, tree: DraftTree, node: Node) -> bool:
        return node.parent in self._states and tree.start + node.depth <= self.network.max_length

    def backlog(self, tree: DraftTree) -> int:
        notes = tree.sequence.notes_of(self.name)
        if not notes:
            notes["cursor"] = Cursor(self._valid_slots, tree.sequence)
        cursor: Cursor = notes["cursor"]
        return max(0, tree.start - max(1, cursor.position()))

    def prefill(self, batch: DraftBatch, trees: list[DraftTree]) -> None:
        self._states = {}
        for tree in trees:
            while (backlog := self.backlog(tree)) > SHORT_BACKLOG:
                started = batch.clock()
                spans = [self._span(tree, tree.start - backlog, min(backlog, PREFILL_ROWS))]
                self._read(spans)
                self.backend.wait()
                self.costs.record(BatchShape.of(spans), batch.clock() - started)

    def run(self, frontier: Frontier) -> tuple[Rows, BatchShape]:
        nodes = [node for nodes in frontier.values() for node in nodes]
        if nodes[0].parent is None:
            backlogs = {tree: self.backlog(tree) for tree in frontier}
            spans = [self._span(tree, tree.start - n, n + 1) for tree, n in backlogs.items()]
            ends = accumulate(len(span.tokens) for span in spans)
            read = self._read(spans)
            states = self.backend.stack([read[end - 1] for end in ends])
        else:
            spans = [
                self._embeddable(span_of(tree, self.expanded[tree], fresh))
                for tree, fresh in frontier.items()
            ]
            before = self.backend.stack([self._states[node.parent] for node in nodes])
            states = self._from_own(spans, before)[0]
        self._states.update(zip(nodes, states, strict=True))
        return self.over_target_ids(self._logits((), states)[0]), BatchShape.of(spans)

    def _span(self, tree: DraftTree, start: int, count: int) -> Span:
        sequence = tree.sequence
        return self._embeddable(
            Span(sequence.tokens[start : start + count], start, sequence.block_table)
        )

    def _embeddable(self, span: Span) -> Span:
        return span._replace(tokens=within(span.tokens, self.network.embedding.outputs))

    def _read(self, spans: list[Span]) -> Rows:
        """Runs the sequences' own tokens, whose rows stay valid."""
        before = self.backend.concatenate(
            [self._store.read(span.block_table, span.start - 1, len(span.tokens)) for span in spans]
        )
        states = self._from_target(spans, *before.swapaxes(0, 1))[0]
        for span in spans:
            # From one slot earlier, so that the empty slot 0 counts as filled.
            self._valid_slots.mark(span.block_table, span.start - 1, span.start + len(span.tokens))
        return states
