"""The settings in heads' configs mean what they mean to the tools that train them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun.checkpoints.heads import find_heads
from forerun.checkpoints.repository import Repository
from forerun.config.engine import EngineConfig
from forerun.engine.loader import open_target
from forerun.errors import ModelError
from forerun.models.heads.catalog import read_heads
from forerun.training.features import TrainingSample
from forerun.training.student import Student
from forerun.training.training_batch import TrainingBatch
from support.architectures import edit_json, write_model
from support.drafts import watch_logits
from support.heads import DECODER, TAPS, Eagle3, write_heads
from support.runs import answer, drafted, greedy, shared_path

IDS = "eagle_aux_hidden_state_layer_ids"
OUTPUTS = [tap - 1 for tap in TAPS]
WINDOW = {"sliding_window": 5}


def assert_drafts_as(heads, folder, language):
    llm = drafted(language.path, str(folder), 3, speculative_model_quantization="none")
    seen = watch_logits(llm)
    answer(llm, language.prompt(40), greedy(max_tokens=6))
    assert max(len(path) for _, path in seen) == 2
    for (tokens, path), logits in seen.items():
        np.testing.assert_allclose(logits, heads.from_scratch(language, tokens, path), atol=2e-3)


def read(folder, model):
    target = open_target(EngineConfig(model))
    return read_heads(find_heads(Repository(str(folder))), target.source.outline, target.tokenizer)[
        0
    ]


@pytest.fixture
def heads(language):
    torch.manual_seed(0)
    return Eagle3(language)


def test_ids_inside_eagle_config_name_layers_outputs(heads, language, tmp_path):
    heads.save(tmp_path)
    edit_json(tmp_path / "config.json", without=[IDS], eagle_config={IDS: OUTPUTS})
    assert_drafts_as(heads, tmp_path, language)
    edit_json(tmp_path / "config.json", eagle_config={IDS: TAPS})
    with pytest.raises(ModelError, match=r"outputs of layers \[1, 2, 3\]"):
        read(tmp_path, language.path)


def test_ids_at_the_top_win(heads, language, tmp_path):
    """`forerun train --init` writes there the layers that it trained on, and keeps eagle_config."""
    heads.save(tmp_path, "speculators")
    edit_json(tmp_path / "config.json", eagle_config={IDS: TAPS})
    assert read(tmp_path, language.path).aux_layers == tuple(TAPS)


@pytest.mark.parametrize(
    ("settings", "slides"),
    [
        ({"layer_types": ["sliding_attention"]}, True),
        ({"use_sliding_window": True}, True),
        ({"use_sliding_window": False}, False),
        ({"use_sliding_window": True, "layer_types": ["full_attention"]}, False),
    ],
)
def test_a_sliding_window(backend, heads, language, tmp_path, settings, slides):
    heads.save(tmp_path, "speculators")
    edit_json(tmp_path / "config.json", transformer_layer_config=DECODER | WINDOW | settings)
    if slides:
        heads.layers[0].window = WINDOW["sliding_window"]
    assert_drafts_as(heads, tmp_path, language)


def test_training_has_the_window_too(heads, language, tmp_path):
    heads.save(tmp_path)
    edit_json(tmp_path / "config.json", layer_types=["sliding_attention"], **WINDOW)
    heads.layers[0].window = WINDOW["sliding_window"]
    cpu, tokens = torch.device("cpu"), language.prompt(20)["prompt_token_ids"]
    student = Student(
        find_heads(Repository(str(tmp_path))), open_target(EngineConfig(language.path)), cpu
    )
    last, streams = language.states(torch.tensor([tokens[:-1]]))
    states = torch.stack([last, *(streams[tap] for tap in TAPS)], 2)[0]
    batch = TrainingBatch([TrainingSample(torch.tensor(tokens), states, 0, 1)], cpu)
    roots, columns = [torch.tensor([14])] * 3, torch.arange(len(heads.ids))
    for depth, logits in enumerate(student.logits(batch, roots, columns)):
        expected = heads.from_scratch(language, tokens[:16], tokens[16 : 16 + depth])
        np.testing.assert_allclose(logits[0].detach(), expected[heads.ids], atol=2e-3)


def test_unknown_keys_are_named_or_refused(heads, language, tmp_path, caplog):
    heads.save(tmp_path, "speculators")
    changes = {"transformer_layer_config": DECODER | {"novel": 2}, "eagle_config": {"other": True}}
    edit_json(tmp_path / "config.json", **changes)
    read(tmp_path, language.path)
    assert "ignored: transformer_layer_config.novel, eagle_config.other." in caplog.text
    edit_json(tmp_path / "config.json", residual_multiplier=0.2)
    with pytest.raises(ModelError, match="sets residual_multiplier"):
        read(tmp_path, language.path)


def test_the_tiny_published_heads_have_no_unknown_keys(caplog):
    folder = shared_path("data/checkpoints")
    for pattern in ("eagle*", "medusa*", "mlp*"):
        for heads in folder.glob(pattern):
            assert read(heads, str(folder / "target")).stages
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(
    ("name", "layers", "aux_layers"),
    [
        ("head-specforge-gpt-oss-20B-eagle3", 24, (2, 12, 22)),
        ("head-specforge-qwen3-235B-A22B-eagle3", 94, (2, 47, 91)),
        ("head-specforge-qwen3.5-35b-a3b-eagle3", 40, (2, 20, 37)),
        ("head-speculators-eagle3-Qwen3-235B", 94, (2, 46, 91, 93)),
    ],
)
def test_real_configs(name, layers, aux_layers, heads, tmp_path, caplog):
    config = json.loads(shared_path(f"data/configs/{name}/config.json").read_text())
    sizes = {key: DECODER[key] for key in DECODER if key.endswith(("_size", "_heads"))}
    config.get("transformer_layer_config", config).update(sizes, head_dim=16)
    tensors = load_file(Path(heads.save(tmp_path / "saved", "speculators")) / "model.safetensors")
    tensors["fc.weight"] = torch.ones(64, 64 * len(aux_layers))
    if config.get("norm_before_fc"):
        tensors["input_norm.weight"] = torch.ones(64 * len(aux_layers))
    model = write_model(tmp_path / "model", "llama", hidden_size=64)
    edit_json(Path(model) / "config.json", num_hidden_layers=layers)
    assert read(write_heads(tmp_path / "heads", config, tensors), model).aux_layers == aux_layers
    assert "ignored" not in caplog.text
