import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from forerun import SamplingParams
from forerun.speculation.acceptance import Rejection
from support.models import CYCLE, oracle_logits
from support.runs import answer, drafted, essence, greedy, plain, use_free_rows

PROMPT = [40, 41, 42, 41, 40, 42, 40, 41]
ALLOWED = [40, 41, 42, 43, 44, 45]
SAMPLING = {"temperature": 2.5, "top_k": 4, "top_p": 0.9, "allowed_token_ids": ALLOWED}
SAMPLES = 3000


@pytest.fixture(scope="module")
def exact_distribution(tiny_oracle):
    """Of the second and third tokens together, from transformers."""

    def after(path):
        shares = special.softmax(oracle_logits(tiny_oracle, [*PROMPT, *path])[-1, ALLOWED] / 2.5)
        top = np.argsort(-shares)[:4]
        ranked = shares[top].astype(np.float64) / shares[top].sum()
        kept = np.cumsum(ranked) - ranked < 0.9
        return zip(np.take(ALLOWED, top[kept]), ranked[kept] / ranked[kept].sum(), strict=True)

    paths = {(): 1.0}
    for _ in range(3):
        paths = {(*path, t): p * share for path, p in paths.items() for t, share in after(path)}
    pairs = Counter()
    for path, probability in paths.items():
        pairs[path[1:]] += probability
    return pairs


def fit(llm, distribution):
    """The chi-squared test's p-value."""
    params = [greedy(**SAMPLING, max_tokens=4, seed=seed) for seed in range(SAMPLES)]
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * SAMPLES, params)
    counts = Counter(tuple(output.outputs[0].token_ids[1:3]) for output in outputs)
    totals = llm._engine.stats().speculation.totals
    assert totals.num_accepted_draft_tokens > SAMPLES / 10
    if set(counts) - set(distribution):
        return 0.0
    expected = [SAMPLES * probability for probability in distribution.values()]
    return stats.chisquare(
        [counts[pair] for pair in distribution], expected, sum_check=False
    ).pvalue


@pytest.mark.parametrize(
    ("method", "drafter"),
    list(itertools.product(["exact", "rejection_sampler"], ["bad", "[ngram]"])),
)
def test_lossless_rules_keep_the_distribution(tiny, bad, exact_distribution, method, drafter):
    drafter = bad if drafter == "bad" else drafter
    llm = drafted(tiny, drafter, 2, spec_decoding_acceptance_method=method)
    assert fit(llm, exact_distribution) > 0.001


def test_the_same_test_catches_a_rule_that_forgets_the_drafters_odds(tiny, bad, exact_distribution):
    class Broken(Rejection):
        def verify(self, tree, samples):
            for node in tree.rows[1:]:
                node.drawn_from = np.full_like(node.drawn_from, 1 / len(ALLOWED))
            return super().verify(tree, samples)

    llm = drafted(tiny, bad, 2, spec_decoding_acceptance_method="rejection_sampler")
    llm._engine.speculator.rule = Broken(llm._engine.runner.backend)
    assert fit(llm, exact_distribution) < 1e-6


def test_rejection_sampling_leaves_planned_trees_and_greedy_answers_exact(tiny, near):
    options = {"spec_decoding_acceptance_method": "rejection_sampler"}
    for length, temperature in [(None, 1), (3, 0)]:
        params = greedy(temperature=temperature, seed=1)
        completion = answer(use_free_rows(drafted(tiny, near, length, **options)), CYCLE, params)
        assert essence(completion) == essence(answer(plain(tiny), CYCLE, params))
        assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


def typical(tiny, drafter, length=3, **options):
    method = "typical_acceptance_sampler"
    return drafted(tiny, drafter, length, spec_decoding_acceptance_method=method, **options)


def test_typical_acceptance_is_exact_at_temperature_zero(tiny, near):
    completion = answer(typical(tiny, near), CYCLE, greedy())
    assert completion == answer(drafted(tiny, near, 3), CYCLE, greedy())
    assert completion.token_ids == answer(plain(tiny), CYCLE, greedy()).token_ids
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


def test_typical_acceptance_takes_more_above_temperature_zero(tiny, near):
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=300, ignore_eos=True)
    prompt = {"prompt_token_ids": PROMPT}
    exact = answer(drafted(tiny, near, 3), prompt, params).spec_decode_metrics
    lossy = answer(typical(tiny, near), prompt, params).spec_decode_metrics
    assert lossy.draft_acceptance_rate > exact.draft_acceptance_rate > 0.1

    # No draft can pass this bar, which leaves those that the target sampled itself.
    strict = typical(
        tiny,
        near,
        typical_acceptance_sampler_posterior_threshold=1,
        typical_acceptance_sampler_posterior_alpha=1e9,
    )
    assert answer(strict, prompt, params).spec_decode_metrics == exact
    on_trees = answer(use_free_rows(typical(tiny, near, None)), prompt, params).spec_decode_metrics
    assert on_trees.mean_acceptance_length > lossy.mean_acceptance_length
