"""The arithmetic of `Convolution` and `Recurrence` in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.ops import Recurrence

UNIT_EPSILON = 1e-6
# The queries, keys, values, steps and betas of `Ops.recur`.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


class Update(NamedTuple):
    """What a row does to a recurrence's matrices. Packed in this order, it is a row of the log."""

    keys: Tensor  # [key heads, key_dim]
    values: Tensor  # [heads, value_dim]
    decays: Tensor  # [heads]
    strengths: Tensor  # [heads]: sigmoid(beta), or dt


def update_widths(state: RecurrentState) -> list[int]:
    return [state.key_heads * state.key_dim, state.heads * state.value_dim, *[state.heads] * 2]


def unpack(row: Tensor, state: RecurrentState) -> Update:
    keys, values, decays, strengths = row.split_with_sizes(update_widths(state))
    return Update(keys.view(state.key_heads, -1), values.view(state.heads, -1), decays, strengths)


def prepare(
    inputs: Inputs,
    rates: Tensor,
    step_bias: Tensor,
    recurrence: Recurrence,
) -> tuple[Tensor, Tensor]:
    """The queries [rows, key heads, key_dim] as `read` takes them, and the packed updates."""
    queries, keys, values, steps, betas = inputs
    state = recurrence.state
    queries, keys = (x.reshape(len(x), state.key_heads, state.key_dim) for x in (queries, keys))
    strengths = steps = functional.softplus(steps + step_bias).clamp(*recurrence.step_limits)
    if state.delta_rule:
        assert betas is not None
        queries, keys, strengths = (
            _unit(queries) * state.key_dim**-0.5,
            _unit(keys),
            betas.sigmoid(),
        )
    return queries, torch.cat([keys.flatten(1), values, (rates * steps).exp(), strengths], 1)


def advance(matrices: Tensor, update: Update, state: RecurrentState) -> Tensor:
    """The state matrices [heads, key_dim, value_dim] after one more row."""
    matrices = matrices * update.decays[:, None, None]
    values = update.values
    if state.delta_rule:
        values = values - read(matrices, update.keys, state)
    change = values * update.strengths[:, None]
    return matrices + _by_head(update.keys, state)[:, :, None] * change[:, None]


def read(matrices: Tensor, queries: Tensor, state: RecurrentState) -> Tensor:
    """M.T @ q for each head, as [heads, value_dim].

    A matrix product's rounding could vary with its operands' addresses.
    """
    return (matrices * _by_head(queries, state)[:, :, None]).sum(1)


def convolve(inputs: Tensor, parents: Tensor, weights: Tensor) -> Tensor:
    """The causal convolution along each row's ancestors.

    `inputs` holds the state's rows and then the new ones, and `parents` the index there of the
    parent of each. Returns the new rows' sums.
    """
    at = torch.arange(len(weights) - 1, len(inputs), device=inputs.device)
    sums = inputs[at] * weights[-1]
    for tap in reversed(range(len(weights) - 1)):
        at = parents[at]
        sums = sums + inputs[at] * weights[tap]
    return sums


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()


def _by_head(x: Tensor, state: RecurrentState) -> Tensor:
    ratio = state.heads // state.key_heads
    if ratio == 1:
        return x
    return x.repeat(ratio, 1) if state.tiled else x.repeat_interleave(ratio, 0)
