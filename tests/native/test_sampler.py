"""Native sampling against transformers' logits processors and the exact distribution."""

import numpy as np
import pytest
import torch
import transformers
from scipy import special, stats

from forerun.backends.native.backend import NativeBackend
from forerun.backends.sampling import PLAIN_GREEDY, LogitEdits, SamplingFilters, SamplingMetadata

LOGITS = np.random.default_rng(0).normal(scale=2, size=1003).astype(np.float32)
FILTERS = [
    SamplingFilters(1.0),
    SamplingFilters(0.6, top_k=7),
    SamplingFilters(1.5, top_p=0.9),
    SamplingFilters(1.0, top_p=0.01),
    SamplingFilters(0.9, min_p=0.05),
    SamplingFilters(1.2, top_k=50, top_p=0.7, min_p=0.02),
]


def reference(filters):
    warpers = [transformers.TemperatureLogitsWarper(filters.temperature)]
    warpers += [transformers.MinPLogitsWarper(filters.min_p)] if filters.min_p else []
    warpers += [transformers.TopKLogitsWarper(filters.top_k)] if filters.top_k else []
    warpers += [transformers.TopPLogitsWarper(filters.top_p)] if filters.top_p < 1 else []
    scores = torch.tensor(LOGITS, dtype=torch.float64)[None]
    for warper in warpers:
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("filters", FILTERS)
def test_probabilities_match_transformers(isa, filters):
    ours = NativeBackend(1).probabilities(LOGITS, SamplingMetadata(None, filters))
    np.testing.assert_allclose(ours, reference(filters), rtol=1e-4)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize("filters", [FILTERS[0], FILTERS[2], FILTERS[5]])
def test_samples_follow_the_distribution(filters, varied):
    backend, expected = NativeBackend(1), reference(filters) * 20_000
    metadatas = (SamplingMetadata(None, filters)._replace(**{varied: n}) for n in range(20_000))
    counts = np.bincount(
        [backend.sample(LOGITS, metadata)[0][0] for metadata in metadatas], minlength=1003
    )
    assert not counts[expected == 0].any()
    common = expected >= 5
    observed, wanted = ([*x[common], x[~common].sum() + 1e-9] for x in (counts, expected))
    assert stats.chisquare(observed, wanted).pvalue > 0.001


@pytest.mark.parametrize("filters", [SamplingFilters(0.0), *FILTERS])
def test_asking_for_runners_up_does_not_change_the_sample(isa, filters):
    backend = NativeBackend(1)
    for seed in range(50):
        ranked = backend.sample(LOGITS, SamplingMetadata(None, filters, seed), 4)
        assert ranked[0][0] == backend.sample(LOGITS, SamplingMetadata(None, filters, seed))[0][0]
        assert sorted(ranked, key=lambda entry: -entry[1]) == ranked


def test_edits_follow_vllms_formulas():
    prompt, output = [3, 4, 4], [4, 5, 5, 5, 9]
    edits = LogitEdits(
        allowed=np.array([0xFFFFFFFE], np.uint32),
        banned=np.array([7, 5000], np.int32),
        bias_tokens=np.array([9, 11], np.int32),
        bias_values=np.array([2.5, -1], np.float32),
        history=np.array(prompt + output, np.int32),
        prompt_length=3,
        repetition_penalty=1.5,
        frequency_penalty=0.3,
        presence_penalty=0.7,
    )
    logits = LOGITS.astype(np.float64)
    logits[[0, 7, *range(32, 1003)]] = -np.inf
    logits[[9, 11]] += 2.5, -1
    seen = [3, 4, 5, 9]
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
    logits[[4, 5, 9]] -= 0.3 * np.array([1, 3, 1]) + 0.7
    ours = NativeBackend(1).probabilities(LOGITS, SamplingMetadata(edits, SamplingFilters(1.0)))
    np.testing.assert_allclose(ours, special.softmax(logits), rtol=1e-4)


def test_logprobs_and_ranks(isa):
    expected, order = special.log_softmax(LOGITS.astype(np.float64)), np.argsort(-LOGITS)
    logprob, rank, top = NativeBackend(1).logprobs(LOGITS, int(order[40]), 3)
    assert (logprob, rank) == (pytest.approx(expected[order[40]], abs=1e-5), 41)
    assert top == [(token, pytest.approx(expected[token], abs=1e-5)) for token in order[:3]]


def test_ties_go_to_the_lowest_id_and_nonsense_gives_no_token(isa):
    backend = NativeBackend(1)
    assert backend.sample(np.array([0, 2, 1, 2] * 9, np.float32), PLAIN_GREEDY)[0][0] == 1
    for value in (np.nan, -np.inf):
        for filters in (SamplingFilters(0.0), SamplingFilters(1.0, top_p=0.5)):
            assert (
                backend.sample(np.full(40, value, np.float32), SamplingMetadata(None, filters))
                == []
            )


@pytest.mark.parametrize(
    "logits", [LOGITS, LOGITS / 20, LOGITS * 4, LOGITS.round(), np.zeros(1003, np.float32)]
)
@pytest.mark.parametrize(("top_p", "min_p"), [(0.9, 0), (0.3, 0), (1e-4, 0), (1, 0.1), (1, 0)])
def test_the_scan_finds_the_winners_of_the_listed_tokens(isa, logits, top_p, min_p):
    """A top-k of every token changes nothing, but has the survivors listed and raced one by one."""
    backend, filters = NativeBackend(1), SamplingFilters(0.7, top_p=top_p, min_p=min_p)
    for seed in range(12):
        scanned, listed = (
            backend.sample(logits, SamplingMetadata(None, own, seed), 1 + seed % 3 * 2)
            for own in (filters, filters._replace(top_k=len(logits)))
        )
        assert scanned == listed


@pytest.mark.parametrize("scale", [0.3, 3])
def test_threads_share_a_large_vocabulary_and_change_no_bit(isa, scale):
    logits = np.random.default_rng(1).normal(scale=scale, size=40_001).astype(np.float32).round(1)
    alone, shared = NativeBackend(1), NativeBackend(3)
    filters = SamplingFilters(0.7, top_p=0.6)
    for seed in range(4):
        listed = SamplingMetadata(None, filters._replace(top_k=len(logits)), seed)
        scanned = listed._replace(filters=filters)
        assert shared.sample(logits, scanned, 3) == alone.sample(logits, listed, 3)
    assert shared.logprobs(logits, 7, 3) == alone.logprobs(logits, 7, 3)
    expected = special.log_softmax(logits.astype(np.float64))[7]
    assert shared.logprobs(logits, 7, 0)[0] == pytest.approx(expected, abs=1e-5)
