"""The tensors of a checkpoint, by name, read one at a time."""

import fnmatch
import glob
import json
import re
import struct
from functools import partial
from pathlib import Path

import numpy as np
import safetensors

from forerun.checkpoints.mtp_names import mtp_names
from forerun.checkpoints.pickles import open_pickle
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.stored import StoredTensor, damaged, leading_bytes, numpy_type
from forerun.errors import ModelError, first_line
from forerun.utils.pinned_file import PinnedFile

_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "uint8",  # an exponent, as other files give it too
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}


def weight_files(repository: Repository, any_name: bool = False) -> list[Path]:
    """The files of a model's weights. Safetensors are preferred, and pickles then not downloaded.

    `any_name` is for quantized checkpoints, whose tools name their files as they please.
    """
    for name in ("model.safetensors", "pytorch_model.bin"):
        if files := _files_called(repository, name):
            return files
    if any_name and (other := _other_name(repository)):
        return _files_called(repository, other)
    raise repository.missing("model.safetensors or pytorch_model.bin")


def _files_called(repository: Repository, name: str) -> list[Path]:
    if single := repository.find(name):
        return [single]
    return [repository.require(shard) for shard in _shards(repository, name, of_mtp=False)]


def mtp_files(repository: Repository) -> list[Path]:
    """The files that hold an MTP layer's tensors. The model needs none that holds only those."""
    if shards := _shards(repository, "model.safetensors", of_mtp=True):
        return [repository.require(shard) for shard in shards]
    # Quantizers that skip the layer often add it back in a file that no index lists.
    return sorted(repository.folder.glob("*mtp*.safetensors")) if repository.folder else []


def _shards(repository: Repository, name: str, of_mtp: bool) -> list[str]:
    weight_map = repository.json(f"{name}.index.json").get("weight_map")
    places = weight_map if isinstance(weight_map, dict) else {}
    in_mtp = mtp_names(places)
    return sorted({str(shard) for key, shard in places.items() if (key in in_mtp) == of_mtp})


def _without_suffix(name: str) -> str:
    return re.sub(r"\.(safetensors(\.index\.json)?|bin|pt)$", "", name)


def _other_name(repository: Repository) -> str | None:
    base = repository.json("quantize_config.json").get("model_file_base_name")
    available = repository.list_files()
    # The likeliest names come first, since other files of tensors may lie beside the weights.
    for stem in (*([glob.escape(_without_suffix(str(base)))] if base else []), "gptq_model*", "*"):
        for suffix in (".safetensors.index.json", ".safetensors", ".bin", ".pt"):
            names = fnmatch.filter(available, stem + suffix)
            if len(names) > 1:
                raise ModelError(
                    f"{repository.name} holds both {names[0]} and {names[1]}; name the one to use "
                    "as model_file_base_name in quantize_config.json."
                )
            if names:
                return names[0].removesuffix(".index.json")
    return None


def open_file(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a .safetensors file, or of a pickle (.bin, .pt) in either torch format."""
    return open_safetensors(path) if path.suffix == ".safetensors" else open_pickle(path)


def open_safetensors(path: Path, mapped: bool = False) -> dict[str, StoredTensor]:
    """The tensors of a .safetensors file, by name. They are `mapped` only on request, which is for
    a file that nobody can write to.

    The library only checks the file: reading through it would keep the whole file resident.
    """
    leading_bytes(path)
    pinned = PinnedFile(path)
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            (header_bytes,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(header_bytes))
    except (safetensors.SafetensorError, OSError) as error:
        raise damaged(path, first_line(error)) from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise ModelError(f"{path} stores {name} as {entry['dtype']}, which is not supported.")
        dtype = _TYPES[entry["dtype"]]
        shape = tuple(entry["shape"])
        offset = 8 + header_bytes + entry["data_offsets"][0]
        tensors[name] = StoredTensor.in_file(pinned, offset, shape, dtype)
        if mapped:
            read = partial(np.memmap, path, numpy_type(dtype), "r", offset, shape)
            tensors[name] = StoredTensor(shape, dtype, read)
    return tensors
