"""Retrieval: what followed the same words in the user's documents or code."""

from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter
from forerun.speculation.drafters.ngram.datastore import Datastore
from forerun.speculation.drafters.ngram.matching import MOST_MATCHES, Match, offer_matches

_LONGEST_MATCH = 16


class RetrievalDrafter(BatchDrafter[None]):
    """Offers what follows the longest match of the text's ending in a datastore."""

    name = "datastore"
    advice = "The answers have little in common with the indexed files; index text more like them"

    def __init__(self, datastore: Datastore) -> None:
        self._datastore = datastore

    def propose_for(self, tree: DraftTree) -> None:
        length, ranks = self._datastore.longest_match(tree.sequence.tokens[-_LONGEST_MATCH:])
        # Occurrences are sorted by what follows them, so an even sample keeps the proportions.
        step = max(1, -(-len(ranks) // MOST_MATCHES))
        matches = [
            Match(length, self._datastore.following(rank, length, tree.limits.depth))
            for rank in ranks[step // 2 :: step]
        ]
        offer_matches(tree, self.name, matches, doubt=4.0)
