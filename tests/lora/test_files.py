"""What an adapter's files may say, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import ForerunError
from support.adapters import assert_as_peft, our_scores, write_adapter
from support.architectures import eager_oracle, edit_json, write_model
from support.gguf_files import write_gguf
from support.models import load_oracle, write_llama
from support.runs import plain

LAYER = "base_model.model.model.layers.1."
A, B = (f"{LAYER}self_attn.q_proj.lora_{part}.weight" for part in "AB")
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def llm(tiny):
    return plain(tiny, enable_lora=True, threads=1)


@pytest.fixture
def folder(tmp_path, adapters):
    return shutil.copytree(adapters[0][0], tmp_path / "adapter")


def edit_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = change(load_file(path))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 7, r"layers\.1\..*": 33}, "alpha_pattern": {"down_proj": 1.5}},
        {"alpha_pattern": {"proj": 100, "^model.layers.0.mlp.up_proj": 20}},
        {"layers_to_transform": [1], "target_modules": ["k_proj", "o_proj"]},
        {"safe_serialization": False},
    ],
)
def test_settings(llm, tiny_oracle, tmp_path, settings):
    assert_as_peft(llm, tmp_path, write_adapter(tmp_path, tiny_oracle, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_tied_embedding_and_head_are_adapted_apart(tmp_path, settings):
    model = write_llama(tmp_path / "model", tie_word_embeddings=True)
    oracle = write_adapter(tmp_path, load_oracle(model), **settings)
    assert_as_peft(plain(model, enable_lora=True, threads=1), tmp_path, oracle)


def test_an_adapter_of_the_bare_model(llm, tiny_oracle, folder):
    expected = our_scores(llm, folder)
    edit_weights(
        folder, lambda old: {n.replace("model.model.model.", "model.model."): old[n] for n in old}
    )
    assert np.array_equal(our_scores(llm, folder), expected)


def test_factors_beyond_the_range_of_float16(tiny, folder):
    llm = plain(tiny, enable_lora=True, quantization="int8", threads=1)
    expected = our_scores(llm, folder)
    edit_weights(folder, lambda old: old | {A: old[A] * 2**30, B: old[B] / 2**30})
    assert np.array_equal(our_scores(llm, folder), expected)


def test_experts_that_were_adapted_one_by_one(tmp_path):
    """As with transformers 4, where each expert was a module."""
    model = write_model(tmp_path / "model", "mixtral")
    settings = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    oracle = write_adapter(tmp_path, eager_oracle(model), size=0.2, **settings)

    def apart(tensors):
        for name, stack in tensors.items():
            for at in range(5):
                own = stack[4 * at : 4 * at + 4] if "lora_A" in name else stack[:, at::5]
                new = name.replace("mlp.experts", f"block_sparse_moe.experts.{at}.w2")
                yield new, own.contiguous()

    edit_weights(tmp_path, lambda tensors: dict(apart(tensors)))
    assert_as_peft(plain(model, enable_lora=True, threads=1), tmp_path, oracle)


def test_a_saved_embedding_is_held_against_a_quantized_one(tmp_path):
    model = write_llama(tmp_path / "model", hidden_size=96, intermediate_size=96, head_dim=32)
    write_adapter(tmp_path, load_oracle(model), target_modules=["embed_tokens"])
    llm = plain(write_gguf(model, tmp_path / "m.gguf", "Q4_0"), enable_lora=True, threads=1)
    assert not np.allclose(our_scores(llm, tmp_path), our_scores(llm, None))
    edit_weights(tmp_path, lambda old: old | {TABLE: old[TABLE][[1, 0, *range(2, 300)]]})
    with pytest.raises(ForerunError, match="differs from the model's own"):
        our_scores(llm, tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("trainable_token_indices", [3]),
        ("alora_invocation_tokens", [3]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("arrow_config", {"top_k": 3}),
        ("use_tomorrows_variant", True),
        ("rank_pattern", {"(": 4}),
        ("lora_alpha", "many"),
        ("r", 8),
    ],
)
def test_other_methods_are_refused_by_name(llm, folder, key, value):
    edit_json(folder / "adapter_config.json", **{key: value})
    with pytest.raises(ForerunError, match="its rank is 4" if key == "r" else key):
        our_scores(llm, folder)


def moved(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t | {A: t[A][:, 1:]}, f"{A}: it is [4, 71], and the model needs [4, 72]"),
        (lambda t: t | {B: t[B][1:]}, f"{B}: it is [143, 4], and the model needs [144, 4]"),
        (lambda t: t | {B: t[B][:, 1:]}, B),
        (lambda t: t | {B: t[B] * torch.nan}, B),
        (lambda t: t | {B: t[B].long()}, B),
        (lambda t: {name: t[name] for name in t if name != B}, A),
        (lambda t: moved(t, "layers.1.", "layers.3."), "layers.3.mlp.down_proj.lora_A.weight"),
        (lambda t: moved(t, "q_proj", "c_attn"), "self_attn.c_attn.lora_A.weight"),
        (lambda t: t | {f"{LAYER}mlp.up_proj.bias": torch.ones(136)}, "up_proj.bias"),
        (lambda t: t | {f"{LAYER}mlp.up_proj.weight": torch.ones(136, 72)}, "up_proj.weight"),
        (lambda t: t | {TABLE: t[TABLE] * 1.1}, TABLE),
        (lambda t: t | {TABLE: torch.ones(302, 72)}, "added tokens"),
        (lambda t: {}, "no LoRA tensors"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(llm, folder, change, named):
    edit_weights(folder, change)
    with pytest.raises(ForerunError, match=re.escape(named)):
        our_scores(llm, folder)


def test_missing_and_damaged_files(llm, folder):
    weights = folder / "adapter_model.safetensors"
    for path, named in {folder / "x": "does not exist", weights: "is a file"}.items():
        with pytest.raises(ForerunError, match=named):
            our_scores(llm, path)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ForerunError, match="truncated"):
        our_scores(llm, folder)
    weights.unlink()
    with pytest.raises(ForerunError, match=r"no adapter_model\.safetensors or adapter_model\.bin"):
        our_scores(llm, folder)


def test_an_unknown_key_is_named_in_the_log(llm, folder, caplog):
    our_scores(llm, folder)
    assert "ignored" not in caplog.text
    config = json.loads((folder / "adapter_config.json").read_text()) | {"sharpness": 3}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    our_scores(llm, folder)
    assert "ignored: sharpness" in caplog.text


def test_lora_target_modules(tiny, adapters):
    llm = plain(tiny, enable_lora=True, lora_target_modules=["qkv_proj", "up_proj"], threads=1)
    assert_as_peft(llm, *adapters[1])
    with pytest.raises(ForerunError, match=r"lm_head\.lora_A\.weight: lora_target_modules"):
        our_scores(llm, adapters[0][0])
