"""Drafts with DFlash, DFlash2 and DSpark.

Slot s of the drafter's KV comes from the target's states at token s. The block's rows lie from the
root's slot on, and are never marked as valid.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from forerun.backends.backend import Backend, KvCache, Rows, Span, Weights
from forerun.backends.ops import Matrix
from forerun.backends.sampling import PLAIN_GREEDY, Ranking
from forerun.cache.hidden_states import HiddenStateStore
from forerun.cache.validity import LaggingGroup
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.cost_model import BatchShape, CostModel
from forerun.core.sequence import Sequence
from forerun.models.heads.chainers import CandidateSelector
from forerun.models.heads.dflash import DFlash
from forerun.models.runner import HiddenStates
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import DraftBatch
from forerun.speculation.drafter_spec import DrafterResources
from forerun.speculation.drafters.autoregressive import within
from forerun.speculation.drafters.block.base import BlockDrafter, BlockExpansion
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.tree import Node

# A planned block is cut to what can pay, but not below this: its rows see each other, and were
# trained as a whole.
_LEAST_ROWS = 8


class DFlashCache(NamedTuple):
    """What a DFlash drafter keeps in the cache."""

    storage: KvCache
    kv: LaggingGroup
    states: HiddenStateStore  # the target's, until they are prefilled


@dataclass(eq=False)
class DFlashExpansion(BlockExpansion):
    """A block with what its chainer has computed."""

    markov_states: dict[Node | None, Rows] = field(default_factory=dict)
    candidates: dict[int, list[int]] = field(default_factory=dict)  # the selector's, by depth


class DFlashDrafter(BlockDrafter[DFlashExpansion]):
    """The drafter for `DFlash`. What that borrows runs from the target's own weights."""

    reads_states = True
    advice = "Run `forerun doctor` with the same options to find out why"

    def __init__(
        self,
        backend: Backend,
        checkpoint: HeadsCheckpoint,
        network: DFlash,
        weights: Weights,
        resources: DrafterResources,
        cache: DFlashCache,
        costs: tuple[CostModel, CostModel],
    ) -> None:
        super().__init__(network.method, backend, *costs)
        self.checkpoint = checkpoint
        self.network = network
        runner, width = resources.runner, network.width
        base = runner.model
        self._reserve = resources.cache.reserve
        storage, self._kv, self._store = cache
        self._vocab_size = base.vocab_size

        def holder(matrix: Matrix) -> tuple[Backend, Weights]:
            is_lent = matrix in (base.embedding, base.head.matrix)
            return (runner.backend, runner.weights) if is_lent else (backend, weights)

        def compiled(function: Any, *widths: int, cache: KvCache | None = None) -> Any:
            return backend.compile(lambda *given: [function(*given)], weights, cache, widths)

        lender, table = holder(network.embedding)
        self._embed = lender.compile(lambda ops: [network.embed(ops)], table)
        taps = [base.hidden_size] * len(network.aux_layers)
        self._store_context = compiled(network.store_context, *taps, cache=storage)
        self._decode = compiled(network.decode, width, cache=storage)
        self._head = DraftHead(*holder(network.lm_head.matrix), network.logits, width)
        if network.token_map is not None:
            self._spread = backend.spreader(network.token_map, base.vocab_size)
        if markov := network.markov:
            self._bias = backend.compile(markov, weights, None, [width, markov.rank])
            self._first_state = backend.new_rows(1, markov.rank)[0]
        if network.confidence:
            self._confidence = compiled(network.confidence, width)
        self._chances: Rows = None  # the confidence head's, for each row of the last `run`
        if selector := network.selector:
            self._query = compiled(selector.query, width)
            self._edges = compiled(selector.score, selector.rank)

    def observe(self, sequence: Sequence, start: int, states: HiddenStates) -> None:
        # An observer may have added others.
        self._store.write(sequence, start, states.aux_hidden_states[: len(self.network.aux_layers)])

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and tree.start < self.network.max_length

    def begin(self, batch: DraftBatch, tree: DraftTree) -> DFlashExpansion:
        # The whole block needs slots, however few of its guesses are verified.
        room = self._reserve(tree.sequence, tree.start + self.network.rows) - tree.start
        expansion = DFlashExpansion(tree, depth=room - self.network.first_guess)
        expansion.backlog = len(self.uncomputed(expansion))
        return expansion

    def shorten(self, expansion: DFlashExpansion, depth: int) -> None:
        least = _LEAST_ROWS - self.network.first_guess
        expansion.depth = min(expansion.depth, max(least, depth + 2))

    def uncomputed(self, expansion: DFlashExpansion) -> range:
        tree = expansion.tree
        return range(min(self._kv.first_invalid(tree.sequence), tree.start), tree.start)

    def prefill(self, expansion: DFlashExpansion, indices: range) -> BatchShape:
        self._store_contexts([(expansion.tree.sequence, indices)])
        return BatchShape(len(indices))

    def run_blocks(self, expansions: list[DFlashExpansion]) -> BatchShape:
        runs = [(each.tree.sequence, self.uncomputed(each)) for each in expansions]
        if runs := [(sequence, indices) for sequence, indices in runs if indices]:
            self._store_contexts(runs)
        network, spans = self.network, []
        for expansion in expansions:
            tree, masks = expansion.tree, network.first_guess + expansion.depth - 1
            tokens = [tree.root.token, *[network.mask_token] * masks]
            tokens = within(tokens, network.embedding.outputs)
            spans.append(Span(tokens, tree.start, self._kv.tables(tree.sequence)))
        [embedded] = self._embed([Span([t for span in spans for t in span.tokens], 0, ())])
        [hidden] = self._decode(spans, embedded)
        ends = accumulate(len(span.tokens) for span in spans)
        for expansion, end in zip(expansions, ends, strict=True):
            expansion.hidden = hidden[end - expansion.depth : end]
        return BatchShape.of(spans)

    def score(self, hidden: Rows) -> Rows:
        return self._over_target_ids(self._head(hidden))

    def chain(self, waiting: list[tuple[DFlashExpansion, Node]], logits: list[Rows]) -> Rows:
        markov, selector = self.network.markov, self.network.selector
        if self.network.method == "dflash":
            return logits
        hidden = self.backend.stack([each.hidden[node.depth] for each, node in waiting])
        if selector:
            return self._selected(selector, waiting, logits, hidden)
        previous = [node.token for _, node in waiting]
        tokens = _tokens_span(previous, markov.table) if markov else []
        if self.network.confidence:
            self._chances = self.backend.to_numpy(self._confidence(tokens, hidden)[0])[:, 0]
        if not markov:
            return logits
        before = [each.markov_states.get(node.parent, self._first_state) for each, node in waiting]
        biases, states = self._bias(tokens, hidden, self.backend.stack(before))
        for (expansion, node), state in zip(waiting, states, strict=True):
            expansion.markov_states[node] = state
        biases = self._over_target_ids(biases)
        known = min(biases.shape[1], len(logits[0]))  # each may lack some of the padding
        return [row[:known] + bias[:known] for row, bias in zip(logits, biases, strict=True)]

    def reweigh(self, row: int, ranking: Ranking) -> Ranking:
        """The first choice's share and the confidence head both estimate its chance."""
        if self._chances is None or not ranking or math.isnan(self._chances[row]):
            return ranking
        (token, share), *others = ranking
        return [(token, (share + float(self._chances[row])) / 2), *others]

    def _selected(
        self,
        selector: CandidateSelector,
        waiting: list[tuple[DFlashExpansion, Node]],
        logits: list[Rows],
        hidden: Rows,
    ) -> Rows:
        """Logits that are -inf for all but each depth's candidates."""
        rows: list[int] = []
        tokens: list[int] = []
        for row, (expansion, node) in enumerate(waiting):
            if node.depth not in expansion.candidates:
                ranking = self.backend.sample(logits[row], PLAIN_GREEDY, selector.top_k)
                expansion.candidates[node.depth] = [token for token, _ in ranking]
            tokens += expansion.candidates[node.depth]
            rows += [row] * (len(tokens) - len(rows))
        result = self.backend.new_rows(len(logits), len(logits[0])) - math.inf
        if tokens:  # there are none if the logits are not numbers
            before = _tokens_span([node.token for _, node in waiting], selector.predecessors)
            [queries] = self._query(before, hidden)
            [edges] = self._edges(_tokens_span(tokens, selector.successors), queries[rows])
            result[rows, tokens] = self.backend.stack(logits)[rows, tokens] + edges[:, 0]
        return result

    def _store_contexts(self, runs: list[tuple[Sequence, range]]) -> None:
        spans = [Span([0] * len(at), at.start, self._kv.tables(each)) for each, at in runs]
        states = self.backend.concatenate(
            [self._store.read(sequence, at.start, len(at)) for sequence, at in runs]
        )
        self._store_context(spans, *states.swapaxes(0, 1))
        for sequence, at in runs:
            self._kv.mark(sequence, at.start, at.stop)

    def _over_target_ids(self, logits: Rows) -> Rows:
        if self.network.token_map is not None:
            logits = self._spread(logits)
        return logits[:, : self._vocab_size]


def _tokens_span(tokens: list[int], table: Matrix) -> list[Span]:
    """The spans of a program that only looks these tokens up."""
    return [Span(within(tokens, table.outputs), 0, ())]
