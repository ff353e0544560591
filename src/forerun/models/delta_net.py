"""Gated DeltaNet, the recurrent layer of Qwen3-Next and its successors."""

import numpy as np

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.ops import Activation, Convolution, Linear, Ops, Recurrence, Tensor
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


class GatedDeltaNet:
    """A linear-attention layer: projections, a short convolution and the gated delta rule.

    With `fused`, the checkpoint joins the input projections in two matrices, by key head.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightReader,
        name: str,
        layer: int,
        fused: bool = False,
        gate_activation: Activation = "silu",
    ) -> None:
        hidden, state = config.size("hidden_size"), _state_of(config, layer)
        key_width, value_width = state.key_heads * state.key_dim, state.heads * state.value_dim
        self.widths = key_width, key_width, value_width
        self.inputs = [
            *_read_wide_inputs(weights, name, state, hidden, fused),
            *_read_head_inputs(weights, name, state, hidden, fused),
        ]
        length = config.size("linear_conv_kernel_dim", 4, high=MOST_TAPS)
        taps = convolution_taps(weights, f"{name}.conv1d", sum(self.widths), length)
        self.convolution = Convolution(layer, taps, None, config.activation("hidden_act", "silu"))
        rates = -np.exp(weights.vector(f"{name}.A_log", state.heads))
        self.recurrence = Recurrence(state, rates, weights.vector(f"{name}.dt_bias", state.heads))
        epsilon = config.number("rms_norm_eps", 1e-6)
        self.norm = weights.rms_norm(f"{name}.norm", state.value_dim, epsilon)
        self.gate_activation = gate_activation
        self.output = weights.linear(f"{name}.out_proj", hidden, value_width)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x, gates, betas, steps = ops.linears(x, *self.inputs)
        queries, keys, values = ops.split(ops.convolve(x, self.convolution), *self.widths)
        x = ops.recur(queries, keys, values, steps, betas, self.recurrence)
        x = ops.gate(gates, ops.norm(x, self.norm), self.gate_activation)
        return ops.linear(x, self.output)


def _state_of(config: ModelConfig, layer: int) -> RecurrentState:
    heads = config.size("linear_num_value_heads", 32, high=MOST_HEADS)
    key_heads = config.size("linear_num_key_heads", 16)
    if heads % key_heads:
        raise ModelError(
            f"{config.name} has {heads} value heads, no multiple of {key_heads} key heads."
        )
    return RecurrentState(
        layer,
        heads,
        key_heads,
        config.size("linear_key_head_dim", 128, high=LARGEST_HEAD),
        config.size("linear_value_head_dim", 128, high=LARGEST_HEAD),
        delta_rule=True,
        tiled=config.flag("tiled_value_heads", False),  # set for GGUF files
    )


def _read_wide_inputs(
    weights: WeightReader, name: str, state: RecurrentState, hidden: int, fused: bool
) -> list[Linear]:
    """The projections to the queries, keys and values together, and to the output's gates."""
    value_width = state.heads * state.value_dim
    width = 2 * state.key_heads * state.key_dim + value_width
    if not fused or weights.has_matrix(f"{name}.in_proj_qkv"):  # GGUF's converter parts them
        outputs = {f"{name}.in_proj_qkv": width, f"{name}.in_proj_z": value_width}
        return weights.linears(outputs, hidden, bias=False)
    whole = weights.linear(f"{name}.in_proj_qkvz", width + value_width, hidden)
    run = value_width // state.key_heads
    rows = runs_by_group(state.key_heads, q=state.key_dim, k=state.key_dim, v=run, z=run)
    qkv = np.concatenate([rows[part] for part in "qkv"])
    return weights.split(whole, {"qkv": qkv, "z": rows["z"]})


def _read_head_inputs(
    weights: WeightReader, name: str, state: RecurrentState, hidden: int, fused: bool
) -> list[Linear]:
    """The projections to each head's beta and step. Their errors would compound from token to
    token, and they are small, so they are kept precise as routers are."""
    if not fused:
        parts = (f"{name}.in_proj_{part}" for part in "ba")
        return [Linear(weights.table(part, state.heads, hidden)) for part in parts]
    whole = Linear(weights.table(f"{name}.in_proj_ba", 2 * state.heads, hidden))
    run = state.heads // state.key_heads
    return weights.split(whole, runs_by_group(state.key_heads, b=run, a=run))
