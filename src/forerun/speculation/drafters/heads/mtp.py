"""Drafts with an MTP layer.

Its KV keeps up with the target's, a block at a time. That takes only the layer's first few
matrices, about 1% of the target's work, and spares the budget a hidden state for every token.
"""

from functools import partial

from forerun.backends.backend import Backend, BlockTables, KvCache, Rows, Span, Weights
from forerun.backends.graph import trace
from forerun.backends.ops import Ops, Tensor
from forerun.cache.hidden_states import UnreadStates
from forerun.core.cost_model import CostModel
from forerun.core.sequence import Sequence
from forerun.models.heads.mtp import AnyMtp
from forerun.models.kv_only import kv_only
from forerun.models.runner import HiddenStates, Runner
from forerun.speculation.drafters.autoregressive import SHORT_BACKLOG
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.drafters.heads.base import StateExpansion
from forerun.speculation.drafters.heads.with_kv import AttendingDrafter


class MtpDrafter(AttendingDrafter):
    """The drafter for an MTP layer. The embedding and the LM head are those that `runner` holds."""

    advice = (
        "Fine-tuning a model leaves its MTP layer stale; `forerun train --init mtp` tunes it, and "
        "--no-default-drafters leaves it out"
    )

    def __init__(
        self,
        backend: Backend,
        network: AnyMtp,
        weights: Weights,
        runner: Runner,
        costs: CostModel,
        storage: KvCache,
        pools: int,
        unread: UnreadStates,
    ) -> None:
        super().__init__(backend, network, runner.model, costs)

        def layer(ops: Ops, embedded: Tensor, x: Tensor) -> list[Tensor]:
            x = network.advance(ops, embedded, x)
            last = network.finish(ops, x)
            return [x] if last is x else [x, last]

        base = runner.model
        widths = [base.hidden_size, network.width]
        self._layer = backend.compile(layer, weights, storage, widths)
        fill = partial(kv_only(trace(layer, 2)).run, None)
        self._fill = backend.compile(fill, weights, storage, widths)
        self._head = DraftHead(runner.backend, runner.weights, base.logits, base.hidden_size)
        self._embeddings = runner.embedder()
        self._pools, self._unread = pools, unread
        # A first pass touches fresh memory, and the planner would take its time for the usual.
        span, before = Span([0], 1, [[0, 0]] * pools), backend.new_rows(1, network.width)
        self._fill([span], self._embeddings(span.tokens), before)
        self._head(self.compute_drafts([span], before)[-1])

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        """Fills a block's KV before the prefix cache is offered it."""
        [rows] = self._states_read(states)
        # An answer may end before its accepted path does.
        ends_block = self._unread.add(sequence, start, rows[: len(sequence.tokens) - start])
        due = self._unread.indices(sequence)
        if due and (ends_block or len(due) > SHORT_BACKLOG):
            [span], before = self._take([(sequence, due)])
            self._fill([span], self._embeddings(span.tokens), before)

    def uncomputed(self, expansion: StateExpansion) -> range:
        return self._unread.indices(expansion.tree.sequence, expansion.tree.start)

    def tables(self, sequence: Sequence) -> BlockTables:
        return [*self._unread.group.tables(sequence)] * self._pools

    def compute_known(self, runs: list[tuple[Sequence, range]]) -> tuple[list[Rows], list[Span]]:
        spans, before = self._take(runs)
        return self.compute_drafts(spans, before), spans

    def compute_drafts(self, spans: list[Span], before: Rows) -> list[Rows]:
        tokens = [token for span in spans for token in span.tokens]
        return self._layer(spans, self._embeddings(tokens), before)

    def logits(self, x: Rows) -> Rows:
        return self._head(x)

    def _take(self, runs: list[tuple[Sequence, range]]) -> tuple[list[Span], Rows]:
        spans = [
            Span(each.tokens[at.start : at.stop], at.start, self.tables(each)) for each, at in runs
        ]
        return spans, self.backend.concatenate([self._unread.take(*run) for run in runs])
