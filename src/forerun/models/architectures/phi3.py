"""Phi-3, 3.5 and 4: Llama with a sliding window, and with its input matrices fused."""

from typing import Any, ClassVar

from forerun.models.architectures.llama import Llama
from forerun.models.blocks import Block, GatedMlp


class Phi3(Llama):
    """The Phi-3 architecture."""

    defaults: ClassVar[dict[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }
    has_partial_rotation = True

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        return super().read_attention(name, layer, fused=True)

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        return GatedMlp(self.config, self.weights, f"{layer_name}.mlp", fused=True)

    def slides(self, layer: int) -> bool:
        return True


MODEL_TYPES = {"phi3": Phi3}
