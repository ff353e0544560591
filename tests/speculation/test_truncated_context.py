"""A draft model that leaves out the middle of a long prompt."""

import numpy as np
import pytest
import torch

from forerun import SamplingParams
from forerun.core.sequence import Sequence
from forerun.speculation.planning.calibration import Calibration
from support.drafts import drafter_of, watch_logits
from support.runs import (
    answer,
    assert_all_accepted,
    drafted,
    essence,
    greedy,
    plain,
    random_prompt,
    use_free_rows,
)

PROMPT = random_prompt(420)
# While nothing has been measured, 128 tokens are read at each end, or up to a block more.
GAP = range(128, 288)


def self_drafting(tiny, **options):
    return use_free_rows(drafted(tiny, tiny, None, default_drafters=False, **options))


@pytest.mark.parametrize("block_size", [8, 32])
def test_it_computes_what_transformers_does_without_the_gap(backend, tiny, tiny_oracle, block_size):
    llm = self_drafting(tiny, block_size=block_size)
    seen = watch_logits(llm)
    completion = answer(llm, PROMPT, greedy())
    assert essence(completion) == essence(answer(plain(tiny), PROMPT, greedy()))
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0

    checked = list(seen)[:: len(seen) // 20]
    assert len({tokens for tokens, _ in checked}) > 1 and any(path for _, path in checked)
    for tokens, path in checked:
        ids = torch.tensor([[*tokens, *path]])
        kept = torch.tensor([[index for index in range(ids.shape[1]) if index not in GAP]])
        with torch.no_grad():
            expected = tiny_oracle(ids[:, kept[0]], torch.ones_like(kept), kept).logits[0, -1]
        np.testing.assert_allclose(seen[tokens, path], expected, atol=2e-3)


def test_a_fixed_chain_reads_everything_even_after_a_gap_in_the_same_prompt(tiny):
    llm = self_drafting(tiny)
    answer(llm, PROMPT, greedy())
    assert_all_accepted(answer(llm, PROMPT, greedy(num_speculative_tokens=3)))


def test_a_truncated_context_is_prefilled_once_for_requests_that_share_it(tiny):
    llm = self_drafting(tiny)
    runner, read = drafter_of(llm).runner, []
    forward = runner.forward

    def counting(spans):
        read.extend(len(span.tokens) for span in spans if not span.parents)
        return forward(spans)

    runner.forward = counting
    answer(llm, PROMPT, greedy(max_tokens=3))
    assert sum(read) == 421 - len(GAP)
    read.clear()
    answer(llm, PROMPT, greedy(max_tokens=3))
    assert 0 < sum(read) <= 16


def test_the_expected_length_follows_recent_answers_until_it_is_outlived():
    def sequence(generated, most=1000):
        return Sequence([0] * (10 + generated), 10, 10 + most, SamplingParams())

    calibration = Calibration()
    assert calibration.tokens_to_come(sequence(1)) == 128
    assert calibration.tokens_to_come(sequence(1, most=20)) == 19
    for _ in range(32):
        calibration.learn_length(sequence(4))
    assert calibration.tokens_to_come(sequence(1)) < 8
    assert calibration.tokens_to_come(sequence(5)) == 128
    for _ in range(32):
        calibration.learn_length(sequence(4, most=4))  # cut short, so it says little
    assert calibration.tokens_to_come(sequence(1)) > 100
