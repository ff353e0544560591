"""lm-evaluation-harness and schemathesis, run as their users run them."""

import json
import os
import subprocess
import sys

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from scipy.special import log_softmax

from support.models import oracle_logits

COLOURS = ["red", "green", "blue", "pink"]


def evaluate(server, tiny, folder):
    questions = [
        {
            "text": " ".join((COLOURS * 3)[: 3 + i]),
            "label": (3 + i) % 4,
            "next": COLOURS[(3 + i) % 4],
        }
        for i in range(6)
    ]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "questions.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "text",
    }
    choice = {
        "task": "choice",
        "output_type": "multiple_choice",
        "doc_to_choice": COLOURS,
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    writing = {
        "task": "writing",
        "output_type": "generate_until",
        "doc_to_target": "next",
        "generation_kwargs": {"until": ["pink"], "max_gen_toks": 24, "temperature": 0},
        "metric_list": [{"metric": "exact_match"}],
    }
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"model": "tiny", "base_url": f"{server.url}/v1/completions", "tokenizer": tiny},
        batch_size=4,
        tasks=[data | choice, data | writing],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    answers = {
        task: [sample["filtered_resps"] for sample in samples]
        for task, samples in results["samples"].items()
    }
    return results["results"], answers


def test_the_harness_scores_the_same_with_and_without_speculation(
    server, plain_server, tiny, tiny_oracle, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    before = server.metric("spec_decode_num_accepted_tokens_total")
    scores, answers = evaluate(server, tiny, tmp_path)
    assert server.metric("spec_decode_num_accepted_tokens_total") > before
    assert (scores, answers) == evaluate(plain_server, tiny, tmp_path)

    assert len(answers["choice"]) == 6 and any(text for (text,) in answers["writing"])
    *context, pink = server.post("/tokenize", prompt="red green blue pink")["tokens"]
    expected = log_softmax(oracle_logits(tiny_oracle, context)[-1])[pink]
    assert answers["choice"][0][3][0] == pytest.approx(expected, abs=1e-3)


def test_schemathesis_finds_no_server_error(server, tmp_path):
    before = server.metric("generation_tokens_total")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    run = subprocess.run(
        [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
            *("run", f"{server.url}/openapi.json", "--checks", checks),
            *("--phases", "examples,coverage,fuzzing", "--max-examples", "25", "--seed", "1"),
            *("--suppress-health-check", "all"),
        ],
        cwd=tmp_path,
        env=os.environ | {"NO_COLOR": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert server.metric("generation_tokens_total") > before
    assert server.http.get("/health").status_code == 200
