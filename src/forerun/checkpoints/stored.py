"""A tensor that lies in a file and has not been read yet."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import QuantSpec
from forerun.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's shape and type, and a function that reads it."""

    shape: tuple[int, ...]
    dtype: str  # numpy's name
    read: Callable[[], NDArray[Any]]
    quant_spec: QuantSpec | None = None  # of a quantized matrix, which `read` expands to float32
    read_rows: Callable[[list[int]], NDArray[Any]] | None = None  # expands only these rows of it

    def mapped(self, change: Callable[[NDArray[np.float32]], NDArray[Any]]) -> "StoredTensor":
        """The tensor with other values, in float32. It is for small tensors."""
        return StoredTensor(self.shape, "float32", lambda: change(self.read().astype(np.float32)))

    def reshaped(self, *shape: int) -> "StoredTensor":
        return StoredTensor(shape, self.dtype, lambda: self.read().reshape(shape))

    def transposed(self) -> "StoredTensor":
        """A matrix's transpose, in floats: codes share their scales along a row."""
        return StoredTensor(self.shape[::-1], self.dtype, lambda: self.read().T)

    def at(self, index: int) -> "StoredTensor":
        """One member of a stack of floats."""
        return StoredTensor(self.shape[1:], self.dtype, lambda: self.read()[index])

    def rows(self, rows: slice | NDArray[np.intp]) -> "StoredTensor":
        """Some of a matrix's rows. Quantized ones stay quantized."""
        shape = len(np.arange(self.shape[0])[rows]), *self.shape[1:]
        if (whole := self.quant_spec) is None:
            return StoredTensor(shape, self.dtype, lambda: self.read()[rows])
        quant_spec = whole.rows(lambda array: array[rows])
        return StoredTensor(shape, self.dtype, quant_spec.read_floats, quant_spec)


def row_reader(read: Callable[[], NDArray[Any]]) -> Callable[[list[int]], NDArray[Any]]:
    """Maps a tensor at the first call, and keeps it mapped. Until then the function can be sent to
    another process, which one from `functools.cache` cannot."""
    mapped: list[NDArray[Any]] = []

    def read_rows(rows: list[int]) -> NDArray[Any]:
        if not mapped:
            mapped.append(read())
        return mapped[0][rows]

    return read_rows


def leading_bytes(path: Path) -> bytes:
    """The start of a file of weights. A clone made without Git LFS has only a pointer there."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    if start == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the data itself; run `git lfs pull` in its folder."
        )
    return start


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged ({reason}); {download_again(path)}.")


def download_again(path: Path) -> str:
    """Advice for a bad file. The hub's cache would only link to the same bytes again."""
    return f"delete {path.resolve() if path.is_symlink() else 'it'} and download it again"


def damaged_tokenizer(name: object, reason: str) -> ModelError:
    return ModelError(
        f"The tokenizer in {name} is damaged ({reason}); download it again, or name another with "
        "--tokenizer."
    )
