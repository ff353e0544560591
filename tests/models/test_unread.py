"""Keys and tensors that a model does not read: each is harmless, named or refused."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from forerun import LLM
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.source import ModelSource
from support.architectures import (
    SETTINGS,
    SIZES,
    eager_oracle,
    edit_json,
    edit_tensors,
    save_randomised,
    write_model,
)
from support.logits import our_logits
from support.models import VOCAB_SIZE, oracle_logits
from support.runs import answer, assert_all_accepted, drafted, greedy, plain, random_prompt

TOKENS = random_prompt(50)["prompt_token_ids"]
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
BOOKKEEPING = {
    "_name_or_path": "org/base",
    "unsloth_version": "2025.3",
    "unsloth_fixed": True,
    "_attn_implementation_autoset": True,
    "gradient_checkpointing": False,
    "use_mrope": False,
    "is_llama_config": True,
    "rope_interleaved": False,
    "do_sample": True,
    "pruned_heads": {},
    "id2label": {"0": "LABEL_0"},
    "max_sequence_length": 2048,
    "novel_but_null": None,
    "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
}


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_matches(model, **options):
    ours = our_logits(plain(str(model), dtype="float32", **options), TOKENS, 40)
    np.testing.assert_allclose(ours, oracle_logits(eager_oracle(model), TOKENS), atol=3e-4)


def write_gemma_3(folder, **outer):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    text = SIZES | SETTINGS["gemma3_text"]
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, **outer
    )
    return save_randomised(transformers.Gemma3ForConditionalGeneration(config), folder)


def test_bookkeeping_passes_in_silence(model, caplog):
    edit_json(model / "config.json", **BOOKKEEPING, **OWN_CODE)
    assert_matches(model)
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention_output_gate": True, "run": "seven"}, "attention_output_gate, run."),
        ({"final_logit_softcapping": 3.0}, "final_logit_softcapping."),
        ({"run": "seven", **OWN_CODE}, "run."),
        ({"rope_scaling": YARN | {"attn_factor": 0.5}}, "rope_scaling.attn_factor."),
        ({"rope_parameters": YARN | {"low_freq_factor": 2.0}}, "rope_parameters.low_freq_factor."),
    ],
)
def test_what_transformers_ignores_is_ignored_and_named(model, caplog, changes, named):
    edit_json(model / "config.json", **changes)
    assert_matches(model)
    assert f"are ignored: {named}" in caplog.text


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"use_qk_norm": True}, "sets use_qk_norm"),
        ({"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ({"layer_types": ["sliding_attention"] * 3, "sliding_window": 8}, "sets layer_types"),
        ({"rope_parameters": {"rope_theta": 1e4, "alpha": 1000}}, "sets alpha"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "sets extrapolation_factor"),
        ({"depth_scale": 1.4, **OWN_CODE}, "sets depth_scale to 1.4 for modelling code"),
    ],
)
def test_what_must_change_the_maths_is_refused(model, changes, complaint):
    edit_json(model / "config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        LLM(str(model))


def test_a_model_with_code_of_its_own_runs_without_it_when_told_to(model, caplog):
    edit_json(model / "config.json", depth_scale=1.4, **OWN_CODE)
    assert_matches(model, hf_overrides={"auto_map": None})
    assert "are ignored: depth_scale." in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, "original_max_position_embeddings": 16},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN | {"extrapolation_factor": 1, "finetuned": True}},
    ],
)
def test_rare_spellings_of_yarn(model, changes):
    edit_json(model / "config.json", **changes)
    assert_matches(model)


def test_keys_inside_text_config_are_judged_too(tmp_path, caplog):
    write_gemma_3(tmp_path)
    plain(str(tmp_path), rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert "ignored" not in caplog.text
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text | {"novel": 1})
    plain(str(tmp_path))
    assert "are ignored: text_config.novel." in caplog.text
    edit_json(tmp_path / "config.json", text_config=text | {"logit_scale": 2})
    with pytest.raises(ModelError, match=r"sets text_config\.logit_scale"):
        LLM(str(tmp_path))


def test_unread_tensors(model, caplog):
    def add(name):
        edit_tensors(model, lambda tensors: tensors | {name: torch.ones(4)})

    edit_json(model / "config.json", **OWN_CODE)
    add("model.layers.1.self_attn.rotary_emb.inv_freq")
    plain(str(model))
    assert "ignored" not in caplog.text
    add("v_head.summary.weight")
    plain(str(model))
    assert "such as v_head.summary.weight." in caplog.text
    add("model.layers.1.self_attn.q_norm.weight")
    with pytest.raises(ModelError, match=r"holds model\.layers\.1\.self_attn\.q_norm\.weight"):
        LLM(str(model))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "opt", "gpt2"])
def test_a_stored_head_is_used_unless_it_is_a_copy(model_type, tmp_path):
    write_model(tmp_path, model_type, tie_word_embeddings=True)
    embedding = eager_oracle(tmp_path).get_input_embeddings().weight.detach()
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": embedding})
    opened = ModelSource(Repository(str(tmp_path))).open()
    assert opened.head.matrix is opened.embedding

    embedding[-1] += torch.randn(96)  # as when one added token is trained
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": embedding})
    assert_matches(tmp_path)


def test_a_tied_pair_may_be_saved_as_its_head(tmp_path):
    write_model(tmp_path, "qwen2", tie_word_embeddings=True)
    names = {"model.embed_tokens.weight": "lm_head.weight"}
    edit_tensors(tmp_path, lambda tensors: {names.get(n, n): t for n, t in tensors.items()})
    assert_matches(tmp_path)


def test_gemma_3_is_untied_by_its_outer_config(tmp_path):
    write_gemma_3(tmp_path, tie_word_embeddings=False)
    oracle = eager_oracle(tmp_path)
    assert not torch.equal(oracle.lm_head.weight, oracle.get_input_embeddings().weight)
    assert_matches(tmp_path)


def test_a_tied_model_without_a_prefix_generates_and_drafts(tmp_path):
    whole = write_model(tmp_path / "whole", "qwen3", tie_word_embeddings=True)
    bare = shutil.copytree(whole, tmp_path / "bare")
    edit_tensors(bare, lambda tensors: {n.removeprefix("model."): t for n, t in tensors.items()})
    assert_matches(bare)
    llm = drafted(whole, str(bare), 3, speculative_model_quantization="none")
    assert_all_accepted(answer(llm, random_prompt(9), greedy()))


def test_a_causal_lm_that_has_lost_its_head_is_refused(model):
    edit_tensors(model, lambda tensors: {n: t for n, t in tensors.items() if "lm_head" not in n})
    with pytest.raises(
        ModelError, match=rf"lacks the tensor lm_head.weight of shape \[{VOCAB_SIZE}"
    ):
        LLM(str(model))
