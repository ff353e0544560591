"""SmolLM3: Llama in which some layers do not rotate."""

from typing import Any, ClassVar

from forerun.backends.ops import Attention
from forerun.errors import ModelError
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import Block, SelfAttention


class SmolLm3(Llama):
    """The SmolLM3 architecture."""

    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    idle_keys = ("sliding_window", "max_window_layers", "no_rope_layer_interval")
    has_layer_types = True

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        attention = Attention(layer, self.kv_shape.head_dim**-0.5, self.window(layer))
        rotary = self.rotary if self.rotates(layer) else None
        return SelfAttention(self.config, self.weights, name, layer, rotary, attention=attention)

    def rotates(self, layer: int) -> bool:
        """Whether the layer uses rotary positions.

        Despite its name, no_rope_layers has a 1 for each layer that rotates.
        """
        config, listed = self.config, self.config.items("no_rope_layers", int)
        if not listed:
            return (layer + 1) % config.size("no_rope_layer_interval", 4) != 0
        if len(listed) < self.kv_shape.layers:
            raise ModelError(f"The no_rope_layers of {config.name} must list every layer; mend it.")
        return bool(listed[layer])

    def slides(self, layer: int) -> bool:
        return self.config.flag("use_sliding_window", False) and not self.rotates(layer)


MODEL_TYPES = {"smollm3": SmolLm3}
