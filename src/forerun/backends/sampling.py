"""The plain data that a backend samples one row with."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Tokens with their scores, best first.
Ranking = list[tuple[int, float]]


class LogitEdits(NamedTuple):
    """Changes to a row's logits, applied in this order."""

    allowed: NDArray[np.uint32]  # a bit a token, from the low bit up; empty allows all
    banned: NDArray[np.int32]
    bias_tokens: NDArray[np.int32]
    bias_values: NDArray[np.float32]
    history: NDArray[np.int32]  # the prompt, then the output along this row's path
    prompt_length: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


class SamplingFilters(NamedTuple):
    """The temperature, and the top-k, top-p and min-p truncations."""

    temperature: float  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0


class SamplingMetadata(NamedTuple):
    """All that it takes to sample one row.

    The Gumbel noise is a pure function of (seed, position, token id).
    """

    edits: LogitEdits | None
    filters: SamplingFilters
    seed: int = 0
    position: int = 0  # in the output


# The model's own ranking of a row.
PLAIN_GREEDY = SamplingMetadata(None, SamplingFilters(temperature=0.0))
