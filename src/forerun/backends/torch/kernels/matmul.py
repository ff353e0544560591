"""The one matrix product, for floats and every packed format.

An output is summed from its first input to its last, in segments that depend on the number of
inputs alone, so no tile shape changes a result. The weights are the left operand: tensor cores
want 64 of those, and as few as 8 of the other.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.torch.kernels.launch import (
    await_inputs,
    await_previous,
    capability_of,
    launch,
    release_next,
)
from forerun.backends.torch.kernels.unpacking import expand, times_factors
from forerun.backends.torch.packing import LONGEST_STEP
from forerun.backends.torch.weights import Weight

# While the short kernels before it run, memory would lie idle, so a product asks for this many
# bytes of its weights, a step of each line at a time.
_PREFETCH_BYTES = 8 << 20
_PREFETCH_STEP = tl.constexpr(512)
# A product with few rows and outputs has too few tiles to fill a GPU. Each of its segments then
# gets programs of its own.
_SEGMENTS = 4
_LEAST_SEGMENTED_INPUTS = 2048
_MOST_SPLIT_OUTPUTS = 8192
_ADD_BLOCK = 512
_WITH_WARP_GROUPS = range(90, 120)  # compute capabilities


class Tile(NamedTuple):
    """The block sizes and launch settings of a matrix product."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def tile_for(rows: int, weight: Weight, dtype: torch.dtype) -> Tile:
    """No 16-bit tile has under 64 outputs. On Hopper it would compile to another instruction, which
    may group the inputs another way."""
    step = weight.format.least_step if weight.format else 0
    if dtype == torch.float32:
        return Tile(16, 32, max(32, step), 4, 2)
    if weight.format is None:
        if rows <= 128:
            return Tile(16, 64, 128, 4, 4) if rows <= 16 else Tile(64, 64, 128, 4, 3)
        return Tile(128, 128, 64, 8, 3)
    stages = 2 if weight.format.values == "table" else 3  # its entries take shared memory too
    if rows <= 16:
        return Tile(16, 64, LONGEST_STEP, 4, stages + 1)
    if capability_of(weight.values.device) not in _WITH_WARP_GROUPS:
        # With more rows, several warps would expand each weight.
        if weight.format.values == "table":
            return Tile(32, 64, step, 2, stages)
        return Tile(32, 128, LONGEST_STEP if weight.format.sub_offsets else step, 4, 3)
    return Tile(64, 128, step, 8, 3) if rows <= 128 or step > 128 else Tile(128, 128, step, 8, 3)


def multiply(x: Tensor, weight: Weight, bias: Tensor | None, tile_rows: int = 0) -> Tensor:
    """x @ weight.T + bias in float32, for prepared inputs of the type to multiply in.

    `tile_rows`, unless it is 0, chooses the tile in place of x's own row count.
    """
    rows, outputs = len(x), len(weight.values)
    tile, segment = tile_for(tile_rows or rows, weight, x.dtype), _segment_of(weight.inputs)
    segments = triton.cdiv(weight.inputs, segment)
    is_small = rows <= 128 and outputs <= _MOST_SPLIT_OUTPUTS
    splits = segments if is_small else 1
    out = x.new_empty(splits, rows, outputs, dtype=torch.float32)
    line_bytes = min(weight.values[0].nbytes, _PREFETCH_BYTES // outputs) if rows <= 128 else 0
    launch(
        _multiply,
        (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), splits),
        *(x, x.stride(0), weight.values, weight.table, out, outputs),
        *(bias if splits == 1 else None, rows, line_bytes // splits // _PREFETCH_STEP.value),
        SEGMENT=segment,
        SEGMENTS=segments // splits,
        **_constants(weight, tile),
    )
    if splits == 1:
        return out[0]
    total, grid = torch.empty_like(out[0]), (rows, triton.cdiv(outputs, _ADD_BLOCK))
    launch(_add_segments, grid, out, bias, total, outputs, SEGMENTS=splits, BLOCK=_ADD_BLOCK)
    return total


def multiply_by_expert(
    x: Tensor, stacked: Weight, biases: Tensor | None, bounds: Tensor, tile_rows: int = 0
) -> Tensor:
    """A grouped matrix product, in one segment.

    Rows bounds[e] to bounds[e + 1] of x go to matrix e of the stack.
    """
    experts = len(bounds) - 1
    outputs = len(stacked.values) // experts
    out = x.new_empty(len(x), outputs, dtype=torch.float32)
    tile = tile_for(tile_rows or len(x) // experts, stacked, x.dtype)
    grid = experts, triton.cdiv(outputs, tile.outputs)
    operands = x, x.stride(0), stacked.values, stacked.table, out, outputs, biases, bounds
    launch(_multiply_by_expert, grid, *operands, **_constants(stacked, tile))
    return out


def _segment_of(inputs: int) -> int:
    """The inputs of a segment, which are whole steps of every tile."""
    count = _SEGMENTS if inputs >= _LEAST_SEGMENTED_INPUTS else 1
    steps: int = triton.cdiv(inputs, count * LONGEST_STEP)
    return steps * LONGEST_STEP


def _constants(weight: Weight, tile: Tile) -> dict[str, Any]:
    return {
        "FORMAT": weight.format,
        "WIDTH": weight.inputs,
        "STRIDE": weight.values.stride(0),
        "ROWS": tile.rows,
        "OUTPUTS": tile.outputs,
        "INPUTS": tile.inputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@triton.jit(do_not_specialize=["rows", "ahead"])
def _multiply(
    x, x_stride, values, table, out, outputs, bias, rows, ahead,
    SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Sums SEGMENTS segments of one tile."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    line = tl.minimum(output, outputs - 1).to(tl.int64)
    lines, first = values + line * STRIDE, tl.program_id(2)
    if EARLY:
        if FORMAT is None:
            _prefetch(lines + first * SEGMENT, ahead)
        else:
            _prefetch(
                lines + first * (SEGMENT * FORMAT.codes.bits // FORMAT.codes.per // 32), ahead
            )
    await_previous(EARLY)
    STEPS: tl.constexpr = SEGMENT // INPUTS
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    x_rows = x + tl.minimum(row, rows - 1) * x_stride
    for segment in range(SEGMENTS):
        start = (first + segment) * STEPS
        end = tl.minimum(start + STEPS, (WIDTH + INPUTS - 1) // INPUTS)
        total += _sums(x_rows, row < rows, lines, table, start, end, FORMAT, WIDTH, INPUTS)
    release_next(EARLY)
    if bias is not None:
        total += tl.load(bias + line)[:, None]
    inside = (output < outputs)[:, None] & (row < rows)[None, :]
    tl.store(out + (first * rows + row)[None, :] * outputs + output[:, None], total, inside)


@triton.jit
def _add_segments(
    parts, bias, out, outputs, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    """The additions that `_multiply` makes when one program has all the segments."""
    await_inputs(EARLY)
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = output < outputs, tl.zeros((BLOCK,), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(parts + (segment * tl.num_programs(0) + row) * outputs + output, inside)
    if bias is not None:
        total += tl.load(bias + output, inside)
    tl.store(out + row * outputs + output, total, inside)


@triton.jit
def _multiply_by_expert(
    x, x_stride, values, table, out, outputs, biases, bounds,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_previous(EARLY)
    STEPS: tl.constexpr = (WIDTH + INPUTS - 1) // INPUTS
    expert = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    line = expert * outputs + tl.minimum(output, outputs - 1).to(tl.int64)
    lines = values + line * STRIDE
    first, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    while first < end:
        row = first + tl.arange(0, ROWS)
        x_rows = x + tl.minimum(row, end - 1) * x_stride
        sums = _sums(x_rows, row < end, lines, table, 0, STEPS, FORMAT, WIDTH, INPUTS)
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
    x_rows, is_row, lines, table, start, end,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """One tile of the product, [lines, rows], over the steps from `start` to `end`."""
    WHOLE: tl.constexpr = WIDTH % INPUTS == 0
    sums = tl.zeros((lines.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(start, end):
        at = step * INPUTS + tl.arange(0, INPUTS)
        if WHOLE and x_rows.shape[0] > 64:  # the masks would cost more than the rows they save
            x = tl.load(x_rows[None, :] + at[:, None])
        elif WHOLE:
            x = tl.load(x_rows[None, :] + at[:, None], is_row[None, :], 0)
        else:
            x = tl.load(x_rows[None, :] + at[:, None], is_row[None, :] & (at < WIDTH)[:, None], 0)
        if FORMAT is not None:
            weights = expand(lines, table, step, FORMAT, INPUTS, WHOLE, x.dtype)
        elif WHOLE:
            weights = tl.load(lines[:, None] + at[None, :])
        else:
            weights = tl.load(lines[:, None] + at[None, :], (at < WIDTH)[None, :], 0)
        sums = tl.dot(weights, x, sums, input_precision="ieee")
    return times_factors(sums, lines, FORMAT)
