"""The rotary scaling and the sampling defaults in a GGUF file, in transformers' words."""

import math
from typing import Any

import numpy as np

from forerun.checkpoints.gguf.ggml_types import stored_tensor
from forerun.checkpoints.gguf.header import GgufModel
from forerun.checkpoints.settings import Settings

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


def rotary_scaling(model: GgufModel, own: Settings) -> dict[str, Any]:
    """The keys of config.json that scale the rotation. `own` is the architecture's metadata."""
    own.allow_only("rope.scaling.yarn_ext_factor", 1)
    own.ignore(*_SCALING_KEYS, "rope.scaling.finetuned")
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
