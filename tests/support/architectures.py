"""A tiny random model of any architecture, and ways to spoil one."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import VOCAB_SIZE, write_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 136}
WINDOW = {"sliding_window": 32}
GEMMA = {**GROUPED, **WINDOW, "head_dim": 32, "query_pre_attn_scalar": 20}
GEMMA4 = {**GROUPED, **WINDOW, "head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
MINISTRAL_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0}
MINISTRAL_YARN |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DELTA_NET = GROUPED | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
STREAMS = DELTA_NET | {"hc_lowrank": 20, "indexer_budget": 24, "indexer_compress_ratio": 4}
STREAMS |= {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 32}
NGRAMS = STREAMS | EXPERTS | {"ngram_vocab_size_base": 50, "split_ngram_parts": 4}
SHORT_CONV = GROUPED | {"layer_types": ["conv", "full_attention", "conv"]}
ROUTED = {"n_routed_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MAMBA = ROUTED | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 24,
    "moe_shared_expert_intermediate_size": 48,
}
LATENT = ROUTED | {
    "intermediate_size": 136,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
}
SETTINGS = {
    "llama": GROUPED,
    "mistral": GROUPED | WINDOW,
    "mixtral": GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "qwen3_moe": GROUPED | EXPERTS,
    "phi3": GROUPED | WINDOW,
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 3},
    "opt": {"ffn_dim": 136},
    "gpt2": {},
    "nemotron_h": GROUPED | MAMBA,
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2},
    "glm4_moe_lite": LATENT,
    "glm4_moe": GROUPED | ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": GROUPED | WINDOW | {"num_local_experts": 5, "head_dim": 32, "swiglu_limit": 1.0},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "granite": GROUPED
    | {"attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.5},
    # Gated DeltaNet.
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 48},
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 48},
    "qwen4_text": STREAMS,
    "qwen4_moe_text": NGRAMS | {"shared_expert_intermediate_size": 48, "ple_layer_ids": [1]},
    "qwen4_exp_text": NGRAMS | {"shared_expert_intermediate_size": 48, "ple_layer_ids": [3]},
    # Short convolutions.
    "lfm2": SHORT_CONV | {"block_multiple_of": 8},
    "lfm2_moe": SHORT_CONV | EXPERTS | {"num_dense_layers": 1},
    "lfm3": GROUPED
    | WINDOW
    | {"head_dim": 32, "layer_types": ["full_attention", "conv", "sliding_attention"]},
    # Shared KV, sinks.
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": VOCAB_SIZE}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "ministral3": GROUPED | {"head_dim": 32, "rope_parameters": MINISTRAL_YARN},
}


def save_randomised(model, folder) -> str:
    """Gains of one, biases of zero and the usual tiny weights would all hide mistakes."""
    for parameter in model.parameters():
        noise = 0.1 * torch.randn_like(parameter)
        parameter.data = parameter.data + noise if parameter.ndim == 1 else noise
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # from heads that forget at once to those that hardly do
            tensor.uniform_(-5, 1)
        elif tensor.is_floating_point() and not tensor.any():  # a router's bias is a buffer
            tensor.normal_(0, 0.1)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return str(folder)


def write_model(folder, model_type, seed=0, **overrides) -> str:
    settings = SIZES | SETTINGS[model_type] | overrides
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return save_randomised(transformers.AutoModelForCausalLM.from_config(config), folder)


def eager_oracle(model):
    """Only transformers' eager attention applies Gemma 2's cap."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def edit_json(path: Path, without=(), **changes):
    values = json.loads(path.read_text())
    path.write_text(
        json.dumps({key: values[key] for key in values if key not in without} | changes)
    )


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and returns those to store."""
    path = Path(folder) / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
