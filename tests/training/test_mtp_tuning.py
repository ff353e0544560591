"""Training runs each family's MTP layer as its oracle does, and writes what serving reads back."""

import numpy as np
import pytest
import torch

from forerun import LLM
from forerun.checkpoints.heads import find_heads
from forerun.checkpoints.repository import Repository
from forerun.config.engine import EngineConfig
from forerun.engine.loader import open_target
from forerun.training import run
from forerun.training.features import TrainingSample
from forerun.training.student import Student
from forerun.training.training_batch import TrainingBatch
from support.drafts import watch_logits
from support.families import GGUF_FOLDER
from support.mtp import AssistantOracle, MtpOracle, assert_logits_agree
from support.runs import answer, greedy, random_prompt
from support.training import refusal, train

STANDING_STILL = {"conversations": 8, "steps": 1, "learning_rate": 1e-9, "max_model_len": 16}


@pytest.mark.parametrize(
    ("family", "init"),
    [
        ("qwen4exp", "mtp"),
        ("deepseek_v3", "the model"),
        ("nemotron_h", GGUF_FOLDER / "mtp-nemotron_h.gguf"),
    ],
    ids=["own", "by-name", "gguf"],
)
def test_a_layer_goes_through_training_unchanged(tmp_path, monkeypatch, family, init):
    monkeypatch.setattr(run, "try_out", lambda *_: [])
    oracle = MtpOracle(tmp_path / "model", family)
    init = oracle.path if init == "the model" else init
    tuned = train(oracle.path, tmp_path / "tuned", init=init, dtype="float32", **STANDING_STILL)
    llm = LLM(oracle.path, speculative_model=tuned, num_speculative_tokens=3, dtype="float32")
    seen = watch_logits(llm)
    answer(llm, random_prompt(20), greedy(max_tokens=6))
    assert_logits_agree(seen, oracle, most=2)

    tokens, cpu = torch.tensor(random_prompt(9)["prompt_token_ids"]), torch.device("cpu")
    target = open_target(EngineConfig(oracle.path, dtype="float32"))
    student = Student(find_heads(Repository(tuned)), target, cpu)
    with torch.no_grad():
        states = oracle.states(tokens[None, :-1])[0].view(8, -1, 32)
        states = torch.cat([states[:, :1], states], 1) if family == "qwen4exp" else states
        batch = TrainingBatch([TrainingSample(tokens, states, 0, 0)], cpu)
        chain = student.logits(batch, [torch.tensor([4])] * 3, student.token_ids)
        for depth, [logits] in enumerate(chain):
            expected = oracle.logits(tokens[:6].tolist(), tokens[6 : 6 + depth].tolist())
            np.testing.assert_allclose(logits, expected, atol=5e-4)


def test_refusals(tiny, tmp_path, capsys):
    assert "without an MTP layer" in refusal(capsys, tiny, tmp_path / "out", method="mtp")
    gemma = AssistantOracle(tmp_path)
    assert "cannot be trained" in refusal(
        capsys, gemma.path, tmp_path / "out", init=gemma.drafter_path
    )
