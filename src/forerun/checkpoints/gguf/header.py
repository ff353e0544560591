"""The metadata and the list of tensors at the start of a GGUF file.

The gguf package's own reader makes several arrays for every token, and takes seconds over a
vocabulary. We use the package for its constants and its block formats.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from numpy.typing import NDArray

from forerun.backends import ggml_blocks
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import damaged, download_again, leading_bytes
from forerun.errors import ModelError, first_line
from forerun.utils.pinned_file import PinnedFile

# struct's letter for each GGUFValueType that is a number.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_FIRST_READ_BYTES = 1 << 20
_MOST_HEADER_BYTES = 1 << 30  # real ones have 20 MB at most
# Each type's name, and the weights and bytes of its block. The gguf package lacks the last two.
_TYPES = {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
_TYPES |= {42: ("Q2_0", *ggml_blocks.sizes_of("Q2_0")), 43: ("F8_E4M3", 1, 1)}
# The converter gives a matrix NAME.weight of these types a NAME.scale, unless that is 1.
_SCALED_TYPES = ("NVFP4", "F8_E4M3")


class GgmlType(int):
    """A type of tensor, by its number in a file."""

    def __init__(self, number: int) -> None:
        self.name, self.block_size, self.block_bytes = _TYPES[number]

    def __eq__(self, other: object) -> bool:
        """It equals the gguf package's constant of the same number."""
        return int(self) == other

    __hash__ = int.__hash__


class RemoteFile(Protocol):
    """A file that has yet to be downloaded."""

    size: int

    @property
    def path(self) -> Path:
        """Its name, for errors."""

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        """A small part, fetched alone if the server allows."""

    def download(self) -> PinnedFile: ...


def _local(file: PinnedFile | RemoteFile) -> PinnedFile:
    return file if isinstance(file, PinnedFile) else file.download()


@dataclass(frozen=True)
class GgufTensor:
    """One tensor's place, shape and type in a GGUF file."""

    file: PinnedFile | RemoteFile
    start: int
    shape: tuple[int, ...]  # in numpy's order
    type: GgmlType
    scale: "GgufTensor | None" = None  # a factor for all of it, or for each matrix of a stack
    is_setting: bool = False  # the config needs it, so it is read without a download

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_size * self.type.block_bytes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def part(self, start: int, count: int) -> "GgufTensor":
        """So many rows from `start` on, or of a stack so many matrices."""
        one, scale = self.bytes // max(self.shape[0], 1), self.scale
        scale = scale.part(start, count) if scale and scale.shape != (1,) else scale
        shape = count, *self.shape[1:]
        return replace(self, start=self.start + start * one, shape=shape, scale=scale)

    def unstacked(self) -> list["GgufTensor"]:
        """The matrices of a stack, such as a layer's experts."""
        count = min(self.shape[0], self.bytes)  # an empty tensor may claim any number
        return [replace(self.part(index, 1), shape=self.shape[1:]) for index in range(count)]

    def read_bytes(self) -> NDArray[np.uint8]:
        """The tensor's raw bytes, as [..., row_bytes]."""
        file = self.file if self.is_setting else _local(self.file)
        return file.read(self.start, self.bytes).reshape(*self.shape[:-1], self.row_bytes)

    def read_rows(self, rows: Sequence[int]) -> NDArray[np.uint8]:
        """The raw bytes of some of a matrix's rows."""
        return _local(self.file).read_rows(self.start, self.row_bytes, rows)


@dataclass(frozen=True)
class GgufModel:
    """The metadata and tensors of a GGUF model, which may span several files."""

    files: list[PinnedFile | RemoteFile]
    metadata: Settings
    tensors: dict[str, GgufTensor]

    def download(self) -> list[PinnedFile]:
        return list(map(_local, self.files))

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.download()]


def open_gguf(name: str, sources: Sequence[Path | RemoteFile]) -> GgufModel:
    """Reads the headers of a model's files, of which the first has the metadata."""
    for source in sources:
        if isinstance(source, Path):
            leading_bytes(source)
    files = [PinnedFile(source) if isinstance(source, Path) else source for source in sources]
    headers = list(map(_read_header, files))
    tensors = {name: tensor for _, listed in headers for name, tensor in listed.items()}
    metadata = headers[0][0]
    _attach_scales(tensors, is_gemma4=metadata.get("general.architecture") == "gemma4")
    return GgufModel(files, Settings(name, metadata, "metadata"), tensors)


def _attach_scales(tensors: dict[str, GgufTensor], is_gemma4: bool) -> None:
    """Moves each matrix's scale into its entry. Scales of inputs and of KV, which only rounding
    those to few bits would need, are dropped."""
    for name, tensor in list(tensors.items()):
        if name.endswith((".input_scale", ".k_scale", ".v_scale")):
            del tensors[name]
        scale_name = name.removesuffix("weight") + "scale"
        if tensor.type.name not in _SCALED_TYPES or not (scale := tensors.get(scale_name)):
            continue
        if is_gemma4 and scale_name.endswith("ffn_down_exps.scale"):
            continue  # its router applies this one
        if scale.type.name != "F32" or scale.shape not in ((1,), tensor.shape[-3:-2] or (1,)):
            raise damaged(scale.path, f"{scale_name} does not fit {name}")
        tensors[name] = replace(tensor, scale=tensors.pop(scale_name))


def _read_header(file: PinnedFile | RemoteFile) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    cursor = _HeaderReader(file)
    if not cursor.data.startswith(b"GGUF"):
        raise ModelError(f"{file.path} is not a GGUF file; {download_again(file.path)}.")
    try:
        return _parse(file, cursor)
    except ModelError:
        raise
    except (struct.error, ArithmeticError, LookupError, RecursionError, TypeError) as error:
        raise damaged(file.path, f"its header cannot be read: {first_line(error)}") from None


class _HeaderReader:
    def __init__(self, file: PinnedFile | RemoteFile) -> None:
        self._file = file
        self.data = file.read(0, min(file.size, _FIRST_READ_BYTES)).tobytes()
        self.position = 0

    def _reach(self, end: int) -> None:
        """Reads on, so that `data` is at least this long."""
        if end > len(self.data):
            if end > min(self._file.size, _MOST_HEADER_BYTES):
                raise IndexError("it runs past the end")
            stop = min(self._file.size, max(end, 2 * len(self.data)))
            self.data += self._file.read(len(self.data), stop - len(self.data)).tobytes()

    def take(self, layout: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize(f"<{layout}")
        self._reach(self.position)
        return struct.unpack_from(f"<{layout}", self.data, start)

    def text(self) -> str:
        return self.texts(1)[0]

    def texts(self, count: int) -> list[str]:
        """A vocabulary has half a million of these, so the loop calls as little as it can."""
        found, data, end, length_at = [], self.data, self.position, _LENGTH.unpack_from
        for _ in range(count):
            start = end + _LENGTH.size
            if start > len(data) or (end := start + length_at(data, end)[0]) > len(data):
                self._reach(start)
                end = start + length_at(self.data, start - _LENGTH.size)[0]
                self._reach(end)
                data = self.data
            found.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return found

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.take(_NUMBERS[kind])[0]
        kind, count = self.take("IQ")
        if count > min(self._file.size - self.position, 2**24):
            raise IndexError("a list is too long")
        if kind in _NUMBERS:
            return list(self.take(f"{count}{_NUMBERS[kind]}"))
        if kind == GGUFValueType.STRING:
            return self.texts(count)
        return [self.value(kind) for _ in range(count)]


def _parse(
    file: PinnedFile | RemoteFile, cursor: _HeaderReader
) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    path = file.path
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
        if kind not in _TYPES:
            raise ModelError(
                f"{path} stores {name} in the unknown type {kind}; use another quantization, "
                "such as Q4_K_M."
            )
        shape, is_setting = tuple(reversed(sizes)), name.startswith("rope_")
        tensor = GgufTensor(file, data_start + offset, shape, GgmlType(kind), is_setting=is_setting)
        if shape[-1] % tensor.type.block_size or tensor.start + tensor.bytes > file.size:
            raise damaged(path, f"{name} does not fit in it")
        tensors[name] = tensor
    return metadata, tensors
