"""Adapters of every family, against peft."""

import pytest
import torch
from models import (
    test_deepseek_v3,
    test_gemma4,
    test_lfm,
    test_nemotron_h,
    test_qwen3_5,
    test_qwen4,
)

from support.adapters import assert_as_peft, write_adapter
from support.architectures import SETTINGS, eager_oracle, write_model
from support.families import GGUF_FOLDER, write_random
from support.gguf_files import write_gguf
from support.runs import plain

OPTIONS = {"enable_lora": True, "dtype": "float32", "max_model_len": 64, "threads": 1}
ORIGINALS = {
    **{name: test_qwen3_5.CONFIGS[name] for name in ("qwen35", "qwen35moe", "qwen3next")},
    "deepseek_v3": test_deepseek_v3.CONFIGS["deepseek_v3"],
    "gemma4": test_gemma4.DENSE,
    "gemma4-experts": test_gemma4.ROUTED,
    "lfm2moe": test_lfm.CONFIGS["lfm2moe"],
    "lfm3": test_lfm.CONFIGS["lfm3"],
    "nemotron_h": test_nemotron_h.DENSE,
    "nemotron_h_moe": test_nemotron_h.EXPERTS,
    "qwen4exp": test_qwen4.TINY,
}


def everything(model):
    """Every linear layer, the token embeddings, and the stacks of experts."""
    modules = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        or name.endswith(("embed_tokens", "embed_tokens_per_layer", "wte", ".embeddings"))
        if not name.endswith("mixer.out_proj")  # peft refuses it
    ]
    parameters = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and "experts" in name
    }
    return {"target_modules": modules, "target_parameters": sorted(parameters) or None}


@pytest.mark.parametrize("family", SETTINGS)
def test_every_layer_of_a_family(tmp_path, family):
    model = write_model(tmp_path / "model", family)
    base = eager_oracle(model)
    oracle = write_adapter(tmp_path / "adapter", base, **everything(base))
    threads = torch.get_num_threads()
    for backend in ("native", "torch"):
        assert_as_peft(plain(model, backend=backend, **OPTIONS), tmp_path / "adapter", oracle)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt2"])
def test_what_peft_takes_for_all_linear_layers(tmp_path, family):
    model = write_model(tmp_path / "model", family)
    oracle = write_adapter(tmp_path / "adapter", eager_oracle(model))
    assert_as_peft(plain(model, **OPTIONS), tmp_path / "adapter", oracle)


@pytest.mark.parametrize("name", ORIGINALS)
def test_gguf_files_of_llama_cpp(tmp_path, name):
    base = write_random(tmp_path / "model", ORIGINALS[name])
    oracle = write_adapter(tmp_path / "adapter", base, **everything(base))
    assert_as_peft(plain(GGUF_FOLDER / f"{name}.gguf", **OPTIONS), tmp_path / "adapter", oracle)


def test_a_gguf_file_whose_queries_and_keys_are_permuted(tmp_path, tiny, tiny_oracle):
    oracle = write_adapter(tmp_path, tiny_oracle, target_modules=["q_proj", "k_proj"])
    assert_as_peft(plain(write_gguf(tiny, tmp_path / "m.gguf"), **OPTIONS), tmp_path, oracle)
