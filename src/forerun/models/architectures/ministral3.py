"""Ministral 3: Mistral whose queries grow with their position."""

from typing import Any, ClassVar

from forerun.backends.ops import Attention, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.mistral import Mistral
from forerun.models.blocks import Block, SelfAttention
from forerun.models.model import ModelConfig
from forerun.models.multimodal import text_config_of

_ORIGINAL = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _ORIGINAL: 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class PositionScaledAttention(SelfAttention):
    """Attention whose queries are scaled up with their position, as in Llama 4."""

    growth: tuple[float, int]  # the strength and the period of `Ops.scale_by_position`

    def with_positions(self, ops: Ops, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = super().with_positions(ops, queries, keys)
        return ops.scale_by_position(queries, *self.growth), keys


class Ministral3(Mistral):
    """The text model of Ministral 3."""

    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    has_layer_types = False

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        if not config.values.get("rope_parameters") and not config.values.get("rope_scaling"):
            config = config.with_values(rope_parameters=_YARN)
        is_older = config.values.get("rope_scaling")
        rope = config.section("rope_scaling" if is_older else "rope_parameters")
        rope.ignore("max_position_embeddings")  # transformers copies it here
        strength = rope.number("llama_4_scaling_beta", 0)
        self.growth = (strength, rope.size(_ORIGINAL)) if strength else None
        super().__init__(config, weights)

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        if not self.growth:
            return super().read_attention(name, layer)
        attention = Attention(layer, self.kv_shape.head_dim**-0.5, self.window(layer))
        block = PositionScaledAttention(
            self.config, self.weights, name, layer, self.rotary, attention=attention
        )
        block.growth = self.growth
        return block


def text_model_of(config: ModelConfig, weights: WeightReader) -> Mistral:
    """The text model of Ministral 3, or of Mistral Small 3, which is a plain Mistral."""
    config.ignore("multimodal_projector_bias", "projector_hidden_act")
    config.ignore("spatial_merge_size", "vision_feature_layer")
    text = text_config_of(config, weights, tied=True)
    kind = text.choice("model_type", "mistral", ("mistral", "ministral3"))
    return (Mistral if kind == "mistral" else Ministral3)(text, weights)


MODEL_TYPES = {"ministral3": Ministral3, "mistral3": text_model_of}
