"""The first promise: ids and logprobs are bit-identical, whatever else is going on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, Drafter, SamplingParams
from support.models import CYCLE, SMOL, VOCAB_SIZE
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

FORMATS = [
    {"dtype": "float32"},
    {"dtype": "float16"},
    {"dtype": "bfloat16"},
    {"quantization": "int8"},
    {"quantization": "int4"},
]
SEEDED = SamplingParams(
    temperature=0.8, top_p=0.95, seed=7, max_tokens=32, ignore_eos=True, logprobs=2
)
# Few enough tokens that the answer repeats itself, and prompt lookup finds something.
REPETITIVE = greedy(logprobs=2, allowed_token_ids=[40, 41, 42], max_tokens=48)


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("length", [1, 3, 8, None])
def test_every_drafter_in_every_format(backend, tiny, near, bad, options, length):
    if not backend.bit_exact and (length, *options.values()) not in [
        (3, "float32"),
        (None, "int4"),
    ]:
        pytest.skip("plain PyTorch is slow, and keeps the tokens only in fp32; two cases show it")
    options = options | backend.steady
    off = plain(tiny, **options)
    for drafter in (tiny, near, bad, "[ngram]", "[self]", "[layerskip]"):
        llm = use_free_rows(drafted(tiny, drafter, length, **options))
        for params in (greedy(logprobs=2), SEEDED, REPETITIVE):
            completion = answer(llm, CYCLE, params)
            assert backend.essence(completion) == backend.essence(answer(off, CYCLE, params))
            if drafter == tiny and length:
                assert_all_accepted(completion)
        totals = llm._engine.stats().speculation.totals
        assert totals.num_draft_tokens > 0
        assert totals.num_accepted_draft_tokens > 0 or drafter == bad


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_on_every_instruction_set(tiny, isa, options):
    params, prompt = greedy(logprobs=2, max_tokens=12), random_prompt(20)
    completion = answer(drafted(tiny, tiny, 5, max_num_batched_tokens=7, **options), prompt, params)
    assert essence(completion) == essence(answer(plain(tiny, threads=1, **options), prompt, params))
    assert_all_accepted(completion)


@pytest.mark.parametrize("weights", [{}, {"quantization": "int4"}], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"threads": 1, "max_num_batched_tokens": 17},
        {"threads": 5, "max_num_batched_tokens": 512, "block_size": 8},
        {"max_num_seqs": 3, "enable_prefix_caching": False, "block_size": 32},
        {"num_gpu_blocks_override": 24},
    ],
    ids=str,
)
def test_a_batch_gives_what_each_prompt_gives_alone(backend, tiny, near, weights, options):
    if not backend.bit_exact and (weights or options.get("threads", 1) > 1):
        pytest.skip("plain PyTorch is slow, and more so with more threads than cores")
    prompts = [random_prompt(5 + 295 * index // 15, seed=index % 5) for index in range(16)]
    params = [
        SamplingParams(temperature=i % 2, seed=i, max_tokens=8 + 4 * i, ignore_eos=True, logprobs=1)
        for i in range(16)
    ]
    weights = weights | backend.steady
    llm, off = drafted(tiny, near, 3, **options, **weights), plain(tiny, **weights)
    completions = [output.outputs[0] for output in llm.generate(prompts, params)]
    for prompt, own, completion in zip(prompts, params, completions, strict=True):
        off.reset_prefix_cache()
        assert backend.essence(completion) == backend.essence(answer(off, prompt, own))
    totals = llm._engine.stats().speculation.totals
    assert 0 < totals.num_accepted_draft_tokens < totals.num_draft_tokens
    stats = llm._engine.stats()
    assert stats.kv_usage == 0
    assert (stats.preemptions > 0) == ("num_gpu_blocks_override" in options)


class Scripted(Drafter):
    """Offers the true answer, bent in given ways. (depth, 0) follows it that far; (depth, n)
    then strays by n, and goes on with true tokens in the wrong context."""

    name = "scripted"

    def __init__(self):
        self.truth = []
        self.branches = []

    def propose(self, draft):
        ahead = self.truth[len(draft.tokens) - draft.prompt_length :]
        for depth, stray, confidence in self.branches:
            tokens = ahead[: depth + 3 if stray else depth]
            if stray and depth < len(tokens):
                tokens[depth] = (tokens[depth] + stray) % VOCAB_SIZE
            draft.offer(tokens, confidence)


@pytest.fixture(scope="module", params=["tiny", "hybrid"])
def scripted(request):
    drafter, model = Scripted(), request.getfixturevalue(request.param)
    llm = LLM(model, drafters=[drafter], default_drafters=False, quantization="int8", block_size=4)
    return llm, drafter, plain(model, quantization="int8")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    branches=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.floats(0, 1)), max_size=4),
    prompt_length=st.sampled_from([1, 15, 240, 254]),
    temperature=st.sampled_from([0, 1]),
)
def test_random_trees(scripted, branches, prompt_length, temperature):
    llm, drafter, off = scripted
    use_free_rows(llm)
    prompt = random_prompt(prompt_length)
    params = greedy(temperature=temperature, seed=1, logprobs=1, repetition_penalty=1.3)
    expected = answer(off, prompt, params)
    drafter.truth, drafter.branches = expected.token_ids, [*branches, (2, 0, 0.3)]
    completion = answer(llm, prompt, params)
    assert essence(completion) == essence(expected)
    assert completion.spec_decode_metrics.num_accepted_draft_tokens >= 16


@pytest.mark.parametrize("drafter", ["near", "[self]"])
def test_planned_trees_from_several_drafters(backend, tiny, near, drafter):
    llm = drafted(tiny, near if drafter == "near" else drafter, None, block_size=4)
    use_free_rows(llm)
    params = [greedy(logprobs=2), SEEDED, REPETITIVE]
    for own, output in zip(params, llm.generate([CYCLE] * 3, params), strict=True):
        assert backend.essence(output.outputs[0]) == backend.essence(
            answer(plain(tiny), CYCLE, own)
        )
    stats = llm._engine.stats().speculation.drafters
    names = ["lookup", "model" if drafter == "near" else "self", "recycling"]
    assert all(stats[name].proposed and stats[name].right_first_choices for name in names)
    assert stats[names[0]].accepted and stats[names[1]].accepted


def test_a_real_model():
    messages = [{"role": "user", "content": "Name three colours of the rainbow, twice."}]
    params = SamplingParams(temperature=0.7, seed=3, max_tokens=24, logprobs=3)
    llm = drafted(SMOL, SMOL, 4, speculative_model_quantization="int4")
    completion = llm.chat(messages, params)[0].outputs[0]
    assert essence(completion) == essence(plain(SMOL).chat(messages, params)[0].outputs[0])
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0
