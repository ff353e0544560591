"""The arithmetic of `Ops` in plain PyTorch. Nothing here holds state, and all is differentiable."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forerun.backends.ops import Activation, Attention, ClampedSwiglu, Experts, Indexer, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu_squared": lambda x: functional.relu(x).square(),
    "identity": lambda x: x,
}


def clamped_swiglu(gates: Tensor, x: Tensor, form: ClampedSwiglu) -> Tensor:
    gates = gates.clamp(max=form.limit)
    return gates * (gates * form.slope).sigmoid() * (x.clamp(-form.limit, form.limit) + 1)


def normalize(x: Tensor, norm: Norm, gain: Tensor, bias: Tensor | None) -> Tensor:
    if norm.group:
        runs: Tensor = x.unflatten(-1, (-1, norm.group))
        runs = runs - runs.mean(-1, keepdim=True) if norm.centred else runs
        runs = runs * (runs * runs).mean(-1, keepdim=True).add_(norm.epsilon).rsqrt()
        runs = runs.flatten(-2).unflatten(-1, (-1, len(gain))) * gain
        return (runs if bias is None else runs + bias).flatten(-2)
    runs = x.unflatten(-1, (-1, len(gain)))
    if norm.centred:
        return functional.layer_norm(runs, gain.shape, gain, bias, norm.epsilon).flatten(-2)
    runs = runs * (runs * runs).mean(-1, keepdim=True).add_(norm.epsilon).rsqrt() * gain
    return (runs if bias is None else runs + bias).flatten(-2)


def rotary_angles(positions: Tensor, frequencies: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The factors of each value and of its partner, both [rows, 1, 2 * frequencies]."""
    angles = positions[..., None, None].float() * frequencies
    cosines, sines = angles.cos() * scale, angles.sin() * scale
    return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)


def rotate(x: Tensor, angles: tuple[Tensor, Tensor], head_dim: int) -> Tensor:
    own, partners = angles
    width = own.shape[-1]
    heads = x.unflatten(-1, (-1, head_dim))
    turning = heads if width == head_dim else heads[..., :width]
    turned = torch.addcmul(turning * own, turning.roll(width // 2, -1), partners)
    if width < head_dim:
        turned = torch.cat([turned, heads[..., width:]], -1)
    return turned.flatten(-2)


def within_reach(positions: Tensor, key_positions: Tensor, attention: Attention) -> Tensor:
    """[rows, keys]: which keys the layer's window and first position leave to each row."""
    first = torch.full_like(positions, attention.first_position)
    if attention.window:
        first = torch.maximum(first, positions - attention.window + 1)
    return key_positions >= first[:, None]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    attention: Attention,
    sinks: Tensor | None,
) -> Tensor:
    """Queries are [rows, heads * dim], keys and values [keys, KV heads, dim], and `visible` is
    [rows, keys], or None for all. A row that sees no key gets zeros."""
    rows, (_, kv_heads, head_dim) = len(queries), keys.shape
    # The heads of a group become more rows, so that no key is copied for each of them.
    grouped = queries.reshape(rows, kv_heads, -1, head_dim).transpose(0, 1).flatten(1, 2)
    scores = (grouped * attention.scale) @ keys.permute(1, 2, 0)
    if attention.softcap:
        scores = (scores / attention.softcap).tanh() * attention.softcap
    scores = scores.unflatten(1, (rows, -1))  # [KV heads, rows, group, keys]
    if visible is not None:
        scores = scores.where(visible[:, None], torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(kv_heads, 1, -1, 1).expand(-1, rows, -1, -1)], -1)
    shares = scores.softmax(-1)[..., : len(keys)]
    shares = (shares if visible is None else shares * visible[:, None]).flatten(1, 2)
    mixed = shares @ values.transpose(0, 1)
    return mixed.view(kv_heads, rows, -1, head_dim).transpose(0, 1).flatten(1)


def chosen_keys(
    queries: Tensor, keys: Tensor, positions: Tensor, visible: Tensor, indexer: Indexer
) -> Tensor:
    """Narrows `visible`, [rows, keys], to what the indexer chooses. It takes the index queries,
    the index keys as [keys, dim], and each key's position from the first that is visible."""
    heads = queries.reshape(len(queries), -1, indexer.head_dim).unbind(1)
    scores = torch.stack([(head @ keys.T).relu() for head in heads]).sum(0)
    ends_a_group = visible & (positions % indexer.group == indexer.group - 1)
    groups = (positions // indexer.group).clamp(min=0).expand_as(visible)
    by_group = scores.new_full((len(scores), int(groups.max()) + 1), -1.0)  # -1 if unfinished
    by_group.scatter_reduce_(1, groups, scores.where(ends_a_group, -1.0), "amax")
    is_seen = (by_group < 0).scatter_(1, _best(by_group, indexer.groups), True)
    return visible & is_seen.gather(1, groups)


def route(
    scores: Tensor, experts: Experts, selection_bias: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, both [rows, active]. A tie goes to the earlier one."""
    weights = scores.softmax(-1) if experts.scoring == "softmax" else scores.sigmoid()
    merits = weights if selection_bias is None else weights + selection_bias
    if experts.active_groups < experts.groups:
        runs = merits.unflatten(-1, (experts.groups, -1))
        totals = runs.topk(min(2, runs.shape[-1])).values.sum(-1)
        is_open = torch.zeros_like(totals, dtype=torch.bool)
        is_open.scatter_(1, _best(totals, experts.active_groups), True)
        merits = runs.where(is_open[..., None], -torch.inf).flatten(1)
    elif selection_bias is None:
        merits = scores  # in the same order, but without the ties that rounding makes
    chosen = _best(merits, experts.active)
    shares = weights.gather(1, chosen)
    if experts.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + experts.epsilon)
    return chosen, shares if scales is None else shares * scales[chosen]


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count]
