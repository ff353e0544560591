"""One file for each architecture. A file's MODEL_TYPES says which configs it serves."""

import importlib
import pkgutil
from collections.abc import Callable

from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.model import Model, ModelConfig

Architecture = Callable[[ModelConfig, WeightReader], Model]

# Keys by which other families, or edited copies of ours, change the maths. Each is followed by the
# values at which it does nothing.
_FOREIGN_KEYS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("alibi", "add_cross_attention", "is_encoder_decoder"), (False,)),
    **dict.fromkeys(("use_bidirectional_attention", "parallel_attn"), (False,)),
    **dict.fromkeys(("qk_layernorm", "use_qk_norm", "rope_interleaved"), (False,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), (1,)),
    **dict.fromkeys(("logit_scale", "logits_scaling", "scale_emb"), (1,)),
    **dict.fromkeys(("attention_multiplier", "attention_chunk_size", "clip_qkv"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "per_layer_config"), ({},)),
    "shared_expert_intermediate_size": (0,),
    "no_rope_layers": ([],),
    "is_causal": (True,),
}


def architectures() -> dict[str, Architecture]:
    """By the config's model_type."""
    found: dict[str, Architecture] = {}
    for module in pkgutil.iter_modules(__path__):
        found |= importlib.import_module(f"{__name__}.{module.name}").MODEL_TYPES
    return found


def architecture_of(config: ModelConfig) -> Architecture:
    known = architectures()
    model_type = str(config.values.get("model_type"))
    if model_type not in known:
        named = config.values.get("architectures") or "no architecture"
        raise ModelError(
            f"{config.name} has the unsupported model type {model_type!r} ({named}); use a model "
            f"of one of these types: {', '.join(known)}."
        )
    for key, harmless in _FOREIGN_KEYS.items():
        config.allow_only(key, *harmless)
        config.section("text_config").allow_only(key, *harmless)
    return known[model_type]
