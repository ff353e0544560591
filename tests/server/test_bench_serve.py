import json
import re
import socket

import pytest

from forerun.bench.client import Remote, Trace
from forerun.bench.serve_results import summarize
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
    assert (report["completed"], report["failed"], report["total_output_tokens"]) == (6, 0, 120)
    assert report["total_input_tokens"] == server.metric("prompt_tokens_total") - before
    assert len(report["rows"]) == 4


def test_vllms_command_line(server, tiny, tmp_path, capsys):
    before = server.metric("spec_decode_num_accepted_tokens_total")
    line = f"""bench serve --backend vllm --base-url {server.url} --model {tiny} --trust-remote-code
        --served-model-name tiny --dataset-name random --random-input 20 --random-output-len 12
        --random-prefix-len 3 --num-prompt 5 --request-rate 200 --burstiness 0.5
        --metric-percentiles 50,99.9 --save-result --save-detailed --result-dir {tmp_path}/new
        --goodput e2el:999999 --metadata tp=1 --max-concurrency 2 --percentile-metrics ttft,e2el"""
    assert main(line.split()) == 0
    [saved] = (tmp_path / "new").glob("vllm-200.0qps-concurrency2-tiny*.json")
    result = json.loads(saved.read_text())
    assert (result["input_lens"], result["output_lens"]) == ([23] * 5, [12] * 5)
    assert result["request_goodput"] == result["request_throughput"] == 5 / result["duration"]
    assert 0 < result["p50_ttft_ms"] == result["median_ttft_ms"] <= result["p99.9_e2el_ms"]
    assert (result["tp"], result["model_id"], result["num_prompts"]) == ("1", tiny, 5)
    assert 1 <= result["max_concurrent_requests"] <= 2
    accepted = server.metric("spec_decode_num_accepted_tokens_total") - before
    assert result["spec_decode_accepted_tokens"] == accepted > 0
    assert re.search(r"Successful requests: +5\n", capsys.readouterr().out)


def test_sharegpt_over_chat_with_appended_results(server, tiny, tmp_path):
    pairs = [("red " * 9, " red" * 6), ("hi", "too short a prompt"), ("blue " * 7, " pink" * 8)]
    rows = [{"conversations": [{"from": "human", "value": t} for t in pair]} for pair in pairs]
    (tmp_path / "sharegpt.json").write_text(json.dumps([*rows, {"conversations": []}], indent=1))
    line = f"""bench serve --backend openai-chat --base-url {server.url} --tokenizer {tiny}
        --dataset-name sharegpt --dataset-path {tmp_path}/sharegpt.json --num-prompts 4 --ignore-eos
        --num-warmups 1 --append-result --save-detailed --result-filename {tmp_path}/all.jsonl"""
    assert main(line.split()) == main([*line.split(), "--sharegpt-output-len", "2"]) == 0
    first, second = map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines())
    assert (sorted(first["output_lens"]), second["output_lens"]) == ([6, 6, 8, 8], [2] * 4)


def test_goodput_counts_the_requests_within_every_bound():
    traces = [
        Trace([t, t + 4], usage={"completion_tokens": n}) for t, n in [(1, 9), (3, 9), (1, 2)]
    ]
    results = summarize(traces, 10.0, {}, goodput_ms={"ttft": 2000, "tpot": 600}).results
    assert (results["request_goodput"], results["request_throughput"]) == (0.1, 0.3)


def test_a_trace_holds_the_text(server, offline):
    body = {"prompt": "red", "temperature": 0, "max_tokens": 32, "ignore_eos": True}
    trace = Remote(server.url + "/v1/").stream("/v1/completions", body)
    assert (trace.text, trace.tokens) == (answer(offline, "red", greedy()).text, 32)


def test_latencies_count_tokens_rather_than_chunks():
    traces = [Trace([t, t + 1, t + 4], usage={"completion_tokens": 9}) for t in (1.0, 3.0)]
    rows = summarize([*traces, Trace(error="lost")], 10.0, {}).rows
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
    assert report["failed"] == 1
    assert "outside the vocabulary" in report["notes"][-1]


def test_a_server_that_is_not_there(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "--port", str(closed.getsockname()[1])]) == 1
    assert "Cannot list the models" in capsys.readouterr().err
