"""Qwen3-Next and Qwen3.5 against transformers, from safetensors and from llama.cpp's files."""

import numpy as np
import pytest
import torch

from forerun.backends.backend import Precision
from forerun.checkpoints.repository import Repository
from forerun.models.source import ModelSource
from support.architectures import eager_oracle, edit_tensors, write_model
from support.families import (
    TOKENS,
    assert_same_logprobs,
    converted_gguf,
    shrunk_config,
    write_random,
)
from support.logits import our_logits
from support.models import oracle_logits
from support.quantizers import write_quantized
from support.runs import plain, shared_path

HEADS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
TINY = HEADS | {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
CONFIGS = {
    "qwen35": TINY | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]},
    "qwen35moe": TINY
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]},
    "qwen3next": TINY
    | EXPERTS
    | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
}


@pytest.mark.parametrize(
    ("name", "value_heads"),
    [
        *(("Qwen3.5-0.8B", 2), ("Qwen3.8-27B", 6), ("NeoHorse-1-9B", 4)),
        *(("Qwen3.5-35B-A3B", 4), ("Qwen3-Next-80B-A3B", 4)),
    ],
)
def test_published_configs(backend, tmp_path, caplog, name, value_heads):
    sizes = HEADS | {"linear_num_value_heads": value_heads, "shared_expert_intermediate_size": 40}
    oracle = write_random(tmp_path, shrunk_config(name, **sizes))
    assert_same_logprobs(tmp_path, oracle, caplog)


def add_mtp_layer(tensors):
    """As published checkpoints have it: a copy of the attention layer will do."""
    layer = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    mtp = {name.replace("model.layers.1", "mtp.layers.0"): layer[name] for name in layer}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"mtp.{norm}.weight"] = torch.ones(16)
    return tensors | mtp | {"mtp.fc.weight": torch.ones(16, 32)}


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen35", {}), ("qwen35moe", {"fuse_gate_up_exps": True}), ("qwen3next", {"fuse_qkv": True})],
)
def test_gguf_files_and_their_originals(backend, tmp_path, caplog, name, options):
    oracle = write_random(tmp_path, CONFIGS[name] | {"mtp_num_hidden_layers": 1})
    edit_tensors(tmp_path, add_mtp_layer)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf(name, tmp_path, **options), oracle, caplog)


def test_experts_stored_in_stacks(tmp_path, caplog):
    oracle = write_random(tmp_path, CONFIGS["qwen35moe"])
    edit_tensors(tmp_path, lambda _: oracle.state_dict())
    assert "model.layers.0.mlp.experts.gate_up_proj" in oracle.state_dict()
    assert_same_logprobs(tmp_path, oracle, caplog)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "layer_types": None, "full_attention_interval": 2},
        {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 2},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "partial_rotary_factor": 0.5,
            }
        },
    ],
    ids=["bias", "dense", "yarn"],
)
def test_other_settings(tmp_path, caplog, changes):
    oracle = write_random(tmp_path, CONFIGS["qwen3next"] | changes)
    assert_same_logprobs(tmp_path, oracle, caplog)


def test_quantized_matrices_are_parted_with_their_values(backend, tmp_path):
    source = write_model(tmp_path / "source", "qwen3_next")
    quantized, twin = write_quantized(
        source, tmp_path, "gptq", reordered=True, covers=lambda name: "_proj" in name
    )
    ours = our_logits(plain(str(quantized), dtype="float32"), TOKENS, prefill=40)
    np.testing.assert_allclose(ours, oracle_logits(eager_oracle(twin), TOKENS), atol=3e-4)


@pytest.mark.parametrize("name", ["qwen35moe", "qwen3next"])
def test_int4_spares_the_routers_and_the_recurrence_gates(tmp_path, name):
    write_random(tmp_path, CONFIGS[name])
    layer = ModelSource(Repository(str(tmp_path))).open().layers[0]
    linears = [*layer.attention.inputs, *layer.mlp.inputs]
    formats = [Precision(quantization="int4").format_of(linear.matrix) for linear in linears]
    assert formats == ["int4", "int4", "int8", "int8", "int8", "int8", "int4", "int4"]


def test_the_text_config_gives_the_weights_type_and_the_end_of_text():
    source = ModelSource(Repository(str(shared_path("data/configs/Qwen3.5-0.8B"))))
    assert source.format_name(source.precision("auto", None)) == "bfloat16"
    assert source.generation_config["eos_token_id"] == 248044
