"""Drafts with Gemma 4's assistant, which reads the target's KV and so has nothing to prefill."""

import numpy as np

from forerun.backends.backend import Backend, Rows, Span, Weights
from forerun.backends.ops import Ops, Tensor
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
        self._head = draft_heads(backend, network, weights)[network.lm_head]
        self._clusters = network.clusters and _ClusterMask(backend, weights, network.clusters)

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
        logits = self._head(last)
        return self._clusters(last, logits) if self._clusters else logits, BatchShape.of(spans)


class _ClusterMask:
    """Leaves a row only the tokens of its best clusters, as ordered embeddings are trained to.

    Reading just their rows of the head, which lie scattered, takes longer than `DraftHead` does.
    """

    def __init__(self, backend: Backend, weights: Weights, clusters: TokenClusters) -> None:
        def scores(ops: Ops, x: Tensor) -> list[Tensor]:
            return [ops.linear(x, clusters.centroids)]

        self._backend, self._clusters = backend, clusters
        self._scores = backend.compile(scores, weights, None, [clusters.centroids.matrix.inputs])

    def __call__(self, x: Rows, logits: Rows) -> Rows:
        _, tokens, active = self._clusters
        scores = self._backend.to_numpy(self._scores((), x)[0])
        ids = tokens[np.argpartition(-scores, active - 1)[:, :active]].reshape(len(x), -1)
        places = np.arange(len(x))[:, None], ids
        masked = self._backend.new_rows(*logits.shape)
        masked[:] = -np.inf
        masked[places] = logits[places]
        return masked
