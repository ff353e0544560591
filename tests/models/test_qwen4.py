"""Qwen4 against transformers, from safetensors and from llama.cpp's files."""

import pytest

from forerun.backends.native.backend import NativeBackend
from forerun.checkpoints.gguf.architectures import translation_of
from forerun.checkpoints.gguf.header import open_gguf
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.source import ModelSource
from support.architectures import edit_tensors
from support.families import (
    GGUF_FOLDER,
    TOKENS,
    assert_same_logprobs,
    converted_gguf,
    shrunk_config,
    write_random,
)
from support.runs import plain

SIZES = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "shared_expert_intermediate_size": 12,
    "hc_lowrank": 6,
    "indexer_budget": 16,
    # A group whose every head scores below zero ties with others like it, and transformers leaves
    # the order of ties open. With so many heads there are none.
    "indexer_n_heads": 12,
    "indexer_head_dim": 8,
    "ple_embed_dim": 32,
    "ngram_vocab_size_base": 50,
}
TINY = SIZES | {
    "model_type": "qwen4_exp_text",
    "architectures": ["Qwen4ExpForCausalLM"],
    "vocab_size": 300,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "hc_count": 3,
    "output_gate_type": "sigmoid",
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "split_ngram_parts": 4,
    "eos_token_id": TOKENS[20],  # n-grams stop there
}
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


def test_the_published_config(backend, tmp_path, caplog):
    oracle = write_random(tmp_path, shrunk_config("Qwen3.8-Flash-Next", **SIZES))
    assert_same_logprobs(tmp_path, oracle, caplog)


def test_a_gguf_file_and_its_original(backend, tmp_path, caplog):
    oracle = write_random(tmp_path, TINY)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf("qwen4exp", tmp_path, no_mtp=True), oracle, caplog)


def test_a_gguf_file_gives_the_size_of_the_indexers_groups_or_is_warned_of(caplog):
    model = open_gguf("tiny", [GGUF_FOLDER / "qwen4exp.gguf"])
    model.metadata.values["qwen4exp.attention.compress_ratios"] = [0, 0, 8]
    assert translation_of(model).config["indexer_compress_ratio"] == 8
    assert not caplog.text
    model.metadata.values["qwen4exp.attention.compress_ratios"] = [0, 0, 0]
    assert translation_of(model).config["indexer_compress_ratio"] == 4
    assert "the usual 4" in caplog.text


def test_other_settings_and_a_table_in_one_piece(tmp_path, caplog):
    changes = {"model_type": "qwen4_moe_text", "architectures": ["Qwen4MoeForCausalLM"]}
    changes |= {"ple_layer_ids": [1, 2], "ngram_size": 5, "eos_token_id": [TOKENS[42], TOKENS[9]]}
    changes |= {"output_gate_type": None, "norm_topk_prob": False, "tie_word_embeddings": False}
    oracle = write_random(tmp_path, TINY | changes)
    edit_tensors(tmp_path, lambda _: oracle.state_dict())
    assert f"{TABLE}.weight" in oracle.state_dict()
    assert_same_logprobs(tmp_path, oracle, caplog)


def test_the_table_takes_no_memory(tmp_path):
    def loaded(folder, rows):
        write_random(folder, TINY | {"ngram_vocab_size_base": rows})
        source = ModelSource(Repository(str(folder)))
        source.open()
        return source.weight_bytes(NativeBackend(1), source.precision("auto", None))

    assert loaded(tmp_path / "large", 5000) == loaded(tmp_path / "small", 50)


def test_a_table_that_lacks_a_shard_is_refused(tmp_path):
    write_random(tmp_path, TINY)
    edit_tensors(tmp_path, lambda all: {k: v for k, v in all.items() if ".shard_1." not in k})
    with pytest.raises(ModelError, match="rows of its n-gram table"):
        plain(str(tmp_path))
