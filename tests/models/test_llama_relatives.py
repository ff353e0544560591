"""SmolLM3, Granite and Ministral 3 against transformers."""

import json

import pytest

from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError
from forerun.models.source import ModelSource
from support.families import assert_same_logprobs, converted_gguf, shrunk_config, write_random
from support.models import VOCAB_SIZE

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
SMOLLM3 = SIZES | {"architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3"}
SMOLLM3 |= {"rope_theta": 100.0, "no_rope_layers": [0, 1]}
GRANITE = SIZES | {"architectures": ["GraniteForCausalLM"], "model_type": "granite"}
GRANITE |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "rope_theta": 100.0}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 0.5}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "mscale": 1.0}
YARN |= {"mscale_all_dim": 0.5, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
MINISTRAL3 = SIZES | {"model_type": "ministral3", "head_dim": 16, "rope_parameters": YARN}
MISTRAL = SIZES | {"model_type": "mistral", "sliding_window": None, "rope_theta": 100.0}


def with_vision(text):
    vision = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    return {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": text,
        "vision_config": vision,
        "spatial_merge_size": 2,
    }


@pytest.mark.parametrize(
    "name",
    [
        *("SmolLM3-3B-Base", "granite-3.3-8b-instruct", "granite-4-8b-dense"),
        "Ministral-3-3B-ERNIE-Image-encoder",
    ],
)
def test_published_configs(tmp_path, caplog, name):
    config = shrunk_config(name)
    if config["model_type"] == "mistral3":
        config["architectures"] = ["Mistral3ForConditionalGeneration"]  # which has an LM head
    oracle = write_random(tmp_path, config)
    for backend in ("native", "torch"):
        assert_same_logprobs(tmp_path, oracle, caplog, backend=backend)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("smollm3", SMOLLM3),
        ("granite", GRANITE),
        ("ministral3", with_vision(MINISTRAL3)),
        ("mistral-small3", with_vision(MISTRAL)),
    ],
)
def test_safetensors_and_gguf(backend, tmp_path, caplog, name, config):
    oracle = write_random(tmp_path, config)
    assert_same_logprobs(tmp_path, oracle, caplog)
    assert_same_logprobs(converted_gguf(name, tmp_path), oracle, caplog)


def test_smollm3_slides_in_the_layers_that_do_not_rotate(tmp_path, caplog):
    config = SMOLLM3 | {"use_sliding_window": True, "sliding_window": 16}
    assert_same_logprobs(tmp_path, write_random(tmp_path, config), caplog)


def test_mistral3_without_its_causal_lm_or_with_a_head_of_its_own(tmp_path, caplog):
    oracle = write_random(tmp_path, with_vision(MINISTRAL3))
    oracle.model.save_pretrained(tmp_path)
    assert_same_logprobs(tmp_path, oracle, caplog)

    untied = {"tie_word_embeddings": False}
    oracle = write_random(tmp_path / "untied", with_vision(MINISTRAL3 | untied) | untied)
    assert_same_logprobs(tmp_path / "untied", oracle, caplog)


def test_mistral3_around_another_text_model_is_refused(tmp_path):
    config = with_vision(MINISTRAL3 | {"model_type": "mistral4"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="mistral4"):
        ModelSource(Repository(str(tmp_path)))
