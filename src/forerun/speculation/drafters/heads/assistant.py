"""Drafts with Gemma 4's assistant, which reads the target's KV and so has nothing to prefill."""

import numpy as np

from forerun.backends.backend import Backend, Rows, Span, Weights
from forerun.backends.ops import Matrix, Ops, Tensor
from forerun.cache.manager import CacheManager
from forerun.core.cost_model import BatchShape, CostModel
from forerun.models.heads.assistant import Assistant, TokenClusters
from forerun.models.runner import Runner
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafters.heads.base import LastStateDrafter, StateExpansion, draft_heads
from forerun.speculation.planning.pacing import Frontier
from forerun.speculation.tree import Node


class AssistantDrafter(LastStateDrafter[StateExpansion]):
    """The drafter for an assistant. It writes nothing to the cache."""

    reads_target_kv = True

    def __init__(
        self,
        network: Assistant,
        weights: Weights,
        runner: Runner,
        cache: CacheManager,
        costs: CostModel,
    ) -> None:
        backend = runner.backend
        super().__init__(backend, network, runner.model, costs)
        self._layers = backend.compile(network.advance, weights, runner.cache, [network.width] * 2)
        self._embeddings, self._cache = runner.embedder(), cache
        self._head = (
            _ClusteredHead(backend, weights, network.lm_head.matrix, network.clusters)
            if network.clusters
            else draft_heads(backend, network, weights)[network.lm_head]
        )

    def begin(self, batch: DraftBatch, tree: DraftTree) -> StateExpansion:
        return StateExpansion(tree)

    def can_expand(self, expansion: StateExpansion, node: Node) -> bool:
        return node.parent in expansion.states

    def run(self, frontier: Frontier[StateExpansion]) -> tuple[Rows, BatchShape]:
        waiting = [(expansion, node) for expansion, nodes in frontier.items() for node in nodes]
        if waiting[0][1].parent is None:
            [before] = self.last_states(list(frontier))
        else:
            before = self.backend.stack([each.states[node.parent] for each, node in waiting])
        # Each row attends as the last token that has KV does, and is rotated one position further.
        tables = {each: self._cache.target_tables(each.tree.sequence) for each in frontier}
        spans = [
            Span([node.token], each.tree.start - 1, tables[each], skipped=1)
            for each, node in waiting
        ]
        embedded = self._embeddings([node.token for _, node in waiting])
        states, last = self._layers(spans, embedded, before)
        for (expansion, node), state in zip(waiting, states, strict=True):
            expansion.states[node] = state
        return self._head(last), BatchShape.of(spans)


class _ClusteredHead:
    """An LM head that reads only the rows in the best clusters. Other tokens are never offered."""

    def __init__(
        self, backend: Backend, weights: Weights, table: Matrix, clusters: TokenClusters
    ) -> None:
        def rank(ops: Ops, x: Tensor) -> list[Tensor]:
            return [ops.linear(x, clusters.centroids)]

        def score(ops: Ops, x: Tensor) -> list[Tensor]:
            return [ops.dots(ops.embed(table), x, 1)]

        self._backend, self._clusters = backend, clusters
        self._rank = self._backend.compile(rank, weights, input_widths=[table.inputs])
        self._score = self._backend.compile(score, weights, input_widths=[table.inputs])

    def __call__(self, x: Rows) -> Rows:
        backend, (_, tokens, active) = self._backend, self._clusters
        scores = backend.to_numpy(self._rank((), x)[0])
        logits = backend.new_rows(len(x), tokens.size)
        logits -= np.inf
        for row, best in enumerate(np.argpartition(-scores, active - 1)[:, :active]):
            ids = tokens[best].ravel()
            copies = x[np.full(len(ids), row)]
            logits[row, ids] = self._score([Span(ids.tolist(), 0, ())], copies)[0][:, 0]
        return logits
