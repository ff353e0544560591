"""`--speculative-model auto`, and the line at start that names a drafter."""

import json
import logging
import shutil

import pytest

from forerun import LLM
from forerun.checkpoints.repository import Repository
from forerun.models.architectures.llama import Llama
from forerun.models.source import ModelSource
from forerun.speculation.drafters import known
from support.runs import answer, greedy, random_prompt, shared_path, use_free_rows

SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "num_hidden_layers": 24}
SMOLLM2 |= {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}


def choice_for(folder):
    found = known.known_drafter(ModelSource(Repository(str(folder))))
    return found and found.name


@pytest.mark.parametrize(
    ("published", "folder", "drafter"),
    [
        ("Qwen3.5-4B", "model", "z-lab/Qwen3.5-4B-DFlash"),
        ("Qwen3.5-0.8B", "Qwen3.5-4B", None),  # a name alone is not enough
        ("Qwen3.5-27B", "qwen3_5-27b", "z-lab/Qwen3.5-27B-DFlash"),
        ("Qwen3.8-27B", "Qwen3.8-27B-AWQ", "z-lab/Qwen3.8-27B-DFlash2"),
        ("Qwen3.8-27B", "model", None),  # three models have these sizes
        ("Qwen3-Coder-30B-A3B-Instruct", "Qwen3-Coder-30B-A3B", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
        ("Qwen3-Coder-480B-A35B-Instruct", "model", "amd/PARD-Qwen3-0.6B"),
        ("qwen2.5_0.5b", "model", None),
        ("gemma-4-E2B-it", "model", "google/gemma-4-E2B-it-assistant"),
        ("gemma-4-12B", "model", "google/gemma-4-12B-it-assistant"),
        ("gpt-oss-20b", "model", "z-lab/gpt-oss-20b-DFlash"),
        ("LFM2-8B-A1B", "LFM2-8B-A1B", None),
    ],
)
def test_published_models(published, folder, drafter, tmp_path):
    shutil.copytree(shared_path(f"data/configs/{published}"), tmp_path / folder)
    assert choice_for(tmp_path / folder) == drafter


@pytest.mark.parametrize(
    ("width", "drafter"), [(2048, "HuggingFaceTB/SmolLM2-135M-Instruct"), (960, None)]
)
def test_a_draft_model_needs_a_much_larger_target(width, drafter, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM2 | {"hidden_size": width}))
    assert choice_for(tmp_path) == drafter


@pytest.fixture
def publish(monkeypatch, caplog):
    """Makes a drafter the known one for the tiny model."""
    caplog.set_level(logging.INFO)
    family = known._Family((Llama,), (300,))
    return lambda name: monkeypatch.setitem(
        known._KNOWN, family, [known._ForFamily("Tiny", 72, "a draft model", name)]
    )


def test_auto_loads_the_drafter_and_says_why(tiny, near, publish, caplog):
    publish(near)
    llm = use_free_rows(LLM(tiny, speculative_model="auto"))
    metrics = answer(llm, random_prompt(20), greedy()).spec_decode_metrics
    assert metrics.accepted_tokens_by_drafter["model"]
    assert f"is {near}: a draft model with the tokens of Tiny" in caplog.text
    assert "downloads and uses it" not in caplog.text


def test_with_no_flag_the_drafter_is_named_and_not_opened(tiny, publish, caplog):
    publish("/nowhere/drafter")
    LLM(tiny)
    [line] = [line for line in caplog.messages if "/nowhere/drafter" in line]
    assert "--speculative-model auto" in line
    for options in ({"num_speculative_tokens": 0}, {"speculative_model": "[ngram]"}):
        caplog.clear()
        LLM(tiny, **options)
        assert "/nowhere/drafter" not in caplog.text


def test_auto_for_an_unknown_model(tiny, caplog):
    caplog.set_level(logging.INFO)
    LLM(tiny, speculative_model="auto")
    assert "No published drafter is known" in caplog.text
    assert "Drafters: lookup, recycling" in caplog.text
