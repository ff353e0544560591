"""A GGUF file's metadata, as the config.json that it was converted from."""

import math
from typing import Any

import numpy as np

from forerun.checkpoints.gguf.ggml_types import stored_tensor
from forerun.checkpoints.gguf.header import GgufModel
from forerun.checkpoints.settings import Settings
from forerun.errors import ModelError

# GGUF calls Mistral and Mixtral llama too.
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_KEYS = {
    "vocab_size": "vocab_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_ORIGINAL = "original_max_position_embeddings"
_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": _ORIGINAL,
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attn_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_READ_APART = {"rope.dimension_count", "attention.value_length", "rope.scaling.yarn_ext_factor"}
# The starts of keys that do not bear on the text model's states.
_IGNORED = ("rope.scaling.finetuned", "pooling_type", "vision.", "mm.")
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Tensors that are settings in a config.json.
ROTARY_TENSORS = {
    "rope_freqs.weight": "rope_divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
# GGUF does not record that the 27B Gemmas scale their queries otherwise. These are their depths.
_LARGE_GEMMAS = {("gemma2", 46), ("gemma3", 62)}


def config_of(model: GgufModel) -> dict[str, Any]:
    name, architecture = model.metadata.name, str(model.metadata.values.get("general.architecture"))
    if architecture not in _MODEL_TYPES:
        raise ModelError(
            f"{name} has the unsupported architecture {architecture!r}; use a GGUF file of one of "
            f"these: {', '.join(_MODEL_TYPES)}."
        )
    own = model.metadata.under(f"{architecture}.")
    for key in own.values.keys() - {*_KEYS, *_SCALING_KEYS, *_READ_APART}:
        if not key.startswith(_IGNORED):
            own.allow_only(key, key == "attention.causal")
    own.allow_only("rope.scaling.yarn_ext_factor", 1)
    config = {_KEYS[key]: value for key, value in own.values.items() if key in _KEYS}

    hidden, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_dim = own.size("attention.key_length", hidden // heads)
    own.allow_only("attention.value_length", head_dim)
    embedding = model.tensors.get("token_embd.weight")
    if embedding is None:
        raise ModelError(f"{name} has no token_embd.weight; use the GGUF file of a whole model.")
    is_mixtral = architecture == "llama" and config.get("num_local_experts")
    config |= {
        "model_type": "mixtral" if is_mixtral else _MODEL_TYPES[architecture],
        "vocab_size": embedding.shape[0],
        "head_dim": head_dim,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "rope_theta": own.number("rope.freq_base", 10000.0),
        "partial_rotary_factor": own.size("rope.dimension_count", head_dim) / head_dim,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in model.tensors,
    }
    if not config.get("num_local_experts"):  # dense models may count no experts
        config.pop("num_local_experts", None)
        config.pop("num_experts_per_tok", None)
    if architecture == "qwen3moe":
        config["norm_topk_prob"] = True
    if architecture.startswith("gemma"):
        is_large = (architecture, own.size("block_count")) in _LARGE_GEMMAS
        config["query_pre_attn_scalar"] = hidden / heads if is_large else head_dim
    if architecture == "gemma3":
        config.setdefault("sliding_window", 0)
    pattern = config.pop("sliding_window_pattern", None)
    if isinstance(pattern, list):
        config["layer_types"] = [f"{'sliding' if on else 'full'}_attention" for on in pattern]
    elif pattern:
        config["sliding_window_pattern"] = pattern
    return config | _rotary_settings(model, own)


def sampling_defaults(metadata: Settings) -> dict[str, Any]:
    """The sampling options that the file recommends, as generation_config.json has them."""
    own = metadata.under("general.sampling.")
    defaults: dict[str, Any] = {
        # A float32 holds 0.6 as 0.60000002, and its shortest decimal is the value that was written.
        name: float(str(np.float32(own.number(key))))
        for key, name in _SAMPLING_KEYS.items()
        if key in own.values
    }
    if "top_k" in own.values:
        defaults["top_k"] = max(0, own.size("top_k", low=-1, high=2**31))
    if defaults.keys() - {"repetition_penalty"}:
        defaults["do_sample"] = defaults.get("temperature", 1) > 0
    own.ignore("sequence", "penalty_last_n", "xtc_threshold", "mirostat_tau", "mirostat_eta")
    own.warn_of(("general.sampling", *path) for path, value in own.unread().items() if value)
    return defaults


def _rotary_settings(model: GgufModel, own: Settings) -> dict[str, Any]:
    scaling = {
        _SCALING_KEYS[key]: value for key, value in own.values.items() if key in _SCALING_KEYS
    }
    for name, key in ROTARY_TENSORS.items():
        if name in model.tensors:
            scaling[key] = stored_tensor(model.tensors[name]).read().tolist()
    settings = {"rope_divisors": scaling.pop("rope_divisors")} if "rope_divisors" in scaling else {}
    if "short_factor" in scaling:
        # Phi-3's config has its original context at the top too, where it counts for more.
        original = {_ORIGINAL: scaling[_ORIGINAL]} if _ORIGINAL in scaling else {}
        return settings | original | {"rope_scaling": scaling}
    if not scaling.get("factor") or scaling.get("rope_type") == "none":
        own.allow_only("rope.scaling.attn_factor", 1)
        return settings
    if scaling.setdefault("rope_type", "linear") != "yarn":
        own.allow_only("rope.scaling.attn_factor", 1)
    elif "attention_factor" in scaling:
        # llama.cpp multiplies YaRN's own scale by this, where transformers' key replaces it.
        usual = 1 + 0.1 * math.log(max(own.number("rope.scaling.factor", 1), 1))
        scaling["attention_factor"] = usual * own.number("rope.scaling.attn_factor")
    # The converter writes a config's attention_factor and its attn_factor under this one key. The
    # first is the whole scale, which YaRN puts above 1. The second is for lowering that scale, and
    # transformers ignores it.
    if own.number("rope.scaling.yarn_attn_factor", 0) > 1:
        scaling["attention_factor"] = scaling.pop("attn_factor")
    return settings | {"rope_scaling": scaling}
