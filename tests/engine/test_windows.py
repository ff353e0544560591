"""Windowed layers free their blocks, and the tokens stay those of a cache that keeps them all."""

import numpy as np
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.backends.cache_spec import CacheSpec, PagedKv
from forerun.core.target import TargetModel
from forerun.models.cache_needs import cache_spec_of
from support.architectures import eager_oracle, write_model
from support.models import oracle_logits
from support.runs import (
    answer,
    assert_all_accepted,
    drafted,
    greedy,
    plain,
    random_prompt,
    use_free_rows,
)

SEEDED = SamplingParams(temperature=0.9, seed=3, max_tokens=70, ignore_eos=True, logprobs=2)
GREEDY = greedy(max_tokens=70, logprobs=2)


def write_gemma(folder, window, seed=0, **sizes):
    """Five windowed layers in six."""
    settings = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "hidden_size": 48, **sizes}
    return write_model(
        folder, "gemma3_text", seed, sliding_window=window, max_position_embeddings=8192, **settings
    )


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"), window=24)


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("stranger"), window=24, seed=1)


def keeping_everything(model, **options):
    """The reference: plain decoding with one block table, from which nothing is freed."""
    uniform = property(lambda target: cache_spec_of(target.source.outline).without_windows())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TargetModel, "cache_spec", uniform)
        return plain(model, enable_prefix_caching=False, **options)


@pytest.mark.parametrize(
    ("counts", "layers_a_page", "tables"),
    [({0: 32}, 32, 1), ({0: 13, 9: 13}, 13, 2), ({0: 8, 9: 40}, 8, 6), ({0: 5, 9: 29}, 5, 7)],
)
def test_every_layer_has_a_place_of_its_own(counts, layers_a_page, tables):
    windows = [window for window, count in counts.items() for _ in range(count)]
    np.random.default_rng(0).shuffle(windows)
    spec = CacheSpec(tuple(PagedKv(at, 2, 8, window) for at, window in enumerate(windows)))
    assert ([page.layers for page in spec.pages], len(spec.tables)) == ([layers_a_page], tables)
    places = spec.places.values()
    assert len(set(places)) == len(windows)
    assert [spec.tables[place.table].window for place in places] == windows
    assert max(place.layer for place in places) < layers_a_page


def test_6000_tokens_fit_in_a_third_of_the_bytes(backend, tmp_path):
    model = write_gemma(tmp_path, window=1024, head_dim=16, num_attention_heads=2)
    full_bytes = 6000 * 6 * 2 * 2 * 16 * 4  # tokens, layers, K and V, heads, their size, fp32
    options = {"max_model_len": 6000, "kv_cache_memory_bytes": full_bytes // 3}
    with pytest.raises(ForerunError, match="The KV cache holds 2,000 tokens"):
        keeping_everything(model, **options)

    prompt, params = random_prompt(5970), greedy(max_tokens=30, logprobs=0)
    llm = drafted(model, "[self]", 3, **options)
    completion = answer(llm, prompt, params)
    assert len(completion.token_ids) == 30 and llm._engine.stats().preemptions == 0
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0

    tokens = prompt["prompt_token_ids"] + completion.token_ids
    logits = oracle_logits(eager_oracle(model), tokens[:-1])[-30:]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert expected.argmax(1).tolist() == completion.token_ids
    ours = [
        entry[token].logprob for token, entry in zip(tokens[-30:], completion.logprobs, strict=True)
    ]
    np.testing.assert_allclose(ours, expected.max(1), atol=2e-3)


@pytest.mark.parametrize("length", [4, None])
@pytest.mark.parametrize("drafter", ["itself", "stranger", "[self]", "[layerskip]"])
def test_drafts_past_the_window(backend, gemma, stranger, drafter, length):
    name = {"itself": gemma, "stranger": stranger}.get(drafter, drafter)
    off, accepted = keeping_everything(gemma), 0
    cases = [(random_prompt(21), GREEDY), (random_prompt(130), SEEDED)]
    for prompt, params in cases if backend.bit_exact else cases[1:]:
        llm = use_free_rows(drafted(gemma, name, length, block_size=4))
        completion = answer(llm, prompt, params)
        assert backend.essence(completion) == backend.essence(answer(off, prompt, params))
        assert completion.spec_decode_metrics.num_draft_tokens > 0
        if drafter == "itself" and length:
            assert_all_accepted(completion)
        accepted += completion.spec_decode_metrics.num_accepted_draft_tokens
    assert accepted > 0 or drafter == "stranger"


@pytest.mark.parametrize("caches", [True, False])
def test_preemption(backend, gemma, caches):
    llm = drafted(gemma, gemma, 3, num_gpu_blocks_override=11, enable_prefix_caching=caches)
    prompts = [random_prompt(length, seed=length) for length in (30, 20, 130, 45, 9)]
    outputs, off = llm.generate(prompts, SEEDED), keeping_everything(gemma)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert backend.essence(output.outputs[0]) == backend.essence(answer(off, prompt, SEEDED))
        assert_all_accepted(output.outputs[0])
    stats = llm._engine.stats()
    assert stats.preemptions > 0 and stats.kv_usage == 0


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [(None, [0, 192, 96, 208]), (12, [0, 192, 0, 0])],
    ids=["ample", "tight"],
)
def test_a_prefix_hit_needs_the_window_before_its_end(backend, gemma, blocks, expected):
    llm, off = drafted(gemma, gemma, 3, num_gpu_blocks_override=blocks), keeping_everything(gemma)
    text, params = random_prompt(200)["prompt_token_ids"], greedy(max_tokens=4, logprobs=2)
    longer = [*text, *range(2, 22)]
    hits = []
    for tokens in (text, longer, [*text[:100], *range(2, 102)], longer):
        prompt = {"prompt_token_ids": tokens}
        [output] = llm.generate(prompt, params)
        assert backend.essence(output.outputs[0]) == backend.essence(answer(off, prompt, params))
        assert_all_accepted(output.outputs[0])
        hits.append(output.num_cached_tokens)
    assert hits == expected


def test_a_model_whose_layers_all_slide_needs_only_its_window(tmp_path):
    model = write_model(tmp_path, "mistral", max_position_embeddings=1024)
    llm, prompt = LLM(model, num_gpu_blocks_override=8), random_prompt(900)
    assert (
        answer(llm, prompt, GREEDY).logprobs
        == answer(keeping_everything(model), prompt, GREEDY).logprobs
    )


def test_the_triton_kernels_read_no_freed_block(kernels, tmp_path):
    sizes = {"num_hidden_layers": 2, "sliding_window_pattern": 2, "num_key_value_heads": 1}
    model = write_gemma(tmp_path, window=37, num_attention_heads=1, **sizes)
    prompt, params = random_prompt(50), greedy(max_tokens=4, logprobs=1)
    expected = answer(keeping_everything(model), prompt, params)
    llm = plain(model, backend="torch", block_size=2, num_gpu_blocks_override=40)
    llm._engine.runner.cache.pools[0].fill_(np.nan)
    completion = answer(llm, prompt, params)
    assert completion.token_ids == expected.token_ids
    assert completion.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
