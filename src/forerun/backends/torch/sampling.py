"""Samples rows on their own device, with the noise of csrc/sampling/noise.h.

This is Gumbel-max: a token's score is logit - temperature * log(time), where its time is
exponential noise, and the best score is the sample.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.backends.sampling import LogitEdits, Ranking, SamplingFilters, SamplingMetadata
from forerun.backends.torch.transfer import upload

GOLDEN = 0x9E3779B97F4A7C15
# SplitMix64's shifts and factors (Steele, Lea and Flood, 2014).
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# Masses are summed as integers in this unit, so that the order of the sum cannot matter.
_MASS_UNIT = 2.0**-40


class Leaders(NamedTuple):
    """By row: the best tokens, their scores, and the log of the sum of exp(score) over all."""

    tokens: list[list[float]]
    scores: list[list[float]]
    log_totals: list[float]


GumbelMax = Callable[[Tensor, Sequence[SamplingMetadata], int], Leaders]


def sample(
    logits: Tensor, metadatas: Sequence[SamplingMetadata], count: int, gumbel_max: GumbelMax
) -> list[Ranking]:
    leaders = gumbel_max(candidates(logits, metadatas), metadatas, count)
    return list(map(_ranking, *leaders, (metadata.filters.temperature for metadata in metadatas)))


def gumbel_max(logits: Tensor, metadatas: Sequence[SamplingMetadata], count: int) -> Leaders:
    scores = logits.nan_to_num(-math.inf, math.inf, -math.inf)
    temperatures = [metadata.filters.temperature for metadata in metadatas]
    if any(temperatures):
        keys = upload(np.array([noise_key(metadata) for metadata in metadatas]), logits.device)
        heat = upload(np.array(temperatures, np.float32), logits.device)
        scores -= heat[:, None] * _times(keys, logits.shape[1]).log()
    if count == 1:  # the share goes unused
        best, tokens = scores.max(-1, keepdim=True)
        return Leaders(tokens.tolist(), best.tolist(), [0.0] * len(metadatas))
    best, tokens = scores.topk(min(count, scores.shape[1]))
    return Leaders(tokens.tolist(), best.tolist(), scores.logsumexp(-1).tolist())


def _ranking(
    tokens: Sequence[float], scores: Sequence[float], log_total: float, temperature: float
) -> Ranking:
    """One row's leaders with their shares: of weight / time among these tokens or, when greedy, of
    the whole softmax."""
    ranked = _best_first(tokens, scores)
    if not ranked or (temperature and ranked[0][1] == math.inf):
        return []
    if not temperature:
        return [(token, math.exp(min(0.0, score - log_total))) for token, score in ranked]
    speeds = [math.exp((score - ranked[0][1]) / temperature) for _, score in ranked]
    return [(token, speed / sum(speeds)) for (token, _), speed in zip(ranked, speeds, strict=True)]


def probabilities(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    row = candidates(logits[None], [metadata])[0]
    if metadata.filters.temperature:
        return ((row - row.max()) / metadata.filters.temperature).softmax(-1).nan_to_num(0)
    best, token = row.nan_to_num(-math.inf, math.inf, -math.inf).max(-1, keepdim=True)
    return torch.zeros_like(row).scatter_(0, token, (best > -math.inf).float())


def logprobs(logits: Tensor, token: int, count: int) -> tuple[float, int, Ranking]:
    if not 0 <= token < len(logits):
        raise ValueError("a token id lies outside the vocabulary")
    logits = logits.clone()  # a GPU's order of summation depends on the row's alignment
    own = logits[token]
    rank = (logits[:token] >= own).sum() + (logits[token:] > own).sum() + 1
    best, tokens = logits.topk(min(count, len(logits)))
    header = torch.stack([logits.logsumexp(-1), own, rank.float()])
    total, logit, place, *top = torch.cat([header, best, tokens.float()]).tolist()
    ranked = _best_first(top[len(best) :], top[: len(best)])
    return logit - total, int(place), [(other, score - total) for other, score in ranked]


def candidates(logits: Tensor, metadatas: Sequence[SamplingMetadata]) -> Tensor:
    """The logits after their edits, and -inf for each token that the filters rule out."""
    truncated: dict[SamplingFilters, list[int]] = {}
    for row, (_, filters, _, _) in enumerate(metadatas):
        if filters.temperature and (filters.top_k or filters.top_p < 1 or filters.min_p):
            truncated.setdefault(filters, []).append(row)
    if truncated or any(metadata.edits for metadata in metadatas):
        logits = logits.clone()
    for row, metadata in enumerate(metadatas):
        if metadata.edits:
            _edit(logits[row], metadata.edits)
    for filters, rows in truncated.items():
        index = upload(np.array(rows), logits.device)
        logits[index] = _truncate(logits[index], filters)
    return logits


def noise_key(metadata: SamplingMetadata) -> int:
    """The key of the noise for a seed and a position, as a signed 64-bit number."""
    return _signed(_scramble(_scramble(metadata.seed) + metadata.position))


def _best_first(tokens: Sequence[float], scores: Sequence[float]) -> Ranking:
    """The tokens that are not banned, by falling score. Ties go to the lower id."""
    pairs = zip(map(int, tokens), scores, strict=True)
    return sorted((pair for pair in pairs if pair[1] > -math.inf), key=lambda p: (-p[1], p[0]))


def _edit(logits: Tensor, edits: LogitEdits) -> None:
    size, device = len(logits), logits.device
    if len(edits.allowed):
        allowed = np.unpackbits(edits.allowed.view(np.uint8), count=size, bitorder="little")
        logits.masked_fill_(upload(allowed == 0, device), -math.inf)
    if len(banned := edits.banned[edits.banned < size]):
        logits.index_fill_(0, upload(banned.astype(np.int64), device), -math.inf)
    if (known := edits.bias_tokens < size).any():
        tokens, values = edits.bias_tokens[known], edits.bias_values[known]
        logits.index_add_(0, upload(tokens, device), upload(values, device))
    if len(seen := np.unique(edits.history[edits.history < size])):
        uses = np.bincount(edits.history[edits.prompt_length :], minlength=size)[seen]
        costs = edits.frequency_penalty * uses + edits.presence_penalty * (uses > 0)
        index, penalty = upload(seen, device), edits.repetition_penalty
        own = logits[index]
        own = torch.where(own > 0, own / penalty, own * penalty).clamp(max=torch.finfo().max)
        logits[index] = own - upload(costs.astype(np.float32), device)


def _truncate(logits: Tensor, filters: SamplingFilters) -> Tensor:
    """Applies min-p, then top-k, then top-p."""
    weights = ((logits - logits.amax(-1, keepdim=True)) / filters.temperature).exp()
    logits = logits.where(weights >= filters.min_p, -math.inf)
    if not filters.top_k and filters.top_p >= 1:
        return logits
    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    ranked, order = ranked[:, : filters.top_k or None], order[:, : filters.top_k or None]
    if filters.top_p < 1:
        masses = (weights.gather(1, order).where(ranked > -math.inf, 0) / _MASS_UNIT).long()
        sums = masses.cumsum(-1)
        wanted = (sums[:, -1:] * filters.top_p).long().clamp(min=1)
        ranked = ranked.where(sums - masses < wanted, -math.inf)
    return torch.full_like(logits, -math.inf).scatter_(1, order, ranked)


def _times(keys: Tensor, size: int) -> Tensor:
    """[rows, size] exponential times. int64 wraps as uint64 does, but its shifts bring signs."""
    x = keys[:, None] + torch.arange(1, size + 1, device=keys.device) * _signed(GOLDEN)
    for shift, factor in _ROUNDS:
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    uniform = (((x >> 32) & 0xFFFFFFFF).float() + 0.5) * 2.0**-32
    return -torch.log1p(-uniform.clamp_(max=1 - 2.0**-24))


def _scramble(x: int) -> int:
    x = (x + GOLDEN) % 2**64
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift)) * factor % 2**64
    return x


def _signed(x: int) -> int:
    return x - 2**64 if x >= 2**63 else x
