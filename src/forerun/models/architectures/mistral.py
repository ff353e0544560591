"""Mistral: Llama with a sliding window."""

from typing import Any, ClassVar

from forerun.models.architectures.llama import Llama


class Mistral(Llama):
    """The Mistral architecture."""

    defaults: ClassVar[dict[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
    idle_keys = ("sliding_window",)
    has_layer_types: ClassVar[bool] = True  # transformers then calls it Ministral

    def slides(self, layer: int) -> bool:
        return True


MODEL_TYPES = {"mistral": Mistral}
