from support.runs import answer, assert_all_accepted, drafted, essence, greedy, plain, random_prompt


def test_a_hit_leaves_acceptance_as_in_a_cold_run(tiny, near):
    shared = random_prompt(256)["prompt_token_ids"]
    first, second = ({"prompt_token_ids": [*shared, token, 9, 8]} for token in (20, 21))
    warm = drafted(tiny, near, 4)
    warm.generate(first, greedy())
    [hit], [cold] = (
        warm.generate(second, greedy()),
        drafted(tiny, near, 4).generate(second, greedy()),
    )
    assert (hit.num_cached_tokens, cold.num_cached_tokens) == (256, 0)
    assert hit.outputs == cold.outputs
    assert hit.outputs[0].spec_decode_metrics.num_accepted_draft_tokens > 0


def test_a_hit_on_blocks_that_the_drafter_never_read(tiny):
    llm, prompt = drafted(tiny, tiny, 4), random_prompt(100)
    llm.generate(prompt, greedy(max_tokens=1))
    [output] = llm.generate(prompt, greedy())
    assert output.num_cached_tokens == 96
    assert_all_accepted(output.outputs[0])


def test_an_earlier_answer_is_reused_with_the_drafters_part_of_it(tiny):
    llm, prompt = drafted(tiny, tiny, 5, block_size=4), random_prompt(10)["prompt_token_ids"]
    for turn in range(6):
        [output] = llm.generate({"prompt_token_ids": prompt}, greedy(max_tokens=9 + turn))
        assert_all_accepted(output.outputs[0])
        assert not turn or output.num_cached_tokens >= len(prompt) - 5
        prompt = [*prompt, *output.outputs[0].token_ids, 7]


def test_reused_blocks_hold_nothing_of_their_last_owner(tiny):
    llm, off = drafted(tiny, tiny, 4, num_gpu_blocks_override=6), plain(tiny)
    for seed in (0, 1, 2, 0, 1):
        completion = answer(llm, random_prompt(50, seed), greedy())
        assert essence(completion) == essence(answer(off, random_prompt(50, seed), greedy()))
        assert_all_accepted(completion)


def test_a_hit_does_not_hide_prompt_logprobs(tiny):
    llm, params = drafted(tiny, tiny, 4), greedy(prompt_logprobs=1)
    [first], [second] = (llm.generate(random_prompt(64), params) for _ in range(2))
    assert len(first.prompt_logprobs) == 64
    assert first.prompt_logprobs == second.prompt_logprobs
    assert_all_accepted(second.outputs[0])


def test_preemption_neither_repeats_nor_loses_prompt_logprobs(tiny):
    prompts, params = [random_prompt(40, seed) for seed in range(3)], greedy(prompt_logprobs=1)
    llm = drafted(tiny, tiny, 2, num_gpu_blocks_override=6, max_num_batched_tokens=5)
    outputs, expected = llm.generate(prompts, params), plain(tiny).generate(prompts, params)
    assert llm._engine.stats().preemptions > 0
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.prompt_logprobs == wanted.prompt_logprobs
        assert output.outputs[0].token_ids == wanted.outputs[0].token_ids
        assert_all_accepted(output.outputs[0])


def test_the_first_token_does_not_wait_for_the_drafter(tiny):
    engine = drafted(tiny, tiny, 4, max_num_batched_tokens=16)._engine
    request = engine.input_processor.request(random_prompt(100), greedy())
    steps = [
        (
            len(request.output().outputs[0].token_ids),
            engine.stats().speculation.drafters["model"].steps,
        )
        for _ in engine.run([request])
    ]
    assert steps[6:8] == [(1, 0), (6, 1)]
