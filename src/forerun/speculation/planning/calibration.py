"""What to expect, from what has happened so far: the chance of acceptance that a drafter's
confidence stands for, and the length of an answer."""

from bisect import bisect
from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from forerun.core.sequence import Sequence

_BUCKET_EDGES = (0.04, 0.08, 0.15, 0.24, 0.35, 0.48, 0.6, 0.72, 0.82, 0.9, 0.96)
# A belief counts as much as this many outcomes.
_PRIOR_WEIGHT = 4.0
# Under 1, so that a child is always less likely than its parent.
_MAX_ACCEPT_PROB = 0.995
# For its first outcomes a drafter is taken to be at least as good as its kind usually is. A few
# early misses may not put it to rest, where it would learn too slowly to return.
_TRIAL_OUTCOMES = 16
USUAL_FIRST_CHOICE_RATE = 0.8
# The trial ends early after only misses, once a usual drafter would be so unlucky this seldom.
_HOPELESS_CHANCE = 1e-3
# With nothing to go by, an answer runs this much longer, or as long again if that is more.
_USUAL_TOKENS_TO_COME = 128
_ANSWERS_REMEMBERED = 32


class Kind(NamedTuple):
    """A class of offers that are alike in how far their confidence can be trusted."""

    drafter: str
    greedy: bool
    first_choice: bool
    others: str  # what earlier drafters offered here: "nothing", "same" or "different"


class Claim(NamedTuple):
    """One drafter's confidence in one candidate."""

    kind: Kind
    confidence: float


@dataclass(slots=True)
class _Tally:
    """Sums in which old outcomes fade."""

    trials: float = 0.0
    hits: float = 0.0
    claimed: float = 0.0

    def add(self, claim: Claim, hit: bool, memory: int) -> None:
        keep = 1 - 1 / memory
        self.trials = self.trials * keep + 1
        self.hits = self.hits * keep + hit
        self.claimed = self.claimed * keep + claim.confidence


class Calibration:
    """Online estimates of acceptance probabilities and of answers' lengths.

    It holds counts, never tokens, so it is safe to share between requests.
    """

    def __init__(self) -> None:
        self._buckets: dict[tuple[Kind, int], _Tally] = defaultdict(_Tally)
        self._kinds: dict[Kind, _Tally] = defaultdict(_Tally)
        self._first_choices: dict[tuple[str, bool], _Tally] = defaultdict(_Tally)
        self._answer_lengths: deque[int] = deque(maxlen=_ANSWERS_REMEMBERED)

    def accept_prob(self, claim: Claim) -> float:
        """The hit rate at this confidence. While that rests on little, the claim itself stands
        in, scaled by how claims of its kind have fared."""
        kind = self._kinds[claim.kind]
        belief = min(1.0, claim.confidence * (kind.hits + 2) / (kind.claimed + 2))
        bucket = self._bucket(claim)
        rate = (bucket.hits + _PRIOR_WEIGHT * belief) / (bucket.trials + _PRIOR_WEIGHT)
        return min(rate, _MAX_ACCEPT_PROB)

    def first_choice_rate(
        self, drafter: str, greedy: bool, usual: float = USUAL_FIRST_CHOICE_RATE
    ) -> float:
        """How often the drafter's best guess is right: what one more of its passes can bring."""
        tally = self._first_choices[drafter, greedy]
        rate = (tally.hits + usual) / (tally.trials + 1)
        is_hopeless = not tally.hits and (1 - usual) ** tally.trials < _HOPELESS_CHANCE
        return rate if is_hopeless or tally.trials >= _TRIAL_OUTCOMES else max(rate, usual)

    def tokens_to_come(self, sequence: Sequence) -> float:
        """The expected number of tokens that a sequence has yet to generate.

        It is judged by the recent answers that went on beyond this one's length.
        """
        so_far = sequence.generated
        rests = [length - so_far for length in self._answer_lengths if length > so_far]
        rests.append(max(_USUAL_TOKENS_TO_COME, so_far))
        room = sequence.max_length - len(sequence.tokens)
        return fmean([min(rest, room) for rest in rests])

    def learn_length(self, sequence: Sequence) -> None:
        was_cut = len(sequence.tokens) >= sequence.max_length
        self._answer_lengths.append(sequence.generated + was_cut * _USUAL_TOKENS_TO_COME)

    def learn(self, claim: Claim, hit: bool) -> None:
        kind = claim.kind
        self._bucket(claim).add(claim, hit, memory=128)
        self._kinds[kind].add(claim, hit, memory=256)
        if kind.first_choice:
            self._first_choices[kind.drafter, kind.greedy].add(claim, hit, memory=128)

    def _bucket(self, claim: Claim) -> _Tally:
        return self._buckets[claim.kind, bisect(_BUCKET_EDGES, claim.confidence)]
