"""The causal convolution over chains and trees."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.ops import Activation
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.kernels.layout import Layout
from forerun.backends.torch.kernels.rowwise import activated
from forerun.backends.torch.kernels.walks import SAVE, read_lineage, read_move, read_walk
from forerun.backends.torch.states import LayerStates

_BLOCK = 512


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    activation: Activation,
    held: LayerStates,
    layout: Layout,
) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[1]
    launch(
        _convolve,
        (len(x), triton.cdiv(width, _BLOCK)),
        *(x, x.stride(0), weights, bias, out, held.slots, held.log),
        *(layout.lineages, layout.counts, layout.walks, layout.tables),
        ACTIVATION=activation,
        BACK=len(weights) - 1,
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _convolve(
    x, stride, weights, bias, out, slots, log, lineages, counts, walks, moves,
    ACTIVATION: tl.constexpr, BACK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Convolves one block of one row's columns.

    The programs of row i also make the saves of span i. No save goes to a slot that is read.
    """
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = at < WIDTH
    ancestor, source, log_row = read_lineage(lineages, row)
    own = tl.load(x + row * stride + at, inside, 0).to(tl.float32)
    if log_row >= 0:
        tl.store(log + log_row * WIDTH + at, own, inside)
    sums = own * tl.load(weights + BACK * WIDTH + at, inside, 0)
    for back in tl.static_range(BACK):
        earlier = _input(x + at, stride, slots + at, source, ancestor, inside, BACK, WIDTH)
        sums += earlier * tl.load(weights + (BACK - 1 - back) * WIDTH + at, inside, 0)
        parent, _, _ = read_lineage(lineages, tl.maximum(ancestor, 0))
        ancestor = tl.where(ancestor >= 0, parent, ancestor - 1)
    if bias is not None:
        sums += tl.load(bias + at, inside, 0)
    tl.store(out + row * WIDTH + at, activated(sums, ACTIVATION), inside)

    if row < tl.load(counts + 1):
        first_row, origin, moves_at, move_count = read_walk(walks, row)
        for move in range(move_count):
            action, slot, end = read_move(moves + moves_at, move)
            if action == SAVE:
                for place in tl.static_range(BACK):
                    kept = end - BACK + place
                    kept = tl.where(kept >= first_row, kept, kept - first_row)
                    values = _input(x + at, stride, slots + at, origin, kept, inside, BACK, WIDTH)
                    tl.store(slots + (slot * BACK + place) * WIDTH + at, values, inside)


@triton.jit
def _input(x, stride, slots, source, row, inside, BACK: tl.constexpr, WIDTH: tl.constexpr):
    """A row of the batch or, if negative, one counted back from the end of the source's state."""
    values = tl.zeros(inside.shape, tl.float32)
    if row >= 0:
        values = tl.load(x + row * stride, inside, 0).to(tl.float32)
    elif source >= 0:
        values = tl.load(slots + ((source + 1) * BACK + row) * WIDTH, inside, 0)
    return values
