"""Packs matrices into the layout that the kernels read (csrc/core/matrix.h)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from forerun import _native
from forerun.backends.backend import Precision
from forerun.backends.native.machine import allocate
from forerun.backends.ops import Matrix


@dataclass(frozen=True)
class PackedWeights:
    matrices: dict[Matrix, _native.Matrix]
    exact: bool


def layout_of(matrix: Matrix, precision: Precision) -> _native.Layout:
    packed_format = _native.Format[precision.format_of(matrix)]
    balanced = packed_format is _native.Format.int4
    return _native.Layout(packed_format, matrix.outputs, matrix.inputs, balanced=balanced)


def pack(
    device: _native.Device,
    matrices: Sequence[Matrix],
    precision: Precision,
    on_loaded: Callable[[Matrix], None],
) -> PackedWeights:
    """Reads one matrix at a time, so that loading needs little more memory than the result."""
    layouts = [layout_of(matrix, precision) for matrix in matrices]
    memory = allocate(sum(layout.bytes for layout in layouts))
    packed = {}
    start = 0
    for matrix, layout in zip(matrices, layouts, strict=True):
        packed[matrix] = _native.Matrix(layout, memory[start : start + layout.bytes])
        source = np.ascontiguousarray(matrix.read()).view(np.uint8)
        packed[matrix].pack_floats(device, source, _native.Format[matrix.stored_type])
        start += layout.bytes
        on_loaded(matrix)
    return PackedWeights(packed, precision.exact)
