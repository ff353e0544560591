"""vLLM's options that work here have their effect on a running engine."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from forerun import ForerunError, SamplingParams
from forerun.config.model_overrides import with_overrides
from support.models import write_llama
from support.runs import answer, greedy, plain, random_prompt


def test_idle_options_are_named_in_one_line(tiny, caplog):
    idle = {"swap_space": 4, "enforce_eager": True, "distributed_executor_backend": "mp"}
    with caplog.at_level(logging.INFO):
        plain(tiny, **idle, backend="native")
    [line] = [line for line in caplog.messages if "Accepted" in line]
    assert all(name in line for name in idle)


@pytest.mark.parametrize(("backend", "nearest"), [("native", "int8"), ("torch", "auto")])
def test_an_fp8_cache_gets_the_nearest_type(tiny, backend, nearest, caplog):
    def logprobs(kind):
        llm = plain(tiny, backend=backend, kv_cache_dtype=kind)
        return answer(llm, random_prompt(20), greedy(max_tokens=4, logprobs=1)).logprobs

    with caplog.at_level(logging.INFO):
        found = logprobs("fp8")
    assert any("kv_cache_dtype fp8" in line for line in caplog.messages)
    assert found == logprobs(nearest)
    assert (found == logprobs("auto")) == (nearest == "auto")


def test_a_seed_of_minus_one_is_no_seed(tiny):
    params = SamplingParams(seed=-1, ignore_eos=True)
    texts = {answer(plain(tiny, seed=-1), "red", params).text for _ in range(3)}
    assert len(texts) == 3


@pytest.fixture(scope="module")
def opinionated(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("opinionated") / "model")
    own = {"temperature": 0.6, "top_k": 7, "max_new_tokens": 2, "eos_token_id": [0, 5]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    return folder


def test_the_source_of_sampling_defaults(opinionated, tmp_path):
    def defaults(**options):
        llm = plain(opinionated, **options)
        # The model's end tokens hold under every choice.
        assert answer(llm, "red", SamplingParams(allowed_token_ids=[5])).token_ids == [5]
        return llm.get_default_sampling_params()

    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 9}')
    assert defaults() == SamplingParams(temperature=0.6, top_k=7)
    assert defaults(generation_config="vllm") == SamplingParams()
    assert defaults(generation_config=tmp_path) == SamplingParams(top_p=0.5, max_tokens=9)
    changes = {"top_k": 3, "presence_penalty": 1.5}
    assert defaults(override_generation_config=changes) == SamplingParams(
        temperature=0.6, **changes
    )


def test_max_new_tokens_limits_every_answer(tiny):
    llm = plain(tiny, override_generation_config={"max_new_tokens": 5})
    lengths = [len(answer(llm, "red", greedy(max_tokens=n)).token_ids) for n in (3, 9, None)]
    assert lengths == [3, 5, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"override_generation_config": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"override_generation_config": {"top_p": 2}}, "top_p must be"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "max_new_tokens must be"),
        ({"generation_config": Path(__file__).parent}, "has no generation_config.json"),
    ],
)
def test_a_bad_generation_config_is_refused_at_the_start(tiny, options, message):
    with pytest.raises(ForerunError, match=message):
        plain(tiny, **options)


LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_theta": 50.0}, LINEAR | {"rope_theta": 50.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
        (
            {"rope_parameters": LINEAR | {"factor": 2.0}},
            LINEAR | {"factor": 2.0, "rope_theta": 500.0},
        ),
        (
            {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}},
            {"rope_type": "default", "rope_theta": 70.0},
        ),
    ],
)
@pytest.mark.parametrize("older_file", [False, True])
def test_hf_overrides_give_transformers_logprobs(tmp_path, overrides, meant, older_file):
    model = write_llama(
        tmp_path, num_hidden_layers=1, rope_parameters=LINEAR | {"rope_theta": 500.0}
    )
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, rope_parameters=meant)
    if older_file:
        config = json.loads((tmp_path / "config.json").read_text())
        del config["rope_parameters"]
        config |= {"rope_theta": 500.0, "rope_scaling": LINEAR}
        (tmp_path / "config.json").write_text(json.dumps(config))
    prompt = random_prompt(40)
    found = answer(plain(model, hf_overrides=overrides), prompt, greedy(max_tokens=1, logprobs=0))
    expected = (
        oracle(torch.tensor([prompt["prompt_token_ids"]])).logits[0, -1].log_softmax(-1).max()
    )
    assert found.cumulative_logprob == pytest.approx(expected.item(), abs=1e-4)


def test_overrides_reach_a_wrapped_text_model():
    ropes = {"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 3}}
    config = {"model_type": "outer", "text_config": {"a": 1, "b": 1, "rope_parameters": ropes}}
    text = with_overrides(config, {"rope_theta": 7, "text_config": {"b": 2}})["text_config"]
    assert (text["a"], text["b"]) == (1, 2)
    assert text["rope_parameters"] == ropes | {"full_attention": {"rope_theta": 7}}
    assert with_overrides(config, {}) == config
