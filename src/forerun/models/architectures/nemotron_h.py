"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention without rotation, an MLP or
a mixture of experts."""

from dataclasses import dataclass
from typing import Any, ClassVar

from forerun.backends.ops import Expert, Experts, Linear, Norm, Ops, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import Block, PlainMlp, SelfAttention, expert_count
from forerun.models.mamba import Mamba2
from forerun.models.model import ModelConfig
from forerun.models.routing import sigmoid_routing

# Each kind of layer, by its letter in hybrid_override_pattern and its names in layers_block_type.
_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}
_OLDER_KEYS = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


class NemotronH(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 2,
    }
    idle_keys = (
        # For the first weights and for other code's kernels. Our states and residual are in fp32.
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
        *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32"),
        *("moe_shared_expert_overlap", "num_logits_to_keep"),
        # Neither transformers nor the models' own code reads these.
        *("expand", "time_step_rank", "mamba_proj_bias", "norm_eps", "rms_norm_eps"),
        # Only for kinds of layer that a model may lack.
        *("intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"),
        *("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_latent_size"),
        *("num_local_experts", "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
    )
    has_partial_rotation = True  # nothing rotates, whatever the config says
    final_norm = "model.norm_f"

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        weights.rename("backbone.", "model.")
        weights.rename("model.embeddings.", "model.embed_tokens.")
        config.allow_only("mlp_hidden_act", "relu2")
        config.allow_only("sliding_window")
        self.kinds = _layer_kinds(config)
        older = {key: config.raw(old) for old, key in _OLDER_KEYS.items() if old in config.values}
        super().__init__(config.with_values(num_hidden_layers=len(self.kinds), **older), weights)

    def read_layer(self, name: str, layer: int) -> Block:
        norm = self.read_norm(f"{name}.norm", self.hidden_size)
        return SingleBlockLayer(norm, self.read_mixer(f"{name}.mixer", layer))

    def read_mixer(self, name: str, layer: int) -> Block:
        config, weights = self.config, self.weights
        match self.kinds[layer]:
            case "mamba":
                return Mamba2(config, weights, name, layer)
            case "attention":
                return SelfAttention(config, weights, name, layer, rotary=None)
            case "moe":
                return UngatedExperts(config, weights, name)
        return _read_mlp(config, weights, name, config.size("intermediate_size"))

    def read_norm(self, name: str, size: int) -> Norm:
        return self.weights.rms_norm(name, size, self.config.number("layer_norm_epsilon", 1e-5))


@dataclass(frozen=True)
class SingleBlockLayer:
    norm: Norm
    block: Block

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add(x, self.block(ops, ops.norm(x, self.norm)))


class UngatedExperts:
    """Routed experts, which may work in a narrower space, and one that every token uses."""

    def __init__(self, config: ModelConfig, weights: WeightReader, name: str) -> None:
        config.allow_only("n_shared_experts", 1)
        hidden, count = config.size("hidden_size"), expert_count(config)
        routing = sigmoid_routing(config, weights, f"{name}.gate")
        shared_width = config.size("moe_shared_expert_intermediate_size")
        self.shared = _read_mlp(config, weights, f"{name}.shared_experts", shared_width)
        self.inputs = [Linear(weights.table(f"{name}.gate", count, hidden)), self.shared.up]
        self.widen: Linear | None = None
        if latent := config.size("moe_latent_size", 0, low=0):
            bias = config.flag("mlp_bias", False)
            self.inputs.append(weights.linear(f"{name}.fc1_latent_proj", latent, hidden, bias))
            self.widen = weights.linear(f"{name}.fc2_latent_proj", hidden, latent, bias)
        inner = config.size("moe_intermediate_size")
        members = _read_experts(weights, f"{name}.experts", count, inner, latent or hidden)
        active = config.size("num_experts_per_tok")
        self.experts = Experts(members, active, activation="relu_squared", **routing)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        scores, inner, *latent = ops.linears(x, *self.inputs)
        x = ops.experts(latent[0] if latent else x, scores, self.experts)
        shared = ops.linear(ops.activate(inner, self.shared.activation), self.shared.down)
        return ops.add(ops.linear(x, self.widen) if self.widen else x, shared)


def _layer_kinds(config: ModelConfig) -> list[str]:
    pattern = str(config.raw("hybrid_override_pattern") or "")
    kinds = config.items("layers_block_type", str) or config.items("layer_types", str) or pattern
    if set(kinds) - set(_KINDS) or not {"mamba", "attention"} <= set(map(_KINDS.get, kinds)):
        raise ModelError(
            f"The hybrid_override_pattern or layers_block_type of {config.name} must list Mamba "
            f"and attention layers, and use only {' '.join(_KINDS)}."
        )
    return [_KINDS[kind] for kind in kinds]


def _read_mlp(config: ModelConfig, weights: WeightReader, name: str, inner: int) -> PlainMlp:
    hidden, bias = config.size("hidden_size"), config.flag("mlp_bias", False)
    up = weights.linear(f"{name}.up_proj", inner, hidden, bias)
    return PlainMlp(up, weights.linear(f"{name}.down_proj", hidden, inner, bias), "relu_squared")


def _read_experts(
    weights: WeightReader, name: str, count: int, inner: int, width: int
) -> list[Expert]:
    """Experts stored one by one or, as transformers 5 holds them, in two stacks."""
    for part, shape in (("up_proj", (inner, width)), ("down_proj", (width, inner))):
        if weights.has(f"{name}.{part}"):
            stack = weights.tensor(f"{name}.{part}", count, *shape)
            for index in range(count):
                weights.provide(f"{name}.{index}.{part}.weight", stack.at(index))
    return [
        Expert(
            None,
            weights.matrix(f"{name}.{index}.up_proj", inner, width),
            weights.matrix(f"{name}.{index}.down_proj", width, inner),
        )
        for index in range(count)
    ]


MODEL_TYPES = {"nemotron_h": NemotronH}
