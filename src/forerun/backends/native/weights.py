"""Packs matrices into the layout that the kernels read (csrc/core/matrix.h)."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends import ggml_blocks
from forerun.backends.backend import Precision
from forerun.backends.native import machine
from forerun.backends.native.huge_pages import private_copy_if_faster
from forerun.backends.native.weight_cache import Bytes, MappedEntry, WeightCache
from forerun.backends.ops import Matrix
from forerun.backends.quantized_weight import BlockSpec, BlockWeight, QuantizedWeight, QuantSpec
from forerun.errors import ModelError
from forerun.utils.pinned_file import reading_once

# Raise this when the same files would pack to other bytes, such as after a fix to a reader of
# quantized checkpoints. Changes to the native packer are noticed without it.
PACKING_VERSION = 1
_CACHE_LINE = 64
# Fewer bytes of floats are packed in no time, and are not worth sharing.
_LEAST_CACHED_FLOAT_BYTES = 64 << 20


@dataclass(frozen=True)
class PackedWeights:
    """A model's matrices in the kernels' layout. `exact` keeps activations in fp32."""

    matrices: dict[Matrix, _native.Matrix]
    exact: bool
    entry: MappedEntry | None = None  # the file that they are mapped from

    def check_unchanged(self) -> None:
        if self.entry:
            self.entry.check_unchanged()


class _Coding(NamedTuple):
    """The arguments of a native layout, apart from the shape."""

    format: str
    group: int = 32
    wide_scales: bool = False
    has_offsets: bool = False
    balanced: bool = False
    factors: bool = False

    def layout(self, outputs: int, inputs: int) -> _native.Layout:
        return _native.Layout(_native.Format[self.format], outputs, inputs, *self[1:])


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
    """Maps the matrices from the cache on disk, after packing them into it if need be.

    Without the cache they are packed into memory. Either way one matrix is read at a time.
    """
    for table in matrices:
        if table.read_rows:  # it stays in its file, which this opens for good
            table.read_rows([0])
            on_loaded(table)
    matrices = _largest_first([matrix for matrix in matrices if not matrix.read_rows])
    size = sum(packed_bytes(matrix, precision) for matrix in matrices)
    fits, waiting = size <= machine.free_memory(), set(matrices)

    def report(matrix: Matrix) -> None:
        if matrix in waiting:
            waiting.remove(matrix)
            on_loaded(matrix)

    def pack_into(memory: Bytes) -> Iterator[Bytes]:
        packed: dict[Matrix, _native.Matrix] = {}
        for matrix, layout, place in _places(matrices, precision, memory):
            packed[matrix] = _native.Matrix(layout, place[: layout.bytes])
            guide = packed.get(matrix.guide) if matrix.guide else None
            _fill(device, matrix, packed[matrix], _permutation_in(place, matrix, layout), guide)
            report(matrix)
            yield place

    def pack_for_good(memory: Bytes) -> Iterator[Bytes]:
        with reading_once() as end_step:
            for place in pack_into(memory):
                end_step()
                yield place

    entry = None
    is_small = fits and size < _LEAST_CACHED_FLOAT_BYTES
    if origin and size and not (is_small and all(_is_float(m, precision) for m in matrices)):
        key = _cache_key(device, matrices, precision, origin)
        entry = WeightCache().entry(key, size, pack_for_good, is_vital=not fits)
    if entry:
        memory = entry.memory
    elif fits:
        memory = machine.allocate(size)
        for _ in pack_into(memory):
            pass
    else:
        raise ModelError(
            f"The weights need {size / 1e9:.1f} GB, more than the free memory, and cannot be kept "
            "on disk; make room in FORERUN_CACHE_DIR, or use a smaller model."
        )

    for matrix, _, place in _places(matrices, precision, memory):
        if fits:
            machine.touch(place)
        report(matrix)
    if entry and fits and (copy := private_copy_if_faster(entry.pages, size)) is not None:
        entry.check_unchanged()
        entry, memory = None, copy
    packed = {
        matrix: _native.Matrix(
            layout, place[: layout.bytes], _permutation_in(place, matrix, layout)
        )
        for matrix, layout, place in _places(matrices, precision, memory)
    }
    return PackedWeights(packed, precision.exact, entry)


def _largest_first(matrices: list[Matrix]) -> list[Matrix]:
    """Moves the embeddings and the LM head to the front, where their sources add nothing to the
    peak of memory. A matrix stays behind its guide."""
    largest = max((matrix.outputs * matrix.inputs for matrix in matrices), default=0)
    return sorted(matrices, key=lambda m: bool(m.guide) or m.outputs * m.inputs < largest)


def _is_float(matrix: Matrix, precision: Precision) -> bool:
    return not matrix.quant_spec and not precision.quantization


def _is_permuted(matrix: Matrix) -> bool:
    return matrix.quant_spec is not None and matrix.quant_spec.permuted


def _coding_of(matrix: Matrix, precision: Precision) -> _Coding:
    spec = matrix.quant_spec
    if isinstance(spec, BlockSpec):
        return _Coding(spec.format, factors=spec.has_factors)
    if spec:
        return _Coding(spec.format, spec.group, spec.wide_scales, spec.has_offsets)
    name = precision.format_of(matrix)
    return _Coding("int4_k" if name == "int4" else name, balanced=precision.quantization == "int4")


def _layout_of(matrix: Matrix, precision: Precision) -> _native.Layout:
    return _coding_of(matrix, precision).layout(matrix.outputs, matrix.inputs)


def _places(
    matrices: Sequence[Matrix], precision: Precision, memory: Bytes
) -> Iterator[tuple[Matrix, _native.Layout, Bytes]]:
    start = 0
    for matrix in matrices:
        end = start + packed_bytes(matrix, precision)
        yield matrix, _layout_of(matrix, precision), memory[start:end]
        start = end


def _permutation_in(
    place: Bytes, matrix: Matrix, layout: _native.Layout
) -> NDArray[np.int32] | None:
    if not _is_permuted(matrix):
        return None
    return place[layout.bytes :][: 4 * matrix.inputs].view(np.int32)


def _fill(
    device: _native.Device,
    matrix: Matrix,
    packed: _native.Matrix,
    permutation: NDArray[np.int32] | None,
    guide: _native.Matrix | None,
) -> None:
    spec, order = matrix.quant_spec, None
    if spec is None:
        source = np.ascontiguousarray(matrix.read()).view(np.uint8)
        packed.pack_floats(device, source, _native.Format[matrix.stored_type], guide)
    elif isinstance(spec, BlockSpec):
        blocks, factors, order = spec.read_blocks()
        grid = ggml_blocks.grid_of(spec.block_type)
        try:
            packed.pack_blocks(device, np.ascontiguousarray(blocks), _floats(factors), grid)
        except ValueError as error:
            raise spec.damaged(f"in {matrix.name}, {error}") from None
    else:
        codes, scales, offsets, order = spec.read()
        scales = np.ascontiguousarray(scales, np.float32)
        packed.pack_codes(device, np.ascontiguousarray(codes, np.uint8), scales, _floats(offsets))
    if permutation is not None and order is not None:
        permutation[:] = order


def _floats(array: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    return None if array is None else np.ascontiguousarray(array, np.float32)


def _cache_key(
    device: _native.Device, matrices: Sequence[Matrix], precision: Precision, origin: str
) -> str:
    codings = [_coding_of(matrix, precision) for matrix in matrices]
    contents = [
        [matrix.name, matrix.outputs, matrix.inputs, _is_permuted(matrix), bool(matrix.guide), own]
        for matrix, own in zip(matrices, codings, strict=True)
    ]
    digest = hashlib.sha256(json.dumps([PACKING_VERSION, origin, contents]).encode())
    for coding, matrix in dict(zip(codings, matrices, strict=True)).items():
        digest.update(_packing_sample(device, coding, matrix.quant_spec))
    return digest.hexdigest()[:32]


def _packing_sample(device: _native.Device, coding: _Coding, spec: QuantSpec | None) -> bytes:
    """A small matrix of fixed values. It changes if the layout or the quantizer does."""
    outputs, inputs = 48, 512
    floats = np.tan(np.arange(outputs * inputs, dtype=np.float32)).round(3).reshape(outputs, -1)
    # Without their seventh bit, any of these bytes are a finite scale or weight.
    noise = (np.abs(floats) * 1000).astype(np.uint32).astype(np.uint8) & 0xBF
    if isinstance(spec, BlockSpec):
        spec = replace(spec, inputs=inputs)
        blocks = np.resize(noise & 0x3F, (outputs, spec.row_bytes))
        weight = BlockWeight(blocks, floats[:, 0] if spec.has_factors else None)
        spec = replace(spec, read_blocks=lambda: weight)
    elif spec:
        scales = floats[:, : -(-inputs // spec.group)]
        offsets = -scales if spec.has_offsets else None
        codes = QuantizedWeight(np.asarray(noise >> 8 - spec.bits, np.uint8), scales, offsets)
        spec = replace(spec, read=lambda: codes)
    layout = coding.layout(outputs, inputs)
    data = machine.allocate(layout.bytes)
    sample = Matrix("a sample", outputs, inputs, "float32", lambda: floats, quant_spec=spec)
    _fill(device, sample, _native.Matrix(layout, data), None, None)
    return data.tobytes()
