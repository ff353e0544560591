"""The metadata and the list of tensors at the start of a GGUF file.

The gguf package's own reader makes several arrays for every token, and takes seconds over a
vocabulary. We use the package for its constants and its block formats.
"""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import damaged, download_again, leading_bytes
from forerun.errors import ModelError, first_line

# struct's letter for each GGUFValueType that is a number.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufTensor:
    """One tensor's place, shape and type in a GGUF file."""

    path: Path
    start: int
    shape: tuple[int, ...]  # in numpy's order
    type: GGMLQuantizationType

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def part(self, start: int, count: int) -> "GgufTensor":
        """So many rows from `start` on, or of a stack so many matrices."""
        one = self.bytes // max(self.shape[0], 1)
        return replace(self, start=self.start + start * one, shape=(count, *self.shape[1:]))

    def unstacked(self) -> list["GgufTensor"]:
        """The matrices of a stack, such as a layer's experts."""
        count = min(self.shape[0], self.bytes)  # an empty tensor may claim any number
        return [replace(self.part(index, 1), shape=self.shape[1:]) for index in range(count)]

    def read_bytes(self) -> NDArray[np.uint8]:
        """The tensor's raw bytes, memory-mapped as [..., row_bytes]."""
        shape = (*self.shape[:-1], self.row_bytes)
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.start, shape))


@dataclass(frozen=True)
class GgufModel:
    """The metadata and tensors of a GGUF model, which may span several files."""

    paths: list[Path]
    metadata: Settings
    tensors: dict[str, GgufTensor]


def open_gguf(name: str, paths: list[Path]) -> GgufModel:
    """Reads the headers of a model's files, of which the first has the metadata."""
    headers = list(map(_read_header, paths))
    tensors = {name: tensor for _, listed in headers for name, tensor in listed.items()}
    return GgufModel(paths, Settings(name, headers[0][0], "metadata"), tensors)


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    if not leading_bytes(path).startswith(b"GGUF"):
        raise ModelError(f"{path} is not a GGUF file; {download_again(path)}.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _parse(path, _HeaderReader(data))
        except ModelError:
            raise
        except (struct.error, ArithmeticError, LookupError, RecursionError, TypeError) as error:
            raise damaged(path, f"its header cannot be read: {first_line(error)}") from None


class _HeaderReader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return values

    def text(self) -> str:
        start = self.position + _LENGTH.size
        self.position = start + _LENGTH.unpack_from(self.data, self.position)[0]
        if self.position > len(self.data):
            raise IndexError("a text runs past the end")
        return self.data[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.take(_NUMBERS[kind])[0]
        kind, count = self.take("IQ")
        if count > min(len(self.data) - self.position, 2**24):
            raise IndexError("a list is too long")
        if kind in _NUMBERS:
            return list(self.take(f"{count}{_NUMBERS[kind]}"))
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return [self.value(kind) for _ in range(count)]


def _parse(path: Path, cursor: _HeaderReader) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    _magic, version, tensor_count, value_count = cursor.take("4sIQQ")
    if version not in (2, 3):
        raise ModelError(f"{path} is not little-endian GGUF of version 2 or 3; convert it again.")
    metadata = {}
    for _ in range(value_count):
        key = cursor.text()
        metadata[key] = cursor.value(*cursor.take("I"))
    entries = {}
    for _ in range(tensor_count):
        name = cursor.text()
        entries[name] = cursor.take(f"{cursor.take('I')[0]}QIQ")

    data_start = cursor.position
    data_start += -data_start % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, (*sizes, kind, offset) in entries.items():
        if kind not in GGML_QUANT_SIZES:
            raise ModelError(
                f"{path} stores {name} in the unknown type {kind}; use another quantization, "
                "such as Q4_K_M, or upgrade the gguf package."
            )
        shape = tuple(reversed(sizes))
        tensor = GgufTensor(path, data_start + offset, shape, GGMLQuantizationType(kind))
        if shape[-1] % GGML_QUANT_SIZES[kind][0] or tensor.start + tensor.bytes > len(cursor.data):
            raise damaged(path, f"{name} does not fit in it")
        tensors[name] = tensor
    return metadata, tensors
