import asyncio
import itertools
import logging
from contextlib import aclosing

import numpy as np
import pytest
import torch

from forerun import AsyncLLM, EngineError, ForerunError
from forerun.engine import stats
from support.models import CYCLE
from support.runs import answer, assert_all_accepted, essence, greedy, plain, random_prompt
from support.servers import Turnstile, wait_until


@pytest.fixture
def llm(tiny):
    made = AsyncLLM(
        tiny,
        speculative_model=tiny,
        speculative_model_quantization="none",
        num_speculative_tokens=3,
        max_num_seqs=4,
        num_gpu_blocks_override=256,
    )
    yield made
    made.shutdown()


async def last_answer(llm, prompt, params):
    outputs = [output async for output in llm.generate(prompt, params)]
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    final = outputs[-1].outputs[0]
    assert all(final.text.startswith(output.outputs[0].text) for output in outputs)
    return final


async def together(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def test_concurrent_requests_equal_plain_decoding_on_any_event_loop(llm, tiny):
    reference, params = plain(tiny), greedy(logprobs=2)
    for seed in range(2):
        prompts = [random_prompt(5 + 20 * i, seed) for i in range(8)]
        answers = asyncio.run(together(*(last_answer(llm, p, params) for p in prompts)))
        for prompt, found in zip(prompts, answers, strict=True):
            assert essence(found) == essence(answer(reference, prompt, params))
            assert_all_accepted(found)


def test_abort_ends_the_stream_and_an_id_is_used_once(llm):
    turnstile = Turnstile(llm._engine)

    async def run():
        turnstile.allow(1)
        outputs = llm.generate(CYCLE, greedy(max_tokens=500), "mine")
        await anext(outputs)
        with pytest.raises(ForerunError, match="in use"):
            await anext(llm.generate(CYCLE, greedy(), "mine"))
        await llm.abort("mine")
        turnstile.allow()
        return [output async for output in outputs][-1]

    last = asyncio.run(run())
    assert (last.request_id, last.finished) == ("mine", True)
    assert last.outputs[0].finish_reason == "abort" and len(last.outputs[0].token_ids) <= 5


def test_closing_the_generator_frees_the_blocks(llm):
    engine = llm._engine
    turnstile = Turnstile(engine)

    async def run():
        turnstile.allow(1)
        async with aclosing(llm.generate(CYCLE, greedy(max_tokens=500))) as outputs:
            await anext(outputs)

    asyncio.run(run())
    turnstile.allow()
    wait_until(lambda: engine.stats().kv_usage == 0)
    assert turnstile.steps <= 2


def test_a_fault_that_passes_fails_nobody(llm, tiny):
    speculator = llm._engine.speculator
    learn, steps = speculator.learn, itertools.count()
    speculator.learn = lambda *arguments: 1 / 0 if next(steps) == 3 else learn(*arguments)
    results = asyncio.run(together(*(last_answer(llm, "red", greedy()) for _ in range(6))))
    assert next(steps) > 3
    assert list(map(essence, results)) == [essence(answer(plain(tiny), "red", greedy()))] * 6


@pytest.mark.parametrize(
    "method",
    [
        "forerun.speculation.speculator.Speculator.warn_of_idle_options",
        "forerun.engine.output_processor.CompletionState.append",
        "forerun.engine.output_processor.CompletionState.output",
    ],
)
def test_a_fault_at_any_stage_of_a_request_leaves_the_engine_working(llm, monkeypatch, method):
    with monkeypatch.context() as patch:
        patch.setattr(method, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            asyncio.run(last_answer(llm, "red", greedy()))
    assert_all_accepted(asyncio.run(last_answer(llm, "red", greedy())))
    assert llm._engine.stats().kv_usage == 0


def test_after_shutdown_calls_raise(llm):
    llm.shutdown()
    for result in asyncio.run(together(llm.check_health(), last_answer(llm, "a", greedy()))):
        assert isinstance(result, EngineError)


def test_mean_pooling_is_the_oracles_at_any_chunk_size(tiny, tiny_oracle):
    prompt = random_prompt(50)
    options = {"task": "embed", "pooling": "mean"}
    chunked = AsyncLLM(tiny, max_num_batched_tokens=7, **options)
    small = asyncio.run(chunked.embed(prompt)).outputs.embedding
    large = plain(tiny, **options).embed(prompt, use_tqdm=False)[0].outputs.embedding
    with torch.no_grad():
        states = tiny_oracle.model(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state
    mean = states[0].mean(0)
    assert small == large
    np.testing.assert_allclose(small, mean / mean.norm(), atol=1e-4)


def test_the_periodic_log_line(llm, monkeypatch, caplog):
    monkeypatch.setattr(stats, "_LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "forerun"):
        asyncio.run(last_answer(llm, CYCLE, greedy(max_tokens=33)))
    line = [message for message in caplog.messages if "tokens/s" in message][-1]
    assert line.endswith(
        "0 running, 0 waiting; KV 0.0% used. Draft acceptance rate 1.000, system efficiency "
        "1.000; 24 accepted, 24 drafted, 32 emitted."
    )
