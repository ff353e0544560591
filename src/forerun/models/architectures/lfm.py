"""LFM2, 2.5 and 3: a gated short convolution in most layers, and attention in the rest."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from forerun.backends.ops import Attention, Convolution, Norm, Ops, Rotary, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import (
    MOST_TAPS,
    Block,
    GatedMlp,
    PreNormLayer,
    RoutedMlp,
    SelfAttention,
    convolution_taps,
    expert_count,
    layer_types,
    then_norm,
)
from forerun.models.model import ModelConfig
from forerun.models.multimodal import text_model
from forerun.models.rotary import for_layer_type, rotary_from

_MLP_PARTS = "w1", "w3", "w2"


class ShortConvolution:
    """LFM's mixer: a short causal convolution, gated before and after."""

    def __init__(self, config: ModelConfig, weights: WeightReader, name: str, layer: int) -> None:
        width, has_bias = config.size("hidden_size"), config.flag("conv_bias", False)
        self.input = weights.linear(f"{name}.in_proj", 3 * width, width, has_bias)
        length = config.size("conv_L_cache", high=MOST_TAPS)
        taps = convolution_taps(weights, f"{name}.conv", width, length)
        bias = weights.vector(f"{name}.conv.bias", width) if has_bias else None
        self.convolution = Convolution(layer, taps, bias)
        self.output = weights.linear(f"{name}.out_proj", width, width, has_bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        width = self.output.matrix.inputs
        before, after, x = ops.split(ops.linear(x, self.input), width, width, width)
        x = ops.convolve(ops.gate(before, x, "identity"), self.convolution)
        return ops.linear(ops.gate(after, x, "identity"), self.output)


class Lfm2(Llama):
    """The dense LFM2 architecture."""

    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
    }
    # The training code's settings: copies of other keys, and rules for the first weights.
    idle_keys: ClassVar[tuple[str, ...]] = (
        *("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "full_attn_idxs"),
        *("block_mlp_init_scale", "block_out_init_scale"),
        *("block_use_xavier_init", "conv_use_xavier_init"),
    )
    final_norm = "model.embedding_norm"

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        config.allow_only("block_use_swiglu", True)
        config.allow_only("use_pos_enc", True)
        # As in transformers, these older names win.
        older = {"tie_word_embeddings": "tie_embedding", "intermediate_size": "block_ff_dim"}
        given = {key: config.raw(name) for key, name in older.items() if name in config.values}
        super().__init__(config.with_values(**given), weights)

    def read_layer(self, name: str, layer: int) -> Block:
        return PreNormLayer(
            self.read_norm(f"{name}.operator_norm", self.hidden_size),
            self.read_mixer(name, layer),
            self.read_norm(f"{name}.ffn_norm", self.hidden_size),
            self.read_mlp(name, layer),
        )

    def read_norm(self, name: str, size: int) -> Norm:
        return self.weights.rms_norm(name, size, self.config.number("norm_eps", 1e-5))

    def read_mixer(self, layer_name: str, layer: int) -> Block:
        if self.layer_type(layer) == "conv":
            return ShortConvolution(self.config, self.weights, f"{layer_name}.conv", layer)
        return self.read_attention(f"{layer_name}.self_attn", layer)

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        def head_norm(name: str, size: int) -> Norm:
            return self.read_norm(name.removesuffix("norm") + "layernorm", size)

        variant = {"head_norm": head_norm, "output_name": "out_proj"}
        return SelfAttention(self.config, self.weights, name, layer, self.rotary, **variant)

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        name, inner = f"{layer_name}.feed_forward", self.inner_size()
        return GatedMlp(self.config, self.weights, name, inner=inner, parts=_MLP_PARTS)

    def inner_size(self) -> int:
        config, inner = self.config, self.config.size("intermediate_size")
        multiple = config.size("block_multiple_of", 256)
        factor = config.number("block_ffn_dim_multiplier", 1.0, low=1e-3)
        if not config.flag("block_auto_adjust_ff_dim", True):
            return inner
        return -(-int(factor * (2 * inner // 3)) // multiple) * multiple

    def layer_type(self, layer: int) -> str:
        if kinds := layer_types(self.config, "conv", "full_attention"):
            return kinds[layer]
        attending = self.config.items("full_attn_idxs", int)
        return "conv" if attending and layer not in attending else "full_attention"


class Lfm2Moe(Lfm2):
    """LFM2 with sigmoid-routed experts after its first, dense layers."""

    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {"num_experts_per_tok": 4}

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        config, weights, name = self.config, self.weights, f"{layer_name}.feed_forward"
        if layer < config.size("num_dense_layers", 2, low=0):
            return super().read_mlp(layer_name, layer)
        config.ignore("intermediate_size")
        count, has_bias = expert_count(config), config.flag("use_expert_bias", True)
        return RoutedMlp(
            config,
            weights,
            name,
            _MLP_PARTS,
            config.size("moe_intermediate_size"),
            config.flag("norm_topk_prob", True),
            scoring="sigmoid",
            selection_bias=weights.vector(f"{name}.expert_bias", count) if has_bias else None,
            epsilon=1e-6,
            scales=np.full(count, config.number("routed_scaling_factor", 1.0), np.float32),
        )

    def inner_size(self) -> int:
        return self.config.size("intermediate_size")


class Lfm3(Lfm2):
    """LFM2 with sliding layers, a gate for each attention head, and a norm after each block."""

    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
    }
    idle_keys = (*Lfm2.idle_keys, "sliding_window")

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        self.sliding_config = _with_rotation_of(config, "sliding_attention")
        super().__init__(_with_rotation_of(config, "full_attention"), weights)

    def read_mixer(self, layer_name: str, layer: int) -> Block:
        return self.normed(
            super().read_mixer(layer_name, layer), f"{layer_name}.post_operator_norm"
        )

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        return self.normed(super().read_mlp(layer_name, layer), f"{layer_name}.post_ffn_norm")

    def normed(self, block: Block, norm_name: str) -> Block:
        if not self.config.flag("use_sandwich_norm", True):
            return block
        return then_norm(block, self.read_norm(norm_name, self.hidden_size))

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        config, head_dim = self.config, self.kv_shape.head_dim
        slides = self.layer_type(layer) == "sliding_attention"
        window = config.size("sliding_window", 0, low=0) if slides else 0
        return SelfAttention(
            config,
            self.weights,
            name,
            layer,
            self.sliding_rotary if slides else self.rotary,
            attention=Attention(layer, head_dim**-0.5, window),
            head_norm=self.read_norm,
            gate="by_head" if config.flag("use_attention_gate", True) else None,
        )

    @cached_property
    def sliding_rotary(self) -> Rotary:
        config = self.sliding_config.with_defaults(**self.defaults)
        return rotary_from(config, self.kv_shape.head_dim)

    def inner_size(self) -> int:
        return self.config.size("intermediate_size")

    def layer_type(self, layer: int) -> str:
        if kinds := layer_types(self.config, "conv", "full_attention", "sliding_attention"):
            return kinds[layer]
        attends = layer > 0 and layer % 2 == 0
        return ("full_attention" if layer % 4 else "sliding_attention") if attends else "conv"


_LFM3_ROTATIONS = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4},
}


def _with_rotation_of(config: ModelConfig, layer_type: str) -> ModelConfig:
    if not config.values.get("rope_parameters"):
        config = config.with_values(rope_parameters=_LFM3_ROTATIONS)
    config = for_layer_type(config, layer_type)
    rope = config.section("rope_parameters").values
    if rope.get("rope_type", "default") != "default":
        return config
    # In this family, transformers' default kind turns the whole head whatever the factor says.
    return config.with_values(rope_parameters={**rope, "partial_rotary_factor": 1.0})


MODEL_TYPES = {
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm2_vl": text_model(Lfm2, tied=True),
    "lfm3": Lfm3,
    "lfm3_vl": text_model(Lfm3, tied=True),
}
