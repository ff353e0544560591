"""GGML's block formats as codes, scales and offsets. Five and six-bit codes are given as bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from forerun.backends.quantized_weight import QuantizedWeight, QuantSpec
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.quantized import mxfp4
from forerun.checkpoints.stored import StoredTensor, row_reader
from forerun.errors import ModelError

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

_FLOAT_TYPES: dict[Type, type] = {
    Type.F32: np.float32,
    Type.F16: np.float16,
    Type.BF16: ml_dtypes.bfloat16,
}
_CONVERTED_WEIGHTS_AT_ONCE = 1 << 22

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
    pairs = mxfp4.codes_of(blocks[:, 1:])  # here the high nibbles are the second half
    return QuantizedWeight(
        np.hstack([pairs[:, ::2], pairs[:, 1::2]]), mxfp4.scales_of(blocks[:, :1])
    )


class _Format(NamedTuple):
    split: Callable[[_Bytes], QuantizedWeight]
    bits: int
    group: int = 32
    wide_scales: bool = False
    has_offsets: bool = False
    six_bits: bool = False


_FORMATS = {
    Type.Q4_0: _Format(_q4_0, 4),
    Type.Q4_1: _Format(_q4_1, 4, has_offsets=True),
    Type.Q5_0: _Format(_q5_0, 8),
    Type.Q5_1: _Format(_q5_1, 8, has_offsets=True),
    Type.Q8_0: _Format(_q8_0, 8),
    Type.Q4_K: _Format(_q4_k, 4, wide_scales=True, has_offsets=True),
    Type.Q5_K: _Format(_q5_k, 8, wide_scales=True, has_offsets=True),
    Type.Q6_K: _Format(_q6_k, 8, group=16, wide_scales=True, six_bits=True),
    Type.MXFP4: _Format(_mxfp4, 8, wide_scales=True),
}


def is_float(kind: Type) -> bool:
    return kind in _FLOAT_TYPES


def keeps_values(kind: Type) -> bool:
    return kind in _FLOAT_TYPES or kind in _FORMATS


def stored_tensor(tensor: GgufTensor, row_order: NDArray[np.intp] | None = None) -> StoredTensor:
    """The tensor, yet to be read. `row_order` rearranges its rows, or a vector's elements."""
    rows = slice(None) if row_order is None else row_order
    if tensor.type in _FLOAT_TYPES:
        dtype = np.dtype(_FLOAT_TYPES[tensor.type])
        return StoredTensor(tensor.shape, dtype.name, lambda: tensor.read_bytes().view(dtype)[rows])

    kind = tensor.type if tensor.type in _FORMATS else Type.Q8_0
    if kind != tensor.type:
        _check_convertible(tensor)
    split, bits, group, wide_scales, has_offsets, six_bits = _FORMATS[kind]

    def read_codes() -> QuantizedWeight:
        data = np.atleast_2d(tensor.read_bytes())[rows]
        data = data if kind == tensor.type else _as_q8_0(data, tensor)
        parts = split(data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
        return QuantizedWeight._make(
            None if part is None else part.reshape(len(data), -1) for part in parts
        )

    quant_spec = QuantSpec(bits, group, read_codes, wide_scales, has_offsets, six_bits=six_bits)
    read_blocks = row_reader(tensor.read_bytes)
    return StoredTensor(
        tensor.shape,
        "float32",
        lambda: quant_spec.read_floats().reshape(tensor.shape),
        quant_spec,
        (lambda ids: gguf.dequantize(read_blocks(ids), tensor.type)) if row_order is None else None,
    )


def _check_convertible(tensor: GgufTensor) -> None:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor.type][1], np.uint8), tensor.type)
    except NotImplementedError:
        raise ModelError(
            f"{tensor.path} has tensors of type {tensor.type.name}, which is not supported; use "
            f"one of {', '.join(kind.name for kind in (*_FLOAT_TYPES, *_FORMATS))}."
        ) from None


def _as_q8_0(data: _Bytes, tensor: GgufTensor) -> _Bytes:
    """Requantizes to Q8_0 a few rows at a time, so that the matrix is never whole in floats."""
    step = max(1, _CONVERTED_WEIGHTS_AT_ONCE // tensor.shape[-1])
    pieces = (data[start : start + step] for start in range(0, len(data), step))
    return np.concatenate(
        [gguf.quantize(gguf.dequantize(piece, tensor.type), Type.Q8_0) for piece in pieces]
    )
