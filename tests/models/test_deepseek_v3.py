"""DeepSeek-V3 and GLM-4.7-Flash against transformers, from safetensors and llama.cpp's files."""

import json

import gguf
import numpy as np
import pytest
import torch

from forerun.backends.backend import Precision
from forerun.backends.cache_spec import KvShape
from forerun.checkpoints.gguf.tokenizer import end_of_text_ids, read_tokenizer
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.errors import ModelError
from forerun.models.cache_needs import cache_spec_of
from forerun.models.source import ModelSource
from support.architectures import eager_oracle, edit_tensors, write_model
from support.families import (
    GGUF_FOLDER,
    TOKENS,
    assert_quantized_copy_runs,
    assert_same_logprobs,
    converted_gguf,
    shrunk_config,
    write_random,
)
from support.gguf_files import finish
from support.logits import our_logits
from support.models import oracle_logits
from support.quantizers import write_quantized
from support.runs import plain, shared_path

LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 14,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
TINY = LATENT | {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
}
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 32, "beta_fast": 4}
CONFIGS = {
    "glm4_moe_lite": TINY
    | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"]},
    "deepseek_v3": TINY
    | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2, "scoring_func": "sigmoid"}
    | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
    | {"ep_size": 1, "moe_layer_freq": 1, "aux_loss_alpha": 0.001, "seq_aux": True}
    # Rows of whole blocks, which can be quantized.
    | {"hidden_size": 32, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True},
}


def test_the_published_config(backend, tmp_path, caplog):
    oracle = write_random(tmp_path, shrunk_config("GLM-4.7-Flash", **LATENT))
    assert_same_logprobs(tmp_path, oracle, caplog)


def add_mtp_layer(tensors):
    """As published checkpoints have it, after the last layer."""
    last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    mtp = {name.removeprefix("model.layers.1."): tensor for name, tensor in last.items()}
    mtp |= {f"{norm}.weight": torch.ones(16) for norm in ("enorm", "hnorm", "shared_head.norm")}
    mtp |= {"eh_proj.weight": torch.ones(16, 32)}
    return tensors | {f"model.layers.2.{name}": tensor for name, tensor in mtp.items()}


@pytest.mark.parametrize("name", CONFIGS)
def test_gguf_files_and_their_originals(backend, tmp_path, caplog, name):
    oracle = write_random(tmp_path, CONFIGS[name])
    edit_tensors(tmp_path, add_mtp_layer)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf(name, tmp_path), oracle, caplog)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"attention_bias": True, "norm_topk_prob": False}),
        ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
        ("deepseek_v3", {"rope_scaling": YARN, "rope_interleave": False}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
        ("glm4_moe_lite", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    ],
)
def test_other_settings(tmp_path, caplog, name, changes):
    oracle = write_random(tmp_path, CONFIGS[name] | changes)
    assert_same_logprobs(tmp_path, oracle, caplog)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantized_gguf_files(backend, tmp_path, kind):
    assert_quantized_copy_runs(GGUF_FOLDER / "deepseek_v3.gguf", tmp_path, kind)


def test_an_older_gguf_file_has_kv_b_whole(tmp_path, caplog):
    oracle = write_random(tmp_path, CONFIGS["glm4_moe_lite"])
    reader = gguf.GGUFReader(GGUF_FOLDER / "glm4_moe_lite.gguf")
    writer = gguf.GGUFWriter(tmp_path / "older.gguf", "deepseek2")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")) and not key.endswith("_length"):
            writer.add_key_value(key.removesuffix("_mla"), field.contents(), *field.types)
        elif key.endswith(("context_length", "embedding_length", "forward_length")):
            writer.add_uint32(key, field.contents())
    for tensor in reader.tensors:
        if not tensor.name.endswith(("attn_k_b.weight", "attn_v_b.weight")):
            writer.add_tensor(tensor.name, tensor.data)
    for index, layer in enumerate(oracle.model.layers):
        whole = layer.self_attn.kv_b_proj.weight.detach().numpy()
        writer.add_tensor(f"blk.{index}.attn_kv_b.weight", whole)
    finish(writer)
    assert_same_logprobs(tmp_path / "older.gguf", oracle, caplog)


def test_quantized_matrices_are_parted_and_transposed_with_their_values(tmp_path):
    source = write_model(tmp_path / "source", "glm4_moe_lite", q_lora_rank=64, kv_lora_rank=64)
    quantized, twin = write_quantized(
        source, tmp_path, "gptq", reordered=True, covers=lambda name: "self_attn.kv" in name
    )
    ours = our_logits(plain(str(quantized), dtype="float32"), TOKENS, prefill=40)
    np.testing.assert_allclose(ours, oracle_logits(eager_oracle(twin), TOKENS), atol=3e-4)


def gguf_vocabulary(pre, tokens, **others):
    own = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": []} | others
    return Settings("a", {f"tokenizer.ggml.{key}": value for key, value in own.items()})


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("glm4", ["It", "'s", " ", "123", "4", " a", ".b", "(x漢かなy", " ?!\n"]),
        ("deepseek-v3", ["It", "'s", " ", "123", "4", " a", ".b", "(x", "漢かな", "y", " ?!\n"]),
    ],
)
def test_a_gguf_tokenizer_cuts_words(pre, words):
    core, _, config = read_tokenizer(gguf_vocabulary(pre, ["a"]))
    text = "".join(words)
    assert [text[slice(*span)] for _, span in core.pre_tokenizer.pre_tokenize_str(text)] == words
    assert not config["add_bos_token"]  # their templates write the first tokens


def test_glm_stops_where_another_role_would_speak():
    tokens = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>"]
    roles = {"eos_token_id": 0, "bos_token_id": 1, "eot_token_id": 2, "eom_token_id": 4}
    assert end_of_text_ids(gguf_vocabulary("glm4", tokens, **roles)) == [0, 2, 4]
    source = ModelSource(Repository(str(shared_path("data/configs/GLM-4.7-Flash"))))
    assert source.generation_config["eos_token_id"] == [154820, 154827, 154829]


def test_the_cache_holds_only_the_latent():
    outline = ModelSource(Repository(str(shared_path("data/configs/GLM-4.7-Flash")))).outline
    assert cache_spec_of(outline).pages == (KvShape(47, 1, 512 + 64, has_values=False),)


def test_int4_spares_the_router_and_the_way_through_the_latent(tmp_path):
    write_random(tmp_path, CONFIGS["glm4_moe_lite"])
    layer = ModelSource(Repository(str(tmp_path))).open().layers[1]
    own = layer.attention
    linears = *own.inputs, own.to_latent[0], own.to_values[0], layer.mlp.routed.router, own.output
    formats = [Precision(quantization="int4").format_of(linear.matrix) for linear in linears]
    assert formats == ["int8", "int8", "int4", "int8", "int8", "int8", "int4"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"scoring_func": "softmax"}, "sets scoring_func"),
        ({"topk_method": "greedy"}, "sets topk_method"),
        ({"moe_layer_freq": 2}, "sets moe_layer_freq"),
        ({"kv_lora_rank": 2048}, "kv_lora_rank"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, complaint):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["glm4_moe_lite"] | changes))
    with pytest.raises(ModelError, match=complaint):
        ModelSource(Repository(str(tmp_path)))
