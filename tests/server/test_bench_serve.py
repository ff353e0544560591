import json
import socket

import pytest

from forerun.bench.client import Remote, Trace
from forerun.bench.serve import summarise
from forerun.cli.main import main
from support.runs import answer, greedy


def bench(server, tmp_path, *flags):
    saved = tmp_path / "report.json"
    words = ["bench", "serve", "--base-url", server.url, "--output-json", saved, *flags]
    assert main(list(map(str, words))) == 0
    return json.loads(saved.read_text())


@pytest.mark.parametrize(
    "flags",
    [("--max-concurrency", 2), ("--request-rate", 100, "--endpoint", "/v1/chat/completions")],
)
def test_its_counts_are_the_servers(server, tmp_path, flags):
    before = server.metric("prompt_tokens_total")
    sizes = ("--num-prompts", 6, "--input-len", 5, "--output-len", 20, "--ignore-eos")
    report = bench(server, tmp_path, *sizes, *flags)
    totals = report["curves"]["totals"]
    assert (totals["completed"], totals["failed"], totals["output_tokens"]) == (6, 0, 120)
    assert totals["prompt_tokens"] == server.metric("prompt_tokens_total") - before
    assert len(report["rows"]) == 4


def test_a_trace_holds_the_text(server, offline):
    body = {"prompt": "red", "temperature": 0, "max_tokens": 32, "ignore_eos": True}
    trace = Remote(server.url + "/v1/").stream("/v1/completions", body)
    assert (trace.text, trace.tokens) == (answer(offline, "red", greedy()).text, 32)


def test_latencies_count_tokens_rather_than_chunks():
    traces = [Trace([t, t + 1, t + 4], usage={"completion_tokens": 9}) for t in (1.0, 3.0)]
    rows = summarise([*traces, Trace(error="lost")], 10.0, {}).rows
    assert {row["measure"]: (row["p50_ms"], row["max_ms"]) for row in rows} == {
        "time to first token": (2000, 3000),
        "time per token": (500, 500),
        "time between chunks": (2000, 3000),
        "whole request": (6000, 7000),
    }


def test_failed_requests_are_reported(server, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "red"}\n{"prompt_token_ids": [999]}\n')
    report = bench(server, tmp_path, "--prompts", prompts, "--output-len", 4)
    assert report["curves"]["totals"]["failed"] == 1
    assert "outside the vocabulary" in report["notes"][-1]


def test_a_server_that_is_not_there(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "--port", str(closed.getsockname()[1])]) == 1
    assert "Cannot list the models" in capsys.readouterr().err
