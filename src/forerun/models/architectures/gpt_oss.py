"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from forerun.backends.ops import (
    Attention,
    ClampedSwiglu,
    Expert,
    ExpertBiases,
    Experts,
    Linear,
)
from forerun.checkpoints.quantized.mxfp4 import Mxfp4, mxfp4_stack
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.models.architectures.llama import Llama
from forerun.models.blocks import MLP_PARTS, Block, SelfAttention
from forerun.models.model import ModelConfig

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Llama):
    """The gpt-oss architecture."""

    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
    }
    # OpenAI's own code reads the last two, which repeat other keys.
    idle_keys = ("sliding_window", "hidden_act", "experts_per_token", "initial_context_length")
    has_layer_types = True

    def __init__(self, config: ModelConfig, weights: WeightReader) -> None:
        if not config.values.get("rope_parameters") and not config.values.get("rope_scaling"):
            config = config.with_values(rope_parameters=_YARN)
        super().__init__(config, weights)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def read_attention(self, name: str, layer: int, **variant: Any) -> Block:
        sinks = self.weights.vector(f"{name}.sinks", self.config.size("num_attention_heads"))
        attention = Attention(layer, self.kv_shape.head_dim**-0.5, self.window(layer), sinks=sinks)
        return SelfAttention(
            self.config, self.weights, name, layer, self.rotary, attention=attention
        )

    def read_mlp(self, layer_name: str, layer: int) -> Block:
        config, weights, name = self.config, self.weights, f"{layer_name}.mlp"
        hidden, inner = self.hidden_size, config.size("intermediate_size")
        count = config.size("num_local_experts", 128)
        router_bias = weights.vector(f"{name}.router.bias", count)
        router = Linear(weights.table(f"{name}.router", count, hidden), router_bias)

        if not weights.has(f"{name}.experts.0.up_proj.weight"):
            gate, up, down = MLP_PARTS
            self.unstack(f"{name}.experts", "gate_up_proj", (gate, up), count, inner, hidden)
            self.unstack(f"{name}.experts", down, (down,), count, hidden, inner)
        shapes = dict(zip(MLP_PARTS, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True))
        members, biases = [], []
        for index in range(count):
            own = f"{name}.experts.{index}"
            members.append(Expert(*(weights.matrix(f"{own}.{p}", *shapes[p]) for p in shapes)))
            biases.append([weights.vector(f"{own}.{p}.bias", shapes[p][0]) for p in shapes])
        experts = Experts(
            members,
            config.size("num_experts_per_tok", 4, high=count),
            True,  # which equals a softmax over the chosen scores alone
            ClampedSwiglu(config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)),
            ExpertBiases(*map(np.stack, zip(*biases, strict=True))),
        )
        return lambda ops, x: ops.experts(x, ops.linear(x, router), experts)

    def unstack(
        self, name: str, stack: str, parts: tuple[str, ...], count: int, outputs: int, inputs: int
    ) -> None:
        """Gives each expert its own tensors, out of a stack in which the parts' rows alternate."""
        weights, stack, rows = self.weights, f"{name}.{stack}", outputs * len(parts)
        method = (self.config.raw("quantization_config") or {}).get("quant_method")
        is_packed = method == Mxfp4.method and not weights.has(stack)
        member = (mxfp4_stack if is_packed else _float_stack)(weights, stack, count, rows, inputs)
        biases = weights.tensor(f"{stack}_bias", count, rows)
        for index in range(count):
            for first, part in enumerate(parts):
                own = slice(first, None, len(parts))
                weights.provide(f"{name}.{index}.{part}.weight", member(index, own))
                weights.provide(f"{name}.{index}.{part}.bias", biases.at(index).rows(own))


def _float_stack(
    weights: WeightReader, name: str, count: int, outputs: int, inputs: int
) -> Callable[[int, slice], StoredTensor]:
    """As `mxfp4_stack`, for floats. These are stored transposed."""
    stored = weights.tensor(name, count, inputs, outputs)
    return lambda index, rows: stored.at(index).transposed().rows(rows)


MODEL_TYPES = {"gpt_oss": GptOss}
