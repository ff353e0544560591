"""Samples rows on their own device, with the noise of csrc/sampling/noise.h.

This is Gumbel-max: a token's score is logit - temperature * log(time), where its time is
exponential noise, and the best score is the sample.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.readout import RowLogprobs
from forerun.backends.sampling import LogitEdits, Ranking, SamplingFilters, SamplingMetadata
from forerun.backends.torch.transfer import device_index, upload

GOLDEN = 0x9E3779B97F4A7C15
# SplitMix64's shifts and factors (Steele, Lea and Flood, 2014).
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# Masses are summed as integers in this unit, so that the order of the sum cannot matter.
_MASS_UNIT = 2.0**-40


# From logits, each row's metadata (or none, for greedy) and a count, to the rows' leaders: pairs of
# a token and its score, best first, and last the log of the sum of exp(score) over all tokens. That
# total may be left out, as 0, when the count is 1. All are float32, and stay on the device.
GumbelMax = Callable[[Tensor, Sequence[SamplingMetadata], int], Tensor]


def gumbel_max(logits: Tensor, metadatas: Sequence[SamplingMetadata], count: int) -> Tensor:
    scores = logits.nan_to_num(-math.inf, math.inf, -math.inf)
    temperatures = [metadata.filters.temperature for metadata in metadatas]
    if any(temperatures):
        keys = upload(np.array([noise_key(metadata) for metadata in metadatas]), logits.device)
        heat = upload(np.array(temperatures, np.float32), logits.device)
        scores -= heat[:, None] * _times(keys, logits.shape[1]).log()
    if count == 1:
        best, tokens = scores.max(-1, keepdim=True)
        return torch.cat([tokens, best, torch.zeros_like(best)], 1)
    return leaders_of(scores, count, scores.logsumexp(-1))


def leaders_of(scores: Tensor, count: int, log_totals: Tensor) -> Tensor:
    """The leaders of scores that hold no NaN. Ties go to the lower id, which `topk` alone would
    leave to chance: so it ranks the score's bits joined with the id."""
    bits = (scores + 0).view(torch.int32)  # -0 becomes 0
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32
    keys -= torch.arange(scores.shape[1], device=scores.device)
    tokens = keys.topk(min(count, scores.shape[1])).indices
    pairs = torch.stack([tokens.float(), scores.gather(1, tokens)], -1)
    return torch.cat([pairs.flatten(1), log_totals[:, None]], 1)


def is_sample(best_score: float, temperature: float) -> bool:
    """Whether a row's first leader is a sample, rather than one of no candidates."""
    return best_score > -math.inf and not (temperature and best_score == math.inf)


def ranking(leaders: Sequence[float], temperature: float) -> Ranking:
    """One row's leaders with their shares: of weight / time among these tokens or, when greedy, of
    the whole softmax."""
    if not is_sample(leaders[1], temperature):
        return []
    ranked, log_total = _pairs(leaders[:-1]), leaders[-1]
    if not temperature:
        return [(token, math.exp(min(0.0, score - log_total))) for token, score in ranked]
    speeds = [math.exp((score - ranked[0][1]) / temperature) for _, score in ranked]
    total = sum(speeds)
    return [(token, speed / total) for (token, _), speed in zip(ranked, speeds, strict=True)]


def probabilities(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    row = candidates(logits[None], [metadata])[0]
    if metadata.filters.temperature:
        return ((row - row.max()) / metadata.filters.temperature).softmax(-1).nan_to_num(0)
    best, token = row.nan_to_num(-math.inf, math.inf, -math.inf).max(-1, keepdim=True)
    return torch.zeros_like(row).scatter_(0, token, (best > -math.inf).float())


def logits_and_ranks(logits: Tensor, tokens: Tensor) -> Tensor:
    """[rows, 2]: the logit of each row's token, and its rank from 1. Ties go to the lower id."""
    own = logits.gather(1, tokens[:, None])
    is_earlier = torch.arange(logits.shape[1], device=logits.device) < tokens[:, None]
    ahead = torch.where(is_earlier, logits >= own, logits > own)
    return torch.cat([own, ahead.sum(1, keepdim=True, dtype=torch.int32) + 1], 1)


def logprobs(row: Sequence[float], count: int) -> RowLogprobs:
    """A row's logprobs, from the leaders of its logits followed by its `logits_and_ranks`."""
    *pairs, total, logit, rank = row
    top = [(token, score - total) for token, score in _pairs(pairs[: 2 * count])]
    return logit - total, int(rank), top


def candidates(logits: Tensor, metadatas: Sequence[SamplingMetadata]) -> Tensor:
    """The logits after their edits, and -inf for each token that the filters rule out."""
    truncated: dict[SamplingFilters, list[int]] = {}
    for row, (_, filters, _, _) in enumerate(metadatas):
        if filters.temperature and (filters.top_k or filters.top_p < 1 or filters.min_p):
            truncated.setdefault(filters, []).append(row)
    edited = {row: metadata.edits for row, metadata in enumerate(metadatas) if metadata.edits}
    if truncated or edited:
        logits = logits.clone(memory_format=torch.contiguous_format)
    if edited:
        _mask(logits, {row: edits.allowed for row, edits in edited.items() if len(edits.allowed)})
        _ban_and_bias(logits, edited)
        _penalize(logits, {row: edits for row, edits in edited.items() if len(edits.history)})
    for filters, rows in truncated.items():
        index = device_index(rows, logits.device)
        logits[index] = _truncate(logits[index], filters)
    return logits


def noise_key(metadata: SamplingMetadata) -> int:
    """The key of the noise for a seed and a position, as a signed 64-bit number."""
    return _signed(_scramble(_scramble(metadata.seed) + metadata.position))


def _pairs(numbers: Sequence[float]) -> Ranking:
    """The tokens that are not banned, with their scores."""
    pairs = zip(map(int, numbers[::2]), numbers[1::2], strict=True)
    return [pair for pair in pairs if pair[1] > -math.inf]


# Each kind of edit is applied to all rows together, since a launch costs the host more than a row.


def _mask(logits: Tensor, allowed: dict[int, NDArray[np.uint32]]) -> None:
    if not allowed:
        return
    size, device = logits.shape[1], logits.device
    words = np.zeros((len(allowed), -(-size // 32)), np.uint32)
    for own, given in zip(words, allowed.values(), strict=True):
        own[: len(given)] = given[: len(own)]
    bits = upload(words.view(np.uint8), device)[..., None] >> torch.arange(8, device=device).byte()
    index = device_index(list(allowed), device)
    logits[index] = logits[index].masked_fill((bits & 1).flatten(1)[:, :size] == 0, -math.inf)


def _ban_and_bias(logits: Tensor, edited: dict[int, LogitEdits]) -> None:
    size, device, cells = logits.shape[1], logits.device, logits.view(-1)
    banned, _ = _cells({row: edits.banned for row, edits in edited.items()}, size)
    if len(banned):
        cells.index_fill_(0, upload(banned, device), -math.inf)
    biased, known = _cells({row: edits.bias_tokens for row, edits in edited.items()}, size)
    if len(biased):
        values = np.concatenate([edits.bias_values for edits in edited.values()])[known]
        cells.index_add_(0, upload(biased, device), upload(values, device))


def _penalize(logits: Tensor, edited: dict[int, LogitEdits]) -> None:
    if not edited:
        return
    size, device, cells = logits.shape[1], logits.device, logits.view(-1)
    seen = np.unique(_cells({row: edits.history for row, edits in edited.items()}, size)[0])
    answers = {row: edits.history[edits.prompt_length :] for row, edits in edited.items()}
    uses = np.bincount(seen.searchsorted(_cells(answers, size)[0]), minlength=len(seen))
    penalties = np.zeros((3, len(logits)))
    for row, edits in edited.items():
        penalties[:, row] = (
            edits.repetition_penalty,
            edits.frequency_penalty,
            edits.presence_penalty,
        )
    repetition, frequency, presence = penalties[:, seen // size]
    terms = np.stack([repetition, frequency * uses + presence * (uses > 0)]).astype(np.float32)
    index, (factors, costs) = upload(seen, device), upload(terms, device)
    own = cells[index]
    own = torch.where(own > 0, own / factors, own * factors).clamp(max=torch.finfo().max)
    cells[index] = own - costs


def _cells(
    tokens: dict[int, NDArray[np.int32]], size: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Where each row's tokens lie in the flat logits, and which of them are in the vocabulary."""
    ids = np.concatenate(list(tokens.values()))
    rows, known = np.repeat(list(tokens), list(map(len, tokens.values()))), ids < size
    return (rows * size + ids)[known], known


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
