"""Weights that a checkpoint has already quantized, in the two forms that backends take.

Codes are one number for each weight, with scales beside them. Blocks are GGML's, as they lie in a
GGUF file. No reader rounds a weight on its way into either form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends import ggml_blocks
from forerun.errors import ModelError

# Picks rows of any array that has one for each output.
RowPicker = Callable[[NDArray[Any]], NDArray[Any]]

# Makes the error for values that cannot be, from the reason. It names the file.
Complaint = Callable[[str], ModelError]


class QuantizedWeight(NamedTuple):
    """A matrix as codes, with a scale and maybe an offset for each group of consecutive columns.

    weight = scale * (code - 2^(bits - 1)) + offset, or in FP8 scale * e4m3(code).
    """

    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float32]  # [outputs, groups]
    offsets: NDArray[np.float32] | None = None  # [outputs, groups]
    permutation: NDArray[np.int32] | None = None  # column i multiplies input permutation[i]


class BlockWeight(NamedTuple):
    """A matrix as GGML blocks: weight = factor * the block's value."""

    blocks: NDArray[np.uint8]  # [outputs, bytes a row]; a row's last block may end in padding
    factors: NDArray[np.float32] | None = None  # [outputs]
    permutation: NDArray[np.int32] | None = None  # column i multiplies input permutation[i]


@dataclass(frozen=True)
class CodeSpec:
    """What is known of a matrix's codes before they are read: enough to size it."""

    bits: int  # 4 or 8
    group: int  # a multiple of 32, or for integers 16
    read: Callable[[], QuantizedWeight]
    wide_scales: bool = False  # float16 would round the scales
    has_offsets: bool = False
    permuted: bool = False
    is_fp8: bool = False  # the codes are finite E4M3 floats, with wide scales and no offsets

    @property
    def format(self) -> str:
        return "fp8" if self.is_fp8 else f"int{self.bits}"

    def read_floats(self) -> NDArray[np.float32]:
        codes, scales, offsets, permutation = self.read()
        groups = np.arange(codes.shape[1]) // self.group
        centre = np.float32(2 ** (self.bits - 1))
        weights = (_e4m3_values()[codes] if self.is_fp8 else codes - centre) * scales[:, groups]
        if offsets is not None:
            weights += offsets[:, groups]
        return _in_input_order(weights, permutation)

    def rows(self, pick: RowPicker) -> "CodeSpec":
        def read() -> QuantizedWeight:
            codes, scales, offsets, permutation = self.read()
            offsets = None if offsets is None else pick(offsets)
            return QuantizedWeight(pick(codes), pick(scales), offsets, permutation)

        return replace(self, read=read)


@dataclass(frozen=True)
class BlockSpec:
    """What is known of a matrix's GGML blocks before they are read: enough to size it."""

    block_type: str  # one of `ggml_blocks.TYPES`, such as Q4_K
    inputs: int
    read_blocks: Callable[[], BlockWeight]
    has_factors: bool = False
    permuted: bool = False
    damaged: Complaint = ModelError  # for a backend that finds a scale that is not finite

    @property
    def format(self) -> str:
        return self.block_type.lower()

    @property
    def block_size(self) -> int:
        """The weights in a block."""
        return ggml_blocks.sizes_of(self.block_type)[0]

    @property
    def block_bytes(self) -> int:
        return ggml_blocks.sizes_of(self.block_type)[1]

    @property
    def row_bytes(self) -> int:
        return -(-self.inputs // self.block_size) * self.block_bytes

    def read_floats(self) -> NDArray[np.float32]:
        blocks, factors, permutation = self.read_blocks()
        weights = ggml_blocks.dequantize(blocks, self.block_type)[:, : self.inputs]
        if factors is not None:
            weights *= factors[:, None]
        return _in_input_order(weights, permutation)

    def rows(self, pick: RowPicker) -> "BlockSpec":
        def read() -> BlockWeight:
            blocks, factors, permutation = self.read_blocks()
            return BlockWeight(
                pick(blocks), None if factors is None else pick(factors), permutation
            )

        return replace(self, read_blocks=read)


QuantSpec = CodeSpec | BlockSpec


def _e4m3_values() -> NDArray[np.float32]:
    """The value of each byte: a sign, four bits of exponent and three of fraction."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents, 8 + fractions, 2 * fractions) * 2.0 ** (exponents - 10)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _in_input_order(
    weights: NDArray[Any], permutation: NDArray[np.int32] | None
) -> NDArray[np.float32]:
    columns = slice(None) if permutation is None else np.argsort(permutation)
    return np.ascontiguousarray(weights[:, columns], np.float32)
