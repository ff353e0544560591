"""Parts of a matrix, as matrices that read nothing until a backend loads them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.codes import Codes
from forerun.backends.ops import Matrix

# Quantising at load makes groups of this many inputs, and coded groups are 16 or a multiple of it.
GROUP = 32

# Called only when the weights are read, since finding the rows may take reading too.
RowFinder = Callable[[], NDArray[np.integer[Any]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Piece(Matrix):
    """Weights and programs travel to a rank apart, so copies of a piece must equal each other."""

    place: int = 0  # among those that are loaded together

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Piece) and other.place == self.place

    def __hash__(self) -> int:
        return self.place


def take(array: NDArray[Any], rows: NDArray[np.integer[Any]], count: int) -> NDArray[Any]:
    """Those rows, and then zeros up to `count`. Of a mapped file, only those rows are read."""
    taken = np.zeros((count, *array.shape[1:]), array.dtype)
    taken[: len(rows)] = array[rows]
    return taken


def by_outputs(matrix: Matrix, find_rows: RowFinder, count: int) -> Matrix:
    read, coding = matrix.read, matrix.coding
    if coding is None:
        return dataclasses.replace(
            matrix, outputs=count, read=lambda: take(read(), find_rows(), count)
        )

    def read_codes() -> Codes:
        (codes, scales, offsets, permutation), rows = coding.read(), find_rows()
        offsets = None if offsets is None else take(offsets, rows, count)
        return Codes(take(codes, rows, count), take(scales, rows, count), offsets, permutation)

    own = dataclasses.replace(coding, read=read_codes)
    return dataclasses.replace(matrix, outputs=count, read=own.read_floats, coding=own)


def group_from(matrix: Matrix, start: int) -> int | None:
    """The size of the coded groups of a piece that starts at this input, if it can have any.
    A cut inside a group makes smaller ones, which repeat its scale."""
    assert matrix.coding
    group = math.gcd(matrix.coding.group, start)
    return group if group % GROUP == 0 else 16 if group % 16 == 0 else None


def by_inputs(matrix: Matrix, columns: range) -> Matrix:
    """Of reordered codes these are the stored columns, so the piece is no longer reordered."""
    read, coding, cut = matrix.read, matrix.coding, slice(columns.start, columns.stop)
    if coding is None:
        return dataclasses.replace(matrix, inputs=len(columns), read=lambda: read()[:, cut])
    group = group_from(matrix, columns.start)
    assert group
    groups = np.arange(columns.start, columns.stop, group) // coding.group

    def read_codes() -> Codes:
        codes, scales, offsets, _ = coding.read()
        offsets = None if offsets is None else offsets[:, groups]
        return Codes(codes[:, cut], scales[:, groups], offsets)

    own = dataclasses.replace(coding, read=read_codes, group=group, permuted=False)
    return dataclasses.replace(matrix, inputs=len(columns), read=own.read_floats, coding=own)


def inputs_behind(matrix: Matrix, columns: range) -> NDArray[np.integer[Any]]:
    """The inputs that these stored columns multiply."""
    order = matrix.coding.read().permutation if is_reordered(matrix) and matrix.coding else None
    return np.array(columns) if order is None else order[columns.start : columns.stop]


def is_reordered(matrix: Matrix) -> bool:
    return matrix.coding is not None and matrix.coding.permuted
