"""The loop of a drafter that runs a network: each pass looks one token beyond some nodes."""

from collections.abc import Iterable

from forerun.backends.backend import Backend, Rows
from forerun.core.cost_model import BatchShape, CostModel
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter, DraftBatch
from forerun.speculation.planning.pacing import Frontier, Pacer
from forerun.speculation.tree import Node

# A drafter with KV of its own reads its backlog in passes of this many rows.
PREFILL_ROWS = 256
# A backlog up to this long rides along with the root's pass.
SHORT_BACKLOG = 16
_BRANCHES = 4


def within(tokens: Iterable[int], table_rows: int) -> list[int]:
    """Ids that only pad the target's vocabulary have no embedding in a drafter."""
    return [token if token < table_rows else 0 for token in tokens]


class AutoregressiveDrafter(BatchDrafter):
    """A fixed chain gets one pass a token. A planned tree gets passes for as long as they pay,
    each over its likeliest nodes, whichever drafter offered them."""

    def __init__(self, name: str, backend: Backend, costs: CostModel) -> None:
        self.name = name
        self.backend = backend
        self.costs = costs
        self.expanded: Frontier = {}  # this step's, in the order of their passes
        self._pacer = Pacer(name, costs, self.keys)

    def survey(self, batch: DraftBatch) -> None:
        """Called first in each step."""

    def backlog(self, tree: DraftTree) -> int:
        """Tokens before the root that the network must read first."""
        return 0

    def keys(self, tree: DraftTree) -> int:
        """Tokens before the root that each pass attends to."""
        return tree.start

    def prefill(self, batch: DraftBatch, trees: list[DraftTree]) -> None:
        """Reads as much of the backlog as should not share the first pass."""

    def run(self, frontier: Frontier) -> tuple[Rows, BatchShape]:
        """Logits over the target's ids after each node, in order. `expanded` includes them."""
        raise NotImplementedError

    def can_expand(self, tree: DraftTree, node: Node) -> bool:
        return True

    def propose(self, batch: DraftBatch) -> None:
        self.survey(batch)
        backlogs = {tree: self.backlog(tree) for tree in batch.trees if not tree.limits.fixed}
        fixed = [tree for tree in batch.trees if tree.limits.fixed]
        trees = fixed + self._pacer.admit(batch, backlogs)
        self.expanded = {tree: [] for tree in trees}
        self.prefill(batch, trees)

        frontier = {tree: [tree.root] for tree in trees}
        while frontier:
            self.expand(batch, frontier)
            planned = {tree: self.expanded[tree] for tree in trees[len(fixed) :]}
            frontier = self._pacer.next_frontier(batch, planned, self.can_expand)
            for tree in fixed:
                for tip in self.expanded[tree][-1].children.values():
                    if tree.is_open(tip) and self.can_expand(tree, tip):
                        frontier[tree] = [tip]

    def expand(self, batch: DraftBatch, frontier: Frontier) -> None:
        started = batch.clock()
        for tree, nodes in frontier.items():
            self.expanded[tree] += nodes
        logits, shape = self.run(frontier)
        parents = [(tree, node) for tree, nodes in frontier.items() for node in nodes]
        self.offer(batch, parents, logits)
        self.costs.record(shape, batch.clock() - started)

    def offer(self, batch: DraftBatch, parents: list[tuple[DraftTree, Node]], logits: Rows) -> None:
        metadatas = [tree.sequence.sampler.metadata(parent.path) for tree, parent in parents]
        ranking_of = self.backend.sample_rows(logits, metadatas.__getitem__, _BRANCHES)
        for row, (tree, parent) in enumerate(parents):
            for token, share in ranking_of(row)[: 1 if tree.limits.fixed else None]:
                child = tree.add(self.name, parent, token, share)
                if child and tree.limits.fixed and batch.keeps_distributions:
                    child.drawn_from = self.backend.probabilities(logits[row], metadatas[row])
