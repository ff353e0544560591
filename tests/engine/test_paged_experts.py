"""A model with experts that is larger than the free memory."""

import re

import pytest

from forerun import LLM
from forerun.backends.native import machine
from forerun.engine import memory
from forerun.errors import ModelError
from support.architectures import write_model
from support.runs import answer, essence, greedy, plain, random_prompt

# Each of the 3 layers has 32 experts of 3 * 96 * 320 floats.
EXPERTS_BYTES = 3 * 32 * 3 * 96 * 320 * 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 320}
    return write_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **sizes)


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(memory, "_WORKING_BYTES", 0)
    return lambda size: monkeypatch.setattr(machine, "free_memory", lambda: size)


def test_it_runs_from_its_mapping_and_says_what_that_costs(model, limit, caplog, monkeypatch):
    prompt, params = random_prompt(20), greedy(logprobs=2)
    expected = essence(answer(plain(model), prompt, params))
    assert "larger than" not in caplog.text
    limit(EXPERTS_BYTES // 3)
    monkeypatch.delattr(machine, "touch")  # nothing is read ahead
    llm = plain(model)
    assert essence(answer(llm, prompt, params)) == expected
    assert llm._engine.runner.weights.entry.size > EXPERTS_BYTES
    # An eighth of the experts is active, and two thirds of those are missing.
    assert re.search(r"larger than the free memory.* 3 MB for each generated token", caplog.text)


def test_what_every_token_reads_must_fit(model, limit):
    limit(EXPERTS_BYTES // 8)
    with pytest.raises(ModelError, match=r"is too large.*; use --quantization"):
        LLM(model)


def test_it_needs_the_cache(model, limit, monkeypatch):
    limit(EXPERTS_BYTES // 3)
    monkeypatch.setenv("FORERUN_CACHE_GB", "0.01")
    with pytest.raises(ModelError, match="higher FORERUN_CACHE_GB, so that its experts can stay"):
        LLM(model)
