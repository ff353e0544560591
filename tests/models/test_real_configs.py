"""Published configs, shrunk in their sizes alone, with random weights, against transformers."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

from forerun import LLM
from forerun.checkpoints.repository import Repository
from forerun.errors import ModelError, RequestError
from forerun.models.architectures import architectures
from forerun.models.source import ModelSource
from support.architectures import eager_oracle, save_randomised
from support.models import VOCAB_SIZE, oracle_logits
from support.runs import greedy, plain, random_prompt, shared_path

PROMPT = random_prompt(70)
LOADED = [
    *("DeepSeek-R1-0528-Qwen3-8B", "Llama-3.1-70B-Instruct-FP8", "Mistral-7B-Instruct-v0.2"),
    *("Mixtral-8x22B-v0.1", "Qwen1.5-7B-Chat", "Qwen3-Coder-30B-A3B-Instruct"),
    *("Qwen3-Coder-480B-A35B-Instruct", "Yi-6B-Chat", "e5_mistral_7b", "gemma-3-4b-it"),
    *("opt-125m", "qwen2.5_0.5b", "qwen3_embedding_8b"),
]
SIZES = {
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_dim"), 40),
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 10,
    "sliding_window": 32,
    "max_window_layers": 3,
    "vocab_size": VOCAB_SIZE,
}


def shrunk(config):
    config = {key: SIZES[key] if key in SIZES and value else value for key, value in config.items()}
    if "text_config" in config:
        sizes = {"vocab_size": VOCAB_SIZE, "head_dim": 16}
        config["text_config"] = shrunk(config["text_config"]) | sizes
        config["vision_config"] = shrunk(config["vision_config"]) | {"image_size": 224}
    return config


def write_shrunk(name, folder, kind=transformers.AutoModelForCausalLM):
    text = json.dumps(
        shrunk(json.loads(shared_path(f"data/configs/{name}/config.json").read_text()))
    )
    (folder / "config.json").write_text(text)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    save_randomised(kind.from_config(config, dtype=torch.float32), folder)
    (folder / "config.json").write_text(text)  # as published, and not as transformers writes it
    return str(folder)


@pytest.mark.parametrize("name", LOADED)
def test_logprobs_are_those_of_transformers(name, tmp_path, caplog):
    model, tokens = write_shrunk(name, tmp_path), PROMPT["prompt_token_ids"]
    llm = plain(model, dtype="float32", max_model_len=128)
    [output] = llm.generate(PROMPT, greedy(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    ours = [
        own[token].logprob
        for own, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
    ]
    expected = torch.tensor(oracle_logits(eager_oracle(model), tokens)).log_softmax(1)
    np.testing.assert_allclose(ours, expected[range(len(ours)), tokens[1:]], atol=3e-4)
    if name.startswith("DeepSeek"):
        assert "are ignored: rope_scaling.attn_factor." in caplog.text
    else:
        assert "ignored" not in caplog.text


@pytest.mark.parametrize("name", ["e5_mistral_7b", "qwen3_embedding_8b"])
def test_an_embedding_model_is_saved_without_a_prefix_or_a_head(name, tmp_path):
    model = write_shrunk(name, tmp_path, transformers.AutoModel)
    oracle = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        state = oracle(torch.tensor([PROMPT["prompt_token_ids"]])).last_hidden_state[0, -1]
    llm = LLM(model, dtype="float32", max_model_len=128)
    [output] = llm.embed(PROMPT, use_tqdm=False)
    np.testing.assert_allclose(output.outputs.embedding, state / state.norm(), atol=1e-5)
    for params in (greedy(), greedy(max_tokens=1, prompt_logprobs=1)):
        with pytest.raises(RequestError, match="no LM head"):
            llm.generate(PROMPT, params)


def unsupported_format(folder):
    """A pattern for the name of the weights' format, if it is one that cannot be read."""
    return "3-bit" if folder.name == "Genz-70b-GPTQ" else None


def test_every_config_is_read_in_silence_or_refused_by_name(caplog):
    for path in sorted(shared_path("data/configs").glob("*/config.json")):
        name, config = path.parent.name, json.loads(path.read_text())
        is_known = not name.startswith("head-") and config["model_type"] in architectures()
        if is_known and not (weight_format := unsupported_format(path.parent)):
            caplog.clear()
            ModelSource(Repository(str(path.parent)))  # at its full size
            assert not caplog.text or name.startswith("DeepSeek-R1"), name
            continue
        with pytest.raises(ModelError) as refusal:
            if name.endswith("eagle3"):
                LLM(str(path.parent))
            else:
                ModelSource(Repository(str(path.parent)))
        if "dflash_config" in config:
            assert "dflash_config" in str(refusal.value) or "is_causal" in str(refusal.value)
            with pytest.raises(ModelError, match="give the model first"):
                LLM(str(path.parent))
        elif name.startswith("head-"):
            assert "draft heads" in str(refusal.value) or "Eagle3DraftModel" in str(refusal.value)
        elif is_known:
            assert re.search(weight_format, str(refusal.value).replace(name, ""), re.I), name
        else:
            assert config["model_type"] in str(refusal.value) or "quantized with" in str(
                refusal.value
            )
