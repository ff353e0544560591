"""What `forerun train` 0.1.0 wrote still works. Never write the files of released/ again.

That release (commit f245c6e) trained each method for 120 steps on `model`, a narrower `Language`.
`record.json` holds its answers, and how many draft tokens it accepted with the options below. The
model cards are left out, and the model's folder is named relatively. `unfinished_run` is the
`.training` folder of a run that was interrupted after 20 of its 40 steps; `resumed` is what
the release made of it.
"""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

from support.runs import answer, drafted, greedy
from support.training import train

RELEASED = Path(__file__).parent / "released"
MODEL = str(RELEASED / "model")
RECORD = json.loads((RELEASED / "record.json").read_text())
OPTIONS = {"default_drafters": False, "dtype": "float32", "speculative_model_quantization": "none"}


def accepted_tokens(drafter):
    llm = drafted(MODEL, str(drafter), 3, threads=1, **OPTIONS)
    answers = [answer(llm, {"prompt_token_ids": ids}, greedy()) for ids in RECORD["prompts"]]
    assert [list(each.token_ids) for each in answers] == RECORD["answers"]
    return sum(each.spec_decode_metrics.num_accepted_draft_tokens for each in answers)


@pytest.mark.parametrize("method", ["eagle3", "medusa", "mlp"])
def test_a_trained_drafter_is_accepted_as_much_as_it_was(method, caplog):
    # Another processor may settle a near tie between two guesses the other way.
    assert accepted_tokens(RELEASED / method) == pytest.approx(RECORD["accepted"][method], abs=2)
    assert "weights" not in caplog.text  # its fingerprint still names the model


def test_an_unfinished_run_resumes(tmp_path, caplog, request):
    caplog.set_level(logging.INFO, "forerun")
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    shutil.copytree(RELEASED / "unfinished_run", tmp_path / ".training")
    train(MODEL, tmp_path, conversations=8, steps=40, max_model_len=64)
    assert "and 20 steps." in caplog.text
    assert "in 40 steps" in (tmp_path / "README.md").read_text()
    # Training sums in an order, and a precision, that depend on the processor.
    assert accepted_tokens(tmp_path) == pytest.approx(RECORD["accepted"]["resumed"], rel=0.4)
