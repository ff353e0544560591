"""Packs matrices into the layout that the kernels read (csrc/core/matrix.h)."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.backend import Precision
from forerun.backends.native.machine import allocate
from forerun.backends.native.weight_cache import WeightCache
from forerun.backends.ops import Matrix
from forerun.errors import ModelError

# Raise this when the same files would pack to other bytes, such as after a fix to a reader of
# quantized checkpoints. Changes to the native packer are noticed without it.
PACKING_VERSION = 1
_CACHE_LINE = 64
SIX_BIT_BLOCK = 256

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class PackedWeights:
    """A model's matrices in the kernels' layout. `exact` keeps activations in fp32."""

    matrices: dict[Matrix, _native.Matrix]
    exact: bool


def packed_bytes(matrix: Matrix, precision: Precision) -> int:
    """The bytes of a packed matrix, with the permutation that follows it if it has one."""
    if matrix.read_rows:
        return 0
    permutation_bytes = 4 * matrix.inputs if _is_permuted(matrix) else 0
    lines = -(-permutation_bytes // _CACHE_LINE)
    return _layout_of(matrix, precision).bytes + lines * _CACHE_LINE


def pack(
    device: _native.Device,
    matrices: Sequence[Matrix],
    precision: Precision,
    on_loaded: Callable[[Matrix], None],
    origin: str | None = None,
) -> PackedWeights:
    """Packs the matrices, or fetches them from the cache on disk.

    It reads one matrix at a time, so that loading needs little more memory than the result.
    """
    for table in matrices:
        if table.read_rows:  # it stays in its file, which this opens for good
            table.read_rows([0])
            on_loaded(table)
    matrices = [matrix for matrix in matrices if not matrix.read_rows]
    memory = allocate(sum(packed_bytes(matrix, precision) for matrix in matrices))
    # Floats pack nearly as fast as a copy of them would be read.
    is_slow = any(precision.format_of(matrix).startswith("int") for matrix in matrices)
    cache = WeightCache()
    key = _cache_key(device, matrices, precision, origin) if origin and is_slow else None
    is_cached = key is not None and cache.fetch(key, memory)

    packed: dict[Matrix, _native.Matrix] = {}
    for matrix, layout, data, permutation in _places(matrices, precision, memory):
        if not is_cached:
            guide = packed.get(matrix.guide) if matrix.guide else None
            _fill(device, matrix, _native.Matrix(layout, data), permutation, guide)
        packed[matrix] = _native.Matrix(layout, data, permutation)
        on_loaded(matrix)
    if key and not is_cached:
        cache.store(key, memory)
    return PackedWeights(packed, precision.exact)


def _is_permuted(matrix: Matrix) -> bool:
    return matrix.quant_spec is not None and matrix.quant_spec.permuted


def _layout_arguments(matrix: Matrix, precision: Precision) -> tuple[str, dict[str, Any]]:
    name = precision.format_of(matrix)
    options: dict[str, Any] = {"balanced": precision.quantization == "int4"}
    if quant_spec := matrix.quant_spec:
        options = {key: getattr(quant_spec, key) for key in ("group", "wide_scales", "has_offsets")}
        if quant_spec.format == "q6_k":
            name, options["group"] = "int6", SIX_BIT_BLOCK
    return name, {"outputs": matrix.outputs, "inputs": matrix.inputs, **options}


def _layout_of(matrix: Matrix, precision: Precision) -> _native.Layout:
    name, options = _layout_arguments(matrix, precision)
    return _native.Layout(_native.Format[name], **options)


def _places(
    matrices: Sequence[Matrix], precision: Precision, memory: Bytes
) -> Iterator[tuple[Matrix, _native.Layout, Bytes, NDArray[np.int32] | None]]:
    start = 0
    for matrix in matrices:
        layout = _layout_of(matrix, precision)
        end = start + layout.bytes
        permutation = memory[end : end + 4 * matrix.inputs] if _is_permuted(matrix) else None
        yield (
            matrix,
            layout,
            memory[start:end],
            None if permutation is None else permutation.view(np.int32),
        )
        start += packed_bytes(matrix, precision)


def _fill(
    device: _native.Device,
    matrix: Matrix,
    packed: _native.Matrix,
    permutation: NDArray[np.int32] | None,
    guide: _native.Matrix | None,
) -> None:
    if matrix.quant_spec is None:
        source = np.ascontiguousarray(matrix.read()).view(np.uint8)
        packed.pack_floats(device, source, _native.Format[matrix.stored_type], guide)
        return
    codes, scales, offsets, order = matrix.quant_spec.read()
    codes = np.ascontiguousarray(codes, np.uint8)
    scales = np.ascontiguousarray(scales, np.float32)
    offsets = None if offsets is None else np.ascontiguousarray(offsets, np.float32)
    if matrix.quant_spec.format == "q6_k":
        if not np.isfinite(scales).all():
            raise ModelError(f"{matrix.name} has scales that are not finite; the file is damaged.")
        codes = codes - np.uint8(128 - 32)
    packed.pack_codes(device, codes, scales, offsets)
    if permutation is not None and order is not None:
        permutation[:] = order


def _cache_key(
    device: _native.Device, matrices: Sequence[Matrix], precision: Precision, origin: str
) -> str:
    contents = [
        [
            matrix.name,
            _is_permuted(matrix),
            bool(matrix.guide),
            *_layout_arguments(matrix, precision),
        ]
        for matrix in matrices
    ]
    description = json.dumps([PACKING_VERSION, origin, contents]).encode()
    return hashlib.sha256(description + _packing_sample(device)).hexdigest()[:32]


def _packing_sample(device: _native.Device) -> bytes:
    """One small matrix in every format. It changes if the layout or the quantizer does."""
    source = np.tan(np.arange(32 * 64, dtype=np.float32)).round(3).reshape(32, 64)
    sample = b""
    for packed_format in _native.Format:
        is_coded = packed_format.name == "int6"  # it cannot be made from floats
        group, balanced = SIX_BIT_BLOCK if is_coded else 32, packed_format.name == "int4"
        layout = _native.Layout(packed_format, 32, 64, group, is_coded, balanced=balanced)
        data = allocate(layout.bytes)
        matrix = _native.Matrix(layout, data)
        if is_coded:
            codes = source.view(np.uint8)[:, ::4].copy()
            matrix.pack_codes(device, codes, (codes[:, :4] // 2).astype(np.float32))
        else:
            matrix.pack_floats(device, source.view(np.uint8), _native.Format.float32)
        sample += data.tobytes()
    return sample
