"""Operations in which each row stands alone. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.ops import Activation, Norm, Rotary
from forerun.backends.torch.kernels.launch import await_inputs, launch

_BLOCK = 512


def normalize(x: Tensor, norm: Norm, gain: Tensor, bias: Tensor | None, to: torch.dtype) -> Tensor:
    out, size = x.new_empty(x.shape, dtype=to), len(gain)
    block = triton.next_power_of_2(size)
    launch(
        _normalize,
        (len(x), x.shape[1] // size),
        *(x, x.stride(0), gain, bias, out, size, norm.epsilon),
        CENTRED=norm.centred,
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
    )
    return out


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, rotary: Rotary) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[1]
    launch(
        _rotate,
        (len(x), triton.cdiv(width, _BLOCK // 4)),
        *(x, x.stride(0), positions, frequencies, out, width, rotary.scale),
        DIM=rotary.head_dim,
        HALF=len(frequencies),
        BLOCK=_BLOCK // 4,
    )
    return out


def combine(a: Tensor, b: Tensor | None, how: Activation | None, to: torch.dtype) -> Tensor:
    """a + b or, with an activation, activation(a) * b."""
    out, width = a.new_empty(a.shape, dtype=to), a.shape[1]
    launch(
        _combine,
        (len(a), triton.cdiv(width, _BLOCK)),
        *(a, a.stride(0), b, 0 if b is None else b.stride(0), out, width),
        ACTIVATION=how,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def tanh(x):
    near_zero = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))  # where the quotient would cancel
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(tl.abs(x) < 0.1, near_zero, tl.where(x < 0, -size, size))


@triton.jit
def _normalize(
    x, stride, gain, bias, out, size, epsilon,
    CENTRED: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = tl.arange(0, BLOCK)
    inside = at < size
    values = tl.load(x + row * stride + run * size + at, inside, 0).to(tl.float32)
    gains = tl.load(gain + at, inside)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values) / size, 0)
    values = values * tl.rsqrt(tl.sum(values * values) / size + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + at, inside)
    tl.store(out + (row * tl.num_programs(1) + run) * size + at, values, inside)


@triton.jit
def _rotate(
    x, stride, positions, frequencies, out, width, scale,
    DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, is_first = at < width, at % DIM < HALF
    turns = inside & (at % DIM < 2 * HALF)
    own = tl.load(x + row * stride + at, inside).to(tl.float32)
    partner = tl.load(x + row * stride + tl.where(is_first, at + HALF, at - HALF), turns, 0)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + at % DIM % HALF)
    sine = tl.where(is_first, -scale, scale) * tl.sin(angle)
    turned = own * (tl.cos(angle) * scale) + partner.to(tl.float32) * sine
    tl.store(out + row * width + at, tl.where(turns, turned, own), inside)


@triton.jit
def _combine(
    a, a_stride, b, b_stride, out, width,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(a + row * a_stride + at, at < width, 0).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= 0.5 + 0.5 * tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "tanh":
        x = tanh(x)
    if b is not None:
        other = tl.load(b + row * b_stride + at, at < width, 0).to(tl.float32)
        x = x + other if ACTIVATION is None else x * other
    tl.store(out + row * width + at, x, at < width)
