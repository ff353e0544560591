"""The draft logits of MTP layers and of Gemma 4's assistant, against transformers' modules.

A wrong convention would leave the text right, so only such a comparison shows one.
"""

import functools
import shutil

import gguf
import pytest

from forerun import LLM
from support.drafts import drafter_of, engine_of, watch_logits
from support.families import GGUF_FOLDER, converted_gguf
from support.gguf_files import finish
from support.mtp import FAMILIES, AssistantOracle, MtpOracle, assert_logits_agree
from support.runs import answer, greedy, random_prompt, use_free_rows

EXACT = {"dtype": "float32", "max_model_len": 128, "threads": 1}
CHAINS = EXACT | {"num_speculative_tokens": 3}
PROMPT = random_prompt(37)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return (
            MtpOracle(folder, name)
            if name in FAMILIES
            else AssistantOracle(folder, name == "ordered")
        )

    return functools.cache(write)


def engine_for(oracle, **options):
    return LLM(oracle.path, speculative_model=getattr(oracle, "drafter_path", None), **options)


def check_drafts(llm, oracle, prompt=PROMPT, tokens=14, most=4):
    """Random drafts are rejected, so each step but the first follows a rejection."""
    seen = watch_logits(llm)
    [output] = llm.generate(prompt, greedy(max_tokens=tokens), use_tqdm=False)
    assert_logits_agree(seen, oracle, most)
    return output


@pytest.mark.parametrize("name", [*FAMILIES, "assistant", "ordered"])
def test_chains_after_chunks_rejections_and_a_prefix_hit(backend, oracles, caplog, name):
    oracle = oracles(name)
    llm = engine_for(oracle, **CHAINS, max_num_batched_tokens=20)
    first = check_drafts(llm, oracle)
    assert drafter_of(llm).name == ("mtp" if name in FAMILIES else "assistant")
    # The hit ends in a block that was filled while decoding, and another token follows it.
    known = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    for rest in ([7], [8, 9, 10]):
        second = check_drafts(llm, oracle, {"prompt_token_ids": known[:48] + rest}, 6, most=1)
        assert second.num_cached_tokens >= 32
    assert {record.levelname for record in caplog.records if record.name == "forerun"} <= {"INFO"}


@pytest.mark.parametrize("name", ["qwen35", "qwen4exp", "deepseek_v3", "assistant"])
def test_trees_in_a_batch_that_is_preempted(oracles, name):
    oracle = oracles(name)
    tight = EXACT | {"max_model_len": 64, "num_gpu_blocks_override": 7}
    llm = use_free_rows(engine_for(oracle, **tight), rows=24)
    seen = watch_logits(llm)
    prompts = [random_prompt(20 + seed, seed) for seed in range(3)]
    llm.generate(prompts, greedy(max_tokens=30), use_tqdm=False)
    assert engine_of(llm).stats().preemptions
    assert len({path for _, path in seen if len(path) == 1}) > len({tokens for tokens, _ in seen})
    assert_logits_agree(seen, oracle, most=16)


def test_a_layer_that_has_rested_catches_up(oracles):
    oracle = oracles("qwen35")
    llm = engine_for(oracle, **CHAINS, block_size=64, speculative_disable_by_batch_size=2)
    seen = watch_logits(llm)
    lengths = [greedy(max_tokens=46), greedy(max_tokens=40)]
    llm.generate([random_prompt(9), random_prompt(5, 1)], lengths, use_tqdm=False)
    assert min(len(tokens) for tokens, _ in seen) > 45
    assert_logits_agree(seen, oracle, most=3)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "deepseek_v3"])
def test_the_layer_in_a_gguf_file(oracles, name):
    """llama.cpp files DeepSeek-V3 with GLM, and drops its layer."""
    oracle = oracles(name)
    check_drafts(LLM(str(converted_gguf(f"{name}-with-mtp", oracle.path)), **CHAINS), oracle)


@pytest.mark.parametrize("name", ["qwen35", "nemotron_h"])
def test_a_separate_gguf_file(oracles, tmp_path, name):
    oracle = oracles(name)
    layer = converted_gguf(f"mtp-{name}", oracle.path, mtp_only=True)
    model = converted_gguf(f"{name}-without-mtp", oracle.path, no_mtp=True)
    check_drafts(LLM(oracle.path, speculative_model=str(layer), **CHAINS), oracle)

    shutil.copy(model, tmp_path / "model-F16.gguf")
    assert not engine_of(LLM(str(tmp_path), **EXACT)).drafters
    shutil.copy(layer, tmp_path / "mtp-another-name-F16.gguf")
    other = "nemotron_h" if name == "qwen35" else "qwen35"
    shutil.copy(layer.with_name(f"mtp-{other}.gguf"), tmp_path / "mtp-model-F16.gguf")
    for given in (tmp_path, f"{tmp_path}:F16", tmp_path / "model-F16.gguf"):
        check_drafts(LLM(str(given), **CHAINS), oracle, tokens=5, most=1)


def test_an_assistant_in_a_gguf_file(oracles, tmp_path, caplog):
    oracle = oracles("assistant")
    assistant = converted_gguf("gemma4-assistant", oracle.drafter_path)
    named = {"method": "mtp", "model": str(assistant)}
    check_drafts(LLM(oracle.path, speculative_config=named, **CHAINS), oracle)

    shutil.copy(converted_gguf("gemma4-assisted", oracle.path), tmp_path / "gemma.gguf")
    shutil.copy(assistant, tmp_path / "mtp-gemma.gguf")
    check_drafts(LLM(str(tmp_path), **CHAINS), oracle)
    assert "ignored" not in caplog.text


def test_ordered_embeddings_in_a_gguf_file(oracles, tmp_path):
    oracle = oracles("ordered")
    clusters = oracle.drafter.masked_embedding
    reader = gguf.GGUFReader(GGUF_FOLDER / "gemma4-assistant.gguf")
    writer = gguf.GGUFWriter(path := tmp_path / "ordered.gguf", "gemma4-assistant")
    for key, field in reader.fields.items():
        if key.startswith("gemma4-assistant."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_uint32("gemma4-assistant.centroid_top_k", 3)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.add_tensor("masked_embd_centroids.weight", clusters.centroids.weight.detach().numpy())
    writer.add_tensor("masked_embd_ordering", clusters.token_ordering.int().numpy())
    finish(writer)
    check_drafts(LLM(oracle.path, speculative_model=str(path), **CHAINS), oracle, tokens=6, most=2)


def test_an_assistant_keeps_the_prefill_shortcut(oracles):
    llm = engine_for(oracles("assistant"), **CHAINS)
    shortcut, counts = engine_of(llm).runner.shortcut, []
    forward = shortcut.forward
    shortcut.forward = lambda spans, read: counts.append(read) or forward(spans, read)
    answer(llm, PROMPT, greedy(max_tokens=3))
    assert counts == [[1]]
