"""What the host learns from a pass's logits, and how it avoids waiting for a device to learn it.

A GPU works through a queue while the host goes on. Each read from it drains that queue, so a step
reads once, and a draft chain passes its tokens on without reading them.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.sampling import PLAIN_GREEDY, Ranking, SamplingMetadata

if TYPE_CHECKING:
    from forerun.backends.backend import Backend

# A token's unedited log-probability, its rank, and the row's top tokens with theirs.
RowLogprobs = tuple[float, int, Ranking]
MetadataOf = Callable[[int], SamplingMetadata]


class Wanted(NamedTuple):
    """What will be asked of a `Readout` beside its samples. Anything more may cost another read."""

    top: int = 0  # the largest count
    logprobs: bool = False  # those of the sampled tokens


class Readout:
    """The samples, best tokens and logprobs of rows of logits, each worked out when it is asked
    for. That suits a CPU, where most rows of a draft are never looked at."""

    def __init__(self, backend: "Backend", logits: Any, metadata_of: MetadataOf) -> None:
        self._backend = backend
        self._logits = logits
        self._metadata_of = metadata_of

    def wait(self) -> None:
        """Waits for the device to have sampled the rows, but not for what was queued later."""

    def pending(self) -> list[int]:
        """Each row's sample as a pending token. Only a `DeviceQueue`'s readout has them."""
        raise NotImplementedError

    def sample(self, row: int) -> int | None:
        """The row's sample, or None if its edits leave no token."""
        ranking = self._backend.sample(self._logits[row], self._metadata_of(row))
        return ranking[0][0] if ranking else None

    def probabilities(self, row: int) -> NDArray[np.float32]:
        return self._backend.probabilities(self._logits[row], self._metadata_of(row))

    def best(self, row: int, count: int) -> Ranking:
        """The model's own likeliest tokens, with their probabilities."""
        return self._backend.sample(self._logits[row], PLAIN_GREEDY, count)

    def logprobs(self, row: int, token: int, count: int) -> RowLogprobs:
        return self._backend.logprobs(self._logits[row], token, count)


class DeviceQueue(Protocol):
    """The calls of a backend whose device runs behind the host. Each reads from it once at most."""

    runs_behind: bool  # false where a call does its work before it returns, as on a CPU

    def read_out(self, logits: Any, metadata_of: MetadataOf, wanted: Wanted) -> Readout:
        """A readout for which all rows have been worked out together."""

    def logprobs(self, logits: Any, tokens: Sequence[int], count: int) -> list[RowLogprobs]:
        """`Backend.logprobs` for each row and its token."""

    def sample_later(
        self, logits: Any, metadatas: Sequence[SamplingMetadata], count: int
    ) -> list[int]:
        """Samples each row without a read. Returns pending tokens: stand-ins whose values mean
        nothing, but which a program takes as the last tokens of a span."""

    def rankings(self, pending: Sequence[int]) -> list[Ranking]:
        """What `Backend.sample` would have given for each pending token's row."""

    def take(self, rows: Any, index: list[int]) -> Any:
        """rows[index], without waiting for the device."""


def read_out(backend: "Backend", logits: Any, metadata_of: MetadataOf, wanted: Wanted) -> Readout:
    if backend.queue:
        return backend.queue.read_out(logits, metadata_of, wanted)
    return Readout(backend, logits, metadata_of)


def logprobs_of(
    backend: "Backend", logits: Any, tokens: Sequence[int], count: int
) -> list[RowLogprobs]:
    """The logprobs of each row and its token."""
    if backend.queue:
        return backend.queue.logprobs(logits, tokens, count)
    return [backend.logprobs(row, token, count) for row, token in zip(logits, tokens, strict=True)]
