"""Reads what torch.save writes, without torch.

A pickle is a program that may call anything it can name. Here it can name only the few things
that rebuild tensors, and each of those is our own stand-in, so no code from a checkpoint runs.
"""

import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.stored import StoredTensor, damaged, leading_bytes, numpy_type
from forerun.errors import ModelError, refusing
from forerun.utils.pinned_file import PinnedFile

_STORAGE_TYPES: dict[str, str] = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
# Training scripts save the weights under one of these keys, beside the optimizer's state.
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")


class _Storage(NamedTuple):
    key: str
    type_name: str
    elements: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(_STORAGE_TYPES[self.type_name])


class _View(NamedTuple):
    """A tensor as a view of a storage. Offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Bytes(NamedTuple):
    """A storage's bytes, of which `read` gives so many from some start on."""

    size: int
    read: Callable[[int, int], NDArray[np.uint8]]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8")
        self._file = file
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def load(self) -> Any:
        """Loads the next pickle.

        The library sets memory aside for whatever lengths and places a pickle names, so those are
        checked first.
        """
        start = self._file.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._file)):
            if opcode.name.endswith("PUT") and int(argument or 0) > count:
                raise ValueError("it numbers more objects than it holds")
        self._file.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        # Each function is made anew, because a pickle can set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise ModelError(
            f"{self._path} calls for {module}.{name}, and no code from a checkpoint is run; save "
            "only its state_dict, or convert it to safetensors."
        )

    def persistent_load(self, reference: Any) -> _Storage:
        _, type_name, key, _device, count, *view = reference
        if any(view):
            raise ValueError("it uses views of storages, which torch dropped in version 0.4")
        return self.storages.setdefault(key, _Storage(key, type_name, count))


def open_pickle(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a torch.save file, by name.

    Names in nested dictionaries are joined with dots. Anything but tensors is left out.
    """
    read_index = _read_zip if leading_bytes(path).startswith(b"PK") else _read_old_format
    with refusing(partial(damaged, path)):
        contents, data = read_index(path)
        for key in _WRAPPER_KEYS:
            if isinstance(contents.get(key), Mapping):
                contents = contents[key]
        return {name: _stored(path, view, data) for name, view in _views(contents, set())}


def _load_dictionary(unpickler: _Unpickler) -> Mapping[str, Any]:
    contents = unpickler.load()
    if not isinstance(contents, Mapping):
        raise ValueError("it holds no dictionary of tensors")
    return contents


def _in_file(file: PinnedFile, start: int, size: int) -> _Bytes:
    if size < 0 or start + size > file.size:
        raise ValueError("a tensor lies beyond its end")
    return _Bytes(size, lambda offset, count: file.read(start + offset, count))


def _unzipped(path: Path, entry: zipfile.ZipInfo, start: int, size: int) -> NDArray[np.uint8]:
    with zipfile.ZipFile(path) as archive:
        return np.frombuffer(archive.read(entry), np.uint8, size, start)


def _read_zip(path: Path) -> tuple[Mapping[str, Any], dict[str, _Bytes]]:
    """Reads the index of torch's zip format.

    One folder holds data.pkl, and each storage as data/KEY.
    """
    pinned = PinnedFile(path)
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        folder = archive.namelist()[0].partition("/")[0]
        order = f"{folder}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise ModelError(f"{path} is big-endian; convert it to safetensors.")
        with archive.open(f"{folder}/data.pkl") as index:
            unpickler = _Unpickler(index, path)
            contents = _load_dictionary(unpickler)
        data = {}
        for key in unpickler.storages:
            entry = archive.getinfo(f"{folder}/data/{key}")
            if entry.compress_type == zipfile.ZIP_STORED:
                # A local header is 30 bytes, ending in the lengths of the two fields after it.
                file.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                data[key] = _in_file(pinned, start, entry.file_size)
            else:
                data[key] = _Bytes(entry.file_size, partial(_unzipped, path, entry))
    return contents, data


def _read_old_format(path: Path) -> tuple[Mapping[str, Any], dict[str, _Bytes]]:
    """Reads the index of torch's legacy format.

    It is five pickles, then each storage as its 8-byte count and its elements.
    """
    pinned = PinnedFile(path)
    with path.open("rb") as file:
        if _Unpickler(file, path).load() != _OLD_FORMAT_MAGIC:
            raise ValueError("torch.save did not write it")
        _version, _system = _Unpickler(file, path).load(), _Unpickler(file, path).load()
        unpickler = _Unpickler(file, path)
        contents = _load_dictionary(unpickler)
        keys = _Unpickler(file, path).load()
        end = file.tell()
    data = {}
    for key in keys:
        storage = unpickler.storages[key]
        data[key] = _in_file(pinned, end + 8, storage.elements * storage.dtype.itemsize)
        end += 8 + data[key].size
    return contents, data


def _views(
    contents: Mapping[str, Any], seen: set[int], prefix: str = ""
) -> Iterator[tuple[str, _View]]:
    """Yields each tensor in nested dictionaries, with its dotted name.

    A dictionary that is held in several places is read at the first.
    """
    seen.add(id(contents))
    for name, value in contents.items():
        if isinstance(value, _View):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping) and id(value) not in seen:
            yield from _views(value, seen, f"{prefix}{name}.")


def _stored(path: Path, view: _View, data: Mapping[str, _Bytes]) -> StoredTensor:
    dtype, source = view.storage.dtype, data[view.storage.key]
    offset, shape, strides = int(view.offset), tuple(map(int, view.shape)), tuple(view.strides)
    if 0 in shape:
        return StoredTensor(shape, dtype.name, np.empty(shape, dtype).copy)
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if min((offset, *shape, *strides)) < 0 or (last + 1) * dtype.itemsize > source.size:
        raise ValueError("a tensor lies outside its storage")
    byte_strides = [int(step) * dtype.itemsize for step in strides]

    def read() -> NDArray[Any]:
        with refusing(partial(damaged, path)):
            span = source.read(offset * dtype.itemsize, (last + 1 - offset) * dtype.itemsize)
            return np.ndarray(shape, dtype, span, 0, byte_strides)

    return StoredTensor(shape, dtype.name, read, path=path)
