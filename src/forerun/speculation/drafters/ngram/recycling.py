"""Token recycling: what the target ranked highest after a token, it often does again.

Every verified row has logits, rejected ones too, so these candidates come at no extra pass. So do
the runners-up of the newest token, one of which often follows it.
"""

import heapq
from itertools import count

from forerun.core.sequence import DrafterState
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter, VerifiedDraft
from forerun.speculation.tree import Node

# A namespace, the token before the last or None, and the last token.
_Key = tuple[bytes, int | None, int]
# Candidates with their probabilities, best first.
_Table = dict[_Key, list[tuple[int, float]]]

_CANDIDATES = 4
_MOST_EXPANSIONS = 8
_MOST_ENTRIES = 100_000
# How far a remembered probability carries over to a new place where one token matches, or two.
_TRUST_IN_ONE, _TRUST_IN_TWO = 0.35, 0.65
_TRUST_IN_RUNNERS_UP = (0.06, 0.045, 0.035)
# Ranking a row's logits takes tens of microseconds, which a long draft would multiply.
_MOST_ROWS_LEARNT = 12


class RecyclingDrafter(BatchDrafter[None]):
    """Offers the target's earlier candidates after the same last tokens."""

    name = "recycling"
    reads_top = _CANDIDATES

    def __init__(self, shares: bool) -> None:
        shared: _Table = {}
        self._table = DrafterState[_Table](lambda _: shared if shares else {})
        self._runners_up = DrafterState[list[int]](lambda _: [])

    def propose_for(self, tree: DraftTree) -> None:
        self._offer_remembered(tree)
        runners_up = self._runners_up.of(tree.sequence)
        for token, trust in zip(runners_up, _TRUST_IN_RUNNERS_UP, strict=False):
            if trust * tree.root.unclaimed > tree.limits.min_path_prob:
                tree.add(self.name, tree.root, token, trust)
        runners_up.clear()

    def _offer_remembered(self, tree: DraftTree) -> None:
        table = self._table.of(tree.sequence)
        order = count()
        nodes = [tree.root, *tree.candidates]
        queue = [(-node.unclaimed, next(order), node) for node in nodes if tree.is_open(node)]
        heapq.heapify(queue)
        for _ in range(_MOST_EXPANSIONS):
            if not queue or -queue[0][0] < tree.limits.min_path_prob:
                return
            parent = heapq.heappop(queue)[2]
            key = next((key for key in _keys(tree, parent) if key in table), None)
            if key is None:
                continue
            trust = _TRUST_IN_ONE if key[1] is None else _TRUST_IN_TWO
            for token, probability in table[key]:
                is_new = token not in parent.children
                node = tree.add(self.name, parent, token, probability * trust)
                if node and is_new and tree.is_open(node):
                    heapq.heappush(queue, (-node.path_prob, next(order), node))

    def learn(self, verified: VerifiedDraft, proposal: None) -> None:
        tree, accepted_path = verified.tree, verified.accepted_path
        table = self._table.of(tree.sequence)
        # Accepted rows come last: their context was real, so they overwrite the others.
        rejected = [node for node in tree.rows if node not in accepted_path.path]
        for node in (rejected + accepted_path.path)[-_MOST_ROWS_LEARNT:]:
            best = verified.samples.best(node, _CANDIDATES)
            for key in _keys(tree, node):
                table.pop(key, None)
                table[key] = best
        newest = accepted_path.tokens[-1]
        self._runners_up.of(tree.sequence)[:] = [token for token, _ in best if token != newest]
        if len(table) > _MOST_ENTRIES:
            for key in list(table)[: _MOST_ENTRIES // 2]:  # those written longest ago
                del table[key]


def _keys(tree: DraftTree, node: Node) -> list[_Key]:
    previous = node.parent.token if node.parent else tree.sequence.tokens[tree.start - 1]
    namespace = tree.sequence.namespace
    return [(namespace, previous, node.token), (namespace, None, node.token)]
