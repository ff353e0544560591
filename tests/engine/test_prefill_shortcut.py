"""Layers that only read shared KV run on the rows that get logits, and nothing else changes."""

import numpy as np
import pytest

from forerun.engine.observers import StepObserver
from support.architectures import write_model
from support.runs import answer, drafted, greedy, plain, random_prompt

PARAMS = greedy(max_tokens=12, logprobs=2, temperature=1.0, seed=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gemma4"), "gemma4_text")


def without_shortcut(model, **options):
    llm = plain(model, **options)
    llm._engine.runner.shortcut = None
    return llm


def count_upper_rows(llm):
    """A list that gains the rows of each pass through the shortcut's last layers."""
    shortcut, counts = llm._engine.runner.shortcut, []
    upper = shortcut.upper
    shortcut.upper = lambda spans, x: counts.append(len(x)) or upper(spans, x)
    return counts


def test_one_row_of_a_prompt_reaches_the_last_layers(backend, model):
    llm, prompt = plain(model, max_num_batched_tokens=32, **backend.steady), random_prompt(90)
    counts = count_upper_rows(llm)
    expected = answer(without_shortcut(model, **backend.steady), prompt, PARAMS)
    assert backend.essence(answer(llm, prompt, PARAMS)) == backend.essence(expected)
    assert counts == [1]


def test_prompts_share_a_pass_with_drafts(backend, model):
    prompts = [random_prompt(length, seed=length) for length in (5, 70, 1, 45)]
    whole = without_shortcut(model, **backend.steady)
    expected = [backend.essence(answer(whole, prompt, PARAMS)) for prompt in prompts]
    llm = drafted(model, model, 3, max_num_batched_tokens=32, **backend.steady)
    counts = count_upper_rows(llm)
    completions = [out.outputs[0] for out in llm.generate(prompts, PARAMS, use_tqdm=False)]
    assert list(map(backend.essence, completions)) == expected
    assert max(counts) >= 4  # a root and its drafts, beside a prompt's chunk
    assert all(c.spec_decode_metrics.num_accepted_draft_tokens for c in completions)


def test_whatever_reads_a_prompt_s_states_gets_them_all(model):
    prompts, results = [random_prompt(40), random_prompt(30, seed=1)], []
    for llm in (plain(model), without_shortcut(model)):
        params = [greedy(max_tokens=1, prompt_logprobs=1), PARAMS]
        scored, _ = llm.generate(prompts, params, use_tqdm=False)
        seen, observer = [], StepObserver()
        observer.aux_layers = ()
        observer.on_hidden_states = lambda *event, seen=seen: seen.append(event[-1].hidden)
        llm._engine.add_observer(observer)
        answer(llm, random_prompt(20, seed=2), greedy(max_tokens=1))
        assert np.concatenate(seen).any(axis=1).all()
        results.append((scored.prompt_logprobs, np.concatenate(seen).tolist()))
    assert results[0] == results[1]


def test_a_mean_is_over_every_row(model):
    llms = [load(model, task="embed", pooling="mean") for load in (plain, without_shortcut)]
    ours, whole = (llm.embed(random_prompt(40), use_tqdm=False)[0].outputs for llm in llms)
    assert ours.embedding == whole.embedding


def test_the_costs_count_the_rows_that_were_left_out_for_less(model):
    llm, shapes = plain(model), []
    llm._engine.speculator.planner.costs.record = lambda shape, _: shapes.append(shape.rows)
    answer(llm, random_prompt(51), greedy(max_tokens=2))
    assert 18 < shapes[0] < 26  # the shared half of the layers has the wider MLPs
    assert shapes[1:] == [1]


def test_other_models_have_no_shortcut(tiny):
    assert plain(tiny)._engine.runner.shortcut is None
