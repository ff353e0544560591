"""Adapters in batches, under speculation, on quantized bases and in the prefix cache."""

import asyncio
import shutil

import numpy as np
import pytest
import torch

from forerun import LLM, AsyncLLM, ForerunError, LLMEngine
from forerun.lora.request import LoRARequest
from support.adapters import TOKENS, assert_as_peft, our_scores, request_for, write_adapter
from support.architectures import eager_oracle, edit_json, write_model
from support.models import load_oracle, write_llama
from support.runs import assert_all_accepted, drafted, essence, greedy, plain, random_prompt

PARAMS = greedy(max_tokens=12, logprobs=2)


def answers(llm, prompts, wanted, params=PARAMS):
    outputs = llm.generate(prompts, params, lora_request=wanted, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


def assert_mixed_as_alone(llm, wanted, essence=essence, params=PARAMS, lengths=(30, 3, 9, 41)):
    """The base's answers come first, before any adapter has run."""
    each = [None, *wanted, None, *wanted]
    prompts = [random_prompt(lengths[at % len(lengths)], at) for at in range(len(each))]
    alone = [answers(llm, *pair, params)[0] for pair in zip(prompts, each, strict=True)]
    llm.reset_prefix_cache()
    assert list(map(essence, answers(llm, prompts, each, params))) == list(map(essence, alone))
    assert answers(llm, prompts[1], None, params)[0].logprobs != alone[1].logprobs


@pytest.fixture
def wanted(adapters):
    return [request_for(folder) for folder, _ in adapters]


def test_greedy_tokens_are_those_of_peft(backend, tiny, adapters):
    llm = plain(tiny, enable_lora=True, threads=1)
    for folder, oracle in adapters:
        settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
        expected = oracle.generate(input_ids=torch.tensor([TOKENS]), **settings)[0, len(TOKENS) :]
        assert answers(llm, TOKENS, request_for(folder))[0].token_ids == expected.tolist()


def test_a_mixed_batch_gives_each_its_own_answer(backend, tiny, wanted):
    assert_mixed_as_alone(plain(tiny, enable_lora=True, threads=1), wanted, backend.essence)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose products take several tasks and segments, with adapters of three ranks."""
    folder = tmp_path_factory.mktemp("wide")
    model = write_llama(folder, hidden_size=288, intermediate_size=2100, num_hidden_layers=1)
    base = load_oracle(model)
    return model, [
        (folder / str(r), write_adapter(folder / str(r), base, r=r, lora_alpha=r))
        for r in (5, 16, 40)
    ]


def test_every_instruction_set(isa, wide):
    model, adapters = wide
    llm = plain(model, enable_lora=True, threads=2)
    assert_as_peft(llm, *adapters[2], atol=2e-3)


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_a_quantized_base_keeps_its_bits(wide, quantization):
    model, adapters = wide
    llm = plain(model, enable_lora=True, quantization=quantization, threads=2)
    wanted = [request_for(folder) for folder, _ in adapters]
    assert_mixed_as_alone(
        llm, wanted, params=greedy(max_tokens=3, logprobs=2), lengths=(200, 3, 13)
    )


def test_a_quantized_base_is_near_peft(backend, tiny, adapters):
    llm, (folder, _) = plain(tiny, enable_lora=True, quantization="int8", threads=1), adapters[0]
    exact = plain(tiny, enable_lora=True, threads=1)
    expected = our_scores(exact, folder)
    error, effect = (np.abs(our_scores(llm, own) - expected).mean() for own in (folder, None))
    assert error < effect / 10


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "gemma4_text"])
def test_experts_heads_and_shortcuts_in_a_mixed_batch(tmp_path, family):
    model = write_model(tmp_path / "model", family)
    base, stacks = eager_oracle(model), ["experts.gate_up_proj", "experts.down_proj"]
    for seed in (0, 1):
        write_adapter(tmp_path / str(seed), base, seed, target_parameters=stacks)
    llm = plain(model, enable_lora=True, quantization="int8", threads=2)
    assert_mixed_as_alone(llm, [request_for(tmp_path / name) for name in "01"])


def test_the_kernels(kernels, tmp_path, monkeypatch):
    for check in ("check_kernels", "keeps_bits"):  # of the base, and slow in the interpreter
        monkeypatch.setattr(f"forerun.backends.torch.kernels.checks.{check}", lambda program: True)
    model = write_model(
        tmp_path / "model",
        "deepseek_v3",
        num_hidden_layers=1,
        n_routed_experts=6,
        first_k_dense_replace=0,
    )
    write_adapter(
        tmp_path,
        eager_oracle(model),
        target_modules=["kv_b_proj", "embed_tokens"],
        target_parameters=["experts.down_proj"],
    )
    ours, expected = (
        our_scores(plain(model, enable_lora=True, backend=backend), tmp_path, TOKENS[:3])
        for backend in ("torch", "native")
    )
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_keeps_each_adapter_s_tokens(backend, tiny, near, wanted, temperature):
    params = greedy(max_tokens=40, logprobs=1, temperature=temperature, seed=3)
    each, options = [*wanted, None], {"enable_lora": True, "threads": 1}
    prompts = [random_prompt(9, seed) for seed in range(3)]
    expected = answers(plain(tiny, **options), prompts, each, params)
    found = answers(drafted(tiny, near, 3, **options), prompts, each, params)
    assert list(map(backend.essence, found)) == list(map(backend.essence, expected))
    for answer in found[1:]:
        metrics = answer.spec_decode_metrics
        assert 0 < metrics.num_accepted_draft_tokens < metrics.num_draft_tokens


def test_the_target_drafts_for_itself_with_the_adapter(tiny, wanted):
    llm = drafted(tiny, "[self]", 3, enable_lora=True, quantization="int4", threads=1)
    assert_all_accepted(answers(llm, TOKENS, wanted[1])[0])


def test_prefixes_go_by_an_adapter_s_contents(tiny, adapters, tmp_path):
    llm = plain(tiny, enable_lora=True, max_cpu_loras=1, threads=1)
    first, second = (folder for folder, _ in adapters)
    copy = shutil.copytree(first, tmp_path / "copy")

    def cached(folder):
        wanted = folder and request_for(folder)  # all with one name and id
        [output] = llm.generate(TOKENS, PARAMS, lora_request=wanted, use_tqdm=False)
        assert output.lora_request == wanted
        return output.num_cached_tokens

    assert list(map(cached, [None, first, second, copy, second, None])) == [0, 0, 0, 16, 16, 16]
    edit_json(copy / "adapter_config.json", lora_alpha=7)
    assert cached(copy) == 0
    edit_json(copy / "adapter_config.json", lora_alpha=6)
    shutil.copy(second / "adapter_config.json", copy)
    shutil.copy(second / "adapter_model.safetensors", copy)
    assert essence(answers(llm, TOKENS, request_for(copy))[0]) == essence(
        answers(llm, TOKENS, request_for(second))[0]
    )


def test_an_adapter_adds_no_barrier_and_only_its_own_bytes(wide):
    model, adapters = wide
    llm = plain(model, enable_lora=True, quantization="int4", threads=2)

    def last_pass(wanted):
        answers(llm, TOKENS, wanted)
        return llm._engine.runner.last_pass()

    folder, oracle = adapters[1]
    base, adapted, base_again = map(last_pass, [None, request_for(folder), None])
    weights = sum(p.numel() for name, p in oracle.named_parameters() if ".lora_" in name)
    assert base == base_again and adapted.barriers == base.barriers > 0
    assert adapted.weight_bytes - base.weight_bytes == pytest.approx(2 * weights, rel=0.02)


def test_every_interface(tiny, wanted):
    options = {
        "enable_lora": True,
        "max_loras": 2,
        "max_lora_rank": 8,
        "task": "embed",
        "threads": 1,
    }
    llm, messages = LLM(tiny, **options), [{"role": "user", "content": "red"}]
    outputs = llm.chat([messages] * 2, PARAMS, lora_request=[wanted[0], None], use_tqdm=False)
    prompt, (expected, base) = (
        outputs[0].prompt_token_ids,
        (o.outputs[0].token_ids for o in outputs),
    )
    assert answers(llm, prompt, wanted[0])[0].token_ids == expected != base
    vectors = [own.outputs for own in llm.embed(["a", "a"], lora_request=[wanted[0], None])]
    assert vectors[0] != vectors[1]

    engine = LLMEngine(tiny, **options)
    engine.add_request("0", prompt, PARAMS, lora_request=wanted[0])
    while engine.has_unfinished_requests():
        last = engine.step()
    assert last[0].outputs[0].token_ids == expected

    async def ask(llm):
        outputs = [own async for own in llm.generate(prompt, PARAMS, lora_request=wanted[0])]
        embedded = await llm.embed("a", lora_request=wanted[0])
        llm.shutdown()
        return outputs[-1].outputs[0].token_ids, embedded.outputs

    assert asyncio.run(ask(AsyncLLM(tiny, **options))) == (expected, vectors[0])


def test_bad_requests(tiny, wanted):
    with pytest.raises(ForerunError, match="enable_lora=True"):
        answers(plain(tiny), "a", wanted[0])
    with pytest.raises(ForerunError, match="enable_lora is not supported with tensor_parallel"):
        plain(tiny, enable_lora=True, tensor_parallel_size=2)
    llm = plain(tiny, enable_lora=True)
    with pytest.raises(ForerunError, match="1 prompts and 2 lora_requests"):
        answers(llm, "a", wanted)
    with pytest.raises(ForerunError, match="must be a LoRARequest"):
        answers(llm, "a", wanted[0].path)
    for arguments, named in {("a", 0, "b"): "lora_int_id", ("a", 1): "lora_path"}.items():
        with pytest.raises(ForerunError, match=named):
            LoRARequest(*arguments)
