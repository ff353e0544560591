"""Matrices of FP8, FP4 or int8 values with scales beside them, whichever tool has named the parts.

Activations are never rounded to such types here, so the scales stored for them are unused.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import BlockSpec, BlockWeight, CodeSpec, QuantizedWeight
from forerun.checkpoints.stored import StoredTensor

NVFP4_GROUP = 16
MXFP4_GROUP = 32
_NVFP4_GROUPS_A_BLOCK = 4
_E4M3_NAN = 0x7F  # with either sign
_E8M0_NAN = 0xFF
_BYTES_A_TASK = 1 << 18  # with its temporaries, within a core's cache

Bytes = NDArray[np.uint8]
# The outputs and inputs that share a scale. 0 stands for all of them.
Tile = tuple[int, int]


def fp8_matrix(weight: StoredTensor, scale: StoredTensor, tile: Tile = (0, 0)) -> StoredTensor:
    """E4M3 values [outputs, inputs], with a scale for each tile."""

    def codes_of(values: NDArray[Any]) -> Bytes:
        codes = values.view(np.uint8)
        if codes.max(initial=0) == 0x80 | _E4M3_NAN or codes.view(np.int8).max() == _E4M3_NAN:
            raise weight.damaged("a weight is not a number")
        return codes

    return _tiled(weight, codes_of, scale, None, tile, is_fp8=True)


def int8_matrix(
    weight: StoredTensor, scale: StoredTensor, zero: StoredTensor | None, tile: Tile
) -> StoredTensor:
    """Signed bytes [outputs, inputs], with a scale and maybe a zero point for each tile."""
    return _tiled(weight, lambda values: values.view(np.uint8) ^ np.uint8(128), scale, zero, tile)


def _tiled(
    weight: StoredTensor,
    codes_of: Callable[[NDArray[Any]], Bytes],
    scale: StoredTensor,
    zero: StoredTensor | None,
    tile: Tile,
    is_fp8: bool = False,
) -> StoredTensor:
    outputs, inputs = weight.shape
    height, group = tile[0] or outputs, tile[1] or -(-inputs // 32) * 32

    def read(rows: list[int] | None = None) -> QuantizedWeight:
        values = weight.read() if rows is None else weight.rows(np.array(rows, np.intp)).read()
        tiles = (np.arange(outputs) if rows is None else np.array(rows, np.intp)) // height
        scales = _scales_in(scale).reshape(-(-outputs // height), -1)[tiles]
        zeros = None if zero is None else zero.read().reshape(-1, scales.shape[1])[tiles]
        offsets = None if zeros is None else -scales * zeros.astype(np.float32)
        return QuantizedWeight(codes_of(values), scales, offsets)

    def read_rows(rows: list[int]) -> NDArray[np.float32]:
        return replace(spec, read=lambda: read(rows)).read_floats()

    spec = CodeSpec(8, group, read, True, zero is not None, is_fp8=is_fp8)
    return replace(StoredTensor.quantized(spec, outputs, inputs), read_rows=read_rows)


def _scales_in(scale: StoredTensor) -> NDArray[np.float32]:
    """Scales as float32. A byte stands for 2^(byte - 127)."""
    stored = scale.read()
    with np.errstate(over="ignore"):  # the largest byte is no number, and comes out infinite
        is_exponent = scale.dtype == "uint8"
        scales = np.ldexp(np.float32(1), stored.astype(np.int32) - 127) if is_exponent else stored
    scales = np.asarray(scales, np.float32)
    if not np.isfinite(scales).all():
        raise scale.damaged("a scale is not finite")
    return scales


def nvfp4_matrix(
    packed: StoredTensor, scale: StoredTensor, factor: StoredTensor, divides: bool
) -> StoredTensor:
    """E2M1 pairs [outputs, inputs / 2] and E4M3 scales [outputs, inputs / 16], as GGML's blocks.

    All weights are multiplied by the one number in `factor`, or if it `divides` divided by it.
    """
    outputs, inputs = packed.shape[0], 2 * packed.shape[1]

    def rearrange(pairs: Bytes, scales: Bytes) -> Bytes:
        padding = -scales.shape[1] % _NVFP4_GROUPS_A_BLOCK
        codes = _in_halves(pairs, NVFP4_GROUP)
        if padding:
            scales = np.pad(scales, ((0, 0), (0, padding)))
            codes = np.pad(codes, ((0, 0), (0, padding * NVFP4_GROUP // 2)))
        return _joined(scales, codes, scales.shape[1] // _NVFP4_GROUPS_A_BLOCK)

    def read() -> BlockWeight:
        scales, number = scale.read().view(np.uint8), _scales_in(factor).ravel()[0]
        if scales.max() >= _E4M3_NAN or (divides and not number):
            raise scale.damaged("a scale is negative or not a number")
        factors = np.full(outputs, 1 / number if divides else number, np.float32)
        return BlockWeight(_by_rows(rearrange, packed.read(), scales, spec.row_bytes), factors)

    spec = BlockSpec("NVFP4", inputs, read, has_factors=True, damaged=scale.damaged)
    return StoredTensor.quantized(spec, outputs, inputs)


def mxfp4_matrix(packed: StoredTensor, exponents: StoredTensor) -> StoredTensor:
    """E2M1 pairs [outputs, inputs / 2] and E8M0 scales [outputs, inputs / 32], as GGML's blocks."""
    outputs, groups = exponents.shape

    def rearrange(pairs: Bytes, scales: Bytes) -> Bytes:
        return _joined(scales, _in_halves(pairs, MXFP4_GROUP), groups)

    def read() -> BlockWeight:
        pairs, scales = packed.read().reshape(outputs, -1), exponents.read()
        if scales.max() == _E8M0_NAN:
            raise exponents.damaged("a scale is not a number")
        return BlockWeight(_by_rows(rearrange, pairs, scales, spec.row_bytes))

    spec = BlockSpec("MXFP4", groups * MXFP4_GROUP, read, damaged=exponents.damaged)
    return StoredTensor.quantized(spec, outputs, spec.inputs)


def _in_halves(pairs: Bytes, group: int) -> Bytes:
    """Safetensors pair neighbouring codes in a byte. GGML pairs those that are half a group apart.

    In both, the earlier code is the low nibble.
    """
    halves = np.ascontiguousarray(pairs).view(f"u{group // 4}")
    first, second = (np.ascontiguousarray(halves[:, at::2]).view(np.uint8) for at in (0, 1))
    even, odd = first & 15 | second << 4, first >> 4 | second & 0xF0
    return np.asarray((even | odd.astype("<u2") << 8).view(np.uint8))


def _joined(scales: Bytes, codes: Bytes, blocks: int) -> Bytes:
    """Rows of so many blocks, each with its scales and then its codes."""
    parts = [part.reshape(len(part), blocks, -1) for part in (scales, codes)]
    return np.concatenate(parts, axis=2).reshape(len(codes), -1)


def _by_rows(
    rearrange: Callable[[Bytes, Bytes], Bytes], pairs: Bytes, scales: Bytes, row_bytes: int
) -> Bytes:
    """Rearranges a few rows at a time, on several threads."""
    blocks, step = np.empty((len(pairs), row_bytes), np.uint8), -(-_BYTES_A_TASK // row_bytes)

    def fill(start: int) -> None:
        rows = slice(start, start + step)
        blocks[rows] = rearrange(pairs[rows], scales[rows])

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, range(0, len(pairs), step)))
    return blocks
