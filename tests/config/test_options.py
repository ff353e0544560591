import math

import numpy as np
import pytest
import torch

from forerun import ForerunError, SamplingParams
from forerun.config.spellings import engine_config


def config(**options):
    return engine_config({"model": "m", **options})


@pytest.mark.parametrize(
    "spelling",
    [
        {"speculative_config": {"model": "d", "num_speculative_tokens": 4}},
        {"speculative_config": '{"method": "draft_model", "model": "d"}', "spec_tokens": 4},
        {"speculative_config": {"model": "d", "num-speculative-tokens": 4, "revision": None}},
        {"draft_model": "d", "parallel_decoding_lookahead": 5},
    ],
)
def test_spellings_of_a_draft_model(spelling):
    found = config(**spelling)
    assert (found.speculative_model, found.num_speculative_tokens) == ("d", 4)


def test_other_spellings():
    flat = config(speculative_model="[ngram]", ngram_prompt_lookup_max=4)
    for method in ("ngram", "suffix"):
        assert config(speculative_config={"method": method, "prompt_lookup_max": 4}) == flat
    assert config(parallel_decoding_lookahead=1).num_speculative_tokens == 0
    assert config(dtype=torch.bfloat16).dtype == "bfloat16"
    assert config(dtype="half").dtype == "float16"


def test_idle_options_change_nothing():
    idle = {"swap_space": 4, "enable_sleep_mode": False, "trust_remote_code": True}
    assert config(**idle) == config()
    assert sorted(config(**idle).idle_options) == sorted(idle)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 5}, "no option 'max_model_length'; did you mean 'max_model_len'"),
        ({"speculative_config": {"num_spec_tokens": 1}}, "did you mean 'num_speculative_tokens'"),
        ({"enable_sleep_mode": True}, "enable_sleep_mode=True is not supported"),
        ({"speculative_config": {"subfolder": "eagle3"}}, "subfolder='eagle3' is not"),
        ({"speculative_config": {"method": "xpress"}}, "'xpress' is not supported"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a drafter"),
        ({"speculative_config": {"model": "a"}, "speculative_model": "b"}, "given twice"),
        ({"speculative_config": "{"}, "not valid JSON"),
        ({"quantization": "fp4"}, "one of int8, int4"),
        ({"threads": 0}, "threads must be a whole number from 1"),
        ({"num_speculative_tokens": 65}, "from 0 to 64"),
        ({"ngram_prompt_lookup_min": 3, "ngram_prompt_lookup_max": 2}, "exceeds"),
    ],
)
def test_bad_engine_options(options, message):
    with pytest.raises(ForerunError, match=message):
        config(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": True},
        {"best_of": 1, "n": 2},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_p": 1.1},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 2},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"logprobs": -1},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: math.inf}},
        {"allowed_token_ids": []},
        {"stop": ""},
        {"stop": [1]},
        {"bad_words": [" "]},
        {"truncate_prompt_tokens": 0},
        {"use_beam_search": True},
        {"temprature": 1},
    ],
    ids=str,
)
def test_a_bad_sampling_option_is_named(options):
    with pytest.raises(ForerunError, match=next(iter(options))):
        SamplingParams(**options)


def test_sampling_options_take_what_scripts_pass():
    params = SamplingParams(top_k=np.int64(-1), stop="x", logit_bias={"5": 1}, temperature=None)
    assert params == SamplingParams(top_k=-1, stop=["x"], logit_bias={5: 1.0})
    assert repr(SamplingParams(max_tokens=3.0).max_tokens) == "3"
    assert SamplingParams(max_tokens=None).clone().max_tokens is None
