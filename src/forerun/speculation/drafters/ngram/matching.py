"""Finds where a sequence's ending has occurred before, and offers what followed it there."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forerun.speculation.draft import DraftTree
from forerun.speculation.tree import Node

MOST_MATCHES = 12
# Of a common token, only this many recent occurrences can start a new match.
_RECENT_OCCURRENCES = 128
_BRANCHES = 3


class Corpus:
    """Tokens with the places of each. It follows its list as that grows."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._places: dict[int, list[int]] = defaultdict(list)
        self._indexed = 0

    def places(self, token: int, before: int) -> list[int]:
        """The token's latest positions below `before`, which must never decrease."""
        for place in range(self._indexed, before):
            self._places[self.tokens[place]].append(place)
        self._indexed = max(self._indexed, before)
        return self._places.get(token, [])[-_RECENT_OCCURRENCES:]


class Matcher:
    """The lengths of all matches between a text's ending and a corpus, kept up token by token."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.lengths: dict[int, int] = {}  # by the place after the match

    def advance(self, token: int, before: int) -> None:
        """Adds a token to the text. Matches use only the corpus's places below `before`."""
        tokens = self.corpus.tokens
        lengths = {place + 1: 1 for place in self.corpus.places(token, before)}
        for place, length in self.lengths.items():
            if place < before and tokens[place] == token:
                lengths[place + 1] = length + 1
        self.lengths = lengths

    def longest(self, cap: int) -> list[tuple[int, int]]:
        """(length, place) of the best matches. Among equals the latest wins."""
        capped = ((min(length, cap), place) for place, length in self.lengths.items())
        return heapq.nlargest(MOST_MATCHES, capped)


class Match(NamedTuple):
    """An n-gram match's length, and the tokens that followed it."""

    length: int
    continuation: Sequence[int]


def _vote(match: Match) -> float:
    """Each further matching token doubles a vote. In a long match it says less."""
    return 2.0**match.length if match.length <= 24 else 2.0**24 * (match.length / 24) ** 3


def offer_matches(tree: DraftTree, drafter: str, matches: Iterable[Match], doubt: float) -> None:
    """Offers the continuations as a tree, in which the matches vote on each next token.

    A lone match of length `doubt` is taken to be right half the time.
    """
    pending: list[tuple[Node, list[Match]]] = [(tree.root, list(matches))]
    while pending:
        parent, voters = pending.pop()
        depth = parent.depth
        camps: dict[int, list[Match]] = defaultdict(list)
        for match in voters:
            if depth < len(match.continuation):
                camps[match.continuation[depth]].append(match)
        votes = {token: sum(map(_vote, camp)) for token, camp in camps.items()}
        for token in heapq.nlargest(_BRANCHES, votes, key=votes.__getitem__):
            camp = camps[token]
            evidence = max(match.length for match in camp) + depth + (len(camp) - 1) / 2
            confidence = votes[token] / sum(votes.values()) * evidence / (evidence + doubt)
            node = tree.add(drafter, parent, token, confidence)
            if node and tree.is_open(node):
                pending.append((node, camp))
