"""When a model's own drafter is used, when it steps aside, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM
from forerun.backends.native.backend import NativeBackend
from forerun.checkpoints import mtp
from forerun.errors import ForerunError
from support.architectures import edit_json, edit_tensors
from support.drafts import drafter_of, engine_of, watch_logits
from support.families import GGUF_FOLDER
from support.mtp import AssistantOracle, MtpOracle, assert_logits_agree
from support.quantizers import write_quantized
from support.runs import answer, greedy, plain, random_prompt

SMALL = {"max_model_len": 256, "threads": 1}
PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return MtpOracle(tmp_path_factory.mktemp("qwen"), "qwen35", tie_word_embeddings=False)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return AssistantOracle(tmp_path_factory.mktemp("gemma"))


@pytest.fixture
def folder(oracle, tmp_path):
    return Path(shutil.copytree(oracle.path, tmp_path / "model"))


def drafters(model, **options):
    return [drafter.name for drafter in engine_of(LLM(str(model), **SMALL | options)).drafters]


def check_logits(oracle, model, **options):
    llm = LLM(str(model), dtype="float32", num_speculative_tokens=3, **SMALL, **options)
    seen = watch_logits(llm)
    answer(llm, PROMPT, greedy(max_tokens=5))
    assert_logits_agree(seen, oracle, most=1)


def take_layer(folder, prefix="mtp."):
    tensors = load_file(folder / "model.safetensors")
    layer = {name: tensors.pop(name).clone() for name in list(tensors) if name.startswith(prefix)}
    edit_tensors(folder, lambda _: {name: tensor.clone() for name, tensor in tensors.items()})
    return layer


def shard_layer(folder, prefix="mtp."):
    save_file(layer := take_layer(folder, prefix), folder / "layer.safetensors")
    body = (folder / "model.safetensors").rename(folder / "body.safetensors")
    places = dict.fromkeys(load_file(body), body.name) | dict.fromkeys(layer, "layer.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / "layer.safetensors"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_speculative_tokens": 2},
        {"speculative_model_quantization": "int4"},
        {"speculative_model": "mtp", "default_drafters": False},
        {"speculative_model": "[mtp]"},
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        {"speculative_config": '{"method": "qwen3_next_mtp", "model": null}'},
        {"spec_method": "deepseek_mtp"},
    ],
    ids=str,
)
def test_options_that_use_the_layer(oracle, options):
    llm = LLM(oracle.path, **SMALL, **options)
    answer(llm, PROMPT, greedy(max_tokens=48, ignore_eos=True))  # its trial may wait 32 steps
    assert engine_of(llm).stats().speculation.drafters["mtp"].first_choices


@pytest.mark.parametrize(
    "options",
    [
        {"default_drafters": False},
        {"default_drafters": False, "num_speculative_tokens": 2},
        {"num_speculative_tokens": 0},
        {"speculative_model": "[ngram]"},
        {"task": "embed"},
    ],
    ids=str,
)
def test_options_that_leave_it_unread(oracle, monkeypatch, options):
    looked = []
    monkeypatch.setattr(mtp, "mtp_files", looked.append)
    assert "mtp" not in drafters(oracle.path, **options)
    assert not looked


@pytest.mark.parametrize(("quantization", "held"), [(None, "int8"), ("int4", "int4")])
def test_only_the_layer_is_loaded_for_it(oracle, monkeypatch, caplog, quantization, held):
    loads, load = [], NativeBackend.load
    monkeypatch.setattr(NativeBackend, "load", lambda *a: loads.append(a[1]) or load(*a))
    assert drafters(oracle.path, quantization=quantization) == ["mtp"]
    assert all(matrix.name.startswith("mtp.") for matrices in loads[1:] for matrix in matrices)
    assert f"mtp (an MTP layer, {held})" in caplog.text


def test_its_kv_counts_in_the_budget_and_gives_way_to_the_context(oracle, caplog):
    def blocks(**options):
        llm = LLM(oracle.path, kv_cache_memory_bytes=1 << 20, **SMALL, **options)
        return engine_of(llm).stats().kv_blocks

    assert blocks() < 0.8 * blocks(default_drafters=False)
    for kilobytes in range(32, 512, 16):
        budget = {"kv_cache_memory_bytes": kilobytes << 10}
        try:
            plain(oracle.path, **SMALL, **budget)
            break
        except ForerunError:
            continue
    assert drafters(oracle.path, **budget) == []
    assert "own drafter is left out: The KV cache holds" in caplog.text
    with pytest.raises(ForerunError, match="The KV cache holds"):
        drafters(oracle.path, speculative_model="mtp", **budget)


def change(**tensors):
    def edit(own):
        own |= {f"mtp.{name}.weight": tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in own.items() if tensor is not None}

    return lambda folder: edit_tensors(folder, edit)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (change(fc=None), "lacks the tensor mtp.fc.weight"),
        (change(fc=torch.ones(32, 32)), r"mtp.fc.weight as \[32, 32\]"),
        (change(fc=torch.ones(32, 64, dtype=torch.int8)), "as int8"),
        (change(extra=torch.ones(3)), "no use for mtp.extra.weight"),
        (lambda at: edit_json(at / "config.json", mtp_use_dedicated_embeddings=True), "dedicated"),
        (lambda folder: shard_layer(folder).unlink(), "has no layer.safetensors"),
        (lambda folder: shard_layer(folder).write_bytes(b"half"), "damaged"),
    ],
    ids=["lacking", "misshapen", "type", "extra", "setting", "no-shard", "damaged-shard"],
)
def test_a_broken_layer_stops_only_those_who_asked_for_it(folder, caplog, spoil, reason):
    spoil(folder)
    assert drafters(folder, num_speculative_tokens=2) == []
    with pytest.raises(ForerunError, match=reason) as refusal:
        drafters(folder, speculative_config={"method": "mtp"})
    assert f"left out: {refusal.value}" in caplog.text


def test_a_layer_of_nans_changes_no_token(oracle, folder):
    change(fc=torch.full((32, 64), torch.nan))(folder)
    expected = answer(plain(oracle.path, **SMALL), PROMPT, greedy()).token_ids
    assert answer(LLM(str(folder), **SMALL), PROMPT, greedy()).token_ids == expected


def test_a_random_layer_is_reported(oracle, caplog):
    answer(LLM(oracle.path, **SMALL), PROMPT, greedy(max_tokens=230, frequency_penalty=0.5))
    assert "The drafter mtp is not paying" in caplog.text
    assert "forerun train --init mtp" in caplog.text


def test_a_fine_tune_without_the_layer_can_borrow_it(oracle, folder, caplog):
    take_layer(folder)
    assert drafters(folder) == []
    assert "WARNING" not in caplog.text
    with pytest.raises(ForerunError, match="has no MTP layer"):
        drafters(folder, speculative_model="mtp")
    with pytest.raises(ForerunError, match="no speculative_model"):
        drafters(folder, speculative_model_quantization="int8")
    check_logits(oracle, folder, speculative_config={"method": "mtp", "model": oracle.path})
    assert drafters(folder, speculative_model=oracle.path) == ["model"]


def test_a_layer_in_a_file_of_its_own(oracle, folder):
    shard = shard_layer(folder)
    check_logits(oracle, folder)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "body.safetensors").rename(folder / "model.safetensors")
    shard.rename(folder / "mtp.safetensors")
    check_logits(oracle, folder)


def test_the_layer_of_a_multimodal_checkpoint(oracle, folder):
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(outer))
    edit_tensors(
        folder, lambda own: {k.replace("model.", "model.language_model."): own[k] for k in own}
    )
    check_logits(oracle, folder)


def test_an_appended_layer_whose_shard_is_missing(tmp_path, caplog):
    oracle = MtpOracle(tmp_path, "glm4_moe_lite")
    shard = shard_layer(tmp_path, "model.layers.2.e")
    check_logits(oracle, tmp_path)
    shard.unlink()
    assert drafters(tmp_path) == []
    assert "left out" in caplog.text and "ignored" not in caplog.text


def test_a_layer_as_speculators_saves_it(oracle, tmp_path):
    names = {"layers.0.": "", "fc.": "input_proj.", "norm.": "final_layernorm."}
    names |= {
        "pre_fc_norm_embedding.": "token_layernorm.",
        "pre_fc_norm_hidden.": "hidden_layernorm.",
    }
    tensors = {
        name.replace(f"mtp.{old}", f"mtp_layers.0.{new}"): tensor
        for name, tensor in oracle.tensors().items()
        for old, new in names.items()
        if name.startswith(f"mtp.{old}")
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"speculators_model_type": "mtp"}')
    check_logits(oracle, oracle.path, speculative_model=str(tmp_path))


def test_a_quantized_layer_keeps_its_codes(oracle, tmp_path):
    quantized, twin = write_quantized(
        oracle.path, tmp_path, "gptq", covers=lambda name: ".self_attn." in name and "_proj" in name
    )
    seen = []
    for model in (quantized, twin):
        llm = LLM(str(model), dtype="float32", num_speculative_tokens=2, **SMALL)
        seen.append(watch_logits(llm))
        answer(llm, PROMPT, greedy(max_tokens=4))
        has_codes = any(".qweight" in name for name in drafter_of(llm).checkpoint.tensors)
        assert has_codes == (model == quantized)
    for key, logits in seen[0].items():
        assert logits == pytest.approx(seen[1][key], abs=5e-4)


def test_drafters_that_do_not_fit_are_refused(tiny, oracle, gemma, tmp_path):
    def refused(reason, model, **options):
        with pytest.raises(ForerunError, match=reason):
            drafters(model, **options)

    layer, assistant = str(GGUF_FOLDER / "mtp-nemotron_h.gguf"), gemma.drafter_path
    refused("has no MTP layer", tiny, speculative_config={"method": "mtp"})
    refused("has no MTP layer", gemma.path, speculative_config={"method": "mtp"})
    refused("architecture has none", tiny, speculative_model=layer)
    refused("lacks the tensor mtp.layers.0", oracle.path, speculative_model=layer)
    refused("is 'mtp'", oracle.path, speculative_config={"method": "eagle", "model": layer})
    refused("assistant for Gemma 4", oracle.path, speculative_model=assistant)
    for drafter in (layer, assistant, GGUF_FOLDER / "gemma4-assistant.gguf"):
        refused("give the model first", drafter)
    for name, changes, reason in (
        ("wider", {"hidden_size": 48}, "for a model of hidden size 32"),
        ("heads", {"global_head_dim": 32}, "2 KV heads of size 16 for full_attention"),
    ):
        (tmp_path / name).mkdir()
        refused(
            reason, AssistantOracle(tmp_path / name, **changes).path, speculative_model=assistant
        )
