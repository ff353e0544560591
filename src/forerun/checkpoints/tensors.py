"""The tensors of a checkpoint, by name, read one at a time."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError, first_line

_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str  # numpy's name
    read: Callable[[], NDArray[Any]]


def open_tensors(repository: Repository) -> dict[str, StoredTensor]:
    """Downloads the weights if need be, and checks that each file is whole."""
    if single := repository.find("model.safetensors"):
        return open_safetensors(single)
    weight_map = repository.json("model.safetensors.index.json").get("weight_map")
    if not isinstance(weight_map, dict):
        raise repository.missing("model.safetensors")
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(map(str, weight_map.values()))):
        tensors |= open_safetensors(repository.require(shard))
    return tensors


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The library checks the file. Each tensor is then mapped alone, and unmapped after use:
    reading through the library would copy it and keep the whole file resident."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            (header_bytes,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(header_bytes))
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is truncated or damaged ({first_line(error)}); delete it and download it "
            "again."
        ) from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise ModelError(f"{path} stores {name} as {entry['dtype']}, which is not supported.")
        dtype = np.dtype(_TYPES[entry["dtype"]])
        shape = tuple(entry["shape"])
        offset = 8 + header_bytes + entry["data_offsets"][0]
        read = partial(np.memmap, path, dtype, "r", offset, shape)
        tensors[name] = StoredTensor(shape, dtype.name, read)
    return tensors
