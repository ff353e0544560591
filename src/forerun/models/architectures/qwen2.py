"""Qwen 1.5, 2 and 2.5: Llama with biases on queries, keys and values."""

from typing import Any, ClassVar

from forerun.models.architectures.llama import Llama
from forerun.models.blocks import Block


class Qwen(Llama):
    """What Qwen's generations share: the upper layers may have a sliding window."""

    defaults: ClassVar[dict[str, Any]] = {"sliding_window": 4096, "max_position_embeddings": 32768}
    idle_keys: ClassVar[tuple[str, ...]] = ("sliding_window", "max_window_layers")
    has_layer_types: ClassVar[bool] = True

    def window(self, layer: int) -> int:
        window = super().window(layer)
        return window if self.config.flag("use_sliding_window", False) else 0

    def slides(self, layer: int) -> bool:
        first = self.config.size("max_window_layers", 28, low=0)
        return self.config.flag("use_sliding_window", False) and layer >= first


class Qwen2(Qwen):
    """The Qwen2 architecture."""

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        self.config.allow_only("qkv_bias", True)
        return super().read_attention(name, layer, input_bias=True)


MODEL_TYPES = {"qwen2": Qwen2}
