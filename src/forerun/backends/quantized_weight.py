"""Weights that a checkpoint has already quantized, in one form for every file format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIX_BIT_BLOCK = 256


class QuantizedWeight(NamedTuple):
    """A matrix as unsigned integer codes with group-wise scales.

    weight = scale * (code - 2^(bits - 1)) + offset, by group of consecutive columns.
    """

    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float32]  # [outputs, groups]
    offsets: NDArray[np.float32] | None = None  # [outputs, groups]
    permutation: NDArray[np.int32] | None = None  # column i multiplies input permutation[i]


@dataclass(frozen=True)
class QuantSpec:
    """What is known of a matrix's codes before they are read: enough to size it."""

    bits: int  # 4 or 8
    group: int  # 16, or a multiple of 32
    read: Callable[[], QuantizedWeight]
    wide_scales: bool = False  # float16 would round the scales
    has_offsets: bool = False
    permuted: bool = False
    # Q6_K, which a backend may hold in less: the 8-bit codes lie from 96 to 159, and the scales of
    # each SIX_BIT_BLOCK columns, in groups of 16, are int8 multiples of one float16.
    six_bits: bool = False

    def read_floats(self) -> NDArray[np.float32]:
        codes, scales, offsets, permutation = self.read()
        groups = np.arange(codes.shape[1]) // self.group
        weights = (codes.astype(np.float32) - 2 ** (self.bits - 1)) * scales[:, groups]
        if offsets is not None:
            weights += offsets[:, groups]
        columns = slice(None) if permutation is None else np.argsort(permutation)
        return np.ascontiguousarray(weights[:, columns], np.float32)
