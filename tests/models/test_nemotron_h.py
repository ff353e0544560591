"""Nemotron-H and Nemotron 3 against transformers, from safetensors and from llama.cpp's files."""

import json

import pytest
import torch

from forerun.backends.backend import Precision
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.source import ModelSource
from support.architectures import edit_tensors
from support.families import (
    GGUF_FOLDER,
    assert_quantized_copy_runs,
    assert_same_logprobs,
    converted_gguf,
    shrunk_config,
    write_random,
)

# The converter takes only a multiple of 64 for the heads' whole width.
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 12}
DENSE = MAMBA | {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "hybrid_override_pattern": "M-*M-",
    "num_hidden_layers": 5,
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "conv_kernel": 4,
    "max_position_embeddings": 256,
    "layer_norm_epsilon": 1e-3,
}
EXPERTS = DENSE | {
    "hybrid_override_pattern": "M*E",
    "num_hidden_layers": 3,
    "hidden_size": 32,  # so that some matrices can be quantized
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 3,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 8,
    "moe_shared_expert_intermediate_size": 12,
    "moe_latent_size": 12,
}


@pytest.mark.parametrize(
    "name",
    [
        *("Nemotron-H-56B-Base-8K", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        *("NVIDIA-Nemotron-3-Super-120B-A12B-FP8", "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4"),
    ],
)
def test_published_configs(backend, tmp_path, caplog, name):
    sizes = {"moe_shared_expert_intermediate_size": 40, "moe_latent_size": 16}
    sizes |= {"n_routed_experts": 24} if "Super" in name else {}  # it uses 22
    oracle = write_random(tmp_path, shrunk_config(name, **MAMBA, **sizes))
    assert_same_logprobs(tmp_path, oracle, caplog)


def add_mtp_layer(tensors):
    """As published checkpoints have it: copies of an attention layer and of an expert layer."""
    mtp = {
        name.replace(f"backbone.layers.{layer}", f"mtp.layers.{index}"): tensor
        for index, layer in enumerate((1, 2))
        for name, tensor in tensors.items()
        if name.startswith(f"backbone.layers.{layer}.")
    }
    for norm in ("0.enorm", "0.hnorm", "1.final_layernorm"):
        mtp[f"mtp.layers.{norm}.weight"] = mtp["mtp.layers.0.norm.weight"]
    return tensors | mtp | {"mtp.layers.0.eh_proj.weight": torch.ones(32, 64)}


def test_a_dense_gguf_file_and_its_original(backend, tmp_path, caplog):
    oracle = write_random(tmp_path, DENSE)
    assert_same_logprobs(tmp_path, oracle, caplog)
    # Given the config as it stands, the converter sees no experts. Through transformers it sees
    # their default sizes, and names the architecture after them.
    assert_same_logprobs(converted_gguf("nemotron_h", tmp_path, hparams=DENSE), oracle, caplog)
    assert_same_logprobs(converted_gguf("nemotron_h_as_moe", tmp_path), oracle, caplog)


def test_a_gguf_file_with_experts_and_its_original(backend, tmp_path, caplog):
    oracle = write_random(tmp_path, EXPERTS | {"num_nextn_predict_layers": 1})
    edit_tensors(tmp_path, add_mtp_layer)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf("nemotron_h_moe", tmp_path), oracle, caplog)


def test_experts_stored_in_stacks(tmp_path, caplog):
    oracle = write_random(tmp_path, EXPERTS)
    edit_tensors(tmp_path, lambda _: oracle.state_dict())
    assert "model.layers.2.mixer.experts.up_proj" in oracle.state_dict()
    assert_same_logprobs(tmp_path, oracle, caplog)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_bias": True, "mlp_bias": True, "use_conv_bias": False},
        {"time_step_limit": [0.4, 0.9], "conv_kernel": 2, "norm_topk_prob": False},
        {"mamba_n_groups": 4, "hybrid_override_pattern": "*EM"},
    ],
    ids=["biases", "limits", "older"],
)
def test_other_settings(tmp_path, caplog, changes):
    oracle = write_random(tmp_path, EXPERTS | changes)
    assert_same_logprobs(tmp_path, oracle, caplog)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantized_gguf_files(backend, tmp_path, kind):
    assert_quantized_copy_runs(GGUF_FOLDER / "nemotron_h_moe.gguf", tmp_path, kind)


def test_int4_spares_the_router_and_the_steps(tmp_path):
    write_random(tmp_path, EXPERTS)
    mamba, _, experts = ModelSource(Repository(str(tmp_path))).open().layers
    linears = [*mamba.block.inputs, *experts.block.inputs]
    formats = [Precision(quantization="int4").format_of(linear.matrix) for linear in linears]
    assert formats == ["int4", "int4", "int8", "int8", "int4", "int4"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern"),
        ({"n_groups": 3}, "8 Mamba heads, no multiple of 3"),
        ({"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
        ({"n_group": 4}, "n_group and topk_group"),
        ({"num_experts_per_tok": 5}, "n_group and topk_group"),
        ({"sliding_window": 64}, "sets sliding_window"),
        ({"mlp_hidden_act": "silu"}, "sets mlp_hidden_act"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, complaint):
    (tmp_path / "config.json").write_text(json.dumps(EXPERTS | changes))
    with pytest.raises(ModelError, match=complaint):
        ModelSource(Repository(str(tmp_path)))
