"""Gumbel-max sampling in one kernel. Each program ranks a part of a row; the host merges them."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.sampling import SamplingMetadata
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.sampling import Leaders, noise_key
from forerun.backends.torch.transfer import upload

_BLOCK = 4096


def gumbel_max(logits: Tensor, metadatas: Sequence[SamplingMetadata], count: int) -> Leaders:
    rows, size = logits.shape
    noise = None  # by row: the key, and the temperature's bits
    if any(metadata.filters.temperature for metadata in metadatas):
        heat = np.array([metadata.filters.temperature for metadata in metadatas]).view(np.int64)
        noise = upload(
            np.stack([np.array(list(map(noise_key, metadatas))), heat], 1), logits.device
        )
    parts = triton.cdiv(size, _BLOCK)
    out = logits.new_empty(rows, 3, parts, count)
    arguments = logits, logits.stride(0), size, noise, out, count
    launch(_gumbel_max, (rows, parts), *arguments, BLOCK=_BLOCK, num_warps=8)

    table = out.cpu().numpy().reshape(rows, 3, -1)
    order = np.argsort(-table[:, 1], kind="stable")[:, :count]
    tokens, scores = (table[np.arange(rows)[:, None], field, order] for field in (0, 1))
    with np.errstate(invalid="ignore"):
        totals = np.logaddexp.reduce(table[:, 2, ::count], 1)
    return Leaders(tokens.tolist(), scores.tolist(), totals.tolist())


# One compiled form for each kind of sampling, so that none is compiled while requests wait.
@triton.jit(do_not_specialize=["logits", "stride", "size", "count"])
def _gumbel_max(logits, stride, size, noise, out, count, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = part * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * stride + token, token < size, -float("inf"))
    scores = tl.where(scores == scores, scores, -float("inf"))
    if noise is not None:
        x = tl.load(noise + 2 * row).to(tl.uint64) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        uniform = (((x ^ (x >> 31)) >> 32).to(tl.float64) + 0.5) * 2.0**-32
        time = -tl.log(1 - uniform).to(tl.float32)
        temperature = tl.load(noise + 2 * row + 1).to(tl.float64, bitcast=True)
        scores -= temperature.to(tl.float32) * tl.log(time)

    field = tl.num_programs(1) * count
    out += row * 3 * field + part * count
    peak = tl.maximum(tl.max(scores), -1e30)
    tl.store(out + 2 * field, peak + tl.log(tl.sum(tl.exp(scores - peak))))
    for place in range(count):
        best = tl.max(scores)
        winner = tl.min(tl.where(scores == best, token, size))
        tl.store(out + place, winner.to(tl.float32))
        tl.store(out + field + place, best)
        scores = tl.where(token == winner, -float("inf"), scores)
