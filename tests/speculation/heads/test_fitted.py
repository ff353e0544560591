"""Heads that were trained on the target, so that drafts are really accepted."""

import shutil

import numpy as np
import pytest
import torch

from forerun import LLM
from forerun.core.cost_model import BatchShape
from support.drafts import drafter_of, engine_of, first_rate, watch_logits
from support.heads import HEADS, Eagle, Eagle3, Medusa, Mlp
from support.hybrid import as_hybrid, register_hybrid
from support.runs import answer, drafted, essence, greedy, plain

UNQUANTIZED = {"speculative_model_quantization": "none"}
LAYOUTS = {
    Medusa: ["original", "tgi-v1", "tgi-v2", "vllm", "vllm-shared", "cut-out"],
    Eagle: ["original", "vllm"],
    Eagle3: ["original", "speculators"],
    Mlp: ["speculator.", ""],
}
each_kind = pytest.mark.parametrize("kind", LAYOUTS)
each_eagle = pytest.mark.parametrize("kind", [Eagle, Eagle3])
# A guess at random among the language's 60 tokens is right 2% of the time.
WELL_ABOVE_CHANCE = 0.4


@pytest.fixture
def off(language):
    return plain(language.path)


@pytest.fixture
def with_heads(language, fitted, tmp_path):
    def load(kind, length=HEADS, **options):
        return drafted(language.path, fitted(kind).save(tmp_path), length, **options)

    return load


def make_drafts_look_cheap(llm):
    """A tiny model's passes are all overhead, so by a real clock no planned draft would pay."""
    engine, now = engine_of(llm), [0.0]
    forward = engine.runner.forward

    def slow_forward(spans):
        now[0] += 1 + 0.02 * sum(len(span.tokens) for span in spans)
        return forward(spans)

    def clock():
        now[0] += 1e-3
        return now[0]

    engine.runner.forward, engine.speculator.clock = slow_forward, clock
    # Or the first pass would be priced by its weights, which are as large as the model's.
    engine.drafters[-1].costs.record(BatchShape(1), 1e-3)


@each_kind
def test_on_a_target_with_recurrent_layers(kind, language, fitted, tmp_path, monkeypatch):
    register_hybrid(monkeypatch)
    model = as_hybrid(shutil.copytree(language.path, tmp_path / "model"))
    llm = drafted(model, fitted(kind).save(tmp_path / "heads"), HEADS, block_size=4)
    prompt, params = language.prompt(22), greedy(max_tokens=64, logprobs=1)
    for cached in (0, 20):
        [output] = llm.generate(prompt, params)
        assert essence(output.outputs[0]) == essence(answer(plain(model), prompt, params))
        assert output.num_cached_tokens == cached and first_rate(output.outputs[0]) > 0.2


@each_kind
def test_accepted_equally_in_every_layout(kind, language, fitted, off, tmp_path):
    prompt, params = language.prompt(12), greedy(max_tokens=96, logprobs=1)
    histograms = []
    for index, layout in enumerate(LAYOUTS[kind]):
        llm = drafted(language.path, fitted(kind).save(tmp_path / str(index), layout), HEADS)
        completion = answer(llm, prompt, params)
        assert essence(completion) == essence(answer(off, prompt, params))
        assert first_rate(completion) > WELL_ABOVE_CHANCE
        histograms.append(completion.spec_decode_metrics.acceptance_histogram)
    assert histograms == histograms[:1] * len(histograms)
    assert histograms[0][HEADS] > 0


@pytest.mark.parametrize("layout", ["vllm", "vllm-shared"])
def test_medusa_with_a_token_map(backend, layout, language, fitted, tmp_path):
    """With a shared projection the stored one is whole, and is cut down on load."""
    token_map = language.chat_tokens.flip(0)
    llm = drafted(language.path, fitted(Medusa).save(tmp_path, layout, token_map), HEADS)
    for params in (greedy(max_tokens=96), greedy(max_tokens=96, temperature=0.5, seed=1)):
        assert first_rate(answer(llm, language.prompt(12), params)) > WELL_ABOVE_CHANCE


@each_kind
def test_typical_acceptance(backend, kind, language, with_heads, off):
    prompt, params = language.prompt(12), greedy(max_tokens=96)
    typical = with_heads(kind, spec_decoding_acceptance_method="typical_acceptance_sampler")
    completion = answer(typical, prompt, params)
    assert backend.essence(completion) == backend.essence(answer(off, prompt, params))
    exact = answer(with_heads(kind), prompt, params)
    assert completion.spec_decode_metrics == exact.spec_decode_metrics
    warm = answer(typical, prompt, greedy(max_tokens=96, temperature=0.7, seed=0))
    assert first_rate(warm) > WELL_ABOVE_CHANCE


@each_kind
def test_rejection_sampling(backend, kind, language, with_heads):
    llm = with_heads(kind, spec_decoding_acceptance_method="rejection_sampler")
    params = greedy(max_tokens=128, temperature=0.5, seed=0)
    assert first_rate(answer(llm, language.prompt(12), params)) > WELL_ABOVE_CHANCE


@each_kind
@pytest.mark.parametrize("length", [HEADS, None])
def test_in_a_batch_with_chunks_and_preemption(backend, kind, length, language, with_heads, off):
    llm = with_heads(kind, length, num_gpu_blocks_override=14, max_num_batched_tokens=24)
    make_drafts_look_cheap(llm)
    prompts = [language.prompt(size, seed=size) for size in (1, 5, 16, 33, 47, 64)]
    params = [
        greedy(max_tokens=40 + 5 * i, logprobs=1, temperature=0.4 * (i % 2), seed=i)
        for i in range(len(prompts))
    ]
    outputs = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]
    for completion, prompt, own in zip(outputs, prompts, params, strict=True):
        assert backend.essence(completion) == backend.essence(answer(off, prompt, own))
    assert engine_of(llm).stats().preemptions > 0
    stats = engine_of(llm).speculator.monitor.stats.drafters[drafter_of(llm).name]
    assert stats.accepted > 40
    assert stats.right_first_choices > WELL_ABOVE_CHANCE * stats.first_choices


@each_kind
def test_planned_drafts_are_trees(backend, kind, language, with_heads, off):
    llm = with_heads(kind, None, default_drafters=False)
    make_drafts_look_cheap(llm)
    seen = watch_logits(llm)
    prompt, params = language.prompt(12), greedy(max_tokens=96, temperature=0.7, seed=0)
    completion = answer(llm, prompt, params)
    assert backend.essence(completion) == backend.essence(answer(off, prompt, params))
    levels = [(tokens, len(path)) for tokens, path in seen]
    assert len(set(levels)) < len(levels), "no level had two nodes with children"
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 40


def assert_as_from_scratch(seen, heads, language):
    assert max(len(path) for _, path in seen) >= 2
    for (tokens, path), logits in seen.items():
        expected = heads.from_scratch(language, tokens, path)
        # EAGLE has no final norm, so deep in a tree its logits, and their rounding, grow large.
        largest = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4 * largest)


@each_eagle
@pytest.mark.parametrize(("length", "block_size"), [(4, 16), (None, 16), (3, 1)])
def test_eagle_after_partial_acceptance_equals_from_scratch(
    backend, kind, length, block_size, language, fitted, with_heads
):
    llm = with_heads(kind, length, block_size=block_size, **UNQUANTIZED)
    make_drafts_look_cheap(llm)
    seen = watch_logits(llm)
    prompts = [language.prompt(30), language.prompt(1)]
    outputs = llm.generate(prompts, greedy(max_tokens=40, temperature=1.0, seed=3), use_tqdm=False)
    for output in outputs:
        metrics = output.outputs[0].spec_decode_metrics
        assert 0 < metrics.num_accepted_draft_tokens < metrics.num_draft_tokens
    assert_as_from_scratch(seen, fitted(kind), language)


@each_eagle
def test_eagle_after_preemption_equals_from_scratch(kind, language, fitted, with_heads):
    llm = with_heads(kind, num_gpu_blocks_override=12, block_size=4, **UNQUANTIZED)
    seen = watch_logits(llm)
    prompts = [language.prompt(9, seed) for seed in range(3)]
    llm.generate(prompts, greedy(max_tokens=24), use_tqdm=False)
    assert engine_of(llm).stats().preemptions > 0
    assert_as_from_scratch(seen, fitted(kind), language)


@pytest.mark.parametrize(
    "variant",
    [
        {"norm_before_residual": True},
        {"norm_before_fc": True},
        {"fc_norm": True},
        {"norm_output": True},
        {"num_hidden_layers": 2},
        {"eagle_config": {"use_aux_hidden_state": False}},
    ],
    ids=lambda variant: next(iter(variant)),
)
def test_eagle3_variants(variant, language, tmp_path):
    torch.manual_seed(0)
    heads = Eagle3(language, **variant)
    llm = drafted(language.path, heads.save(tmp_path), 3, **UNQUANTIZED)
    seen = watch_logits(llm)
    answer(llm, language.prompt(20), greedy(max_tokens=6))
    assert_as_from_scratch(seen, heads, language)


@pytest.mark.parametrize("kind", [Medusa, Mlp])
def test_each_node_of_a_batch_of_trees_gets_its_own_logits(
    backend, kind, language, fitted, with_heads
):
    llm = with_heads(kind, None, **UNQUANTIZED)
    make_drafts_look_cheap(llm)
    seen = watch_logits(llm)
    prompts = [language.prompt(9, seed) for seed in range(3)]
    llm.generate(prompts, greedy(max_tokens=16, temperature=1.0, seed=0), use_tqdm=False)
    assert max(len(path) for _, path in seen) == HEADS - 1
    for (tokens, path), logits in seen.items():
        state = language.states(torch.tensor([tokens[:-1]]))[0][:, -1:].repeat(1, HEADS + 1, 1)
        following = torch.tensor([[tokens[-2], tokens[-1], *path, 0, 0][: HEADS + 1]])
        expected = fitted(kind)(state, following)[0, 0, len(path)]
        np.testing.assert_allclose(logits, expected.detach(), atol=2e-3)


def proposals(llm, prompt, **options):
    seen = watch_logits(llm)
    output = llm.generate(prompt, greedy(**options), use_tqdm=False)[0]
    assert output.outputs[0].spec_decode_metrics.num_accepted_draft_tokens > 0
    return output, {key: logits.tobytes() for key, logits in seen.items()}


@each_kind
def test_chunk_borders_leave_proposals_alone(kind, language, with_heads):
    runs = [
        proposals(with_heads(kind, max_num_batched_tokens=size), language.prompt(200))[1]
        for size in (16, 17, 512)
    ]
    assert runs[0] == runs[1] == runs[2]


@each_kind
@pytest.mark.parametrize("first_answer", [1, 32], ids=["heads never ran", "heads ran"])
def test_a_cache_hit_drafts_as_a_cold_run(kind, first_answer, language, with_heads):
    """The prompts part on a block border, where EAGLE's last shared row would go stale."""
    shared = language.prompt(256)["prompt_token_ids"]
    first, second = ({"prompt_token_ids": [*shared, token, 120, 130]} for token in (101, 102))
    llm = with_heads(kind)
    answer(llm, first, greedy(max_tokens=first_answer))
    output, warm = proposals(llm, second)
    assert output.num_cached_tokens == 256
    assert warm == proposals(with_heads(kind), second)[1]


@each_eagle
def test_a_prompt_that_was_only_scored_still_leaves_its_states(kind, language, with_heads):
    llm, prompt = with_heads(kind), language.prompt(40)
    llm.generate(prompt, greedy(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    output, warm = proposals(llm, prompt)
    assert output.num_cached_tokens == 32
    assert warm == proposals(with_heads(kind), prompt)[1]


@each_kind
def test_up_to_the_end_of_the_context(kind, language, with_heads, off):
    llm = with_heads(kind, max_model_len=64, num_gpu_blocks_override=4)
    accepted = 0
    for size in range(55, 64):
        completion = answer(llm, language.prompt(size), greedy())
        assert essence(completion) == essence(
            answer(off, language.prompt(size), greedy(max_tokens=64 - size))
        )
        accepted += completion.spec_decode_metrics.num_accepted_draft_tokens
    assert accepted > 0


def test_a_request_for_more_tokens_than_heads_gets_one_for_each(language, with_heads):
    params = greedy(num_speculative_tokens=8)
    metrics = answer(with_heads(Medusa), language.prompt(12), params).spec_decode_metrics
    assert len(metrics.acceptance_histogram) == HEADS + 1


@pytest.mark.parametrize("length", [HEADS, None])
def test_useless_heads_draw_a_warning_within_200_tokens(length, language, tmp_path, caplog):
    torch.manual_seed(0)
    heads = Mlp(language).save(tmp_path)
    options = {"num_speculative_tokens": length, "default_drafters": False}
    llm = LLM(language.path, speculative_model=heads, **options)
    make_drafts_look_cheap(llm)
    answer(llm, language.prompt(12), greedy(max_tokens=200))
    assert "Run `forerun doctor`" in caplog.text


@each_kind
def test_a_request_whose_pass_fails_does_not_take_the_heads_with_it(kind, language, with_heads):
    llm = with_heads(kind)
    runner = engine_of(llm).runner
    forward, runner.forward = runner.forward, lambda spans: 1 / 0
    with pytest.raises(ZeroDivisionError):
        answer(llm, language.prompt(12), greedy())
    runner.forward = forward
    assert first_rate(answer(llm, language.prompt(12), greedy())) > WELL_ABOVE_CHANCE
