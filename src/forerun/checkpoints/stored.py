"""A tensor that lies in a file and has not been read yet."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import QuantSpec
from forerun.errors import ModelError
from forerun.utils.pinned_file import PinnedFile

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's shape and type, and a function that reads it."""

    shape: tuple[int, ...]
    dtype: str  # numpy's name
    read: Callable[[], NDArray[Any]]
    quant_spec: QuantSpec | None = None  # of a quantized matrix, which `read` expands to float32
    # Reads only these places of the first axis. `read` takes memory for all of them.
    read_rows: Callable[[list[int]], NDArray[Any]] | None = None
    path: Path | None = None  # of its file, for errors
    members: "list[StoredTensor] | None" = None  # see `stack`

    @classmethod
    def in_file(
        cls, file: PinnedFile, start: int, shape: tuple[int, ...], dtype: str
    ) -> "StoredTensor":
        """An array whose elements lie in order from `start` on."""

        def read_array(rows: list[int], row_shape: tuple[int, ...]) -> NDArray[Any]:
            kind = numpy_type(dtype)
            found = file.read_rows(start, math.prod(row_shape) * kind.itemsize, rows)
            return found.view(kind).reshape(len(rows), *row_shape)

        read_rows = partial(read_array, row_shape=shape[1:]) if shape else None
        return cls(shape, dtype, lambda: read_array([0], shape)[0, ...], None, read_rows, file.path)

    @classmethod
    def quantized(cls, spec: QuantSpec, outputs: int, inputs: int) -> "StoredTensor":
        return cls((outputs, inputs), "float32", spec.read_floats, spec)

    @classmethod
    def stack(cls, members: "list[StoredTensor]") -> "StoredTensor":
        """Quantized matrices, which `at` gives back as they are."""
        shape = len(members), *members[0].shape
        return cls(shape, "float32", lambda: np.stack([m.read() for m in members]), members=members)

    def damaged(self, reason: str) -> ModelError:
        return damaged(self.path, reason) if self.path else ModelError(f"{reason}; check the file.")

    def mapped(self, change: Callable[[NDArray[np.float32]], NDArray[Any]]) -> "StoredTensor":
        """The tensor with other values, in float32. It is for small tensors."""
        return StoredTensor(self.shape, "float32", lambda: change(self.read().astype(np.float32)))

    def reshaped(self, *shape: int) -> "StoredTensor":
        return StoredTensor(shape, self.dtype, lambda: self.read().reshape(shape))

    def transposed(self) -> "StoredTensor":
        """A matrix's transpose, in floats: codes share their scales along a row."""
        return StoredTensor(self.shape[::-1], self.dtype, lambda: self.read().T)

    def at(self, index: int) -> "StoredTensor":
        """One member of a stack."""
        if self.members:
            return self.members[index]
        return StoredTensor(
            self.shape[1:], self.dtype, lambda: self._take([index])[0, ...], path=self.path
        )

    def rows(self, rows: slice | NDArray[np.intp]) -> "StoredTensor":
        """Some of a matrix's rows. Quantized ones stay quantized."""
        own = range(self.shape[0])[rows] if isinstance(rows, slice) else rows.tolist()
        if self.quant_spec:
            spec = self.quant_spec.rows(lambda array: array[rows])
            return StoredTensor.quantized(spec, len(own), self.shape[1])
        shape = len(own), *self.shape[1:]
        return StoredTensor(shape, self.dtype, lambda: self._take(list(own)), path=self.path)

    def _take(self, rows: list[int]) -> NDArray[Any]:
        return self.read_rows(rows) if self.read_rows else self.read()[rows]


def numpy_type(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        # This tells numpy the names. It is a slow import, which most GGUF files are spared.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def row_reader(read: Callable[[], NDArray[Any]]) -> Callable[[list[int]], NDArray[Any]]:
    """Reads a tensor at the first call, and keeps it. Until then the function can be sent to
    another process, which one from `functools.cache` cannot."""
    kept: list[NDArray[Any]] = []

    def read_rows(rows: list[int]) -> NDArray[Any]:
        if not kept:
            kept.append(read())
        return kept[0][rows]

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
