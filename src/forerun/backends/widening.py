"""GGML's blocks as codes, for a backend that cannot multiply them. Some are rounded to int8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from forerun.backends import ggml_blocks
from forerun.backends.quantized_weight import BlockSpec, CodeSpec, QuantizedWeight

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

# Each function below takes [blocks, bytes], and gives arrays with one row for each block.


def _half(blocks: _Bytes, at: int) -> _Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(packed: _Bytes, bits: int, run: int) -> _Bytes:
    """Unpacks bit fields.

    Each run of bytes gives its lowest field for `run` weights, then its next, and so on.
    """
    runs = packed.reshape(len(packed), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray((runs >> shifts & 2**bits - 1).reshape(len(packed), -1), np.uint8)


def _five_bits(blocks: _Bytes, at: int) -> _Bytes:
    fifth = np.unpackbits(blocks[:, at : at + 4], axis=1, bitorder="little")
    return np.asarray(_fields(blocks[:, at + 4 :], 4, 16) | fifth << 4, np.uint8)


def _with_minimum(
    codes: NDArray[Any], middle: int, scales: _Floats, lows: _Floats
) -> QuantizedWeight:
    """The weight scale * code + low. Five-bit codes move to the middle of their byte."""
    return QuantizedWeight(
        codes if middle == 8 else codes + (128 - middle), scales, lows + middle * scales
    )


def _k_scales(blocks: _Bytes) -> tuple[_Floats, _Floats]:
    steps, lows = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _half(blocks, 0) * steps, -_half(blocks, 2) * lows


def _q4_0(blocks: _Bytes) -> QuantizedWeight:
    return QuantizedWeight(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _q4_1(blocks: _Bytes) -> QuantizedWeight:
    return _with_minimum(_fields(blocks[:, 4:], 4, 16), 8, _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: _Bytes) -> QuantizedWeight:
    return QuantizedWeight(
        np.asarray(_five_bits(blocks, 2) + (128 - 16), np.uint8), _half(blocks, 0)
    )


def _q5_1(blocks: _Bytes) -> QuantizedWeight:
    return _with_minimum(_five_bits(blocks, 4), 16, _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: _Bytes) -> QuantizedWeight:
    return QuantizedWeight(np.asarray(blocks[:, 2:] ^ 128, np.uint8), _half(blocks, 0))


def _q4_k(blocks: _Bytes) -> QuantizedWeight:
    return _with_minimum(_fields(blocks[:, 16:], 4, 32), 8, *_k_scales(blocks))


def _q5_k(blocks: _Bytes) -> QuantizedWeight:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _with_minimum(codes, 16, *_k_scales(blocks))


def _q6_k(blocks: _Bytes) -> QuantizedWeight:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return QuantizedWeight(np.asarray(codes + (128 - 32), np.uint8), scales)


def _mxfp4(blocks: _Bytes) -> QuantizedWeight:
    codes = (128 + np.array(gguf.quants.MXFP4.kvalues)).astype(np.uint8)
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return QuantizedWeight(codes[_fields(blocks[:, 1:], 4, 16)], scales)


class _Format(NamedTuple):
    split: Callable[[_Bytes], QuantizedWeight]
    bits: int
    group: int = 32
    wide_scales: bool = False
    has_offsets: bool = False


_FORMATS = {
    "Q4_0": _Format(_q4_0, 4),
    "Q4_1": _Format(_q4_1, 4, has_offsets=True),
    "Q5_0": _Format(_q5_0, 8),
    "Q5_1": _Format(_q5_1, 8, has_offsets=True),
    "Q8_0": _Format(_q8_0, 8),
    "Q4_K": _Format(_q4_k, 4, wide_scales=True, has_offsets=True),
    "Q5_K": _Format(_q5_k, 8, wide_scales=True, has_offsets=True),
    "Q6_K": _Format(_q6_k, 8, group=16, wide_scales=True),
    "MXFP4": _Format(_mxfp4, 8, wide_scales=True),
}


def keeps_values(block_type: str) -> bool:
    return block_type in _FORMATS


def widened(spec: BlockSpec) -> CodeSpec:
    kind = spec.block_type if keeps_values(spec.block_type) else "Q8_0"
    split, bits, group, wide_scales, has_offsets = _FORMATS[kind]

    def read() -> QuantizedWeight:
        data, factors, permutation = spec.read_blocks()
        if kind != spec.block_type:
            pieces = (data[start : start + 1024] for start in range(0, len(data), 1024))
            floats = (ggml_blocks.dequantize(piece, spec.block_type) for piece in pieces)
            data = np.concatenate([gguf.quants.Q8_0.quantize(piece) for piece in floats])
        parts = split(data.reshape(-1, ggml_blocks.sizes_of(kind)[1]))
        codes, scales = parts.codes.reshape(len(data), -1), parts.scales.reshape(len(data), -1)
        offsets = None if parts.offsets is None else parts.offsets.reshape(len(data), -1)
        scales = scales if factors is None else scales * factors[:, None]
        groups = -(-spec.inputs // group)
        return QuantizedWeight(codes[:, : spec.inputs], scales[:, :groups], offsets, permutation)

    return CodeSpec(bits, group, read, wide_scales or spec.has_factors, has_offsets, spec.permuted)
