"""Gemma 4's text model: two sizes of head, and as options shared KV, an embedding for each layer,
and experts beside the dense MLP."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from forerun.backends.ops import Attention, Experts, Linear, Norm, Ops, Rotary, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.architectures.gemma2 import Gemma2
from forerun.models.blocks import (
    Block,
    GatedMlp,
    kv_shape_from,
    layer_types,
    read_experts,
    then_norm,
)
from forerun.models.model import ModelConfig
from forerun.models.multimodal import text_config_of
from forerun.models.per_layer_inputs import PerLayerInputs
from forerun.models.rotary import for_layer_type, rotary_from

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Gemma2):
    """The text model of Gemma 4."""

    defaults: ClassVar[dict[str, Any]] = Gemma2.defaults | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "hidden_size_per_layer_input": 256,
    }
    idle_keys = (
        *("sliding_window", "global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"),
        *("vocab_size_per_layer_input", "use_double_wide_mlp"),
        *("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
    )

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        config = config.with_defaults(**self.defaults)
        config.allow_only("use_bidirectional_attention", "vision")  # only within an image
        config.allow_only("attn_logit_softcapping")
        config = config.with_values(rope_parameters=config.values.get("rope_parameters") or _ROPES)
        layers = kv_shape_from(config).layers
        usual = [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(layers)]
        self.kinds = [*(layer_types(config, _FULL, _SLIDING) or usual)[:-1], _FULL]
        self.first_shared = layers - config.size("num_kv_shared_layers", 0, low=0, high=layers)
        if set(self.kinds[: self.first_shared]) != set(self.kinds):
            raise ModelError(
                f"{config.name} has layers with no earlier one of their type to share KV with; "
                "check its num_kv_shared_layers."
            )
        self.configs = {kind: for_layer_type(config, kind) for kind in (_SLIDING, _FULL)}
        self.rotaries: dict[tuple[str, int], Rotary] = {}  # by layer type and head size
        self.activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        weights.wrap("model.", "embed_tokens_per_layer.", "per_layer_")
        has_inputs = config.size("hidden_size_per_layer_input", 0, low=0)
        self.inputs = PerLayerInputs(config, weights) if has_inputs else None
        super().__init__(self.configs[_SLIDING], weights)

    def read_layer(self, name: str, layer: int) -> Block:
        def norm(part: str) -> Norm:
            return self.read_norm(f"{name}.{part}", self.hidden_size)

        before, after = norm("input_layernorm"), norm("post_attention_layernorm")
        attention = self.read_attention(f"{name}.self_attn", layer)
        attention = then_norm(_norm_then(before, attention), after)
        mlp = _norm_then(norm("pre_feedforward_layernorm"), self.read_mlp(name, layer))
        if self.config.flag("enable_moe_block", False):
            dense = then_norm(mlp, norm("post_feedforward_layernorm_1"))
            routed = self.read_experts(name, norm("pre_feedforward_layernorm_2"))
            mlp = _sum_of(dense, then_norm(routed, norm("post_feedforward_layernorm_2")))
        branches = [attention, then_norm(mlp, norm("post_feedforward_layernorm"))]
        if self.inputs:
            own_input = self.inputs.read_branch(name, layer, self.activation)
            branches.append(then_norm(own_input, norm("post_per_layer_input_norm")))
        factor = self.weights.vector(f"{name}.layer_scalar", 1).item()

        def run(ops: Ops, x: Tensor) -> Tensor:
            for branch in branches:
                x = ops.add(x, branch(ops, x))
            return ops.scale(x, factor)

        return run

    def read_norm(self, name: str, size: int) -> Norm:
        return self.weights.rms_norm(name, size, self.config.number("rms_norm_eps", 1e-6))

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        config, weights, kind = self.config, self.weights, self.kinds[layer]
        attention, stores = self.attention_of(layer), self.stores_kv(layer)
        assert attention.heads
        kv_heads, size = attention.heads
        rotary = self.rotary_of(kind, size)

        width = config.size("num_attention_heads") * size
        widths = {"q": width, "k": kv_heads * size, "v": kv_heads * size}
        if not stores:  # checkpoints hold these all the same
            weights.ignore_under(f"{name}.k_proj.", f"{name}.v_proj.", f"{name}.k_norm.")
            del widths["k"], widths["v"]
        elif kind == _FULL and config.flag("attention_k_eq_v", False):
            del widths["v"]  # the values are the keys, before their norm and rotation
        bias = config.flag("attention_bias", False)
        outputs = {f"{name}.{part}_proj": count for part, count in widths.items()}
        inputs = weights.linears(outputs, self.hidden_size, bias)
        output = weights.linear(f"{name}.o_proj", self.hidden_size, width, bias)
        norms = [self.read_norm(f"{name}.{part}_norm", size) for part in "qk" if part in widths]
        value_norm = replace(norms[0], gain=np.ones(size, np.float32))

        def attend(ops: Ops, x: Tensor) -> Tensor:
            parts = ops.linears(x, *inputs)
            queries = ops.rotate(ops.norm(parts[0], norms[0]), rotary)
            keys = values = None
            if stores:
                keys = ops.rotate(ops.norm(parts[1], norms[1]), rotary)
                values = ops.norm(parts[-1], value_norm)
            return ops.linear(ops.attend(queries, keys, values, attention), output)

        return attend

    def stores_kv(self, layer: int) -> bool:
        return layer < self.first_shared

    def attention_of(self, layer: int) -> Attention:
        """A shared layer reads the KV of the last layer of its type that stores any."""
        kind, storing = self.kinds[layer], range(min(layer + 1, self.first_shared))
        source = next(at for at in reversed(storing) if self.kinds[at] == kind)
        window = self.config.size("sliding_window") if kind == _SLIDING else 0
        return Attention(source, 1.0, window, heads=self.heads_of(source))

    def heads_of(self, layer: int) -> tuple[int, int]:
        """The layer's KV heads and their size. Newer configs list them in per_layer_config."""
        config, own = self.config, dict[str, int]()
        if "per_layer_config" in config.values:
            listed = config.section("per_layer_config")
            for key in listed.values:
                changes = listed.section(key)
                sizes = {"head_dim", "num_key_value_heads"}.intersection(changes.values)
                if not str(key).isdecimal() or len(sizes) != len(changes.values):
                    raise config.not_implemented(f"per_layer_config.{key}", changes.values)
                values = {size: changes.size(size) for size in sizes}
                own = values if int(key) == layer else own
        elif self.kinds[layer] == _FULL:
            own["head_dim"] = config.size("global_head_dim", 512)
            if config.flag("attention_k_eq_v", False):
                usual = self.kv_shape.heads
                own["num_key_value_heads"] = config.size("num_global_key_value_heads", usual)
        shape = kv_shape_from(config.with_values(**own))
        return shape.heads, shape.head_dim

    def rotary_of(self, kind: str, size: int) -> Rotary:
        """The rotary embedding of a layer type and head size.

        Layers that share one also share its angles in a pass.
        """
        if (kind, size) not in self.rotaries:
            self.rotaries[kind, size] = rotary = rotary_from(self.configs[kind], size)
            if (share := 2 * len(rotary.frequencies) / size) < 1:
                raise self.config.not_implemented("partial_rotary_factor", share)
        return self.rotaries[kind, size]

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        config = self.config
        is_wide = layer >= self.first_shared and config.flag("use_double_wide_mlp", False)
        inner = config.size("intermediate_size") * (2 if is_wide else 1)
        return GatedMlp(config, self.weights, f"{layer_name}.mlp", False, self.activation, inner)

    def read_experts(self, name: str, norm: Norm) -> Block:
        """Reads a layer's mixture of experts.

        The router and the experts each read the residual stream through a norm of their own.
        """
        config, weights, hidden = self.config, self.weights, self.hidden_size
        count = config.size("num_experts")
        active = config.size("top_k_experts", high=count)
        # The first checkpoints have the older key.
        inner = config.size("moe_intermediate_size", config.raw("expert_intermediate_size"))
        router = Linear(weights.table(f"{name}.router.proj", count, hidden))
        gain = weights.vector(f"{name}.router.scale", hidden) * np.float32(hidden**-0.5)
        router_norm = replace(norm, gain=gain)
        members = read_experts(weights, f"{name}.experts", count, inner, hidden)
        scales = weights.vector(f"{name}.router.per_expert_scale", count)
        experts = Experts(members, active, True, self.activation, scales=scales)
        return lambda ops, x: ops.experts(
            ops.norm(x, norm), ops.linear(ops.norm(x, router_norm), router), experts
        )

    def embed(self, ops: Ops) -> Tensor:
        tokens = ops.embed(self.embedding)
        if self.inputs:
            self.inputs.prepare(ops, tokens)
        return ops.scale(tokens, self.hidden_size**0.5)


class Gemma4Unified(Gemma4):
    """Gemma 4 with the config defaults of `gemma4_unified`."""

    defaults: ClassVar[dict[str, Any]] = Gemma4.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def _norm_then(norm: Norm, block: Block) -> Block:
    return lambda ops, x: block(ops, ops.norm(x, norm))


def _sum_of(first: Block, second: Block) -> Block:
    return lambda ops, x: ops.add(first(ops, x), second(ops, x))


def _text_model_of(kind: type[Gemma4], config: ModelConfig, weights: WeightReader) -> Gemma4:
    config.ignore("vision_soft_tokens_per_image")
    return kind(text_config_of(config, weights, tied=True), weights)


MODEL_TYPES = {
    "gemma4": partial(_text_model_of, Gemma4),
    "gemma4_text": Gemma4,
    "gemma4_unified": partial(_text_model_of, Gemma4Unified),
    "gemma4_unified_text": Gemma4Unified,
}
