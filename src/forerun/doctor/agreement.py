"""Counts how often a drafter's guesses would be accepted, by position and acceptance rule."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from forerun.backends.sampling import PLAIN_GREEDY, SamplingFilters, SamplingMetadata
from forerun.doctor.findings import Agreement
from forerun.doctor.probe import Transcript
from forerun.doctor.replay import Guess
from forerun.engine.engine import Engine
from forerun.speculation.acceptance import typical_bar

TEMPERATURE = 0.7


class Scorecard:
    """The scores of replayed guesses, over all transcripts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # By depth: for each guess, its score in each of `Agreement`'s columns.
        self._scores: dict[int, list[list[float]]] = defaultdict(list)
        self._seconds: list[float] = []

    def add(self, transcript: Transcript, guesses: Iterable[Guess]) -> None:
        runner, config = self._engine.runner, self._engine.config
        backend, first = runner.backend, transcript.prompt_length
        logits = runner.logits(transcript.states.hidden[first - 1 :])
        seed = len(self._seconds)
        for guess in guesses:
            ranked = [token for token, _ in backend.sample(guess.logits, PLAIN_GREEDY, 5)]
            right, own_logits = transcript.tokens[guess.place], logits[guess.place - first]

            metadata = SamplingMetadata(None, SamplingFilters(TEMPERATURE), seed, guess.place)
            wanted = backend.probabilities(own_logits, metadata)
            exact = overlap = typical = 0.0
            for token, _ in backend.sample(guess.logits, metadata):  # none if they are not numbers
                drafted = backend.probabilities(guess.logits, metadata)
                exact = token == backend.sample(own_logits, metadata)[0][0]
                overlap = float(np.minimum(wanted[: len(drafted)], drafted).sum())
                threshold = config.typical_acceptance_sampler_posterior_threshold
                alpha = config.typical_acceptance_sampler_posterior_alpha
                typical = exact or wanted[token] > typical_bar(wanted, threshold, alpha)
            scores = [right in ranked[:1], right in ranked, exact, overlap, typical]
            self._scores[guess.depth].append(scores)
            self._seconds.append(guess.seconds)

    def agreement(self) -> list[Agreement]:
        return [
            Agreement(depth + 1, len(scores), *np.mean(scores, axis=0, dtype=float).tolist())
            for depth, scores in sorted(self._scores.items())
        ]

    def ms_per_token(self) -> float | None:
        return 1000 * fmean(self._seconds) if self._seconds else None
