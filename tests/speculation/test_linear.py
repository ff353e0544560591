"""`forerun warm`, the linear drafter that it prepares, and warming while a server is idle."""

import asyncio
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from forerun import LLM, AsyncLLM
from forerun.cli.main import main
from forerun.engine import async_client
from forerun.speculation.drafters import catalog
from forerun.training import warming
from support.runs import answer, essence, greedy, plain, random_prompt, use_free_rows


@pytest.fixture(autouse=True)
def maps(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path))
    return lambda: list(tmp_path.glob("warm/*"))


def test_the_regression_finds_a_linear_law():
    numbers = np.random.default_rng(0)
    law, bias = numbers.normal(size=(6, 10)), numbers.normal(size=6)
    inputs = numbers.normal(100, np.repeat([30, 1], [6, 4]), (9000, 10)).astype(np.float32)
    sums = warming.RidgeSums()
    for part in np.split(inputs, 3):
        sums.add(part, (part @ law.T + bias).astype(np.float32))
    found = sums.solve()
    assert found.tokens == 9000
    np.testing.assert_allclose(found.weights, warming._SPREAD * law, atol=0.02)
    mean = inputs.mean(0, np.float64)
    np.testing.assert_allclose(found.weights @ mean + found.bias, law @ mean + bias, atol=0.05)


def test_a_warmed_model_drafts_text_that_it_has_not_seen(language, backend, maps):
    model, params = language.path, greedy(max_tokens=60)
    assert "linear" not in LLM(model)._engine.stats().speculation.drafters
    assert main(["warm", model, "--tokens", "1500", "--backend", "native"]) == 0
    [path] = maps()
    assert path.stat().st_mode & 0o077 == 0

    llm = use_free_rows(LLM(model, ngram_prompt_lookup_min=999))
    prompt = language.prompt(3)
    assert answer(llm, prompt, params).token_ids == answer(plain(model), prompt, params).token_ids
    stats = llm._engine.stats().speculation.drafters["linear"]
    assert stats.right_first_choices > 0.3 * stats.first_choices > 3
    assert stats.accepted > 5


def test_a_map_is_made_once_and_again_if_it_is_damaged(tiny, maps, capsys):
    command = ["warm", tiny, "--tokens", "200"]
    main(command)
    [path] = maps()
    made, inode = path.read_bytes(), path.stat().st_ino
    main(command)
    assert path.stat().st_ino == inode

    path.write_bytes(made[:-9])
    llm, prompt = use_free_rows(LLM(tiny)), random_prompt(5)
    assert essence(answer(llm, prompt, greedy())) == essence(answer(plain(tiny), prompt, greedy()))
    assert "linear" not in llm._engine.stats().speculation.drafters
    main(command)
    assert path.read_bytes() == made


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it reads the state of a process")
def test_an_idle_server_warms_its_model_and_stops_that_for_a_request(tiny, monkeypatch):
    monkeypatch.setattr(catalog, "_WORTH_WARMING", 0)
    monkeypatch.setattr(async_client, "IDLE_SECONDS", 0.05)
    llm = AsyncLLM(tiny, threads=1)
    warmer, engine = llm._client._warmer, llm._client.engine
    wait_for(lambda: warmer._process)
    process = warmer._process
    wait_for(lambda: os.sched_getscheduler(process.pid) == os.SCHED_IDLE)
    if os.geteuid() == 0:  # or it would wait for every other test
        os.sched_setscheduler(process.pid, os.SCHED_OTHER, os.sched_param(0))
        os.setpriority(os.PRIO_PROCESS, process.pid, 0)
    wait_for(lambda: engine.speculator.drafter_set.warmable.warmed_tokens)

    def is_stopped():
        return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"

    step, steps = engine.step, []

    def watched_step():
        wait_for(is_stopped)
        steps.append(1)
        return step()

    async def ask():
        return [output async for output in llm.generate(random_prompt(5), greedy(), "a")][-1]

    engine.step = watched_step
    use_free_rows(SimpleNamespace(_engine=engine))
    metrics = asyncio.run(ask()).outputs[0].spec_decode_metrics
    assert steps and metrics.draft_tokens_by_drafter["linear"] > 0
    wait_for(lambda: not is_stopped())
    llm.shutdown()
    assert process.poll() is not None


def test_nothing_is_started_where_that_is_turned_off(tiny, monkeypatch):
    monkeypatch.setattr(catalog, "_WORTH_WARMING", 0)
    for options in ({"warm_when_idle": False}, {"default_drafters": False}):
        llm = AsyncLLM(tiny, **options)
        assert not llm._client._warmer.is_due
        llm.shutdown()
