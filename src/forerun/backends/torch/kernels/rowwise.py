"""Operations in which each row stands alone. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.ops import Activation, ClampedSwiglu, Norm, Rotary
from forerun.backends.torch.kernels.launch import await_inputs, launch

_BLOCK = 512


def normalize(x: Tensor, norm: Norm, gain: Tensor, bias: Tensor | None, to: torch.dtype) -> Tensor:
    out, size = x.new_empty(x.shape, dtype=to), norm.group or len(gain)
    block = triton.next_power_of_2(size)
    launch(
        _normalize,
        (len(x), x.shape[1] // size),
        *(x, x.stride(0), gain, bias, out, size, len(gain), norm.epsilon),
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
    """a + b or, with an activation, activation(a) * b. Each of a may serve a run of b."""
    width = (a if b is None else b).shape[1]
    out = a.new_empty(len(a), width, dtype=to)
    launch(
        _combine,
        (len(a), triton.cdiv(width, _BLOCK)),
        *(a, a.stride(0), b, 0 if b is None else b.stride(0), out, width),
        ACTIVATION=how,
        RUN=width // a.shape[1],
        BLOCK=_BLOCK,
    )
    return out


def dots(a: Tensor, b: Tensor, runs: int) -> Tensor:
    out, size = a.new_empty(len(a), runs, dtype=torch.float32), a.shape[1] // runs
    operands = a, a.stride(0), b, b.stride(0), out, size
    launch(_dots, (len(a), runs), *operands, BLOCK=triton.next_power_of_2(size))
    return out


def clamped_swiglu(gates: Tensor, x: Tensor, form: ClampedSwiglu, to: torch.dtype) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=to), x.shape[1]
    launch(
        _clamped_swiglu,
        (len(x), triton.cdiv(width, _BLOCK)),
        *(gates, gates.stride(0), x, x.stride(0), out, width, *map(float, form)),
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
    x, stride, gain, bias, out, size, period, epsilon,
    CENTRED: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = tl.arange(0, BLOCK)
    inside = at < size
    values = tl.load(x + row * stride + run * size + at, inside, 0).to(tl.float32)
    own = run * size % period + at
    gains = tl.load(gain + own, inside)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values) / size, 0)
    values = values * tl.rsqrt(tl.sum(values * values) / size + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + own, inside)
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
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0)
    elif ACTIVATION == "relu_squared":
        x *= tl.maximum(x, 0)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= 0.5 + 0.5 * tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "tanh":
        x = tanh(x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def _combine(
    a, a_stride, b, b_stride, out, width,
    ACTIVATION: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = activated(tl.load(a + row * a_stride + at // RUN, at < width, 0).to(tl.float32), ACTIVATION)
    if b is not None:
        other = tl.load(b + row * b_stride + at, at < width, 0).to(tl.float32)
        x = x + other if ACTIVATION is None else x * other
    tl.store(out + row * width + at, x, at < width)


@triton.jit
def _dots(a, a_stride, b, b_stride, out, size, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at, inside = run * size + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < size
    left = tl.load(a + row * a_stride + at, inside, 0).to(tl.float32)
    right = tl.load(b + row * b_stride + at, inside, 0).to(tl.float32)
    tl.store(out + row * tl.num_programs(1) + run, tl.sum(left * right))


@triton.jit
def _clamped_swiglu(
    gates, gate_stride, x, stride, out, width, limit, slope,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.minimum(tl.load(gates + row * gate_stride + at, at < width, 0).to(tl.float32), limit)
    up = tl.clamp(tl.load(x + row * stride + at, at < width, 0).to(tl.float32), -limit, limit)
    tl.store(out + row * width + at, gate * tl.sigmoid(gate * slope) * (up + 1), at < width)
