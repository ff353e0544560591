"""How often a step makes the host wait for the device, and what a lost device does."""

import asyncio

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from forerun import LLM, AsyncLLM
from forerun.backends.backend import Precision, Span
from forerun.backends.ops import Matrix
from forerun.backends.sampling import PLAIN_GREEDY
from forerun.backends.torch import backend as torch_backend
from forerun.engine.observers import StepObserver
from forerun.errors import DeviceError, EngineError
from forerun.speculation.planning.pacing import Pacer
from support.runs import (
    answer,
    assert_all_accepted,
    drafted,
    greedy,
    plain,
    random_prompt,
    use_free_rows,
)

pytestmark = pytest.mark.gpu

EXACT = {"backend": "torch", "dtype": "float32"}
READS = {"cpu", "tolist", "item", "nonzero", "unique", "__bool__", "__int__", "__float__"}


class ReadCounter(TorchFunctionMode, StepObserver):
    """Counts the calls that wait for a GPU, in each step."""

    def __init__(self):
        super().__init__()
        self.by_step = [0]

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.by_step[-1] += function.__name__ in READS
        return function(*arguments, **(keywords or {}))

    def on_requests(self, requests):
        self.by_step.append(0)


def counted(llm, params, batch=6):
    """The answers to a batch, and the reads of each step."""
    counter = ReadCounter()
    llm._engine.add_observer(counter)
    with counter:
        prompts = [random_prompt(9 + seed, seed) for seed in range(batch)]
        outputs = llm.generate(prompts, params, use_tqdm=False)
    return [output.outputs[0] for output in outputs], counter.by_step[:-1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logprobs": 5},
        {"logprobs": 0, "temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.1, "seed": 1},
    ],
    ids=["greedy", "logprobs", "sampled"],
)
def test_a_step_reads_once_with_recycling_and_any_options(tiny, options):
    llm, params = use_free_rows(LLM(tiny, **EXACT)), greedy(max_tokens=12, **options)
    answers, reads = counted(llm, params)
    assert set(reads) == {1}
    assert llm._engine.stats().speculation.drafters["recycling"].steps
    assert sum(each.spec_decode_metrics.num_draft_tokens for each in answers)
    expected = answer(plain(tiny), random_prompt(9), params)
    assert answers[0].token_ids == expected.token_ids
    assert answers[0].cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


def test_a_prompt_is_scored_with_one_more_read(tiny):
    params = greedy(max_tokens=1, prompt_logprobs=2)
    assert counted(plain(tiny, **EXACT), params, batch=1)[1] == [2]


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("length", [5, None], ids=["fixed", "planned"])
def test_a_whole_chain_takes_one_read(tiny, monkeypatch, length, temperature):
    monkeypatch.setattr(Pacer, "next_frontier", lambda *_: {})  # it would widen the tree afterwards
    llm = use_free_rows(drafted(tiny, tiny, length, default_drafters=False, **EXACT))
    params = greedy(max_tokens=13, temperature=temperature, seed=2)
    answers, reads = counted(llm, params)
    assert max(reads) == 2
    assert answers[0].token_ids == answer(plain(tiny), random_prompt(9), params).token_ids
    for each in answers:
        metrics = each.spec_decode_metrics
        assert metrics.num_accepted_draft_tokens > metrics.num_spec_steps
        if length:
            assert_all_accepted(each)


@pytest.mark.parametrize("path", ["plain", "kernels"])
def test_a_program_takes_pending_tokens(request, path):
    if path == "kernels":
        request.getfixturevalue("kernels")
    backend = torch_backend.TorchBackend("cpu" if path == "plain" else "auto")
    table = Matrix("table", 8, 8, "float32", lambda: np.eye(8, dtype=np.float32))
    weights = backend.load([table], Precision(exact=True), id)
    program = backend.compile(lambda ops: [ops.embed(table)], weights)
    logits = torch.eye(10, device=backend.device)[[3, 9, 5]]
    three, beyond, five = backend.queue.sample_later(logits, [PLAIN_GREEDY] * 3, 1)
    [rows] = program([Span([1, five, three], 0, []), Span([2], 0, []), Span([beyond], 0, [])])
    assert rows.argmax(1).tolist() == [1, 5, 3, 2, 0]


def lose_device(monkeypatch, engine):
    """From now on every call fails, as after an illegal address."""

    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(engine.runner, "forward", fail)
    monkeypatch.setattr(torch_backend, "_synchronize", fail)


def test_a_lost_device_is_named_at_once(tiny, monkeypatch, caplog):
    llm = plain(tiny, **EXACT)
    lose_device(monkeypatch, llm._engine)
    for _ in range(2):
        with pytest.raises(DeviceError, match=r"has failed \(CUDA error: an illegal.*restart it"):
            answer(llm, random_prompt(5), greedy())
    assert "one by one" not in caplog.text


@pytest.mark.parametrize("place", ["forward", "schedule"])
def test_a_lost_device_fails_the_health_check(tiny, monkeypatch, place):
    async def run():
        llm = AsyncLLM(tiny, **EXACT)
        engine = llm._client.engine
        lose_device(monkeypatch, engine)
        if place == "schedule":  # outside any pass
            monkeypatch.setattr(engine.scheduler, "schedule", engine.runner.forward)
        with pytest.raises(EngineError, match="illegal memory access"):
            async for _ in llm.generate(random_prompt(5), greedy(), "one"):
                pass
        with pytest.raises(EngineError, match="cannot use it again"):
            await llm.check_health()

    asyncio.run(run())
