"""Several ranks against one. Engines share their processes here, which are slow to start."""

import functools
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, SamplingParams
from forerun.config.engine import EngineConfig
from forerun.distributed import backend
from forerun.distributed.ranks import Ranks
from forerun.errors import OptionError
from support import blocks
from support.architectures import SETTINGS, edit_json, write_model
from support.drafts import watch_logits
from support.gguf_files import write_gguf
from support.heads import Eagle, Eagle3, Medusa, Mlp
from support.logits import our_logits
from support.mtp import AssistantOracle, MtpOracle, assert_logits_agree
from support.processes import assert_only_loopback
from support.quantizers import write_quantized
from support.runs import answer, essence, greedy, random_prompt, use_free_rows

FP32 = {"backend": "torch", "device": "cpu", "dtype": "float32", "threads": 1}
FP32 |= {"num_gpu_blocks_override": 64}
PARAMS = [
    greedy(max_tokens=16, logprobs=1),
    greedy(max_tokens=16, logprobs=1, temperature=1, seed=3),
]


@pytest.fixture(scope="module")
def groups(request):
    """groups(executor, count) are ranks that last for the module."""
    started = []

    @functools.cache
    def start(executor, count):
        if executor == "ray":
            request.getfixturevalue("local_ray")
        options = {"tensor_parallel_size": count, "distributed_executor_backend": executor}
        started.append(Ranks(EngineConfig("any", **FP32, **options), torch.device("cpu")))
        return started[-1]

    yield start
    for ranks in started:
        ranks.close()


@pytest.fixture
def spread(groups, monkeypatch):
    def load(model, count, executor="mp", **options):
        monkeypatch.setattr(backend, "Ranks", lambda *_: groups(executor, count))
        return LLM(model, tensor_parallel_size=count, **FP32 | options)

    return load


def copy_with(source, folder, change):
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    tensors = change(load_file(Path(source) / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def noisy(tensor, size=0.02):
    return tensor + size * torch.randn_like(tensor)


def with_experts(tensors):
    """Each expert is the MLP with noise, so that the language and its heads stay good."""
    result = {}
    for name, tensor in tensors.items():
        layer, is_mlp, part = name.partition(".mlp.")
        if not is_mlp:
            result[name] = tensor
            continue
        matrix = {"gate": "w1", "down": "w2", "up": "w3"}[part.removesuffix("_proj.weight")]
        for expert in range(4):
            result[f"{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight"] = noisy(tensor)
        result[f"{layer}.block_sparse_moe.gate.weight"] = torch.randn(4, 64)
    return result


@pytest.fixture(scope="module")
def targets(language, tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    mixtral = copy_with(language.path, folder / "mixtral", with_experts)
    edit_json(mixtral / "config.json", model_type="mixtral", num_local_experts=4)
    gptq, _ = write_quantized(language.path, folder, "gptq")
    return {"llama": language.path, "mixtral": mixtral, "gptq": gptq}


@pytest.fixture(scope="module")
def drafters(language, fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")

    @functools.cache
    def find(kind):
        if kind == "model":
            return copy_with(
                language.path, folder / kind, lambda all: {k: noisy(v) for k, v in all.items()}
            )
        return kind if isinstance(kind, str) else fitted(kind).save(folder / kind.__name__)

    return find


@pytest.fixture(scope="module")
def answers(language):
    def ask(llm):
        prompts = [language.prompt(21), language.prompt(7, seed=1)]
        return [out.outputs[0] for out in llm.generate(prompts, PARAMS, use_tqdm=False)]

    return ask


@pytest.fixture(scope="module")
def on_one_rank(answers):
    return functools.cache(lambda model, **options: answers(LLM(model, **FP32, **options)))


def assert_same(ours, theirs):
    """A drafter that is split wrongly leaves the tokens right, so its hits are compared too."""
    for our, their in zip(ours, theirs, strict=True):
        assert our.token_ids == their.token_ids
        assert our.cumulative_logprob == pytest.approx(their.cumulative_logprob, abs=1e-3)
        assert our.spec_decode_metrics == their.spec_decode_metrics
        assert our.spec_decode_metrics.num_accepted_draft_tokens > 0


@pytest.mark.parametrize("drafter", ["model", Medusa, Eagle])
@pytest.mark.parametrize("target", ["llama", "mixtral", "gptq"])
@pytest.mark.parametrize(("executor", "count"), [("mp", 2), ("mp", 4), ("ray", 2), ("ray", 4)])
def test_the_tokens_of_one_rank(
    executor, count, target, drafter, spread, targets, drafters, answers, on_one_rank
):
    options = {"speculative_model": drafters(drafter), "num_speculative_tokens": 3}
    ours = answers(spread(targets[target], count, executor, **options))
    assert_same(ours, on_one_rank(targets[target], **options))


@pytest.mark.parametrize("drafter", ["model", Medusa, Eagle, Eagle3, Mlp, "[layerskip]"])
@pytest.mark.parametrize("count", [2, 4])
def test_a_drafter_on_every_rank(count, drafter, spread, language, drafters, answers, on_one_rank):
    options = {"speculative_model": drafters(drafter), "num_speculative_tokens": 3}
    llm = spread(language.path, count, speculative_draft_tensor_parallel_size=count, **options)
    assert_same(answers(llm), on_one_rank(language.path, **options))


@pytest.mark.parametrize(("family", "draft_ranks"), [("qwen35moe", 1), ("glm4_moe_lite", 2)])
def test_an_mtp_layer_drafts_from_the_first_rank(family, draft_ranks, spread, tmp_path):
    oracle = MtpOracle(tmp_path, family)
    options = {"speculative_draft_tensor_parallel_size": draft_ranks, "num_speculative_tokens": 3}
    llm = spread(oracle.path, 2, **options)
    seen = watch_logits(llm)
    answer(llm, random_prompt(20), greedy(max_tokens=6))
    assert_logits_agree(seen, oracle, most=3)


@pytest.mark.parametrize(("name", "draft_ranks"), [("dspark", 1), ("dflash2", 2)])
def test_a_block_drafter(name, draft_ranks, spread, tmp_path):
    blocks.write_toy(tmp_path / "toy")
    options = {"speculative_model": str(blocks.RECORDED / name), "num_speculative_tokens": 5}
    llm = spread(
        str(tmp_path / "toy"), 2, speculative_draft_tensor_parallel_size=draft_ranks, **options
    )
    seen = watch_logits(llm)
    answer(llm, blocks.PROMPTS[0], greedy(max_tokens=12))
    assert len(seen) > 5
    blocks.assert_recorded_logits(seen, name)


def test_an_assistant_is_refused(spread, groups, tmp_path, monkeypatch):
    monkeypatch.setattr(groups("mp", 2), "close", lambda: None)  # later tests share them
    oracle = AssistantOracle(tmp_path)
    with pytest.raises(OptionError, match="reads the model's KV"):
        spread(oracle.path, 2, speculative_model=oracle.drafter_path)


@pytest.mark.parametrize("drafter", ["model", "[self]"])
def test_trees_move_the_kv_of_every_rank(drafter, spread, language, drafters, monkeypatch):
    orders, tell = [], Ranks.tell
    monkeypatch.setattr(Ranks, "tell", lambda *a, **own: orders.append(a[1]) or tell(*a, **own))
    prompt, params = language.prompt(9), greedy(max_tokens=96, logprobs=1, temperature=1, seed=1)
    options = {"speculative_model": drafters(drafter), "speculative_draft_tensor_parallel_size": 2}
    ours = answer(use_free_rows(spread(language.path, 2, **options)), prompt, params)
    plain = answer(LLM(language.path, num_speculative_tokens=0, **FP32), prompt, params)
    assert ours.token_ids == plain.token_ids
    assert ours.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)
    assert "gather" in orders and ours.spec_decode_metrics.num_accepted_draft_tokens > 0


def assert_same_logits(spread, model, tolerance=2e-4, **options):
    tokens = random_prompt(40)["prompt_token_ids"]
    wanted = our_logits(LLM(model, **FP32 | options), tokens, 38)
    for count in (2, 4):
        found = our_logits(spread(model, count, **options), tokens, 38)
        np.testing.assert_allclose(found, wanted, atol=tolerance)


SPARSE = [model_type for model_type in SETTINGS if model_type.startswith("qwen4")]
VARIANTS = [(model_type, {}) for model_type in SETTINGS if model_type not in SPARSE] + [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 301}),
    ("llama", {"num_attention_heads": 16, "num_key_value_heads": 8}),
    ("opt", {"word_embed_proj_dim": 42, "do_layer_norm_before": False}),
]


@pytest.mark.parametrize(("model_type", "settings"), VARIANTS)
def test_every_architecture(model_type, settings, spread, tmp_path):
    assert_same_logits(spread, write_model(tmp_path, model_type, **settings))


@pytest.mark.parametrize("model_type", SPARSE)
def test_sparse_attention_is_refused_before_the_weights_are_read(model_type, tmp_path):
    model = write_model(tmp_path, model_type)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(OptionError, match="run it on one rank"):
        LLM(model, tensor_parallel_size=2, **FP32)


@pytest.mark.parametrize(
    ("model_type", "method", "grid"),
    [
        ("llama", "gptq", {"group_size": 128}),  # cuts fall inside groups
        ("llama", "gptq", {"group_size": -1, "bits": 8, "symmetric": True}),
        ("llama", "gptq", {"reordered": True}),
        ("mixtral", "gptq", {"reordered": True}),
        ("phi3", "gptq", {"reordered": True}),
        ("qwen2", "awq", {}),
        ("qwen3", "compressed-tensors", {"group_size": 16}),
    ],
)
def test_quantized_checkpoints(model_type, method, grid, spread, tmp_path):
    source = write_model(tmp_path / "source", model_type, intermediate_size=384)
    assert_same_logits(spread, write_quantized(source, tmp_path, method, **grid)[0])


def test_gguf_and_quantizing_at_load(spread, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    source = write_model(tmp_path / "source", "llama", **sizes)
    assert_same_logits(spread, write_gguf(source, tmp_path / "model.gguf", "Q4_0"))
    # KV is in fp16 here, whose rounding magnifies the last bits of a sum.
    assert_same_logits(spread, source, tolerance=5e-3, quantization="int8", dtype="auto")


@pytest.mark.parametrize("target", ["llama", "mixtral", "gptq"])
def test_each_rank_holds_its_share(target, spread, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4}
    model = write_model(tmp_path / "source", "llama" if target == "gptq" else target, **sizes)
    if target == "gptq":
        model, _ = write_quantized(model, tmp_path, "gptq", reordered=True)

    def held(weights):
        return sum(weight.values.nbytes for weight in weights.matrices.values())

    whole = LLM(model, **FP32)._engine.runner
    for count in (2, 4):
        engine = spread(model, count)._engine
        first, runner = engine.target.ranks.first.held, engine.runner
        assert held(first[runner.weights.key]) == pytest.approx(
            held(whole.weights) / count, rel=0.1
        )
        assert first[runner.cache.key].pools[0].nbytes == whole.cache.pools[0].nbytes / count


@pytest.mark.parametrize("executor", ["mp", "ray"])
def test_ranks_cannot_disagree(executor, spread, language, drafters, earlier_sockets):
    """Unseeded, with one request that ends at the context limit."""
    options = {"speculative_model": drafters("model"), "num_speculative_tokens": 4}
    llm = spread(language.path, 2, executor, max_model_len=48, **options)
    params = SamplingParams(temperature=1, max_tokens=24, ignore_eos=True)
    outputs = llm.generate([language.prompt(41), language.prompt(5)], params, use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [7, 24]
    later = [answer(llm, language.prompt(5), params) for _ in range(3)]
    assert len({essence(completion)[1] for completion in later}) > 1
    assert sum(c.spec_decode_metrics.num_accepted_draft_tokens for c in later) > 0
    assert_only_loopback(psutil.Process(), earlier_sockets)
