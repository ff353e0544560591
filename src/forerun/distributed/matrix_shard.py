"""Parts of a matrix, as matrices that read nothing until a backend loads them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Matrix
from forerun.backends.quantized_weight import SIX_BIT_BLOCK, QuantizedWeight

# Quantizing at load makes groups of this many inputs, and stored groups are 16 or a multiple of it.
GROUP = 32

# Called only when the weights are read, since finding the rows may take reading too.
RowFinder = Callable[[], NDArray[np.integer[Any]]]


@dataclasses.dataclass(frozen=True, eq=False)
class MatrixShard(Matrix):
    """One rank's part of a matrix.

    Weights and programs travel to a rank apart, so copies of a piece must equal each other.
    """

    place: int = 0  # among those that are loaded together

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatrixShard) and other.place == self.place

    def __hash__(self) -> int:
        return self.place


def take(array: NDArray[Any], rows: NDArray[np.integer[Any]], count: int) -> NDArray[Any]:
    """The array's `rows`, padded with zero rows up to `count`.

    Of a mapped file, only those rows are read.
    """
    taken = np.zeros((count, *array.shape[1:]), array.dtype)
    taken[: len(rows)] = array[rows]
    return taken


def by_outputs(matrix: Matrix, find_rows: RowFinder, count: int) -> Matrix:
    """A column-parallel shard: the outputs that `find_rows` gives, padded to `count`."""
    read, quant_spec = matrix.read, matrix.quant_spec
    if quant_spec is None:
        return dataclasses.replace(
            matrix, outputs=count, read=lambda: take(read(), find_rows(), count)
        )

    def read_codes() -> QuantizedWeight:
        (codes, scales, offsets, permutation), rows = quant_spec.read(), find_rows()
        offsets = None if offsets is None else take(offsets, rows, count)
        return QuantizedWeight(
            take(codes, rows, count), take(scales, rows, count), offsets, permutation
        )

    own = dataclasses.replace(quant_spec, read=read_codes)
    return dataclasses.replace(matrix, outputs=count, read=own.read_floats, quant_spec=own)


def group_from(matrix: Matrix, start: int) -> int | None:
    """The quantization group size of a shard that starts at this input, if it can have one.
    A cut inside a group makes smaller ones, which repeat its scale."""
    assert matrix.quant_spec
    group = math.gcd(matrix.quant_spec.group, start)
    return group if group % GROUP == 0 else 16 if group % 16 == 0 else None


def by_inputs(matrix: Matrix, columns: range) -> Matrix:
    """A row-parallel shard: the inputs in `columns`.

    For a reordered quantized matrix these are the stored columns, so the shard is no longer
    reordered.
    """
    read, quant_spec, cut = matrix.read, matrix.quant_spec, slice(columns.start, columns.stop)
    if quant_spec is None:
        return dataclasses.replace(matrix, inputs=len(columns), read=lambda: read()[:, cut])
    group = group_from(matrix, columns.start)
    assert group
    groups = np.arange(columns.start, columns.stop, group) // quant_spec.group

    def read_codes() -> QuantizedWeight:
        codes, scales, offsets, _ = quant_spec.read()
        offsets = None if offsets is None else offsets[:, groups]
        return QuantizedWeight(codes[:, cut], scales[:, groups], offsets)

    six_bits = quant_spec.six_bits and columns.start % SIX_BIT_BLOCK == 0
    own = dataclasses.replace(
        quant_spec, read=read_codes, group=group, permuted=False, six_bits=six_bits
    )
    return dataclasses.replace(matrix, inputs=len(columns), read=own.read_floats, quant_spec=own)


def inputs_behind(matrix: Matrix, columns: range) -> NDArray[np.integer[Any]]:
    """The inputs that these stored columns multiply."""
    order = (
        matrix.quant_spec.read().permutation if is_reordered(matrix) and matrix.quant_spec else None
    )
    return np.array(columns) if order is None else order[columns.start : columns.stop]


def is_reordered(matrix: Matrix) -> bool:
    return matrix.quant_spec is not None and matrix.quant_spec.permuted
