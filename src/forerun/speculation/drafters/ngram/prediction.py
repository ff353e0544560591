"""Predicted output: the caller's expected answer, such as the file that is being edited."""

import heapq

from forerun.core.sequence import DrafterState
from forerun.speculation.draft import DraftTree
from forerun.speculation.drafter import BatchDrafter
from forerun.speculation.drafters.ngram.matching import Corpus, Match, Matcher, offer_matches

# A match this long shows where in the prediction the answer has got to.
_SURE_LENGTH = 4
# After a difference, a match within this many tokens of that place counts as longer.
_NEARBY = 24
_NEARBY_BONUS = 2


class _Follower:
    """Keeps its place in one prediction."""

    def __init__(self, prediction: list[int]) -> None:
        self.matcher = Matcher(Corpus(prediction))
        self.matcher.lengths = {0: _SURE_LENGTH}  # the answer is expected to start at the start
        self.read = 0
        self.place = 0  # just after the last sure match
        self.strayed = 0  # tokens of the answer since then

    def advance(self, token: int) -> None:
        self.read += 1
        self.matcher.advance(token, len(self.matcher.corpus.tokens))
        best = self.ranked(1)
        if best and self.matcher.lengths[best[0][1]] >= _SURE_LENGTH:
            self.place, self.strayed = best[0][1], 0
        else:
            self.strayed += 1

    def ranked(self, count: int) -> list[tuple[int, int]]:
        """The best matches, as (weighted length, place). Among equals the nearest wins."""
        entries = (
            (length + _NEARBY_BONUS * (0 <= place - self.place <= _NEARBY), place)
            for place, length in self.matcher.lengths.items()
        )
        return heapq.nlargest(count, entries, key=lambda e: (e[0], -abs(e[1] - self.place)))


class PredictionDrafter(BatchDrafter[None]):
    """Follows the request's prediction, and finds its place again after each difference."""

    name = "prediction"

    def __init__(self) -> None:
        self._follower = DrafterState(lambda sequence: _Follower(sequence.prediction))

    def takes(self, tree: DraftTree) -> bool:
        return super().takes(tree) and bool(tree.sequence.prediction)

    def propose_for(self, tree: DraftTree) -> None:
        sequence = tree.sequence
        follower = self._follower.of(sequence)
        for token in sequence.tokens[sequence.prompt_length + follower.read :]:
            follower.advance(token)

        places = follower.ranked(4)
        if 0 < follower.strayed <= _NEARBY:
            # The new tokens may have replaced as many old ones, or have been put in before them.
            places += [(1, follower.place + follower.strayed), (1, follower.place)]
        depth = tree.limits.depth
        matches = [Match(length, sequence.prediction[at : at + depth]) for length, at in places]
        offer_matches(tree, self.name, matches, doubt=1.0)
