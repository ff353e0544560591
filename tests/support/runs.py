"""Short ways to run the engine and compare answers."""

import random
from pathlib import Path

import pytest

from forerun import LLM, SamplingParams
from forerun.engine.observers import StepObserver
from forerun.speculation.planning.planner import RowPrices
from support.models import VOCAB_SIZE

_SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_path(name) -> Path:
    path = _SHARED / name
    if not path.exists():
        # With the folder there, a skip would hide that a test has lost its file.
        assert not _SHARED.exists(), f"../shared has no {name}"
        pytest.skip(f"needs ../shared/{name}, which is not beside this checkout")
    return path


def plain(model, **options):
    return LLM(model, num_speculative_tokens=0, **options)


def drafted(model, drafter, length, **options):
    return LLM(model, speculative_model=drafter, num_speculative_tokens=length, **options)


def random_prompt(length, seed=0):
    return {"prompt_token_ids": random.Random(seed).choices(range(2, VOCAB_SIZE), k=length)}


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 32, "ignore_eos": True, **options})


def answer(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def essence(completion):
    """All that speculation must leave unchanged. Floats are compared bit for bit."""
    return (
        completion.token_ids,
        completion.text,
        completion.logprobs,
        completion.cumulative_logprob,
        completion.finish_reason,
        completion.stop_reason,
    )


def assert_all_accepted(completion):
    metrics = completion.spec_decode_metrics
    assert metrics.num_accepted_draft_tokens == metrics.num_draft_tokens > 0


def record_prompts(engine):
    """A list that gains a request's prompt whenever that request has news."""
    prompts, observer = [], StepObserver()
    observer.on_requests = lambda news: prompts.extend(request.prompt for request in news)
    engine.add_observer(observer)
    return prompts


def use_free_rows(llm, rows=200):
    """Makes time and rows cost the planner nothing, so that what it drafts no longer depends on
    the clock: every candidate with any chance is verified."""
    prices = RowPrices(0.0, [count * 1e-9 for count in range(rows)])
    llm._engine.speculator.planner.prices = lambda *_: prices
    return llm
