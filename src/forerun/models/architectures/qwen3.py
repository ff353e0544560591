"""Qwen3, dense or with routed experts: each head's queries and keys are normalized."""

from typing import Any, ClassVar

from forerun.models.architectures.qwen2 import Qwen
from forerun.models.blocks import MLP_PARTS, Block, RoutedMlp


class Qwen3(Qwen):
    """The dense Qwen3 architecture."""

    defaults: ClassVar[dict[str, Any]] = Qwen.defaults | {"head_dim": 128}

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        self.config.allow_only("use_qk_norm", True)
        return super().read_attention(name, layer, head_norm=self.read_norm)


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts in some or all layers."""

    defaults: ClassVar[dict[str, Any]] = Qwen.defaults | {"num_experts_per_tok": 8}
    idle_keys = (*Qwen.idle_keys, "intermediate_size", "mlp_only_layers")
    has_layer_types = False

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        config = self.config
        is_skipped = (layer + 1) % config.size("decoder_sparse_step", 1)
        if is_skipped or layer in config.items("mlp_only_layers", int):
            return super().read_mlp(layer_name, layer)
        inner, renormalize = (
            config.size("moe_intermediate_size"),
            config.flag("norm_topk_prob", False),
        )
        return RoutedMlp(config, self.weights, f"{layer_name}.mlp", MLP_PARTS, inner, renormalize)

    def slides(self, layer: int) -> bool:
        return self.config.flag("use_sliding_window", False)


MODEL_TYPES = {"qwen3": Qwen3, "qwen3_moe": Qwen3Moe}
