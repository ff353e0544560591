"""Gemma 4 against transformers."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun.backends.backend import Precision
from forerun.backends.native.weights import packed_bytes
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.cache_needs import cache_spec_of
from forerun.models.source import ModelSource
from support.architectures import edit_tensors, write_model
from support.families import (
    TOKENS,
    assert_same_logprobs,
    converted_gguf,
    shrunk_config,
    write_random,
)
from support.gguf_files import finish
from support.logits import our_logits
from support.models import VOCAB_SIZE, oracle_logits
from support.runs import answer, drafted, greedy, plain, random_prompt, shared_path

SIZES = {
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
TOWERS = {
    **dict.fromkeys(("output_proj_dims", "mm_embed_dim", "audio_embed_dim"), 32),
    **dict.fromkeys(("position_embedding_size", "mm_posemb_size"), 4),
    "global_head_dim": 16,
}
DENSE = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB_SIZE),
    "hidden_size": 32,
    "intermediate_size": 8,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 300.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
ROUTED = DENSE | {
    "num_hidden_layers": 2,
    "layer_types": DENSE["layer_types"][:2],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
}


@pytest.mark.parametrize(
    "name", ["gemma-4-E2B-it", "gemma-4-12B", "gemma-4-26B-A4B", "Gemma-4-31B-IT-NVFP4"]
)
def test_published_configs(tmp_path, caplog, name):
    config = shrunk_config(name, TOWERS, **SIZES)
    config.pop("quantization_config", None)
    oracle = write_random(tmp_path, config)
    # Scores are not scaled. With gains near 1, dozens of such layers would magnify fp32's rounding.
    gains = {name: gain for name, gain in oracle.state_dict().items() if ".k_norm." in name}
    edit_tensors(tmp_path, lambda tensors: tensors | {n: gain.div_(8) for n, gain in gains.items()})
    for backend in ("native", "torch"):
        assert_same_logprobs(tmp_path, oracle, caplog, backend=backend)


@pytest.mark.parametrize(("name", "config"), [("gemma4", DENSE), ("gemma4-experts", ROUTED)])
def test_safetensors_and_gguf(backend, tmp_path, caplog, name, config):
    oracle = write_random(tmp_path, config)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf(name, tmp_path), oracle, caplog)


def test_a_config_may_leave_out_its_layer_types_and_rotation(tmp_path, caplog):
    left_out = ("layer_types", "rope_parameters")
    config = {key: value for key, value in DENSE.items() if key not in left_out}
    oracle = write_random(tmp_path, config | {"num_hidden_layers": 8, "attention_bias": True})
    assert_same_logprobs(tmp_path, oracle, caplog)


def test_the_unused_projections_of_shared_layers_pass_in_silence(tmp_path, caplog):
    oracle = write_random(tmp_path, DENSE)
    edit_tensors(
        tmp_path,
        lambda tensors: {name.replace(".1.", ".3."): tensors[name] for name in tensors} | tensors,
    )
    assert "model.layers.3.self_attn.v_proj.weight" in load_file(tmp_path / "model.safetensors")
    assert_same_logprobs(tmp_path, oracle, caplog)


def test_e2b_keeps_no_kv_for_shared_layers_and_leaves_its_large_table_on_disk():
    source = ModelSource(Repository(str(shared_path("data/configs/gemma-4-E2B-it"))))
    kept = [(kv.heads, kv.head_dim, kv.window) for kv in cache_spec_of(source.outline).kv]
    assert kept == ([(1, 256, 512)] * 4 + [(1, 512, 0)]) * 3
    size = sum(packed_bytes(matrix, Precision()) for matrix in source._outline_matrices)
    assert size == pytest.approx(2 * 2.3e9, rel=0.02)  # its 2.3B effective weights, of 4.6B


def test_a_quantized_table_is_read_by_row_even_after_its_file_is_gone(backend, tmp_path):
    oracle = write_random(tmp_path / "floats", DENSE)
    table, kind = oracle.model.embed_tokens_per_layer.weight, gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(table.detach().numpy(), kind)
    table.data = torch.tensor(gguf.dequantize(blocks, kind))

    path = tmp_path / "model.gguf"
    original = gguf.GGUFReader(converted_gguf("gemma4", tmp_path / "floats"))
    writer = gguf.GGUFWriter(path, "gemma4")
    for key, field in original.fields.items():
        if key.startswith(("gemma4.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in original.tensors:
        if tensor.name == "per_layer_token_embd.weight":
            writer.add_tensor(tensor.name, blocks, raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data)
    finish(writer)

    llm = plain(str(path), dtype="float32", max_model_len=128)
    path.unlink()
    ours = our_logits(llm, TOKENS, prefill=40)
    np.testing.assert_allclose(ours, oracle_logits(oracle, TOKENS), atol=3e-4)


@pytest.mark.parametrize("drafter", ["[layerskip]", "[self]"])
def test_drafters_made_of_the_target_leave_its_shared_kv_alone(tmp_path, drafter):
    model, prompt = write_model(tmp_path, "gemma4_text"), random_prompt(40)
    params = greedy(max_tokens=60, temperature=1.0, seed=3)
    completion = answer(drafted(model, drafter, 3), prompt, params)
    assert completion.token_ids == answer(plain(model), prompt, params).token_ids
    assert completion.spec_decode_metrics.num_accepted_draft_tokens > 0


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 10}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"intermediate_size": 4}}}, "per_layer_config"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "partial_rotary_factor"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, change, complaint):
    (tmp_path / "config.json").write_text(json.dumps(DENSE | change))
    with pytest.raises(ModelError, match=complaint):
        ModelSource(Repository(str(tmp_path)))
