"""A pass that starts before the last one's tokens are read changes no answer."""

import pytest

from forerun import LLM, SamplingParams
from forerun.backends.torch.pending import pending_in
from support.runs import greedy, plain, random_prompt, use_free_rows

pytestmark = pytest.mark.gpu

EXACT = {"backend": "torch", "dtype": "float32"}
PROMPTS = [random_prompt(7 + 5 * seed, seed) for seed in range(4)]


def running_ahead(llm):
    """Has the engine treat its device as a GPU. Returns, for each pass, whether it ran ahead."""
    runner, passes = llm._engine.runner, []
    runner.backend.queue.runs_behind, forward = True, runner.forward

    def noted(spans):
        passes.append(bool(pending_in(spans)))
        return forward(spans)

    runner.forward = noted
    return passes


def answers(llm, params):
    outputs = [each.outputs[0] for each in llm.generate(PROMPTS, params, use_tqdm=False)]
    return [(each.token_ids, each.finish_reason) for each in outputs]


@pytest.mark.parametrize(
    "engine",
    [{}, {"max_num_seqs": 3}, {"num_gpu_blocks_override": 8}],
    ids=["all", "queue", "tight"],
)
def test_answers_are_the_same_and_no_pass_is_run_twice(tiny, engine):
    options = {"temperature": 0.9, "presence_penalty": 0.5, "stop_token_ids": list(range(5, 11))}
    params = [SamplingParams(max_tokens=30 + 3 * seed, seed=seed, **options) for seed in range(4)]
    expected = answers(plain(tiny), params)
    assert {reason for _, reason in expected} == {"stop", "length"}
    llm = plain(tiny, **EXACT, max_model_len=64, **engine)
    passes = running_ahead(llm)
    assert answers(llm, params) == expected
    assert sum(passes) > len(passes) / 2
    assert bool(llm._engine.stats().preemptions) == ("num_gpu_blocks_override" in engine)
    if not engine:
        assert len(passes) <= 1 + max(len(tokens) for tokens, _ in expected)


def test_drafters_get_their_turn_between_runs(tiny):
    params = greedy(max_tokens=60)
    expected = answers(plain(tiny), params)
    llm = use_free_rows(LLM(tiny, **EXACT))
    engine, passes = llm._engine, running_ahead(llm)
    prices = engine.speculator.planner.prices
    engine.speculator.planner.prices = lambda *given: prices(*given) if len(passes) > 25 else None
    assert answers(llm, params) == expected
    assert sum(passes[:25]) > 12 and not any(passes[-5:])
    assert sum(each.accepted for each in engine.stats().speculation.drafters.values()) > 0
