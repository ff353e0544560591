"""What a pass of a model costs on this machine, learnt from the passes that run anyway.

    seconds = stream(rows) + per_key * keys + per_pair * pairs

A sequence's recurrent states count as the keys that take as many bytes, since they too are read
once for all its rows.

`stream` is a free curve over row counts, since real costs climb in steps. In a mixture of experts
it starts from the bytes that a pass reads: each row adds the experts that no other row has.

A Kalman filter holds the logarithms of all these terms. Its prior ties the row counts together, so
one measurement says something about each of them. Its noise has one part that they share, for a
machine that speeds up or slows down, and one that they do not, through which old measurements fade.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.backend import Span

_KNOTS = np.array([*range(1, 17), 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, 512, 8192, 2**20])
_LOG_KNOTS = np.log(_KNOTS)
_CURVE = len(_KNOTS)  # the state is the curve, then per_key and per_pair

# The prior: this many rows hide under the weight stream. The rest are standard deviations.
CPU_FREE_ROWS = 5.0
GPU_FREE_ROWS = 64.0
# As `keys_per_stream`: without attention, a pass costs the same after any number of tokens.
NO_ATTENTION = 1e12
_MEASUREMENT_NOISE = 0.06
_SHARED_DRIFT = 0.02  # a measurement
_BEND_DRIFT = 0.008  # arithmetic and memory slow down for different reasons
_OWN_DRIFT = 0.003
_DOUBT = 0.15
# Row counts that are little known are priced this many deviations low, so that they get tried.
_OPTIMISM = 0.7
_MOST_DISCOUNT = 0.15


class BatchShape(NamedTuple):
    """The sizes of a pass that decide its cost."""

    rows: int
    keys: int = 0  # read from the cache: once for each sequence
    pairs: int = 0  # of a row and a key
    sequences: int = 1

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "BatchShape":
        return cls.of_runs((span.start, len(span.tokens)) for span in spans)

    @classmethod
    def of_runs(cls, runs: Iterable[tuple[int, int]]) -> "BatchShape":
        """The shape of spans that are given by their start and their number of rows."""
        rows = keys = pairs = sequences = 0
        for start, length in runs:
            rows += length
            keys += start + length
            pairs += length * (start + length // 2)
            sequences += 1
        return cls(rows, keys, pairs, sequences)


class Mixture(NamedTuple):
    """How a model's experts add to the weights that a pass reads."""

    chosen: float = 1.0  # the share of a layer's experts that one row goes to
    weight: float = 0.0  # the share of all weights that lie in experts

    def share_read(self, rows: Any) -> Any:
        """The share of the weights that so many rows are expected to read, if they choose apart."""
        return 1 - self.weight * (1 - self.chosen) ** rows


DENSE = Mixture()


@lru_cache(maxsize=1024)
def _place_of(rows: int) -> tuple[int, float]:
    """The knot at or below this row count, and the share of the way from there to the next."""
    below = min(bisect(_KNOTS, rows), _CURVE - 1) - 1
    return below, math.log(rows / _KNOTS[below]) / math.log(_KNOTS[below + 1] / _KNOTS[below])


class CostModel:
    """An online estimate of the seconds that a pass takes, by its `BatchShape`."""

    def __init__(
        self,
        keys_per_stream: float,
        free_rows: float = CPU_FREE_ROWS,
        keys_per_state: float = 0.0,
        mixture: Mixture = DENSE,
        weight_bytes: int = 0,
    ) -> None:
        """Sets the prior.

        The KV of `keys_per_stream` tokens weighs as much as the weights, and that of
        `keys_per_state` as one sequence's states.
        """
        self._keys_per_state = keys_per_state
        self.measured = False
        self._is_assumed = False
        own_share = mixture.share_read(1)
        self._row_bytes = weight_bytes * own_share  # that a pass of one row reads; 0 if unknown
        read = mixture.share_read(_KNOTS) / own_share
        excess = (_KNOTS / free_rows / read) ** 3
        per_key = 1 / (keys_per_stream * own_share)
        curve = np.log(read) + np.log1p(excess) / 3
        self._mean = np.append(curve, np.log([per_key, per_key / free_rows]))

        bend = np.append(excess / (1 + excess), [0, 0])  # how the curve moves with free_rows
        self._covariance = 0.6**2 * np.outer(bend, bend) + 0.1**2
        nearness = np.exp(-np.abs(_LOG_KNOTS[:, None] - _LOG_KNOTS))
        self._covariance[:_CURVE, :_CURVE] += 0.12**2 * nearness + 0.04**2 * np.eye(_CURVE)
        self._covariance[_CURVE:, _CURVE:] += 0.6**2 * np.eye(2)
        self._drift = _SHARED_DRIFT**2 + _OWN_DRIFT**2 * np.eye(_CURVE + 2)
        self._drift += _BEND_DRIFT**2 * np.outer(bend, bend)

    def seconds(self, shape: BatchShape) -> float:
        """The expected time of a pass, or zero until something has been measured or assumed."""
        if not (self.measured or self._is_assumed):
            return 0.0
        return sum(self._terms(shape))

    def assume(self, other: "CostModel | None") -> None:
        """Until it has been measured, takes a byte of weights to cost what the other's does."""
        if not self.measured and other and other.measured and self._row_bytes and other._row_bytes:
            self._is_assumed = True
            level = other._mean[0] + math.log(self._row_bytes / other._row_bytes)
            self._mean += level - self._mean[0]

    def hopeful_seconds(self, shape: BatchShape) -> Iterator[float]:
        """The cost of the work with 0, 1, ... more rows, leaning low where little is known.

        It is lazy and avoids numpy, whose code a pass has pushed out of the caches.
        """
        logs, variances = self._mean.tolist(), self._covariance.diagonal().tolist()
        least = min(variances[:_CURVE])

        def hopeful(knot: int) -> float:
            discount = min(_OPTIMISM * math.sqrt(variances[knot] - least), _MOST_DISCOUNT)
            return float(logs[knot] - discount)

        key_seconds = math.exp(logs[-2]) * self._keys(shape)
        row_seconds = math.exp(logs[-1]) * shape.pairs / shape.rows
        seconds, knot = 0.0, -1
        for rows in count(shape.rows):
            below, way = _place_of(rows)
            if below != knot:
                knot, low, high = below, hopeful(below), hopeful(below + 1)
            stream = math.exp(low + (high - low) * way)
            seconds = max(seconds, stream + key_seconds + row_seconds * rows)
            yield seconds

    def doubt(self, beyond_rows: int) -> None:
        """Lets the next measurement of more rows than this outweigh the old ones."""
        unsure = np.append(beyond_rows < _KNOTS, [False, False])
        unsure[:_CURVE] &= np.diag(self._covariance)[:_CURVE] < _DOUBT**2
        self._covariance += _DOUBT**2 * np.outer(unsure, unsure)

    def record(self, shape: BatchShape, seconds: float) -> None:
        stream, keys, pairs = self._terms(shape)
        total = stream + keys + pairs
        surprise = math.log(max(seconds, 1e-9) / total)
        if not self.measured:
            self.measured = True
            self._mean += surprise
            surprise = 0.0
            self._covariance += 1.0  # the overall level was unknown until now

        # How the logarithm of the total moves with each part of the state.
        below, way = _place_of(shape.rows)
        slope = np.zeros(_CURVE + 2)
        slope[below], slope[below + 1] = stream * (1 - way) / total, stream * way / total
        slope[-2], slope[-1] = keys / total, pairs / total

        self._covariance += self._drift
        spread = self._covariance @ slope
        variance = float(slope @ spread) + _MEASUREMENT_NOISE**2
        limit = 2.5 * math.sqrt(variance)  # a hiccup of the machine must not teach too much
        gain = spread / variance
        self._mean += gain * min(max(surprise, -limit), limit)
        self._covariance -= gain[:, None] * spread

    def _terms(self, shape: BatchShape) -> tuple[float, float, float]:
        """The seconds for the weight stream, the keys and the pairs.

        It avoids numpy's functions, which are slow on single numbers: a step calls this often.
        """
        below, way = _place_of(shape.rows)
        log = self._mean.item
        stream = math.exp(log(below) * (1 - way) + log(below + 1) * way)
        return stream, math.exp(log(-2)) * self._keys(shape), math.exp(log(-1)) * shape.pairs

    def _keys(self, shape: BatchShape) -> float:
        return shape.keys + shape.sequences * self._keys_per_state
