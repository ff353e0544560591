"""The whole path, with a model and a drafter that transformers' modules learnt on a toy language.

The drafters are trained briefly and at one depth, so that drafts are often right and often not.
"""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from forerun import LLM
from forerun.sampling.structured import StructuredOutputsParams
from support.drafts import drafter_of, engine_of
from support.mtp import (
    AssistantOracle,
    MtpOracle,
    sentences,
    teach_assistant,
    teach_model,
    teach_mtp,
)
from support.runs import greedy, plain, use_free_rows
from support.training import train

PROMPTS = [{"prompt_token_ids": ids[:5].tolist()} for ids in sentences(4, seed=-1)]
SMALL = {"max_model_len": 96, "threads": 1}
DEPTH = 3


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    oracle = MtpOracle(tmp_path_factory.mktemp("qwen"), "qwen35")
    teach_model(oracle)
    teach_mtp(oracle, 14)
    oracle.save()
    return oracle


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    oracle = AssistantOracle(tmp_path_factory.mktemp("gemma"))
    teach_model(oracle)
    teach_assistant(oracle, 40)
    oracle.save()
    return oracle


@pytest.fixture(params=["qwen", "gemma"])
def oracle(request):
    return request.getfixturevalue(request.param)


def drafting(oracle, **options):
    drafter = getattr(oracle, "drafter_path", None)
    return LLM(oracle.path, speculative_model=drafter, **SMALL | options)


def oracle_histogram(oracle, tokens, start):
    """How many greedy chains have 0, 1, ... tokens accepted, on the way to these tokens."""
    histogram, known = [0] * (DEPTH + 1), start + 1
    while (room := min(DEPTH, len(tokens) - known - 1)) > 0:
        right = 0
        while right < room:
            guess = oracle.logits(tokens[:known], tokens[known : known + right]).argmax()
            if guess != tokens[known + right]:
                break
            right += 1
        histogram[right] += 1
        known += right + 1
    return histogram


def test_acceptance_by_position_is_the_oracles(oracle):
    llm, total = drafting(oracle, dtype="float32", num_speculative_tokens=DEPTH), [0] * (DEPTH + 1)
    for output in llm.generate(PROMPTS, greedy(max_tokens=15), use_tqdm=False):
        [completion], prompt = output.outputs, output.prompt_token_ids
        expected = oracle_histogram(oracle, [*prompt, *completion.token_ids], len(prompt))
        ours = completion.spec_decode_metrics.acceptance_histogram
        assert [*ours, *[0] * DEPTH][: DEPTH + 1] == expected
        total = list(map(sum, zip(total, expected, strict=True)))
    assert sum(total[1:]) > total[0] and sum(total[2:]) and sum(total[:DEPTH])


@pytest.mark.parametrize("length", [None, DEPTH])
def test_the_same_tokens_under_sampling_grammars_and_preemption(backend, oracle, length):
    grammar = StructuredOutputsParams(regex="[!-*]{12,30}")
    params = [
        greedy(max_tokens=40, logprobs=1),
        greedy(max_tokens=40, logprobs=1, temperature=0.8, seed=3),
        greedy(max_tokens=40, structured_outputs=grammar, ignore_eos=False),
        greedy(max_tokens=40, stop_token_ids=[PROMPTS[3]["prompt_token_ids"][2]]),
    ]
    options = SMALL | backend.steady | {"max_model_len": 48}
    expected = plain(oracle.path, **options).generate(PROMPTS, params, use_tqdm=False)
    tight = {"num_gpu_blocks_override": 4, "max_num_batched_tokens": 24}
    llm = use_free_rows(drafting(oracle, num_speculative_tokens=length, **options, **tight), 12)
    outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    assert [backend.essence(output.outputs[0]) for output in outputs] == [
        backend.essence(output.outputs[0]) for output in expected
    ]
    stats = engine_of(llm).stats()
    assert stats.preemptions
    assert stats.speculation.drafters[drafter_of(llm).name].accepted


def test_training_tunes_a_stale_layer(qwen, tmp_path):
    oracle = MtpOracle(tmp_path / "model", "qwen35")
    oracle.model.load_state_dict(qwen.model.state_dict())
    oracle.save()
    tuned = train(oracle.path, tmp_path / "tuned", init="mtp", conversations=16, steps=160)

    def rate(**options):
        llm = LLM(oracle.path, num_speculative_tokens=1, **SMALL, **options)
        llm.generate(PROMPTS, greedy(max_tokens=15), use_tqdm=False)
        stats = engine_of(llm).stats().speculation.drafters["mtp"]
        return stats.right_first_choices / stats.first_choices

    assert rate() < 0.3 and rate(speculative_model=tuned) > 0.6
    assert json.loads(Path(tuned, "config.json").read_text())["forerun"]["format_version"] == 1
    with safe_open(Path(tuned, "model.safetensors"), "pt") as file:
        assert set(file.keys()) == set(oracle.tensors())


def test_a_fixed_length_still_takes_predictions(qwen):
    llm = drafting(qwen, num_speculative_tokens=DEPTH)
    [first] = llm.generate(PROMPTS[0], greedy(), use_tqdm=False)
    llm.generate(PROMPTS[0], greedy(prediction=first.outputs[0].text), use_tqdm=False)
    assert engine_of(llm).stats().speculation.drafters["prediction"].accepted >= 20
