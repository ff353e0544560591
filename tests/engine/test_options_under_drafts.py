"""Request options whose limits fall inside runs of accepted tokens."""

import numpy as np
import pytest
from scipy import special

from forerun import LLM, ForerunError, SamplingParams
from support.models import CYCLE, SMOL, oracle_logits, write_llama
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


@pytest.fixture(scope="module")
def off(tiny):
    return plain(tiny)


@pytest.fixture(scope="module")
def twin(tiny):
    """The target drafts for itself."""
    return drafted(tiny, tiny, 8)


@pytest.fixture(scope="module")
def smol():
    """A real model, which goes on with CYCLE. Requests set their own draft length."""
    return drafted(SMOL, SMOL, 8, quantization="int8")


@pytest.mark.parametrize("length", range(1, 9))
def test_the_bonus_token_is_kept(tiny, length):
    params = SamplingParams(top_k=1, min_tokens=32, max_tokens=32)
    completion = answer(drafted(tiny, tiny, length), CYCLE, params)
    assert_all_accepted(completion)
    metrics = completion.spec_decode_metrics
    assert len(completion.token_ids) == 32
    assert metrics.acceptance_histogram[length] == 31 // (length + 1)
    assert metrics.draft_acceptance_rate == 1
    emitted = sum((count + 1) * n for count, n in enumerate(metrics.acceptance_histogram))
    assert metrics.mean_acceptance_length == pytest.approx(emitted / metrics.num_spec_steps)


def test_logprobs_are_the_targets_for_accepted_corrected_and_bonus_tokens(tiny, near, tiny_oracle):
    prompt = random_prompt(70)
    params = greedy(temperature=0.7, seed=0, logprobs=3, prompt_logprobs=2)
    [output] = drafted(tiny, near, 2, max_num_batched_tokens=16).generate(prompt, params)
    completion = output.outputs[0]
    assert all(completion.spec_decode_metrics.acceptance_histogram)

    tokens = output.prompt_token_ids + completion.token_ids
    expected = special.log_softmax(oracle_logits(tiny_oracle, tokens), axis=-1)
    assert output.prompt_logprobs[0] is None
    entries = output.prompt_logprobs[1:] + completion.logprobs
    for at, (token, entry) in enumerate(zip(tokens[1:], entries, strict=True)):
        order = np.argsort(-expected[at]).tolist()
        assert set(entry) == {token, *order[: 2 if at < 69 else 3]}
        for other, found in entry.items():
            assert found.logprob == pytest.approx(expected[at, other], abs=3e-4)
        assert entry[order[0]].rank == 1
    chosen = expected[np.arange(69, len(tokens) - 1), completion.token_ids]
    assert completion.cumulative_logprob == pytest.approx(chosen.sum(), abs=1e-2)


@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 3},
        {"presence_penalty": 2},
        {"frequency_penalty": 1.5},
        {"bad_words": ["green blue", "pink"]},
        {"allowed_token_ids": list(range(300, 400))},
    ],
    ids=lambda option: next(iter(option)),
)
def test_logit_edits_see_every_accepted_token(smol, option):
    completion = answer(smol, CYCLE, greedy(max_tokens=20, **option))
    expected = answer(smol, CYCLE, greedy(max_tokens=20, num_speculative_tokens=0, **option))
    assert essence(completion) == essence(expected)
    assert_all_accepted(completion)
    assert not any(word in completion.text for word in option.get("bad_words", ()))
    assert set(completion.token_ids) <= set(option.get("allowed_token_ids", completion.token_ids))


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_change_the_answer_in_the_same_way_under_drafts(off, twin, penalty):
    options = {"allowed_token_ids": list(range(40, 60))}
    completion = answer(twin, CYCLE, greedy(**options, **{penalty: 2}))
    assert essence(completion) == essence(answer(off, CYCLE, greedy(**options, **{penalty: 2})))
    assert_all_accepted(completion)
    assert len(set(completion.token_ids)) > len(
        set(answer(off, CYCLE, greedy(**options)).token_ids)
    )


def test_lookup_cannot_smuggle_in_a_banned_token():
    llm, prompt = drafted(SMOL, "[ngram]", 4), CYCLE.strip()
    [blue] = llm.get_tokenizer().encode(" blue")
    free = answer(llm, prompt, greedy())
    assert blue in free.token_ids
    assert free.spec_decode_metrics.num_accepted_draft_tokens > 16

    biased = answer(llm, prompt, greedy(logit_bias={blue: -100}))
    assert blue not in biased.token_ids
    assert biased.spec_decode_metrics.num_draft_tokens > 0
    assert answer(llm, prompt, greedy(temperature=1, min_p=1)).token_ids == free.token_ids


def test_a_stop_token_inside_a_run(off, twin):
    tokens = answer(off, CYCLE, greedy()).token_ids
    for index, token in enumerate(tokens[:12]):
        completion = answer(twin, CYCLE, greedy(stop_token_ids=[token]))
        assert completion.token_ids == tokens[: tokens.index(token) + 1]
        assert (completion.finish_reason, completion.stop_reason) == ("stop", token)
        assert essence(completion) == essence(answer(off, CYCLE, greedy(stop_token_ids=[token])))
        if index == tokens.index(token) > 0:
            assert_all_accepted(completion)


def test_the_end_of_text_inside_a_run(smol):
    def ask(**options):
        params = SamplingParams(temperature=0, max_tokens=40, **options)
        return smol.chat([{"role": "user", "content": "Hi there"}], params)[0].outputs[0]

    expected = ask(num_speculative_tokens=0)
    assert (expected.finish_reason, expected.stop_reason) == ("stop", None)
    assert "<|im_end|>" not in expected.text
    for length in range(1, 9):
        completion = ask(num_speculative_tokens=length)
        assert essence(completion) == essence(expected)
        assert_all_accepted(completion)
    longer = ask(min_tokens=len(expected.token_ids) + 3)
    assert len(longer.token_ids) >= len(expected.token_ids) + 3
    assert_all_accepted(longer)
    shown = ask(ignore_eos=True, skip_special_tokens=False)
    assert shown.text.startswith(expected.text + "<|im_end|>")


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_stop_string_beside_the_length_limit(smol, keeps_stop):
    for limit in range(1, 11):
        options = {"stop": ["blue"], "max_tokens": limit, "include_stop_str_in_output": keeps_stop}
        completion = answer(smol, CYCLE.strip(), greedy(**options))
        expected = answer(smol, CYCLE.strip(), greedy(**options, num_speculative_tokens=0))
        assert essence(completion) == essence(expected)
        assert completion.finish_reason == ("stop" if limit >= 3 else "length")
    assert completion.text == " red green " + "blue" * keeps_stop
    assert (len(completion.token_ids), completion.stop_reason) == (3, "blue")
    assert_all_accepted(completion)


def test_a_stop_string_that_spans_tokens_is_never_streamed(smol):
    engine = smol._engine
    request = engine.input_processor.request(
        CYCLE.strip(), greedy(stop="een bl", num_speculative_tokens=0)
    )
    texts = [request.output().outputs[0].text for _ in engine.run([request])]
    assert texts[-3:] == [" red", " red gr", " red gr"]


def test_no_overshoot(twin):
    for limit in range(1, 13):
        completion = answer(twin, CYCLE, greedy(max_tokens=limit))
        assert (len(completion.token_ids), completion.finish_reason) == (limit, "length")
        if limit > 2:
            assert_all_accepted(completion)


def test_the_edge_of_the_context(tiny, off):
    llm = drafted(tiny, tiny, 8, max_model_len=64, num_gpu_blocks_override=4)
    for length in [*range(55, 64)] * 2:
        completion = answer(llm, random_prompt(length), greedy(max_tokens=None))
        expected = answer(off, random_prompt(length), greedy(max_tokens=64 - length))
        assert essence(completion) == essence(expected)
        if length < 62:
            assert_all_accepted(completion)
    for length in (64, 65):
        with pytest.raises(ForerunError, match=f"{length} tokens is too long.*64"):
            answer(llm, random_prompt(length), greedy())
    assert_all_accepted(answer(llm, random_prompt(10), greedy()))


@pytest.mark.parametrize("limited_by", ["option", "drafter"])
def test_past_the_drafters_limit_a_request_goes_on(tiny, off, tmp_path, limited_by):
    if limited_by == "option":
        llm = drafted(tiny, tiny, 4, speculative_max_model_len=40)
    else:
        short = write_llama(tmp_path, max_position_embeddings=40)
        llm = drafted(tiny, short, 4, speculative_model_quantization="none")
    completion = answer(llm, random_prompt(20), greedy(max_tokens=60))
    assert essence(completion) == essence(answer(off, random_prompt(20), greedy(max_tokens=60)))
    assert_all_accepted(completion)
    assert any(completion.token_drafters[15:20])
    assert not any(completion.token_drafters[21:])


def test_several_choices(off, twin):
    def texts(llm, **options):
        params = greedy(temperature=1, seed=5, logprobs=0, **options)
        [output] = llm.generate(random_prompt(40), params)
        assert [completion.index for completion in output.outputs] == list(range(params.n))
        if llm is twin:
            assert_all_accepted(output.outputs[-1])
        return [(completion.cumulative_logprob, completion.text) for completion in output.outputs]

    before = twin._engine.stats().tokens.prompt
    three = texts(twin, n=3)
    assert twin._engine.stats().tokens.prompt - before == 40
    assert three == texts(off, n=3)
    assert len(set(three)) == 3
    assert texts(twin, n=1) == three[:1]
    assert texts(twin, n=2, best_of=2) == three[:2]
    assert texts(twin, n=1, best_of=3) == [max(three)]


def test_unseeded_requests_differ_but_follow_the_engines_seed(tiny):
    def texts(seed):
        llm = drafted(tiny, tiny, 3, seed=seed)
        completions = [answer(llm, CYCLE, greedy(temperature=1, max_tokens=8)) for _ in range(20)]
        assert_all_accepted(completions[0])
        return [completion.text for completion in completions]

    assert len(set(texts(1))) > 15
    assert texts(1) == texts(1) != texts(2)


def test_each_request_sets_its_own_draft_length(tiny, off):
    llm = use_free_rows(LLM(tiny, speculative_model=tiny))
    params = [greedy(num_speculative_tokens=length) for length in (0, 2, None)]
    none, two, automatic = (output.outputs[0] for output in llm.generate([CYCLE] * 3, params))
    assert none.token_ids == two.token_ids == automatic.token_ids
    assert none.spec_decode_metrics.num_draft_tokens == 0
    assert_all_accepted(two)
    assert len(two.spec_decode_metrics.acceptance_histogram) == 3
    assert automatic.spec_decode_metrics.mean_acceptance_length > 3
    with pytest.raises(ForerunError, match="num_speculative_tokens must be"):
        SamplingParams(num_speculative_tokens=-1)


def test_drafting_stops_in_a_crowd_and_comes_back(tiny):
    llm = drafted(tiny, tiny, 3, speculative_disable_by_batch_size=3)
    params = [greedy(max_tokens=limit) for limit in (10, 10, 30)]
    *short, long = (output.outputs[0] for output in llm.generate(["a", "b", "c"], params))
    assert [completion.spec_decode_metrics.num_draft_tokens for completion in short] == [0, 0]
    assert_all_accepted(long)
    assert not any(long.token_drafters[:10])
