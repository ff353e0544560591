"""Sampling on the torch backend against the native one, whose noise it shares."""

import numpy as np
import pytest
import torch

from forerun.backends.native.backend import NativeBackend
from forerun.backends.readout import Wanted, read_out
from forerun.backends.sampling import PLAIN_GREEDY, LogitEdits, SamplingFilters, SamplingMetadata
from forerun.backends.torch.backend import TorchBackend

pytestmark = pytest.mark.gpu

LOGITS = np.random.default_rng(0).normal(scale=2, size=(6, 5003)).astype(np.float32)
FILTERS = [
    SamplingFilters(0.0),
    SamplingFilters(1.0),
    SamplingFilters(0.6, top_k=7),
    SamplingFilters(1.5, top_p=0.9),
    SamplingFilters(0.9, min_p=0.05),
    SamplingFilters(1.2, top_k=50, top_p=0.7, min_p=0.02),
]
EDITS = LogitEdits(
    allowed=np.array([0xFFFFFFFE, 0x0F0F0F0F], np.uint32),
    banned=np.array([7, 9000], np.int32),
    bias_tokens=np.array([9, 11, 9000], np.int32),
    bias_values=np.array([2.5, -1, 1], np.float32),
    history=np.array([3, 4, 4, 4, 5, 5, 5, 9, 9000], np.int32),
    prompt_length=3,
    repetition_penalty=1.5,
    frequency_penalty=0.3,
    presence_penalty=0.7,
)
NATIVE = NativeBackend(1)


@pytest.fixture(params=["plain", "kernel"])
def ours(request):
    if request.param == "plain":
        return TorchBackend("cpu")
    request.getfixturevalue("kernels")
    return TorchBackend()


def near(ranking):
    return [(token, pytest.approx(score, rel=1e-3, abs=1e-6)) for token, score in ranking]


@pytest.mark.parametrize("edits", [None, EDITS], ids=["unedited", "edited"])
def test_a_mixed_batch_gets_the_native_tokens_and_shares(ours, edits):
    logits = torch.tensor(LOGITS, device=ours.device)
    for seed in (0, 1, 2**63, 2**64 - 1):
        metadatas = [
            SamplingMetadata(edits, filters, seed, row * 1000)
            for row, filters in enumerate(FILTERS)
        ]
        winners, rankings = (ours.sample_rows(logits, metadatas.__getitem__, n) for n in (1, 4))
        for row, metadata in enumerate(metadatas):
            expected = NATIVE.sample(LOGITS[row], metadata, 4)
            assert rankings(row) == near(expected)
            assert winners(row)[0][0] == expected[0][0]


def test_a_readout_equals_the_native_one_and_keeps_its_bits_in_any_batch(ours):
    logits = torch.tensor(LOGITS, device=ours.device)
    penalties = EDITS._replace(allowed=EDITS.allowed[:0], repetition_penalty=0.2, prompt_length=1)
    edits = [None, EDITS, penalties] * 2
    metadatas = list(map(SamplingMetadata, edits, FILTERS, range(6)))
    readout = read_out(ours, logits, metadatas.__getitem__, Wanted(5, logprobs=True))
    native = read_out(NATIVE, LOGITS, metadatas.__getitem__, Wanted())
    for row in range(len(LOGITS)):
        token = native.sample(row)
        assert readout.sample(row) == token
        assert readout.best(row, 4) == near(native.best(row, 4))
        logprob, rank, top = native.logprobs(row, token, 3)
        assert readout.logprobs(row, token, 3) == (pytest.approx(logprob, 1e-5), rank, near(top))
    if "Triton" in ours.description:
        assert readout.logprobs(5, token, 3) == ours.logprobs(logits[5].clone(), token, 3)


@pytest.mark.parametrize("edits", [None, EDITS], ids=["unedited", "edited"])
@pytest.mark.parametrize("filters", FILTERS)
def test_probabilities(filters, edits):
    backend, metadata = TorchBackend(), SamplingMetadata(edits, filters)
    result = backend.probabilities(torch.tensor(LOGITS[0], device=backend.device), metadata)
    np.testing.assert_allclose(result, NATIVE.probabilities(LOGITS[0], metadata), rtol=1e-4)


@pytest.mark.parametrize("count", [0, 3, 100])
def test_logprobs_and_ranks(ours, count):
    backend = ours
    logprob, rank, top = NATIVE.logprobs(LOGITS[0], 40, count)
    result = backend.logprobs(torch.tensor(LOGITS[0], device=backend.device), 40, count)
    assert result == (pytest.approx(logprob, abs=1e-5), rank, near(top))


def test_ties_go_to_the_lowest_id_and_nonsense_gives_no_token(ours):
    tied = torch.tensor([0.0, 2, 1, 2] * 2000, device=ours.device)
    assert ours.sample(tied, PLAIN_GREEDY)[0][0] == 1
    for count in (3, 100):
        _, rank, top = ours.logprobs(tied, 7, count)
        assert rank == 4 and [token for token, _ in top] == list(range(1, 2 * count, 2))
    for value in (np.nan, -np.inf):
        for filters in (
            SamplingFilters(0.0),
            SamplingFilters(1.0),
            SamplingFilters(1.0, top_p=0.5),
        ):
            row = torch.full([40], value, device=ours.device)
            assert ours.sample(row, SamplingMetadata(None, filters), 4) == []
