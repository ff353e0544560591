"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and routed experts beside shared ones."""

from typing import Any, ClassVar

from forerun.backends.ops import Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import MLP_PARTS, Block, GatedMlp, RoutedMlp
from forerun.models.latent_attention import LatentAttention
from forerun.models.model import ModelConfig
from forerun.models.routing import sigmoid_routing


class DeepseekMoe(Llama):
    """The base of the families that have DeepSeek-V3's experts after a few dense layers."""

    idle_keys = (
        *("qk_head_dim", "num_mtp_layers", "ep_size", "aux_loss_alpha", "seq_aux"),
        *("intermediate_size", "first_k_dense_replace"),
    )

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        config.allow_only("moe_layer_freq", 1)
        super().__init__(config, weights)
        # MTP layers, which only a drafter runs, follow the model's own.
        end = len(self.layers) + bool(config.raw("num_nextn_predict_layers"))
        while weights.has(f"model.layers.{end}.enorm.weight"):
            end += 1
        weights.ignore_under(*(f"model.layers.{at}." for at in range(len(self.layers), end)))

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        if self.is_dense(layer):
            return super().read_mlp(layer_name, layer)
        return RoutedAndSharedMlp(self.config, self.weights, f"{layer_name}.mlp")

    def is_dense(self, layer: int) -> bool:
        return layer < self.config.size("first_k_dense_replace", 0, low=0)


class DeepseekV3(DeepseekMoe):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        # Llama's head is here the part of the one shared key that rotates.
        rotated = config.size("qk_rope_head_dim", 64, high=512)
        super().__init__(config.with_values(head_dim=rotated, num_key_value_heads=1), weights)

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        return LatentAttention(self.config, self.weights, name, layer, self.rotary)


class Glm4MoeLite(DeepseekV3):
    defaults: ClassVar[dict[str, Any]] = DeepseekV3.defaults | {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, layer: int) -> bool:
        if not (kinds := self.config.items("mlp_layer_types", str)):
            return super().is_dense(layer)
        if set(kinds) - {"dense", "sparse"} or len(kinds) != self.kv_shape.layers:
            raise ModelError(
                f"The mlp_layer_types of {self.config.name} must be dense or sparse for each layer."
            )
        return bool(kinds[layer] == "dense")


class RoutedAndSharedMlp:
    """Routed experts, and shared ones that are stored together as one MLP."""

    def __init__(self, config: ModelConfig, weights: WeightReader, name: str) -> None:
        inner = config.size("moe_intermediate_size")
        routing = sigmoid_routing(config, weights, f"{name}.gate")
        self.routed = RoutedMlp(config, weights, name, MLP_PARTS, inner, **routing)
        inner *= config.size("n_shared_experts", 1)
        self.shared = GatedMlp(config, weights, f"{name}.shared_experts", inner=inner)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        scores, *parts = ops.linears(x, self.routed.router, *self.shared.inputs)
        return ops.add(ops.experts(x, scores, self.routed.experts), self.shared.narrow(ops, *parts))


MODEL_TYPES = {"deepseek_v3": DeepseekV3, "glm4_moe_lite": Glm4MoeLite}
