"""Mamba-2, the recurrent layer of Nemotron-H."""

import math
from dataclasses import replace

import numpy as np

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.ops import Convolution, Ops, Recurrence, Tensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.blocks import (
    LARGEST_HEAD,
    MOST_HEADS,
    MOST_TAPS,
    convolution_taps,
    runs_by_group,
)
from forerun.models.model import ModelConfig


class Mamba2:
    """In the words of `Recurrence`, Mamba's x, B and C are the values, keys and queries."""

    def __init__(self, config: ModelConfig, weights: WeightReader, name: str, layer: int) -> None:
        hidden, state = config.size("hidden_size"), _state_of(config, layer)
        inner, key_width = state.heads * state.value_dim, state.key_heads * state.key_dim
        self.widths = inner, key_width, key_width
        width, has_bias = sum(self.widths), config.flag("use_bias", False)
        whole = weights.linear(f"{name}.in_proj", inner + width + state.heads, hidden, has_bias)
        # The steps' errors would compound from token to token, and their rows are few.
        rows = runs_by_group(1, gates=inner, convolved=width, steps=state.heads)
        self.inputs = weights.split(whole, rows, sensitive=["steps"])

        length = config.size("conv_kernel", 4, high=MOST_TAPS)
        has_conv_bias = config.flag("use_conv_bias", True)
        self.convolution = Convolution(
            layer,
            convolution_taps(weights, f"{name}.conv1d", width, length),
            weights.vector(f"{name}.conv1d.bias", width) if has_conv_bias else None,
            config.activation("mamba_hidden_act", "silu"),
        )
        self.recurrence = Recurrence(
            state,
            rates=-np.exp(weights.vector(f"{name}.A_log", state.heads)),
            step_bias=weights.vector(f"{name}.dt_bias", state.heads),
            skip=weights.vector(f"{name}.D", state.heads),
            step_limits=_step_limits(config),
        )
        norm = weights.rms_norm(f"{name}.norm", inner, config.number("layer_norm_epsilon", 1e-5))
        self.norm = replace(norm, group=inner // state.key_heads)
        self.output = weights.linear(f"{name}.out_proj", hidden, inner, has_bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gates, x, steps = ops.linears(x, *self.inputs)
        values, keys, queries = ops.split(ops.convolve(x, self.convolution), *self.widths)
        x = ops.recur(queries, keys, values, steps, None, self.recurrence)
        return ops.linear(ops.norm(ops.gate(gates, x, "silu"), self.norm), self.output)


def _state_of(config: ModelConfig, layer: int) -> RecurrentState:
    heads = config.size("mamba_num_heads", 128, high=MOST_HEADS)
    groups = config.size("n_groups", 8)
    if heads % groups:
        raise ModelError(f"{config.name} has {heads} Mamba heads, no multiple of {groups} groups.")
    key_dim = config.size("ssm_state_size", 128, high=LARGEST_HEAD)
    value_dim = config.size("mamba_head_dim", 64, high=LARGEST_HEAD)
    return RecurrentState(layer, heads, groups, key_dim, value_dim, delta_rule=False)


def _step_limits(config: ModelConfig) -> tuple[float, float]:
    match config.raw("time_step_limit"):
        case None:
            return 0.0, math.inf
        case [int() | float() as low, {"__float__": "Infinity"}]:  # as transformers 5 writes it
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if low <= high:
            return float(low), float(high)
    raise ModelError(f"The time_step_limit of {config.name} must be two ascending numbers.")
