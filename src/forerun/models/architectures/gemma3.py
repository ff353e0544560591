"""Gemma 3's text model: Gemma 2 with QK norm, and another rotary base in its windowed layers."""

from typing import Any, ClassVar

from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.gemma2 import Gemma2
from forerun.models.blocks import Block, SelfAttention
from forerun.models.model import ModelConfig
from forerun.models.multimodal import text_config_of
from forerun.models.rotary import rotary_from


class Gemma3(Gemma2):
    """The text model of Gemma 3."""

    defaults: ClassVar[dict[str, Any]] = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        # transformers 5 gives rope_parameters by kind of layer.
        ropes = config.section("rope_parameters")
        ropes.ignore("sliding_attention", "full_attention")
        for key in ropes.unread():
            ropes.allow_only(key[-1])
        local = {
            "rope_parameters": ropes.section("sliding_attention").values,
            "rope_theta": config.number("rope_local_base_freq", 10000.0),
        }
        head_dim = config.size("head_dim", self.defaults["head_dim"])
        self.local_rotary = rotary_from(ModelConfig(config.name, local), head_dim)
        full = ropes.section("full_attention").values
        super().__init__(config.with_values(rope_parameters=full), weights)
        # Gemma 3's configs give the context after its linear scaling.
        self.max_length = self.config.size("max_position_embeddings")

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        self.config.allow_only("attn_logit_softcapping")
        attention = self.attention_of(layer)
        rotary = self.local_rotary if attention.window else self.rotary
        variant = {"attention": attention, "head_norm": self.read_norm}
        return SelfAttention(self.config, self.weights, name, layer, rotary, **variant)

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.config.size("sliding_window_pattern", 6) != 0


def text_model_of(config: ModelConfig, weights: WeightReader) -> Gemma3:
    """The text model of the 4B and larger checkpoints. Their vision model is left unread."""
    config.ignore("mm_tokens_per_image")
    return Gemma3(text_config_of(config, weights, tied=True), weights)


MODEL_TYPES = {"gemma3_text": Gemma3, "gemma3": text_model_of}
