"""gpt-oss and its MXFP4 experts against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forerun.backends.backend import Precision
from forerun.backends.native.weights import packed_bytes
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.source import ModelSource
from support.architectures import edit_tensors
from support.families import (
    TOKENS,
    assert_same_logprobs,
    converted_gguf,
    shrunk_config,
    write_random,
)
from support.logits import our_logits
from support.models import VOCAB_SIZE, oracle_logits
from support.runs import plain, shared_path

TINY = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window": 16,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}


def write_mxfp4(folder, config):
    """Gives the experts random codes and scales, which transformers expands for the oracle."""
    oracle = write_random(folder, {k: v for k, v in config.items() if k != "quantization_config"})
    random = np.random.RandomState(0)

    def pack(tensors):
        for name in sorted(name for name in tensors if name.endswith("_proj")):
            count, inputs, outputs = tensors.pop(name).shape
            shape = count, outputs, inputs // 32
            blocks = torch.tensor(random.randint(0, 256, (*shape, 16), np.uint8))
            scales = torch.tensor(random.randint(120, 125, shape, np.uint8))
            scales[:, 0], scales[:, 1] = 0, 90  # far below float16
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            oracle.get_parameter(name).data = floats
        return tensors

    edit_tensors(folder, pack)
    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(mxfp4 | config))
    return oracle


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gpt-oss-120b"])
def test_published_configs(tmp_path, caplog, name):
    oracle = write_mxfp4(tmp_path, shrunk_config(name, intermediate_size=96))
    for backend in ("native", "torch"):
        assert_same_logprobs(tmp_path, oracle, caplog, backend=backend)


def test_mxfp4_in_safetensors_and_in_gguf(backend, tmp_path, caplog):
    oracle = write_mxfp4(tmp_path, TINY)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf("gpt-oss", tmp_path), oracle, caplog)


def test_mxfp4_on_every_instruction_set(tmp_path, caplog, isa):
    oracle = write_mxfp4(tmp_path, TINY)
    assert_same_logprobs(tmp_path, oracle, caplog)
    ours = our_logits(plain(str(tmp_path)), TOKENS, prefill=40)  # with rounded activations
    assert np.median(abs(ours - oracle_logits(oracle, TOKENS))) < 0.02


def test_experts_of_floats_with_another_limit_and_slope(backend, tmp_path, caplog):
    config = TINY | {"swiglu_limit": 0.5, "swiglu_alpha": 3.0, "intermediate_size": 40}
    assert_same_logprobs(tmp_path, write_random(tmp_path, config), caplog)


def test_mxfp4_is_sized_before_its_download():
    source = ModelSource(Repository(str(shared_path("data/configs/gpt-oss-20b"))))
    size = sum(packed_bytes(matrix, Precision()) for matrix in source._outline_matrices)
    assert size == pytest.approx(19.1e9 * 4.25 / 8 + 1.8e9 * 2, rel=0.01)


def test_a_stack_without_its_scales_is_named(tmp_path):
    write_mxfp4(tmp_path, TINY)
    lost = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != lost})
    with pytest.raises(ModelError, match=lost):
        plain(str(tmp_path))
