"""Checkpoints described in JSON, so that a fuzzer changes their layout and not their weights.

A folder is {file name: contents}. A file of tensors is {name: [dtype, shape, leading values]}.
"""

import json
import math
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

from forerun.checkpoints.gguf.header import open_gguf
from forerun.checkpoints.tensors import open_file

_MOST_ELEMENTS = 2**18


def describe_folder(folder, without=("tokenizer.json", "tokenizer_config.json")):
    files = {}
    for path in sorted(Path(folder).iterdir()):
        if path.suffix == ".json" and path.name not in without:
            files[path.name] = json.loads(path.read_text())
        elif path.suffix in (".safetensors", ".bin", ".pt"):
            name = path.name if path.suffix == ".safetensors" else "model.safetensors"
            files[name] = {key: _describe(tensor) for key, tensor in open_file(path).items()}
    return files


def _describe(tensor):
    is_index = len(tensor.shape) == 1 and "float" not in tensor.dtype
    return [tensor.dtype, tensor.shape, tensor.read().tolist() if is_index else [1]]


def write_folder(files, folder, start_from):
    """Copies `start_from`, and then writes the files over it."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(start_from, folder, ignore=shutil.ignore_patterns("model.*", "config.json"))
    for name, contents in files.items():
        if re.fullmatch(r"\w[\w.-]*\.safetensors", name):
            tensors = {key: _array(*entry) for key, entry in contents.items()}
            safetensors.numpy.save_file(tensors, folder / name)
        elif re.fullmatch(r"\w[\w.-]*\.json", name):
            (folder / name).write_text(json.dumps(contents))


def _array(dtype, shape, values):
    array = np.zeros(_bounded(shape), np.dtype(dtype).name)
    array.flat[:] = values
    return array


def _bounded(shape):
    if not all(isinstance(size, int) for size in shape) or math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError("too large to write")
    return shape


def describe_gguf(path):
    model = open_gguf("seed", [Path(path)])
    tensors = {name: [tensor.type.name, tensor.shape] for name, tensor in model.tensors.items()}
    return {"metadata": model.metadata.values, "tensors": tensors}


def write_gguf(description, path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.kv_data[0].clear()
    try:
        for key, value in description["metadata"].items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (type_name, shape) in description["tensors"].items():
            kind = gguf.GGMLQuantizationType[type_name]
            data = np.zeros(gguf.quant_shape_to_byte_shape(_bounded(shape), kind), np.uint8)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
