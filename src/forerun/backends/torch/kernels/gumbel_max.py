"""Gumbel-max sampling. One kernel ranks each part of a row, and a second merges the parts.

The parts are fixed, so a row's total, and with it its logprobs, never depend on the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.sampling import SamplingMetadata
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.sampling import leaders_of, noise_key
from forerun.backends.torch.transfer import upload

_BLOCK = 4096
_LEAST_LANES = 256  # for the parts; one compiled form serves all real vocabularies
_MOST_LEADERS = 64  # the kernels find them one by one


def gumbel_max(logits: Tensor, metadatas: Sequence[SamplingMetadata], count: int) -> Tensor:
    """Implements `GumbelMax`."""
    rows, size = logits.shape
    if count > _MOST_LEADERS and not metadatas:
        scores = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        return leaders_of(scores, count, gumbel_max(logits, (), 1)[:, -1])
    noise = None  # by row: the key, and the temperature's bits
    if any(metadata.filters.temperature for metadata in metadatas):
        heat = np.array([metadata.filters.temperature for metadata in metadatas]).view(np.int64)
        noise = upload(
            np.stack([np.array(list(map(noise_key, metadatas))), heat], 1), logits.device
        )
    parts = triton.cdiv(size, _BLOCK)
    out = logits.new_empty(rows, parts, 2 * count + 1)
    arguments = logits, logits.stride(0), size, noise, out, count
    launch(_gumbel_max, (rows, parts), *arguments, BLOCK=_BLOCK, num_warps=8)
    merged, lanes = out.new_empty(rows, 2 * count + 1), triton.next_power_of_2(parts)
    launch(_merge, (rows,), out, parts, merged, count, LANES=max(lanes, _LEAST_LANES))
    return merged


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

    out += (row * tl.num_programs(1) + part) * (2 * count + 1)
    tl.store(out + 2 * count, _log_total(scores))
    for place in range(count):
        best = tl.max(scores)
        winner = tl.min(tl.where(scores == best, token, size))
        tl.store(out + 2 * place, winner.to(tl.float32))
        tl.store(out + 2 * place + 1, best)
        scores = tl.where(token == winner, -float("inf"), scores)


@triton.jit(do_not_specialize=["parts", "count"])
def _merge(leaders, parts, out, count, LANES: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    heads = leaders + (row * parts + part) * (2 * count + 1)  # each part's best that is left
    out += row * (2 * count + 1)
    tl.store(out + 2 * count, _log_total(tl.load(heads + 2 * count, part < parts, -float("inf"))))
    for place in range(count):
        scores = tl.load(heads + 1, part < parts, -float("inf"))
        best = tl.max(scores)
        wins = part == tl.min(tl.where(scores == best, part, LANES))
        tl.store(out + 2 * place, tl.sum(tl.load(heads, wins, 0)))
        tl.store(out + 2 * place + 1, best)
        heads += 2 * wins.to(tl.int32)


@triton.jit
def _log_total(scores):
    peak = tl.maximum(tl.max(scores), -1e30)
    return peak + tl.log(tl.maximum(tl.sum(tl.exp(scores - peak)), 1))
