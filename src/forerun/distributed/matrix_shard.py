"""Parts of a matrix, as matrices that read nothing until a backend loads them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Matrix
from forerun.backends.quantized_weight import BlockSpec, BlockWeight, CodeSpec, QuantizedWeight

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
    own = quant_spec.rows(lambda array: take(array, find_rows(), count))
    return dataclasses.replace(matrix, outputs=count, read=own.read_floats, quant_spec=own)


def group_of(matrix: Matrix) -> int:
    """The inputs that are quantized together. A cut between such groups is the best."""
    spec = matrix.quant_spec
    return GROUP if spec is None else spec.block_size if isinstance(spec, BlockSpec) else spec.group


def group_from(matrix: Matrix, start: int) -> int | None:
    """The group size of a shard that starts at this input, if it can have one.

    A cut inside a group of codes makes smaller ones, which repeat its scale. A block cannot be cut.
    """
    spec, group = matrix.quant_spec, math.gcd(group_of(matrix), start)
    if isinstance(spec, BlockSpec):
        return group if group == spec.block_size else None
    if group % GROUP == 0:
        return group
    return 16 if group % 16 == 0 and spec and not spec.is_fp8 else None


def by_inputs(matrix: Matrix, columns: range) -> Matrix:
    """A row-parallel shard: the inputs in `columns`, which start where `group_from` allows.

    For a reordered quantized matrix these are the stored columns, so the shard is no longer
    reordered.
    """
    read, spec, cut = matrix.read, matrix.quant_spec, slice(columns.start, columns.stop)
    if spec is None:
        return dataclasses.replace(matrix, inputs=len(columns), read=lambda: read()[:, cut])
    group = group_from(matrix, columns.start)
    assert group
    own = (
        _blocks_in(spec, columns)
        if isinstance(spec, BlockSpec)
        else _codes_in(spec, columns, group)
    )
    return dataclasses.replace(matrix, inputs=len(columns), read=own.read_floats, quant_spec=own)


def _codes_in(spec: CodeSpec, columns: range, group: int) -> CodeSpec:
    groups = np.arange(columns.start, columns.stop, group) // spec.group

    def read() -> QuantizedWeight:
        codes, scales, offsets, _ = spec.read()
        offsets = None if offsets is None else offsets[:, groups]
        return QuantizedWeight(codes[:, columns.start : columns.stop], scales[:, groups], offsets)

    return dataclasses.replace(spec, read=read, group=group, permuted=False)


def _blocks_in(spec: BlockSpec, columns: range) -> BlockSpec:
    start = columns.start // spec.block_size * spec.block_bytes
    stop = -(-columns.stop // spec.block_size) * spec.block_bytes

    def read() -> BlockWeight:
        blocks, factors, _ = spec.read_blocks()
        return BlockWeight(blocks[:, start:stop], factors)

    return dataclasses.replace(spec, inputs=len(columns), read_blocks=read, permuted=False)


def inputs_behind(matrix: Matrix, columns: range) -> NDArray[np.integer[Any]]:
    """The inputs that these stored columns multiply."""
    spec = matrix.quant_spec
    if spec is None or not spec.permuted:
        return np.array(columns)
    order = (spec.read_blocks() if isinstance(spec, BlockSpec) else spec.read()).permutation
    assert order is not None
    return order[columns.start : columns.stop]


def is_reordered(matrix: Matrix) -> bool:
    return matrix.quant_spec is not None and matrix.quant_spec.permuted
