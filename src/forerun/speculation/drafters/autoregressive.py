"""The loop of a drafter that runs a network: each pass looks one token beyond some nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

from forerun.backends.backend import Backend, Rows
from forerun.backends.sampling import Ranking
from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter, DraftBatch
from forerun.speculation.drafters.chains import ChainDrafting
from forerun.speculation.planning.calibration import USUAL_FIRST_CHOICE_RATE
from forerun.speculation.planning.pacing import Frontier, OwnExpansion, Pacer
from forerun.speculation.tree import Node

# A drafter with KV of its own prefills in passes of this many rows.
PREFILL_ROWS = 256
# A backlog up to this long rides along with the root's pass.
SHORT_BACKLOG = 16
_BRANCHES = 4


def within(tokens: Iterable[int], table_rows: int) -> list[int]:
    """The tokens, with 0 for ids that only pad the target's vocabulary and so have no embedding."""
    return [token if token < table_rows else 0 for token in tokens]


class AutoregressiveDrafter(BatchDrafter[OwnExpansion]):
    """A drafter that needs a pass for each depth. A fixed chain gets one pass a token. A planned
    tree gets passes for as long as they pay, each over its likeliest nodes, whoever offered them.

    A subclass writes `begin` and `run` and, if it keeps KV, `uncomputed` and `prefill`.
    """

    sees_its_drafts = True  # a pass reads the tokens of its nodes
    usual_rate = USUAL_FIRST_CHOICE_RATE  # of right first choices, until it has been measured

    def __init__(self, name: str, backend: Backend, costs: CostModel) -> None:
        self.name = name
        self.backend = backend
        self.costs = costs
        self._pacer = Pacer(name, costs, self.usual_rate)

    def begin(self, batch: DraftBatch, tree: DraftTree) -> OwnExpansion:
        """Makes a tree's `Expansion`. It may yet be turned down, so this changes nothing."""
        raise NotImplementedError

    def uncomputed(self, expansion: OwnExpansion) -> range:
        """The first run of indices before the root that have no KV. The last run ends there."""
        return range(expansion.tree.start, expansion.tree.start)

    def prefill(self, expansion: OwnExpansion, indices: range) -> BatchShape:
        """Computes the KV of these tokens of the sequence."""
        raise NotImplementedError

    def run(self, frontier: Frontier[OwnExpansion]) -> tuple[Rows, BatchShape]:
        """Logits over the target's ids after each node, in order. Each expansion's `nodes` end
        with its part of the frontier. A root's pass also computes what is still `uncomputed`."""
        raise NotImplementedError

    def can_expand(self, expansion: OwnExpansion, node: Node) -> bool:
        return True

    def reweigh(self, row: int, ranking: Ranking) -> Ranking:
        """The best tokens of a row of the last `run`, each with the confidence to offer it at."""
        return ranking

    def propose(self, batch: DraftBatch) -> dict[DraftTree, OwnExpansion]:
        self.costs.assume(batch.target_costs)
        begun = [self.begin(batch, tree) for tree in batch.trees]
        fixed = [each for each in begun if each.tree.limits.fixed]
        offered = [each for each in begun if not each.tree.limits.fixed]
        planned = self._pacer.admit(batch, offered)
        if offered and not planned:
            self._prefill_instalment(batch, offered)
        for expansion in fixed + planned:
            self._prefill_backlog(batch, expansion)

        if queue := self.backend.queue:
            ChainDrafting(self, queue, _BRANCHES).draft(batch, fixed + planned)
        if roots := {each: [each.tree.root] for each in fixed + planned if not each.nodes}:
            self.expand(batch, roots)
        while frontier := self._next_frontier(batch, fixed, planned):
            self.expand(batch, frontier)
        return {each.tree: each for each in fixed + planned}

    def follow(
        self, batch: DraftBatch, tree: DraftTree, tokens: Iterable[int]
    ) -> Iterator[tuple[Rows, float]]:
        """Drafts along known tokens, whatever it would have guessed. Yields its logits for each
        of them that it can reach, with the seconds of that pass."""
        expansion, node = self.begin(batch, tree), tree.root
        self._prefill_backlog(batch, expansion)
        for token in tokens:
            if node.parent and not self.can_expand(expansion, node):
                return
            expansion.nodes.append(node)
            started = batch.clock()
            logits = self.run({expansion: [node]})[0][0]
            self.backend.wait()
            yield logits, batch.clock() - started
            node = node.add_child(token, self.name)

    def expand(self, batch: DraftBatch, frontier: Frontier[OwnExpansion]) -> None:
        """One timed pass over the frontier, whose best guesses join the trees."""
        started = batch.clock()
        for expansion, nodes in frontier.items():
            expansion.nodes += nodes
        logits, shape = self.run(frontier)
        parents = [(each.tree, node) for each, nodes in frontier.items() for node in nodes]
        self.offer(batch, parents, logits)
        self.costs.record(shape, batch.clock() - started)

    def offer(self, batch: DraftBatch, parents: list[tuple[DraftTree, Node]], logits: Rows) -> None:
        """Samples a row of logits for each parent as the target would, and adds the children."""
        metadatas = [tree.sequence.sampler.metadata(parent.path) for tree, parent in parents]
        ranking_of = self.backend.sample_rows(logits, metadatas.__getitem__, _BRANCHES)
        for row, (tree, parent) in enumerate(parents):
            ranking = self.reweigh(row, ranking_of(row))
            for token, share in ranking[: 1 if tree.limits.fixed else None]:
                child = tree.add(self.name, parent, token, share)
                if child and tree.limits.fixed and batch.keeps_distributions:
                    child.drawn_from = self.backend.probabilities(logits[row], metadatas[row])

    def _next_frontier(
        self, batch: DraftBatch, fixed: list[OwnExpansion], planned: list[OwnExpansion]
    ) -> Frontier[OwnExpansion]:
        frontier = self._pacer.next_frontier(batch, planned, self.can_expand)
        for expansion in fixed:
            for tip in expansion.nodes[-1].children.values():
                if expansion.tree.is_open(tip) and self.can_expand(expansion, tip):
                    frontier[expansion] = [tip]
        return frontier

    def _prefill_backlog(self, batch: DraftBatch, expansion: OwnExpansion) -> None:
        """Prefills all that should not share the root's pass."""
        while indices := self.uncomputed(expansion)[:PREFILL_ROWS]:
            if indices.stop == expansion.tree.start and len(indices) <= SHORT_BACKLOG:
                return
            self._timed_prefill(batch, expansion, indices)

    def _prefill_instalment(self, batch: DraftBatch, offered: list[OwnExpansion]) -> None:
        """Prefills what can be afforded of the shortest backlog, so that drafts can start later."""
        nearest = min(offered, key=lambda each: each.backlog)
        if tokens := self._pacer.instalment(batch, nearest):
            self._timed_prefill(
                batch, nearest, self.uncomputed(nearest)[: min(tokens, PREFILL_ROWS)]
            )

    def _timed_prefill(self, batch: DraftBatch, expansion: OwnExpansion, indices: range) -> None:
        started = batch.clock()
        shape = self.prefill(expansion, indices)
        self.backend.wait()
        self.costs.record(shape, batch.clock() - started)


AnyAutoregressiveDrafter = AutoregressiveDrafter[Any]
