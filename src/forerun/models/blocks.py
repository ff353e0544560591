"""The parts that several architectures are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cache_spec import KvShape
from forerun.backends.ops import (
    Activation,
    Attention,
    Expert,
    Experts,
    Linear,
    Matrix,
    Norm,
    Ops,
    Rotary,
    Tensor,
)
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.model import ModelConfig

Block = Callable[[Ops, Tensor], Tensor]

MLP_PARTS = "gate_proj", "up_proj", "down_proj"
# The largest sizes of a layer that the native backend runs.
LARGEST_HEAD = 1024
MOST_HEADS = 1024
MOST_TAPS = 64  # of a convolution
_MOST_LAYERS = 4096


def kv_shape_from(config: ModelConfig) -> KvShape:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"{config.name} has {heads} heads, no multiple of {kv_heads} KV heads.")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    return KvShape(config.size("num_hidden_layers", high=_MOST_LAYERS), kv_heads, head_dim)


def whole_width_kv_shape(config: ModelConfig, layers: int, heads: int, width: int) -> KvShape:
    """The KV shape of architectures whose keys and values are as wide as the model."""
    if layers > _MOST_LAYERS:
        raise ModelError(f"{config.name} has {layers} layers; the most is {_MOST_LAYERS}.")
    if width % heads:
        raise ModelError(f"{config.name} is {width} wide, no multiple of its {heads} heads.")
    return KvShape(layers, heads, width // heads)


def layer_types(config: ModelConfig, *known: str) -> list[str]:
    """Each layer's kind, or none if the config does not list them."""
    kinds = config.items("layer_types", str)
    if kinds and (set(kinds) - set(known) or len(kinds) != config.size("num_hidden_layers")):
        raise ModelError(
            f"The layer_types of {config.name} must be {' or '.join(known)} for each layer; use a "
            "model that has only those."
        )
    return kinds


def window_of(config: ModelConfig, layer: int, slides: bool) -> int:
    """A layer's sliding window, or 0. `slides` is the rule for configs without layer_types."""
    if kinds := layer_types(config, "full_attention", "sliding_attention"):
        slides = kinds[layer] == "sliding_attention"
    return config.size("sliding_window", 0, low=0) if slides else 0


def token_embedding(
    config: ModelConfig, weights: WeightReader, name: str, shape: tuple[int, int], tied: bool
) -> Matrix:
    """The table of tokens. Of a tied pair, some tools save only the LM head."""
    if config.flag("tie_word_embeddings", tied) and not weights.has_matrix(name):
        weights.rename("lm_head.weight", f"{name}.weight")
    return weights.table(name, *shape)


def lm_head(config: ModelConfig, weights: WeightReader, embedding: Matrix, tied: bool) -> Linear:
    """The projection to logits. `tied` is the architecture's default.

    As in transformers, a stored head that differs from the embedding is used whatever the config
    says. Fine-tuning and quantizing both part the two, and leave the config as it was.
    """
    is_stored = weights.has_matrix("lm_head")
    if config.flag("tie_word_embeddings", tied):
        if not is_stored or weights.is_copy("lm_head", embedding):
            weights.ignore("lm_head.weight")
            return Linear(embedding)
    elif weights.is_bare and not is_stored:
        weights.has_lm_head = False
        return Linear(embedding)  # stands in, for a model that is kept from generating
    return Linear(weights.table("lm_head", embedding.outputs, embedding.inputs))


def convolution_taps(
    weights: WeightReader, name: str, width: int, taps: int
) -> NDArray[np.float32]:
    """[taps, width], from the weight of a depthwise Conv1d."""
    return np.ascontiguousarray(weights.vector(f"{name}.weight", width, 1, taps)[:, 0].T)


def runs_by_group(groups: int, **widths: int) -> dict[str, NDArray[np.intp]]:
    """The rows of each part of a matrix that holds, for one group after another, a run of each."""
    rows = np.arange(groups * sum(widths.values())).reshape(groups, -1)
    runs = np.split(rows, np.cumsum(list(widths.values()))[:-1], axis=1)
    return {name: run.ravel() for name, run in zip(widths, runs, strict=True)}


def then_norm(block: Block, norm: Norm) -> Block:
    return lambda ops, x: ops.norm(block(ops, x), norm)


class SelfAttention:
    """Grouped-query attention with rotary positions.

    A `gate` scales the result by a sigmoid. It is "in_queries" where q_proj gives each head's query
    and then a gate for each of its values, and "by_head" where a matrix gives one for each head.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightReader,
        name: str,
        layer: int,
        rotary: Rotary | None,
        *,
        attention: Attention | None = None,
        input_bias: bool = False,
        fused: bool = False,
        head_norm: Callable[[str, int], Norm] | None = None,
        input_width: int | None = None,  # if it is not the hidden size
        output_name: str = "o_proj",
        gate: Literal["in_queries", "by_head"] | None = None,
    ) -> None:
        hidden, shape = config.size("hidden_size"), kv_shape_from(config)
        heads = config.size("num_attention_heads")
        query_width = heads * shape.head_dim
        self.widths = query_width, shape.heads * shape.head_dim, shape.heads * shape.head_dim
        bias = config.flag("attention_bias", False)
        parts = {"qkv": sum(self.widths)} if fused else dict(zip("qkv", self.widths, strict=True))
        parts |= {"q": 2 * query_width} if gate == "in_queries" else {}
        outputs = {f"{name}.{part}_proj": width for part, width in parts.items()}
        self.inputs = weights.linears(outputs, input_width or hidden, bias or input_bias)
        if gate == "in_queries":
            rows = runs_by_group(heads, queries=shape.head_dim, gates=shape.head_dim)
            queries, gates = weights.split(self.inputs[0], rows)
            self.inputs = [queries, *self.inputs[1:], gates]
        elif gate == "by_head":
            part = "g_proj" if weights.has_matrix(f"{name}.g_proj") else "gate_proj"
            self.inputs.append(Linear(weights.table(f"{name}.{part}", heads, hidden)))
        output_bias = bias and not input_bias
        self.output = weights.linear(f"{name}.{output_name}", hidden, query_width, output_bias)
        self.head_norms = head_norm and [
            head_norm(f"{name}.{part}_norm", shape.head_dim) for part in "qk"
        ]
        self.rotary = rotary
        self.attention = attention or Attention(layer, scale=shape.head_dim**-0.5)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        parts = ops.linears(x, *self.inputs)
        queries, keys, values, *gates = parts if parts[1:] else ops.split(parts[0], *self.widths)
        if self.head_norms:
            queries, keys = map(ops.norm, (queries, keys), self.head_norms)
        queries, keys = self.with_positions(ops, queries, keys)
        x = ops.attend(queries, keys, values, self.attention)
        return ops.linear(ops.gate(gates[0], x, "sigmoid") if gates else x, self.output)

    def with_positions(self, ops: Ops, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        if self.rotary is None:
            return queries, keys
        return ops.rotate(queries, self.rotary), ops.rotate(keys, self.rotary)


class GatedMlp:
    """A gated MLP, such as SwiGLU: down(activation(gate(x)) * up(x))."""

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightReader,
        name: str,
        fused: bool = False,
        activation: Activation | None = None,  # if it is not the config's hidden_act
        inner: int | None = None,  # if it is not the config's intermediate_size
        parts: tuple[str, str, str] = MLP_PARTS,
    ) -> None:
        hidden, inner = config.size("hidden_size"), inner or config.size("intermediate_size")
        bias = config.flag("mlp_bias", False)
        gate, up, down = (f"{name}.{part}" for part in parts)
        outputs = {f"{name}.gate_up_proj": 2 * inner} if fused else {gate: inner, up: inner}
        self.inputs = weights.linears(outputs, hidden, bias)
        self.down = weights.linear(down, hidden, inner, bias)
        self.activation = activation or config.activation("hidden_act", "silu")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.narrow(ops, *ops.linears(x, *self.inputs))

    def narrow(self, ops: Ops, *parts: Tensor) -> Tensor:
        """The gating and the down projection, for callers that run `inputs` themselves."""
        width = self.down.matrix.inputs
        gates, inner = parts if len(parts) == 2 else ops.split(parts[0], width, width)
        return ops.linear(ops.gate(gates, inner, self.activation), self.down)


def expert_count(config: ModelConfig) -> int:
    config.ignore("num_local_experts")
    keys = (key for key in ("num_experts", "n_routed_experts") if key in config.values)
    return config.size(next(keys, "num_local_experts"))


def read_experts(
    weights: WeightReader,
    name: str,
    count: int,
    inner: int,
    hidden: int,
    parts: tuple[str, str, str] = MLP_PARTS,
) -> list[Expert]:
    """Gated experts, stored one by one or, as transformers 5 holds them, in two stacks."""
    if weights.has(f"{name}.gate_up_proj"):
        inputs = weights.tensor(f"{name}.gate_up_proj", count, 2 * inner, hidden)
        downs = weights.tensor(f"{name}.down_proj", count, hidden, inner)
        for index in range(count):
            both = inputs.at(index)
            tensors = both.rows(slice(inner)), both.rows(slice(inner, None)), downs.at(index)
            for part, tensor in zip(parts, tensors, strict=True):
                weights.provide(f"{name}.{index}.{part}.weight", tensor)
    gate, up, down = parts
    return [
        Expert(
            weights.matrix(f"{name}.{index}.{gate}", inner, hidden),
            weights.matrix(f"{name}.{index}.{up}", inner, hidden),
            weights.matrix(f"{name}.{index}.{down}", hidden, inner),
        )
        for index in range(count)
    ]


class RoutedMlp:
    """A mixture of experts. `parts` are the stored names of each one's gate, up and down, and
    `routing` holds further fields of `Experts`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightReader,
        name: str,
        parts: tuple[str, str, str],
        inner: int,
        renormalize: bool,
        **routing: Any,
    ) -> None:
        config.allow_only("mlp_bias", False)
        hidden, active = config.size("hidden_size"), config.size("num_experts_per_tok")
        count = expert_count(config)
        if active > count:
            raise ModelError(f"{config.name} uses {active} of only {count} experts; check it.")
        self.router = Linear(weights.table(f"{name}.gate", count, hidden))
        members = read_experts(weights, f"{name}.experts", count, inner, hidden, parts)
        activation = config.activation("hidden_act", "silu")
        self.experts = Experts(members, active, renormalize, activation, **routing)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.experts(x, ops.linear(x, self.router), self.experts)


@dataclass(frozen=True)
class PlainMlp:
    """An MLP without a gate: down(activation(up(x)))."""

    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.activate(ops.linear(x, self.up), self.activation), self.down)


@dataclass(frozen=True)
class PreNormLayer:
    """A decoder layer that normalizes before its attention and before its MLP."""

    attention_norm: Norm
    attention: Block
    mlp_norm: Norm
    mlp: Block

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, ops.norm(x, self.attention_norm)))
        return ops.add(x, self.mlp(ops, ops.norm(x, self.mlp_norm)))
