"""The offline API, as a vLLM script uses it."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.backends.native import machine
from support.models import CYCLE, VOCAB_SIZE, write_llama, write_tokenizer
from support.runs import answer, assert_all_accepted, drafted, essence, greedy, plain, random_prompt


@pytest.fixture(scope="module")
def llm(tiny):
    return drafted(tiny, tiny, 3)


def test_a_vllm_script_runs_without_torch_or_transformers(tiny):
    script = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from forerun.entrypoints.llm import LLM
from forerun.sampling_params import SamplingParams
llm = LLM(model={tiny!r}, tensor_parallel_size=1, speculative_model={tiny!r},
          num_speculative_tokens=5, use_v2_block_manager=True, gpu_memory_utilization=0.8)
params = SamplingParams(temperature=0.8, top_p=0.95, use_beam_search=False, ignore_eos=True)
for output in llm.generate(["Hello", "red green"], params):
    [answer] = output.outputs
    print(output.prompt, len(answer.token_ids), answer.spec_decode_metrics.draft_acceptance_rate)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "Hello 16 1.0\nred green 16 1.0\n", run.stderr
    idle = next(line for line in run.stderr.splitlines() if "nothing to do here" in line)
    assert "use_v2_block_manager" in idle and "gpu_memory_utilization" in idle
    assert "Backend: native (" in run.stderr
    assert "Drafters: the target itself; chains of 5. Acceptance rule: exact." in run.stderr


def test_every_way_to_give_a_prompt(llm):
    ids = llm.get_tokenizer().encode(CYCLE)
    outputs = [
        *llm.generate(CYCLE, greedy()),
        *llm.generate([{"prompt": CYCLE}, {"prompt_token_ids": np.array(ids)}], [greedy()] * 2),
        *llm.generate(prompt_token_ids=[ids], sampling_params=greedy()),
        *llm.generate(prompt_token_ids=ids, sampling_params=greedy()),
        *llm.generate("the fox " + CYCLE, greedy(truncate_prompt_tokens=len(ids) - 1)),
    ]
    assert all(output.prompt_token_ids == ids for output in outputs[:5])
    assert outputs[5].prompt_token_ids == ids[1:]
    assert len({output.outputs[0].text for output in outputs[:5]}) == 1
    assert len({output.request_id for output in outputs}) == 6
    assert llm.generate([]) == []


def test_chat_builds_the_prompt_that_transformers_does(llm):
    first = [{"role": "user", "content": "the <b>fox</b>"}]
    second = [*first, {"role": "assistant", "content": "a lazy"}]
    template = llm.get_tokenizer().apply_chat_template
    for output, messages in zip(llm.chat([first, second]), (first, second), strict=True):
        expected = template(messages, add_generation_prompt=True, return_dict=False)
        assert output.prompt_token_ids == expected
    [output] = llm.chat(second, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt == template(second, continue_final_message=True, tokenize=False)


def test_the_generation_config_gives_defaults_and_end_tokens(tiny, llm, tmp_path):
    tokens = answer(llm, random_prompt(5), greedy(max_tokens=16)).token_ids
    ending = next(token for token in tokens if token != tokens[0])
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = {"eos_token_id": [0, ending], "top_k": 1, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(config))
    completion = plain(folder).generate(random_prompt(5))[0].outputs[0]
    assert completion.token_ids == tokens[: tokens.index(ending) + 1]
    assert completion.finish_reason == "stop"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ({"prompt_token_ids": []}, {}, "prompt is empty"),
        ({"prompt_token_ids": [1, VOCAB_SIZE]}, {}, "token id 300, outside.*0 to 299"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.5]}, {}, "token id 1.5"),
        ({"text": "a"}, {}, "A prompt must be text"),
        (7, {}, "A prompt must be text"),
        ("a\ud800", {}, "lone surrogate"),
        pytest.param("x" * 2000, {}, "2,000 tokens is too long", id="long"),
        pytest.param("x" * 10**7, {}, r"at least [\d,]+ tokens is too long", id="huge"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias holds the token id 999"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids holds"),
        ("a", {"logprobs": 21}, "at most 20"),
        ("a", {"allowed_token_ids": [0], "min_tokens": 2}, "No token can be sampled"),
    ],
)
def test_a_bad_request_is_named_and_leaves_the_engine_usable(llm, prompt, options, message):
    with pytest.raises(ForerunError, match=message):
        llm.generate(["fine", prompt], [greedy(), greedy(**options)])
    assert_all_accepted(answer(llm, CYCLE, greedy()))


def test_ctrl_c_at_any_line_leaves_the_engine_usable(tiny):
    llm, prompts = drafted(tiny, tiny, 3, block_size=4), [random_prompt(9), random_prompt(14)]
    params = greedy(max_tokens=7)
    expected = [essence(output.outputs[0]) for output in llm.generate(prompts, params)]

    def interrupted_at(moment):
        lines = iter(range(moment))

        def trace(frame, event, _):
            if "/forerun/engine/" in frame.f_code.co_filename:
                if event == "line" and next(lines, None) is None:
                    raise KeyboardInterrupt
                return trace
            return None

        sys.settrace(trace)
        try:
            llm.generate(prompts, params, use_tqdm=False)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    interruptions = 0
    while interrupted_at(interruptions * 13):
        interruptions += 1
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert [essence(output.outputs[0]) for output in outputs] == expected
        assert_all_accepted(outputs[0].outputs[0])
        assert llm._engine.stats().kv_usage == 0
    assert interruptions > 40


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json.*not valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no .*safetensors"),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "truncated"),
        (lambda folder: (folder / "tokenizer.json").write_text("[]"), "tokenizer.json is damaged"),
        (lambda folder: edit_config(folder, model_type="mamba"), "'mamba'.*llama"),
        (lambda folder: edit_config(folder, hidden_size="big"), "hidden_size must be"),
        (lambda folder: edit_config(folder, intermediate_size=8), r"\[136, 72\].*\[8, 72\]"),
    ],
)
def test_a_broken_model_is_refused_in_one_sentence(tiny, tmp_path, damage, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    damage(folder)
    for options in ({"model": folder}, {"model": tiny, "speculative_model": folder}):
        with pytest.raises(ForerunError, match=message) as caught:
            LLM(**options)
        assert "\n" not in str(caught.value)


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_read(tiny, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1_000_000)
    monkeypatch.setattr(np, "memmap", None)
    with pytest.raises(ForerunError, match=r"too large.*--quantization"):
        LLM(tiny)


def test_the_kv_budget_is_shared_and_bounds_the_context(tiny, caplog):
    block_bytes = 3 * 2 * 2 * 16 * 32 * 4  # layers, K and V, heads, slots, padded dims, fp32
    with caplog.at_level(logging.INFO):
        llm = drafted(tiny, tiny, 2, kv_cache_memory_bytes=10 * block_bytes)
    assert "limited to the 80 tokens" in caplog.text
    assert len(answer(llm, random_prompt(60), greedy()).token_ids) == 20
    with pytest.raises(ForerunError, match="holds 80 tokens, fewer than max_model_len"):
        LLM(tiny, num_gpu_blocks_override=5, max_model_len=81)
    with pytest.raises(ForerunError, match="the model's context is 1,024"):
        LLM(tiny, max_model_len=2000)


@pytest.mark.parametrize("padded_one", ["target", "drafter"])
def test_padded_vocabularies(tiny, tmp_path, padded_one):
    padded = write_llama(tmp_path, vocab_size=VOCAB_SIZE + 128)
    target, drafter = (padded, tiny) if padded_one == "target" else (tiny, padded)
    params = SamplingParams(temperature=3, seed=0, max_tokens=60, ignore_eos=True, logprobs=1)
    llm = drafted(target, drafter, 3)
    completion = answer(llm, CYCLE, params)
    assert essence(completion) == essence(answer(plain(target), CYCLE, params))
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0
    assert (max(completion.token_ids) >= VOCAB_SIZE) == (padded_one == "target")
    assert llm._engine.speculator.drafter_set.fixed, "the drafter was dropped"


def test_a_drafter_with_other_tokens_is_refused(tiny, tmp_path):
    other = write_llama(tmp_path)
    write_tokenizer(tmp_path, "sphinx of black quartz judge my vow while waltzing nymphs vex " * 9)
    with pytest.raises(ForerunError, match=r"different vocabulary: token 258 is '.+' there and"):
        drafted(tiny, other, 3)
