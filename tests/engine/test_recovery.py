"""A fault in the engine's own books fails only the request that causes it."""

import asyncio

import pytest

from forerun.engine.async_client import AsyncEngineClient
from support.runs import answer, assert_all_accepted, drafted, essence, greedy, plain, random_prompt


@pytest.mark.parametrize("stage", ["allocate", "reserve_draft", "commit", "release"])
def test_a_fault_in_the_cache_manager(tiny, stage):
    engine = drafted(tiny, tiny, 3, max_num_seqs=4, num_gpu_blocks_override=256)._engine
    prompts = [random_prompt(20, seed) for seed in range(6)]
    method, pool = getattr(engine.cache, stage), engine.cache.groups[0].pool

    def breaking(sequence, *arguments):
        if sequence.tokens[:20] == prompts[2]["prompt_token_ids"]:
            while pool.available:  # and leaves the books in a mess
                pool.take()
            raise RuntimeError("broken")
        return method(sequence, *arguments)

    async def run(client):
        requests = [engine.input_processor.request(prompt, greedy()) for prompt in prompts]
        calls = [client.complete([request]) for request in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    setattr(engine.cache, stage, breaking)
    client = AsyncEngineClient(engine)
    try:
        results, reference = asyncio.run(run(client)), plain(tiny)
    finally:
        client.stop()
    if stage != "release":  # by then its answer is whole
        assert isinstance(results[2], RuntimeError)
        del prompts[2], results[2]
    for prompt, [output] in zip(prompts, results, strict=True):
        assert essence(output.outputs[0]) == essence(answer(reference, prompt, greedy()))
        assert_all_accepted(output.outputs[0])
    assert engine.stats().kv_usage == 0
