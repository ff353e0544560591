"""Chooses each row's experts. PyTorch's own sums would pick their order by the row count."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.ops import Experts
from forerun.backends.torch.kernels.launch import await_inputs, launch

# Below any real merit, and above the -inf that marks an expert as out of the running.
_LEAST = tl.constexpr(-1e38)


def route(
    scores: Tensor, experts: Experts, selection_bias: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `functional.route`. Even a row of padding that holds NaN gets experts that exist."""
    chosen = scores.new_empty(len(scores), experts.active, dtype=torch.int64)
    shares = scores.new_empty(chosen.shape, dtype=torch.float32)
    launch(
        _route,
        (len(scores),),
        *(scores, scores.stride(0), selection_bias, scales, chosen, shares, float(experts.epsilon)),
        EXPERTS=len(experts.members),
        LANES=triton.next_power_of_2(len(experts.members)),
        ACTIVE=experts.active,
        GROUPS=experts.groups,
        ACTIVE_GROUPS=experts.active_groups,
        SOFTMAX=experts.scoring == "softmax",
        RENORMALIZE=experts.renormalize,
        num_warps=1,
    )
    return chosen, shares


@triton.jit
def _route(
    all_scores, stride, selection_bias, scales, chosen, shares, epsilon,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, ACTIVE: tl.constexpr, GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    exists = expert < EXPERTS
    scores = tl.load(all_scores + row * stride + expert, exists, 0).to(tl.float32)
    if SOFTMAX:
        scores = tl.where(exists, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores))
        weights /= tl.sum(weights)
    else:
        weights = tl.sigmoid(scores)

    merits = weights if ACTIVE_GROUPS < GROUPS else scores
    if selection_bias is not None:
        merits = weights + tl.load(selection_bias + expert, exists, 0)
    merits = tl.where(exists, tl.where(merits > _LEAST, merits, _LEAST), -float("inf"))
    if ACTIVE_GROUPS < GROUPS:
        merits = _within_best_groups(merits, expert, EXPERTS // GROUPS, GROUPS, ACTIVE_GROUPS)
    ranks = tl.full((LANES,), -1, tl.int32)
    for rank in range(ACTIVE):
        is_best = expert == tl.argmax(merits, 0)
        ranks, merits = tl.where(is_best, rank, ranks), tl.where(is_best, -float("inf"), merits)

    is_chosen = ranks >= 0
    if RENORMALIZE:
        weights /= tl.sum(tl.where(is_chosen, weights, 0)) + epsilon
    if scales is not None:
        weights *= tl.load(scales + expert, exists, 0)
    tl.store(chosen + row * ACTIVE + ranks, expert, is_chosen)
    tl.store(shares + row * ACTIVE + ranks, weights, is_chosen)


@triton.jit
def _within_best_groups(
    merits, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, ACTIVE_GROUPS: tl.constexpr
):
    closed = tl.full(merits.shape, -float("inf"), tl.float32)
    totals, left = closed, closed
    for group in range(GROUPS):
        own = tl.where(expert // SIZE == group, merits, closed)
        total = tl.max(own)
        if SIZE > 1:
            total += tl.max(tl.where(expert == tl.argmax(own, 0), closed, own))
        totals = tl.where(expert // SIZE == group, total, totals)
    for _ in range(ACTIVE_GROUPS):
        is_best = expert // SIZE == tl.argmax(totals, 0) // SIZE
        left, totals = tl.where(is_best, merits, left), tl.where(is_best, closed, totals)
    return left
