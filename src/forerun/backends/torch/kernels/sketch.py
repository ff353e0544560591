"""An LM head that estimates logits from its sketch, and multiplies only the best tokens' rows."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.ops import Linear
from forerun.backends.sketch import (
    AXES,
    BLOCK,
    PANEL,
    HeadGraph,
    Sketch,
    exact_outputs,
    read_inputs,
)
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.weights import TorchWeights, to_tensor

# The host takes as long to launch the steps below as a GPU to read a smaller head whole.
LEAST_HEAD_BYTES = 600 << 20
_WORDS = 8  # of signs, that one program of the kernel takes from each input
_INPUTS_AT_ONCE = 8


class SketchedHeadOps(PlainOps):
    """`PlainOps` without a batch, with the operation that `HeadGraph.function` adds."""

    def __init__(self, weights: TorchWeights, layer: Linear) -> None:
        super().__init__(weights, Batch((), None, weights.device), None)
        head, device = layer.matrix, weights.device
        self._weight = weight = weights.matrices[head]
        sketch = Sketch.over(np.zeros(sum(Sketch.part_bytes(head)), np.uint8), head)
        sketch.fill(
            head, lambda rows: weight.look_up(torch.tensor(rows, device=device)).cpu().numpy()
        )
        self._signs = to_tensor(sketch.signs.view(np.int32), device)
        self._scales = to_tensor(sketch.scales[:-AXES], device)
        along = sketch.coordinates.reshape(-1, AXES, PANEL).swapaxes(1, 2).reshape(-1, AXES)
        self._along = to_tensor(along * sketch.scales[-AXES:], device)
        vectors = to_tensor(sketch.vectors.reshape(AXES + 2, -1), device)
        self._axes, self._mean, self._input_scales = vectors[:AXES], vectors[-2], vectors[-1]

    def sketched_linear(self, x: Tensor, layer: Linear) -> Tensor:
        head, x = layer.matrix, x.float()
        along = x @ self._axes.T
        rest = torch.addmm(x, along, self._axes, alpha=-1) * self._input_scales
        read = rest.abs().topk(read_inputs(head), sorted=False).indices.contiguous()
        out = torch.addmm((x @ self._mean)[:, None], along, self._along.T)
        arguments = out, self._signs, self._scales, read, rest.gather(1, read), head.inputs
        sizes = {"READ": read.shape[1], "WORDS": _WORDS, "INPUTS": _INPUTS_AT_ONCE, "BLOCK": BLOCK}
        launch(_add_signs, (out.shape[1] // 32 // _WORDS, len(x)), *arguments, **sizes)

        out, bias = out[:, : head.outputs], self.weights.optional(layer.bias)
        best = (out if bias is None else out + bias).topk(exact_outputs(head), sorted=False).indices
        rows = self._weight.look_up(best.flatten()).view(*best.shape, -1)
        out = out.scatter(1, best, (rows * x[:, None]).sum(-1))
        return out if bias is None else out + bias


class SketchedHeadProgram:
    """A `Program` that runs a head's function eagerly, on `SketchedHeadOps`."""

    def __init__(self, head: HeadGraph, weights: TorchWeights, width: int) -> None:
        self._function = head.function()
        self._ops = SketchedHeadOps(weights, head.layer)
        self((), torch.zeros(1, width, device=weights.device))  # compiles the kernel

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], *inputs: Tensor) -> list[Tensor]:
        return list(self._function(self._ops, *inputs))

    def take_profile(self) -> dict[str, float]:
        return {}


@triton.jit
def _add_signs(
    out,
    signs,
    scales,
    read,
    values,
    inputs,
    READ: tl.constexpr,
    WORDS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    """out[row, output] += scales[output] * sum(values[row, i] * sign(output, read[row, i]))"""
    await_inputs(EARLY)
    row, first = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * WORDS
    block, word = first // (BLOCK // 32), first % (BLOCK // 32) + tl.arange(0, WORDS)
    bit = tl.arange(0, 32)
    signs += block * inputs * (BLOCK // 32)
    sums = tl.zeros((INPUTS, 32, WORDS), tl.float32)
    for start in range(0, READ, INPUTS):
        at = row * READ + start + tl.arange(0, INPUTS)
        words = tl.load(signs + tl.load(read + at)[:, None] * (BLOCK // 32) + word[None, :])
        value = tl.load(values + at)[:, None, None]
        sums += tl.where((words[:, None, :] >> bit[None, :, None]) & 1 != 0, value, -value)
    output = block * BLOCK + bit[:, None] * (BLOCK // 32) + word[None, :]
    out += row * tl.num_programs(0) * (32 * WORDS) + output
    tl.store(out, tl.load(out) + tl.sum(sums, 0) * tl.load(scales + output))
