"""Products with float, int8 and int4 weights.

One program sums an output from its first input to its last, so no tile shape changes a result.
The weights are the left operand: tensor cores want 64 of those, and as few as 8 of the other.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.torch.kernels.launch import await_previous, launch, release_next
from forerun.backends.torch.weights import Weight

# While the short kernels before it run, memory would lie idle, so a product asks for this many
# bytes of its weights, a step of each line at a time.
_PREFETCH_BYTES = 8 << 20
_PREFETCH_STEP = tl.constexpr(512)


class Tile(NamedTuple):
    """The block sizes and launch settings of a matrix product."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def tile_for(rows: int, outputs: int, weight: Weight, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(16, 32, 32, 4, 2)
    if rows <= 16:
        return Tile(16, 32, 256, 4, 4) if outputs <= 8192 else Tile(16, 64, 128, 4, 4)
    if rows <= 128:
        return Tile(64, 32, 128, 4, 4) if outputs <= 8192 else Tile(64, 64, 128, 4, 3)
    return Tile(128, 128, 64, 8, 3)


def multiply(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias in float32, for prepared inputs of the type to multiply in."""
    rows, outputs = len(x), len(weight.values)
    out = x.new_empty(rows, outputs, dtype=torch.float32)
    tile = tile_for(rows, outputs, weight, x.dtype)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)
    ahead = min(weight.values[0].nbytes, _PREFETCH_BYTES // outputs) // _PREFETCH_STEP.value
    operands = *_operands(x, weight, out), bias, rows, ahead if rows <= 128 else 0
    launch(_multiply, grid, *operands, **_constants(weight, tile))
    return out


def multiply_by_expert(x: Tensor, stacked: Weight, biases: Tensor | None, bounds: Tensor) -> Tensor:
    """A grouped matrix product.

    Rows bounds[e] to bounds[e + 1] of x go to matrix e of the stack.
    """
    experts = len(bounds) - 1
    outputs = len(stacked.values) // experts
    out = x.new_empty(len(x), outputs, dtype=torch.float32)
    tile = tile_for(len(x) // experts, outputs, stacked, x.dtype)
    grid = experts, triton.cdiv(outputs, tile.outputs)
    operands = _operands(x, stacked, out)
    launch(_multiply_by_expert, grid, *operands, biases, bounds, **_constants(stacked, tile))
    return out


def _operands(x: Tensor, weight: Weight, out: Tensor) -> tuple[Any, ...]:
    matrix = weight.values, weight.values.stride(0), weight.scales, weight.offsets
    return x, x.stride(0), *matrix, out, out.shape[1], weight.inputs


def _constants(weight: Weight, tile: Tile) -> dict[str, Any]:
    return {
        "BITS": weight.bits,
        "GROUP": weight.group,
        "RUN": math.gcd(weight.group, tile.inputs),  # inputs of a tile that surely share a scale
        "WHOLE": weight.inputs % tile.inputs == 0,
        "ROWS": tile.rows,
        "OUTPUTS": tile.outputs,
        "INPUTS": tile.inputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@triton.jit(do_not_specialize=["rows", "ahead"])
def _multiply(
    x, x_stride, values, stride, scales, offsets, out, outputs, inputs, bias, rows, ahead,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, WHOLE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    line = tl.minimum(output, outputs - 1).to(tl.int64)
    if EARLY:
        _prefetch(values + line * stride, ahead)
    await_previous(EARLY)
    sums = _sums(
        x + row * x_stride, row < rows, values, stride, scales, offsets, line, inputs,
        BITS, GROUP, RUN, WHOLE, ROWS, OUTPUTS, INPUTS,
    )  # fmt: skip
    release_next(EARLY)
    if bias is not None:
        sums += tl.load(bias + line)[:, None]
    inside = (output < outputs)[:, None] & (row < rows)[None, :]
    tl.store(out + row[None, :] * outputs + output[:, None], sums, inside)


@triton.jit
def _multiply_by_expert(
    x, x_stride, values, stride, scales, offsets, out, outputs, inputs, biases, bounds,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, WHOLE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous(EARLY)
    expert = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    line = expert * outputs + tl.minimum(output, outputs - 1).to(tl.int64)
    first, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    while first < end:
        row = first + tl.arange(0, ROWS)
        sums = _sums(
            x + row * x_stride, row < end, values, stride, scales, offsets, line, inputs,
            BITS, GROUP, RUN, WHOLE, ROWS, OUTPUTS, INPUTS,
        )  # fmt: skip
        if biases is not None:
            sums += tl.load(biases + line)[:, None]
        inside = (output < outputs)[:, None] & (row < end)[None, :]
        tl.store(out + row[None, :] * outputs + output[:, None], sums, inside)
        first += ROWS


@triton.jit
def _prefetch(lines, steps):
    sectors = lines.to(tl.int64)[:, None] + tl.arange(0, _PREFETCH_STEP // 64)[None, :] * 64
    for step in range(steps):
        at = sectors + step * _PREFETCH_STEP
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def _sums(
    x_rows, is_row, values, stride, scales, offsets, line, inputs,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, WHOLE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """One tile of the product, [OUTPUTS, ROWS]. `line` holds each output's row of the weights."""
    PACKED: tl.constexpr = 2 if BITS == 4 else 1
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(tl.cdiv(inputs, INPUTS)):
        at = step * INPUTS + tl.arange(0, INPUTS)
        cell = step * (INPUTS // PACKED) + tl.arange(0, INPUTS // PACKED)
        cells = values + line[:, None] * stride + cell[None, :]
        if WHOLE:
            x = tl.load(x_rows[None, :] + at[:, None], is_row[None, :], 0)
            weights = tl.load(cells)
        else:
            x = tl.load(x_rows[None, :] + at[:, None], is_row[None, :] & (at < inputs)[:, None], 0)
            weights = tl.load(cells, (cell < stride)[None, :], 0)
        if BITS:
            if BITS == 4:
                weights = tl.interleave(weights & 15, weights >> 4)
            # A code in the low bits of 2^23 is a float without a conversion, which is slow.
            weights = (weights.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            weights = (weights - (2**23 + 2 ** (BITS - 1))).reshape(OUTPUTS, INPUTS // RUN, RUN)
            groups = tl.cdiv(inputs, GROUP)
            group = (step * (INPUTS // RUN) + tl.arange(0, INPUTS // RUN)) // (GROUP // RUN)
            if not WHOLE:
                group = tl.minimum(group, groups - 1)
            header = line[:, None] * groups + group[None, :]
            weights *= tl.load(scales + header).to(tl.float32)[:, :, None]
            if offsets is not None:
                weights += tl.load(offsets + header)[:, :, None]
            weights = weights.reshape(OUTPUTS, INPUTS).to(x.dtype)
        sums = tl.dot(weights, x, sums, input_precision="ieee")
    return sums
