"""LFM2 and LFM3 against transformers, from safetensors and from llama.cpp's files."""

import pytest

from support.families import assert_same_logprobs, converted_gguf, shrunk_config, write_random

TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "conv_L_cache": 3,
    "max_position_embeddings": 256,
    "norm_eps": 1e-4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
CONFIGS = {
    "lfm2": TINY
    | {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"], "block_ff_dim": 50}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 8},
    "lfm2moe": TINY
    | {"model_type": "lfm2_moe", "architectures": ["Lfm2MoeForCausalLM"], "num_dense_layers": 1}
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "lfm3": TINY
    | {"model_type": "lfm3", "architectures": ["Lfm3ForCausalLM"], "conv_L_cache": 7}
    | {"layer_types": ["full_attention", "conv", "sliding_attention"]}
    | {"head_dim": 16, "sliding_window": 16}
    | {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.5,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        }
    },
}


@pytest.mark.parametrize("name", ["LFM2.5-1.2B-Thinking-finetune", "LFM2-8B-A1B", "LFM3-1.7B"])
def test_published_configs(backend, tmp_path, caplog, name):
    copies = {"block_dim": 64, "conv_dim": 64, "num_heads": 4}
    oracle = write_random(tmp_path, shrunk_config(name, block_multiple_of=32, **copies))
    assert_same_logprobs(tmp_path, oracle, caplog)


@pytest.mark.parametrize("name", CONFIGS)
def test_gguf_files_and_their_originals(backend, tmp_path, caplog, name):
    oracle = write_random(tmp_path, CONFIGS[name])
    assert_same_logprobs(tmp_path, oracle, caplog)
    gguf = converted_gguf(name, tmp_path, fuse_qkv=name == "lfm2moe")
    assert_same_logprobs(gguf, oracle, caplog)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [2], "tie_embedding": False}),
        ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
        ("lfm2moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm2moe", {"routed_scaling_factor": 2.5, "num_dense_layers": 0}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
        ("lfm3", {"layer_types": None, "rope_parameters": None, "num_hidden_layers": 7}),
    ],
)
def test_other_settings(tmp_path, caplog, name, changes):
    assert_same_logprobs(tmp_path, write_random(tmp_path, CONFIGS[name] | changes), caplog)


@pytest.mark.parametrize("name", ["lfm2", "lfm3"])
def test_a_checkpoint_with_a_vision_model_runs_its_text_model(tmp_path, caplog, name):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = {
        "model_type": f"{name}_vl",
        "architectures": [f"{name.title()}VlForConditionalGeneration"],
        "text_config": CONFIGS[name],
        "vision_config": vision | {"num_attention_heads": 2, "num_key_value_heads": 2},
        "projector_hidden_size": 16,
    }
    assert_same_logprobs(tmp_path, write_random(tmp_path, config), caplog)
