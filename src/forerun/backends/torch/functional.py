"""The arithmetic of `Ops` in plain PyTorch. Nothing here holds state, and all is differentiable."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forerun.backends.ops import Activation, Attention, Experts, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


def normalize(x: Tensor, norm: Norm, gain: Tensor, bias: Tensor | None) -> Tensor:
    runs: Tensor = x.unflatten(-1, (-1, len(gain)))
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
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, attention: Attention
) -> Tensor:
    """Queries are [rows, heads * dim], keys and values [keys, KV heads, dim], and `visible` is
    [rows, keys], or None for all. A row that sees no key gets zeros."""
    rows, (_, kv_heads, head_dim) = len(queries), keys.shape
    # The heads of a group become more rows, so that no key is copied for each of them.
    grouped = queries.reshape(rows, kv_heads, -1, head_dim).transpose(0, 1).flatten(1, 2)
    scores = (grouped * attention.scale) @ keys.permute(1, 2, 0)
    if attention.softcap:
        scores = (scores / attention.softcap).tanh() * attention.softcap
    if visible is None:
        shares = scores.softmax(-1)
    else:
        visible = visible[:, None]
        least = torch.finfo(scores.dtype).min
        scores = scores.unflatten(1, (rows, -1)).where(visible, least)
        shares = (scores.softmax(-1) * visible).flatten(1, 2)
    mixed = shares @ values.transpose(0, 1)
    return mixed.view(kv_heads, rows, -1, head_dim).transpose(0, 1).flatten(1)


def route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, both [rows, active]."""
    best, chosen = scores.topk(experts.active, -1)
    return chosen, best.softmax(-1) if experts.renormalize else scores.softmax(-1).gather(1, chosen)
