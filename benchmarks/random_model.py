"""Writes a random-weight model of a real model's shape, for timing and sizing.

usage: random_model.py SHAPE FORMAT FOLDER
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from forerun.checkpoints.repository import Repository
from forerun.checkpoints.weight_reader import ShapeReader
from forerun.models.architectures import architecture_of
from forerun.models.model import ModelConfig

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sizes(vocabulary, hidden, inner, layers, heads, **more):
    widths = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    return widths | {"num_hidden_layers": layers, "num_attention_heads": heads, **more}


SHAPES = {
    "smollm2-1.7b": sizes(49152, 2048, 8192, 24, 32, tie_word_embeddings=True),
    "llama-2-7b": sizes(32000, 4096, 11008, 32, 32),
    "small-mixtral": sizes(32000, 1024, 3584, 12, 16, model_type="mixtral"),
}
GROUP = 128
FORMATS = {
    "float16": None,
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
    "gptq-desc-act": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
}
RANDOM = np.random.default_rng(0)
# Drawing every weight would take minutes, so these repeat. The length is prime.
FLOATS = RANDOM.normal(0, 0.02, 1_000_003).astype(np.float16)
WORDS = RANDOM.integers(-(2**31), 2**31, 1_000_003, np.int32)


class Lister(ShapeReader):
    """A reader of shapes that also notes the vectors which a model asks for."""

    def __init__(self):
        super().__init__("random", "float16")
        self.vectors = {}

    def vector(self, name, size):
        return self.vectors.setdefault(name, np.ones(size, np.float32))


def drawn(pool, *shape):
    return np.resize(np.roll(pool, RANDOM.integers(len(pool))), shape)


def tensors_of(matrix, settings):
    outputs, inputs, groups = matrix.outputs, matrix.inputs, matrix.inputs // GROUP
    if settings is None:
        return {"weight": drawn(FLOATS, outputs, inputs)}
    parts = {"scales": np.full((groups, outputs), 0.004, np.float16)}
    parts["qzeros"] = np.full((groups, outputs // 8), 0x77777777, np.int32)
    if settings["quant_method"] == "awq":
        return parts | {"qweight": drawn(WORDS, inputs, outputs // 8)}
    group_ids = np.arange(inputs, dtype=np.int32) // GROUP
    if settings.get("desc_act"):  # matrices that read the same input have the same order
        group_ids = np.random.default_rng(inputs).permutation(group_ids)
    return parts | {"qweight": drawn(WORDS, inputs // 8, outputs), "g_idx": group_ids}


def write(shape, settings, folder):
    config = {"model_type": "llama", "dtype": "float16", "max_position_embeddings": 4096}
    config |= SHAPES[shape] | {"quantization_config": settings}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(Repository(TOKENIZER).require("tokenizer.json"), folder)
    lister, model_config = Lister(), ModelConfig(shape, config)
    architecture_of(model_config)(model_config, lister)

    save_file(lister.vectors, folder / "vectors.safetensors")
    weight_map = dict.fromkeys(lister.vectors, "vectors.safetensors")
    for matrix in lister.matrices:
        parts = tensors_of(matrix, None if matrix in lister.tables else settings)
        filename = f"{matrix.name}.safetensors"
        tensors = {f"{matrix.name}.{part}": tensor for part, tensor in parts.items()}
        save_file(tensors, folder / filename)
        weight_map |= dict.fromkeys(tensors, filename)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write(args.shape, FORMATS[args.format], args.folder)


if __name__ == "__main__":
    main()
