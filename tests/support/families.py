"""A family's oracles: its published configs at a tiny size, and llama.cpp's GGUF files.

The files in tests/data/gguf were written by llama.cpp's converter from `write_random`'s models.
To write them again, run their tests with LLAMA_CPP set to the folder of its source.
"""

import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from support.gguf_files import requantized
from support.logits import our_logits
from support.models import VOCAB_SIZE, oracle_logits, write_tokenizer
from support.runs import plain, random_prompt, shared_path

TOKENS = random_prompt(48)["prompt_token_ids"]
GGUF_FOLDER = Path(__file__).parents[1] / "data" / "gguf"
_BLOCK_OUTPUT = re.compile(r"\.(o_proj|out_proj|down_proj|w2)(\.weight)?$")
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 72,
    "moe_intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 16,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12),
}
_TOWER_SIZES = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 32),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    "head_dim": 16,
}


def shrunk_config(name, tower_sizes=None, **sizes):
    """A published config with other sizes. Its layers and every other key stay as they are."""

    def shrink(config, sizes):
        small = {}
        for key, value in config.items():
            if key in ("text_config", "vision_config", "audio_config") and value:
                towers = _TOWER_SIZES | (tower_sizes or {})
                value = shrink(value, sizes if key == "text_config" else towers)
            elif key.endswith("_token_id") and isinstance(value, int) and value >= VOCAB_SIZE:
                value = 0
            small[key] = sizes.get(key, value) if value else value
        return small

    config = json.loads(shared_path(f"data/configs/{name}/config.json").read_text())
    return shrink(config, _SIZES | sizes)


def write_random(folder, config):
    """Writes a checkpoint with this very config.json, and returns transformers' model of it.

    Every tensor is random. Its values follow from its name alone, and float16 holds them exactly.
    """
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    model = getattr(transformers, config["architectures"][0])._from_config(
        transformers.AutoConfig.from_pretrained(folder),
        dtype=torch.float32,
        attn_implementation="eager",
    )
    randomize(model, model.config.get_text_config().num_hidden_layers)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))  # not as transformers writes it
    return model.eval()


def randomize(module, layers=1):
    seen = set()
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.data_ptr() not in seen:  # once for a tied pair
            seen.add(tensor.data_ptr())
            values = _random_values(name, tensor) * _damping(name, layers)
            tensor.copy_(torch.tensor(np.round(values * 256) / 256))
    return module


def _damping(name, layers):
    """A deep random network magnifies rounding errors, unless each block adds little to it."""
    if layers <= 16:
        return 1
    if name.endswith("embed_tokens.weight"):
        return 4
    return (2 * layers) ** -0.5 if _BLOCK_OUTPUT.search(name) else 1


def _random_values(name, usual):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # whose streams never change
    if name.endswith("A_log"):  # from heads that forget at once to those that hardly do
        return random.uniform(-5, 1, usual.shape)
    noise = random.standard_normal(usual.shape)
    if usual.ndim > 1:
        return noise * usual.shape[-1] ** -0.5
    return 0.2 * noise + bool((usual == 1).all())


def assert_same_logprobs(model, oracle, caplog, atol=3e-4, **options):
    """In prefill and in decoding, with no key or tensor left unread."""
    llm = plain(str(model), dtype="float32", max_model_len=128, **options)
    ours, theirs = our_logits(llm, TOKENS, prefill=40), oracle_logits(oracle, TOKENS)
    ours, theirs = (torch.tensor(logits).log_softmax(1) for logits in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0)
    assert "ignored" not in caplog.text


def assert_quantized_copy_runs(path, folder, kind):
    """A quantized copy of a GGUF file gives the logits of the floats that its codes stand for."""
    codes = requantized(path, folder / "codes.gguf", kind)
    floats = requantized(codes, folder / "floats.gguf", "F32")
    ours, expected, original = (
        our_logits(plain(str(model), dtype="float32", max_model_len=128), TOKENS, prefill=40)
        for model in (codes, floats, path)
    )
    np.testing.assert_allclose(ours, expected, atol=3e-4)
    assert np.abs(expected - original).max() > 3e-3


def converted_gguf(name, folder, **options) -> Path:
    """The stored GGUF file of the model in the folder. `options` are for the converter's class."""
    path = GGUF_FOLDER / f"{name}.gguf"
    if source := os.environ.get("LLAMA_CPP"):
        script = Path(__file__).with_name("run_converter.py")
        command = [sys.executable, script, source, folder, path, json.dumps(options)]
        subprocess.run(command, check=True)
    return path
