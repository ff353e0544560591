"""A model with recurrent layers keeps its tokens under drafts, batches, preemption and hits."""

import numpy as np
import pytest

from forerun import ForerunError
from forerun.backends.native.backend import NativeBackend
from forerun.bench.rows import bench_rows
from forerun.cache.block_pool import BlockPool
from forerun.core.target import Footprint
from forerun.doctor.probe import Transcript
from forerun.doctor.replay import replay
from forerun.engine.cache_sizing import CacheSizer
from support.architectures import write_model
from support.drafts import drafter_of, engine_of, watch_logits
from support.logits import our_logits
from support.models import CYCLE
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

SEEDED = greedy(temperature=0.8, seed=7, logprobs=2)
REPETITIVE = greedy(logprobs=2, allowed_token_ids=[40, 41], max_tokens=40)
# The noise decides most tokens, and any drafter shares it.
GUESSABLE = greedy(logprobs=2, allowed_token_ids=[40, 41], temperature=2, seed=1)
# Shows an answer's reasoning only until the next question, as Qwen's template does.
FORGETFUL_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>\n"
    "{% endfor %}<|start|>assistant\n<think>\n"
)


@pytest.fixture
def sparse(monkeypatch):
    """No periodic snapshots, as when a state weighs as much as thousands of tokens' KV."""
    monkeypatch.setattr(Footprint, "snapshot_interval", 10_000)


def cold(model, **options):
    return plain(model, enable_prefix_caching=False, **options)


def hit_of(llm, reference, tokens, params=SEEDED):
    """The prompt's cached tokens and its answer, which must be that of a cold run."""
    prompt = {"prompt_token_ids": tokens}
    [output] = llm.generate(prompt, params)
    assert essence(output.outputs[0]) == essence(answer(reference, prompt, params))
    assert_all_accepted(output.outputs[0])
    return output.num_cached_tokens, output.outputs[0].token_ids


def count_rows(runner):
    """A list that gains the first index and the row count of each span that is run."""
    spans, forward = [], runner.forward

    def counting(own):
        spans.extend((span.start + span.skipped, len(span.tokens)) for span in own)
        return forward(own)

    runner.forward = counting
    return spans


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"quantization": "int4"}], ids=str)
@pytest.mark.parametrize("length", [1, 6, None])
def test_every_drafter(backend, hybrid, near_hybrid, tiny, options, length):
    if not backend.bit_exact and (length == 1 or "dtype" not in options):
        pytest.skip("plain PyTorch is slow, and keeps the tokens only in fp32")
    off = cold(hybrid, **options)
    cases = [greedy(logprobs=2), SEEDED, REPETITIVE] if backend.bit_exact else [REPETITIVE]
    expected = [backend.essence(answer(off, CYCLE, params)) for params in cases]
    for drafter in (hybrid, near_hybrid, tiny, "[ngram]", "[self]", "[layerskip]"):
        llm = use_free_rows(drafted(hybrid, drafter, length, block_size=4, **options))
        for params, wanted in zip(cases, expected, strict=True):
            completion = answer(llm, CYCLE, params)
            assert backend.essence(completion) == wanted
            if drafter == hybrid and length:
                assert_all_accepted(completion)
        own = engine_of(llm).stats().speculation.drafters[drafter_of(llm).name]
        assert own.state != "failed" and own.proposed > 0 and own.right_first_choices > 0


@pytest.mark.parametrize("drafter", ["itself", "[self]"])
def test_a_drafter_with_the_targets_weights_has_its_logits_at_every_node(hybrid, drafter):
    name = hybrid if drafter == "itself" else drafter
    llm = use_free_rows(drafted(hybrid, name, None, quantization="int4", block_size=4))
    seen, reference = watch_logits(llm), plain(hybrid, quantization="int4")
    llm.generate([random_prompt(30), random_prompt(9)], SEEDED)
    checked = list(seen)[:: len(seen) // 40]
    assert max(len(path) for _, path in checked) > 2
    for tokens, path in checked:
        text = [*tokens, *path]
        assert np.array_equal(seen[tokens, path], our_logits(reference, text, len(text))[-1])


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "lfm2_moe", "lfm3"])
def test_real_families(tmp_path, family):
    model, prompts = write_model(tmp_path, family), [random_prompt(n) for n in (70, 9, 45, 70)]
    expected = [essence(answer(cold(model, threads=1), prompt, SEEDED)) for prompt in prompts]
    cramped = {"block_size": 8, "num_gpu_blocks_override": 18, "max_num_batched_tokens": 23}
    for drafter, length in [(model, 4), (model, None), ("[self]", None)]:
        llm = use_free_rows(drafted(model, drafter, length, **cramped))
        completions = [output.outputs[0] for output in llm.generate(prompts, SEEDED)]
        assert list(map(essence, completions)) == expected
        stats = engine_of(llm).stats()
        assert stats.preemptions and stats.tokens.cached_prompt
        totals = stats.speculation.totals
        assert totals.num_accepted_draft_tokens >= (totals.num_draft_tokens if length else 1) > 0


@pytest.mark.parametrize("drafter", ["itself", "[self]"])
def test_the_pacer_prices_the_rows_that_a_deeper_pass_repeats(hybrid, drafter):
    llm = use_free_rows(drafted(hybrid, hybrid if drafter == "itself" else drafter, None))
    own = drafter_of(llm)
    expand, rows, priced = own.expand, count_rows(own.runner), []

    def watched(batch, frontier):
        [(expansion, nodes)] = frontier.items()
        expected, is_root = len(nodes) + expansion.repeated_rows, not expansion.nodes
        expand(batch, frontier)
        priced.append(expected)
        assert is_root or rows[-1][1] == expected

    own.expand = watched
    answer(llm, random_prompt(9), SEEDED)
    assert (
        max(priced) > 8 and engine_of(llm).stats().speculation.drafters[own.name].state != "failed"
    )


def test_on_every_instruction_set(hybrid, isa):
    llm = drafted(hybrid, hybrid, 5, max_num_batched_tokens=7)
    completion = answer(llm, random_prompt(20), SEEDED)
    assert essence(completion) == essence(
        answer(cold(hybrid, threads=1), random_prompt(20), SEEDED)
    )
    assert_all_accepted(completion)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 1, "max_num_batched_tokens": 17},
        {"threads": 5, "max_num_batched_tokens": 512, "block_size": 8},
        {"max_num_seqs": 3, "enable_prefix_caching": False, "block_size": 32},
        {"num_gpu_blocks_override": 14},
    ],
    ids=str,
)
def test_a_batch_gives_what_each_prompt_gives_alone(backend, hybrid, near_hybrid, options):
    if not backend.bit_exact and "num_gpu_blocks_override" not in options:
        pytest.skip("plain PyTorch is slow; one case shows it")
    prompts = [random_prompt(5 + 12 * index, seed=index % 3) for index in range(10)]
    params = [
        greedy(temperature=i % 2, seed=i, max_tokens=60 - 5 * i, logprobs=1) for i in range(10)
    ]
    llm, off = drafted(hybrid, near_hybrid, 3, **options), cold(hybrid)
    for prompt, own, output in zip(prompts, params, llm.generate(prompts, params), strict=True):
        assert backend.essence(output.outputs[0]) == backend.essence(answer(off, prompt, own))
    stats = engine_of(llm).stats()
    totals = stats.speculation.totals
    assert 0 < totals.num_accepted_draft_tokens < totals.num_draft_tokens
    assert stats.kv_usage == 0
    assert (stats.preemptions > 0) == ("num_gpu_blocks_override" in options)


def test_a_failed_pass_is_repeated_from_the_same_states(backend, hybrid):
    llm, prompts = drafted(hybrid, hybrid, 3, block_size=4), [random_prompt(n, n) for n in (9, 22)]
    runner, failures = engine_of(llm).runner, []
    forward = runner.forward

    def failing_in_a_batch(spans):
        states = forward(spans)
        if len(spans) > 1:
            failures.append(spans)
            raise RuntimeError("after all was written")
        return states

    runner.forward = failing_in_a_batch
    for prompt, output in zip(prompts, llm.generate(prompts, SEEDED), strict=True):
        expected = answer(cold(hybrid), prompt, SEEDED)
        assert backend.essence(output.outputs[0]) == backend.essence(expected)
        assert_all_accepted(output.outputs[0])
    assert len(failures) > 5


def test_the_log_bounds_the_draft_rows_of_a_step(hybrid):
    llm = drafted(hybrid, hybrid, None, num_gpu_blocks_override=64)
    prompts = [random_prompt(9, seed) for seed in range(12)]
    params = greedy(logprobs=1, num_speculative_tokens=20)
    cache = engine_of(llm).cache
    assert cache.seats >= 12 and cache.most_draft_rows(12) < 20 * 12
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        assert essence(output.outputs[0]) == essence(
            answer(cold(hybrid), prompt, greedy(logprobs=1))
        )
        assert_all_accepted(output.outputs[0])


@pytest.mark.parametrize("block_size", [4, 16])
def test_each_turn_hits_though_the_template_rewrites_the_last_answer(hybrid, sparse, block_size):
    llm, off = drafted(hybrid, hybrid, 3, block_size=block_size), cold(hybrid)
    tokenizer, drafters_rows = llm.get_tokenizer(), count_rows(drafter_of(llm).runner)
    messages, options = (
        [{"role": "system", "content": CYCLE}],
        {"chat_template": FORGETFUL_TEMPLATE},
    )
    before = 0  # the tokens up to the end of the last question
    for turn in range(5):
        messages.append({"role": "user", "content": f"Question {turn}: " + "why " * turn})
        drafters_rows.clear()
        [output], [expected] = (each.chat(messages, SEEDED, **options) for each in (llm, off))
        assert essence(output.outputs[0]) == essence(expected.outputs[0])
        assert_all_accepted(output.outputs[0])
        assert before - block_size < output.num_cached_tokens
        assert before - block_size < min(drafters_rows)[0]
        prompt = output.prompt_token_ids
        before = len(prompt) - prompt[::-1].index(tokenizer.eos_token_id)
        reply = f"{output.outputs[0].text}</think>Answer {turn}."
        messages.append({"role": "assistant", "content": reply})
    assert before > 150


def test_where_snapshots_are_left(hybrid, sparse):
    llm, off = drafted(hybrid, hybrid, 5, block_size=8), cold(hybrid)
    text, other = (random_prompt(200, seed)["prompt_token_ids"] for seed in (0, 1))
    prompt = [*text[:43], 0, *text[44:99], 0, *text[100:150]]  # two messages, and 50 tokens more
    hit, reply = hit_of(llm, off, prompt)
    assert hit == 0

    def hit_after(tokens):
        return hit_of(llm, off, [*tokens, *other[:30]])[0]

    assert hit_after(prompt + reply) == 176  # the answer's last border
    assert hit_after(prompt + reply[:20]) == 144  # the prompt's last, since that one rolled along
    assert hit_after(prompt[:140]) == 136  # the one before
    assert hit_after(prompt[:110]) == 96  # after the last message
    assert hit_after(prompt[:90]) == 40  # before it
    assert hit_of(llm, off, [*prompt[:90], *other[40:70]])[0] == 88  # where those two parted


def test_periodic_snapshots_take_no_more_than_the_kv(hybrid):
    llm, off = drafted(hybrid, hybrid, 3, block_size=4), cold(hybrid)
    target = engine_of(llm).target
    footprint = target.footprint(target.source, target.precision)
    period = 4 * -(-footprint.slot_bytes // footprint.block_bytes)
    text = random_prompt(5 * period)["prompt_token_ids"]
    hit_of(llm, off, text)
    assert period > 8 and hit_of(llm, off, [*text[: 3 * period - 1], 1, 1])[0] == 2 * period


def test_a_prompts_snapshots_outlast_a_long_answer(hybrid):
    llm = drafted(hybrid, hybrid, 3, block_size=4, max_model_len=400, num_gpu_blocks_override=120)
    engine_of(llm).cache.state_groups[0].pool = BlockPool(6)  # far fewer than the answer leaves
    prompt, off = random_prompt(30)["prompt_token_ids"], cold(hybrid)
    hit_of(llm, off, prompt, greedy(max_tokens=300))
    assert hit_of(llm, off, prompt)[0] == 28


def test_choices_share_one_prefill(hybrid, sparse):
    llm, params = drafted(hybrid, hybrid, 3), greedy(n=3, temperature=1, seed=2, logprobs=1)
    rows = count_rows(engine_of(llm).runner)
    [output], [expected] = (
        each.generate(random_prompt(70), params) for each in (llm, cold(hybrid))
    )
    assert list(map(essence, output.outputs)) == list(map(essence, expected.outputs))
    assert [start for start, _ in rows if start < 64] == [0]
    for completion in output.outputs:
        assert_all_accepted(completion)


def test_a_preempted_sequence_resumes_at_its_last_border(hybrid, sparse):
    engine = engine_of(drafted(hybrid, hybrid, 3, block_size=8))
    params = greedy(max_tokens=60, logprobs=1)
    request = engine.input_processor.request(random_prompt(20), params)
    sequence, steps = request.choices[0].sequence, engine.run([request])
    while sequence.computed < 50:
        next(steps)
    computed, rows = sequence.computed, count_rows(engine.runner)
    engine.scheduler.remove(sequence)
    engine.scheduler.add(sequence)
    list(steps)
    assert rows[0][0] == computed // 8 * 8
    completion = request.output().outputs[0]
    assert essence(completion) == essence(answer(cold(hybrid), random_prompt(20), params))
    assert_all_accepted(completion)


def test_the_least_budget_runs_one_sequence_at_a_time(hybrid, caplog):
    def load(budget):
        return drafted(hybrid, hybrid, 3, max_model_len=80, kv_cache_memory_bytes=budget)

    roomy = engine_of(load(10**7))
    footprint = roomy.target.footprint(roomy.target.source, roomy.target.precision)
    least = CacheSizer(roomy.target, footprint, 80).bytes_for(80)
    with pytest.raises(ForerunError, match=r"64 tokens beside 0\.\d MB of recurrent states"):
        load(least - 1)
    llm, prompts = load(least), [random_prompt(40 + extra) for extra in range(3)]
    assert engine_of(llm).cache.seats == 1
    assert caplog.text.count("room for only 2 recurrent states") == 1
    for prompt, output in zip(prompts, llm.generate(prompts, SEEDED), strict=True):
        assert essence(output.outputs[0]) == essence(answer(cold(hybrid), prompt, SEEDED))
        assert_all_accepted(output.outputs[0])


def test_a_hybrid_drafter_for_a_plain_target(tiny, hybrid):
    llm = drafted(tiny, hybrid, 3)
    completion = answer(llm, CYCLE, GUESSABLE)
    assert essence(completion) == essence(answer(plain(tiny), CYCLE, GUESSABLE))
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


def test_a_hybrid_drafter_carries_its_states_across_a_gap(hybrid):
    llm = use_free_rows(drafted(hybrid, hybrid, None, default_drafters=False))
    rows, prompt = count_rows(drafter_of(llm).runner), random_prompt(420)
    completion = answer(llm, prompt, SEEDED)
    assert essence(completion) == essence(answer(cold(hybrid), prompt, SEEDED))
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0
    assert rows[:2] == [(0, 128), (288, 132)]
    # What followed the gap is kept from a fixed chain, which reads everything.
    assert_all_accepted(answer(llm, prompt, greedy(num_speculative_tokens=3)))


@pytest.mark.parametrize("drafter", ["itself", "[self]"])
def test_the_doctors_replay(hybrid, drafter):
    name = hybrid if drafter == "itself" else drafter
    llm = drafted(hybrid, name, 3, quantization="int4", block_size=4)
    engine, prompt = engine_of(llm), random_prompt(30)
    tokens = prompt["prompt_token_ids"] + answer(llm, prompt, greedy()).token_ids
    expected = our_logits(llm, tokens, len(tokens))
    rules = engine.input_processor.request(prompt, greedy()).choices[0].sequence.sampler.rules
    guesses = list(
        replay(engine, drafter_of(llm), Transcript(tokens, 30, rules, None), 3, stride=2)
    )
    assert len(guesses) > 40
    for guess in guesses:
        assert np.array_equal(guess.logits, expected[guess.place - 1])


def test_a_device_with_its_own_memory_is_profiled_first(hybrid, monkeypatch):
    monkeypatch.setattr(NativeBackend, "has_own_memory", True)
    monkeypatch.setattr(NativeBackend, "peak_memory", lambda _, work: work() or 0, raising=False)
    llm = plain(hybrid, max_num_batched_tokens=1100)  # more than one sequence can hold
    monkeypatch.setattr(NativeBackend, "has_own_memory", False)
    assert essence(answer(llm, CYCLE, SEEDED)) == essence(answer(cold(hybrid), CYCLE, SEEDED))


def test_bench_rows_times_drafts_with_their_replay(backend, hybrid, monkeypatch):
    engine, replayed = engine_of(plain(hybrid)), []
    storage = type(engine.runner.cache)
    original = storage.replay

    def watched(cache, source, target, log_rows):
        replayed.append(len(log_rows))
        original(cache, source, target, log_rows)

    monkeypatch.setattr(storage, "replay", watched)
    report = bench_rows(engine, [4], context=20, iterations=2)
    assert list(report.curves["pass_ms"]) == [1, 4] and replayed == [4, 4]
