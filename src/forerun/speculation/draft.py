"""One sequence's draft in one step."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from forerun.backends.backend import BlockTables, Span
from forerun.core.sequence import Sequence
from forerun.speculation.planning.calibration import Calibration, Claim, Kind
from forerun.speculation.tree import Node


@dataclass(frozen=True)
class DraftLimits:
    """How large one tree may grow in this step."""

    depth: int = 0
    rows: int = 0  # beside the root's; the block table has room for them
    fixed: bool = False  # a chain that is verified whole, whatever it costs
    min_path_prob: float = 0.0  # a candidate less likely than this cannot pay for its row


class DraftTree:
    """Merges what the drafters offer, and lays out the part that the target will verify."""

    def __init__(
        self, sequence: Sequence, limits: DraftLimits, calibration: Calibration, vocab_size: int
    ) -> None:
        self.sequence = sequence
        self.limits = limits
        self.start = len(sequence.tokens) - 1  # the root's index in the sequence
        self.root = Node(sequence.tokens[-1], row=0)
        self.candidates: list[Node] = []  # parents before children
        self.rows = [self.root]
        self._calibration = calibration
        self._vocab_size = vocab_size
        self._answered: set[tuple[str, Node]] = set()  # where each drafter has made an offer

    def is_open(self, node: Node) -> bool:
        """Whether a candidate after this node could be of use."""
        if node.depth >= self.limits.depth or node.path_prob < self.limits.min_path_prob:
            return False
        return node is self.root or node.token not in self.sequence.sampler.rules.ending_tokens

    def add(self, drafter: str, parent: Node, token: int, confidence: float) -> Node | None:
        """Offers a token after `parent`.

        Returns its node, or None if it has no place or is forbidden.
        """
        if not 0 <= token < self._vocab_size:
            raise ValueError(f"it offered the token id {token}, outside the vocabulary")
        node = parent.children.get(token)
        if not self.is_open(parent) or (self.limits.fixed and parent.children and not node):
            return None
        if node and any(claim.kind.drafter == drafter for claim in node.claims):
            return node
        if not node and not self.sequence.sampler.allows(parent.path, token):
            return None

        if node:
            others = "same"
            confidence = 1 - (1 - node.accept_prob) * (1 - confidence)
        else:
            contested = any(child.drafter != drafter for child in parent.children.values())
            others = "different" if contested else "nothing"
            node = parent.add_child(token, drafter)
            self.candidates.append(node)
        first_choice = (drafter, parent) not in self._answered
        self._answered.add((drafter, parent))
        kind = Kind(drafter, self.sequence.sampler.rules.greedy, first_choice, others)
        node.claims.append(Claim(kind, confidence))
        node.set_accept_prob(self._calibration.accept_prob(node.claims[-1]))
        return node

    def best_candidates(self) -> list[Node]:
        """The likeliest candidates that fit the row limit, in an order with parents first."""
        return sorted(self.candidates, key=lambda node: -node.path_prob)[: self.limits.rows]

    def keep(self, nodes: Iterable[Node]) -> None:
        self.rows = list(self.root.walk(set(nodes)))
        for row, node in enumerate(self.rows):
            node.row = row

    def span(self, tables: BlockTables) -> Span:
        return span_of(self, tables, self.rows, self.rows)


def span_of(tree: DraftTree, tables: BlockTables, stored: list[Node], fresh: list[Node]) -> Span:
    """The span that computes `fresh`, which are the last of `stored`: the nodes in the order of
    their KV, from the root."""
    index = {node: tree.start + place for place, node in enumerate(stored)}
    parents = [index[node.parent] for node in stored if node.parent]
    tokens = [node.token for node in fresh]
    return Span(tokens, index[fresh[0]], tables, parents)


class Draft:
    """What `Drafter.propose` is given: one sequence, and a place to put guesses."""

    def __init__(self, tree: DraftTree, drafter: str, state: dict[str, Any]) -> None:
        self._tree = tree
        self._state = state
        self._drafter = drafter

    @property
    def tokens(self) -> list[int]:
        """The prompt, then the answer so far. Do not change it."""
        return self._tree.sequence.tokens

    @property
    def prompt_length(self) -> int:
        return self._tree.sequence.prompt_length

    @property
    def max_tokens(self) -> int:
        """The longest guess that can be used in this step."""
        return self._tree.limits.depth

    @property
    def state(self) -> dict[str, Any]:
        """The drafter's own notes on this sequence, kept from step to step."""
        return self._state

    def offer(self, tokens: Iterable[int], confidence: float = 0.5) -> None:
        """Guesses that `tokens` come next. Offer the best guess first; several make a tree.

        `confidence`, from 0 to 1, is how likely each token is if those before it are right. It
        need only rank guesses: the engine learns what it is worth.
        """
        if not 0 <= confidence <= 1:
            raise ValueError(f"it offered the confidence {confidence}, outside 0 to 1")
        node: Node | None = self._tree.root
        for token in tokens:
            if node is None:
                return
            node = self._tree.add(self._drafter, node, operator.index(token), confidence)
