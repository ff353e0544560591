"""Mixtral: Mistral with routed experts."""

from typing import Any, ClassVar

from forerun.models.architectures.mistral import Mistral
from forerun.models.blocks import Block, RoutedMlp


class Mixtral(Mistral):
    """The Mixtral architecture."""

    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    has_layer_types = False

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        name, inner = f"{layer_name}.block_sparse_moe", self.config.size("intermediate_size")
        parts = "w1", "w3", "w2"
        return RoutedMlp(self.config, self.weights, name, parts, inner, renormalize=True)


MODEL_TYPES = {"mixtral": Mixtral}
