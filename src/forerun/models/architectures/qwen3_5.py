"""Qwen3-Next and Qwen3.5 to 3.8: Gated DeltaNet in most layers, and gated attention in the rest."""

from dataclasses import replace
from typing import Any, ClassVar

from forerun.backends.ops import Linear, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import (
    MLP_PARTS,
    Block,
    GatedMlp,
    PreNormLayer,
    RoutedMlp,
    SelfAttention,
    layer_types,
)
from forerun.models.delta_net import GatedDeltaNet
from forerun.models.model import ModelConfig
from forerun.models.multimodal import text_model
from forerun.models.rotary import ignore_sections


class Qwen35(Llama):
    """The dense text model of Qwen3.5 and its successors."""

    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }
    # States are always kept in fp32.
    idle_keys: ClassVar[tuple[str, ...]] = ("full_attention_interval", "mamba_ssm_dtype")
    has_partial_rotation = True

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        ignore_sections(config)
        config.allow_only("attn_output_gate", True)
        config.allow_only("use_sliding_window", False)
        super().__init__(config, weights)

    def read_layer(self, name: str, layer: int) -> Block:
        return PreNormLayer(
            self.read_norm(f"{name}.input_layernorm", self.hidden_size),
            self.read_mixer(name, layer),
            self.read_norm(f"{name}.post_attention_layernorm", self.hidden_size),
            self.read_mlp(name, layer),
        )

    def read_norm(self, name: str, size: int) -> Norm:
        """Reads a norm, whose gains are stored less one."""
        stored = super().read_norm(name, size)
        return replace(stored, gain=stored.gain + 1)

    def read_mixer(self, layer_name: str, layer: int) -> Block:
        if not self.attends(layer):
            return self.read_delta_net(f"{layer_name}.linear_attn", layer)
        name = f"{layer_name}.self_attn"
        variant: dict[str, Any] = {"head_norm": self.read_norm, "gate": "in_queries"}
        return SelfAttention(self.config, self.weights, name, layer, self.rotary, **variant)

    def read_delta_net(self, name: str, layer: int) -> Block:
        self.config.allow_only("output_gate_type", "swish", "silu")
        return GatedDeltaNet(self.config, self.weights, name, layer)

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        self.config.ignore("mlp_only_layers")
        return super().read_mlp(layer_name, layer)

    def attends(self, layer: int) -> bool:
        if kinds := layer_types(self.config, "linear_attention", "full_attention"):
            return kinds[layer] == "full_attention"
        return (layer + 1) % self.config.size("full_attention_interval", 4) == 0


class SharedExpertMlp:
    """Routed experts, and beside them one that every token uses, scaled by a gate."""

    def __init__(
        self, config: ModelConfig, weights: WeightReader, name: str, renormalize: bool
    ) -> None:
        config.ignore("intermediate_size")
        inner = config.size("moe_intermediate_size", 512)
        self.routed = RoutedMlp(config, weights, name, MLP_PARTS, inner, renormalize)
        inner = config.size("shared_expert_intermediate_size", 512)
        self.shared = GatedMlp(config, weights, f"{name}.shared_expert", inner=inner)
        gate = weights.table(f"{name}.shared_expert_gate", 1, config.size("hidden_size"))
        self.inputs = self.routed.router, Linear(gate), *self.shared.inputs

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        scores, gate, *parts = ops.linears(x, *self.inputs)
        shared = ops.gate(gate, self.shared.narrow(ops, *parts), "sigmoid")
        return ops.add(ops.experts(x, scores, self.routed.experts), shared)


class Qwen35Moe(Qwen35):
    """Qwen3.5 with routed experts and a shared one in every layer."""

    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_experts_per_tok": 8,
    }

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        self.config.allow_only("mlp_only_layers", [])
        self.config.allow_only("norm_topk_prob", True)
        return SharedExpertMlp(self.config, self.weights, f"{layer_name}.mlp", renormalize=True)


class Qwen3Next(Qwen35):
    """Qwen3-Next, whose DeltaNet projections are fused, and whose MLPs may be experts."""

    defaults: ClassVar[dict[str, Any]] = Qwen35Moe.defaults | {"num_experts_per_tok": 10}

    def read_delta_net(self, name: str, layer: int) -> Block:
        return GatedDeltaNet(self.config, self.weights, name, layer, fused=True)

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        config = self.config
        is_skipped = (layer + 1) % config.size("decoder_sparse_step", 1)
        if is_skipped or layer in config.items("mlp_only_layers", int):
            return super().read_mlp(layer_name, layer)
        renormalize = config.flag("norm_topk_prob", True)
        return SharedExpertMlp(config, self.weights, f"{layer_name}.mlp", renormalize)


MODEL_TYPES = {
    "qwen3_next": Qwen3Next,
    "qwen3_5": text_model(Qwen35),
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": text_model(Qwen35Moe),
    "qwen3_5_moe_text": Qwen35Moe,
}
