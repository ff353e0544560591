"""vLLM's offline benchmark command lines, and the comparison of drafters."""

import json

import pytest

from forerun.bench.datasets import Dataset, sample_requests
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.cli.main import main


@pytest.fixture
def bench(tiny, tmp_path):
    def bench(line, *more):
        saved = tmp_path / "result.json"
        assert main(["bench", *line.split(), *more, "--model", tiny, f"--output-json={saved}"]) == 0
        return json.loads(saved.read_text())

    return bench


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--input-len 10 --output-len 4 --backend vllm --async-engine --num-warmups 1", 14),
        ("--dataset-name random --random-input-len 7 --random-output-len 4 --n 2", 15),
        ("--input-len 10 --prefix-len 5 --output-len 4 --backend native", 19),
    ],
)
def test_throughput(bench, flags, tokens, capsys):
    result = bench(f"throughput --num-prompts 3 {flags}")
    assert (result["num_requests"], result["total_num_tokens"]) == (3, 3 * tokens)
    assert result["tokens_per_second"] == result["total_num_tokens"] / result["elapsed_time"]
    assert "Throughput: " in capsys.readouterr().out


def test_throughput_on_a_file(bench, tiny, tmp_path):
    rows = [{"prompt": "red", "output_tokens": 3}, {"prompt": "red green", "output_tokens": 5}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"throughput --dataset-name custom --dataset-path {tmp_path}/rows.jsonl --no-oversample"
    line += " --custom-output-len -1"
    prompts = sum(len(Tokenizer(Repository(tiny)).encode(row["prompt"])) for row in rows)
    assert bench(line, "--skip-chat-template")["total_num_tokens"] == prompts + 8
    assert bench(line)["total_num_tokens"] > prompts + 8


def test_latency(bench):
    result = bench("latency --input-len 8 --output-len 4 --batch-size 2 --num-iters 2 --n 2")
    assert result["avg_latency"] == pytest.approx(sum(result["latencies"]) / 2)
    assert min(result["latencies"]) <= result["percentiles"]["50"] <= max(result["latencies"])
    assert result["avg_latency"] > result["rows"][0]["mean_ms"] / 1000 > 0


def test_random_lengths_vary_and_prefixes_repeat(tiny):
    dataset = Dataset("random", 200, 10, input_len=20, range_ratio=0.2, prefix_len=6, prefixes=3)
    requests = sample_requests(dataset, Tokenizer(Repository(tiny)))
    assert {len(request.token_ids) - 6 for request in requests} == set(range(16, 25))
    assert {request.output_len for request in requests} == set(range(8, 13))
    assert len({tuple(request.token_ids[:6]) for request in requests}) == 3


def test_several_drafters_are_compared(bench, tiny, bad, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('"red"\n"blue"\n')
    line = f"speculation --prompts {tmp_path}/prompts.jsonl --lengths 3 --max-tokens 9 --ignore-eos"
    line += f" --plot {tmp_path}/plot.svg"
    good, poor = bench(line, "--drafters", tiny, json.dumps({"speculative_model": bad}))["rows"]
    assert (good["drafter"], good["tokens_per_step"]) == (tiny, 4)
    assert poor["tokens_per_step"] < 2
    assert good["identical"] == poor["identical"] == 2
    assert f"{tiny[-30:]}, draft 3" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("throughput --dataset-name sharegpt", "needs --dataset-path"),
        ("throughput --num-prompts 1 --input-len 1000 --output-len 100", "exceed the context"),
        ("throughput --random-range-ratio 1", "below 1"),
        (f"throughput --dataset-path {__file__}", "is not valid JSON"),
        ("latency --profile", "profile=True is not supported"),
        ("latency --use-beam-search", "use_beam_search=True is not supported"),
    ],
)
def test_refusals(tiny, line, message, capsys):
    assert main(["bench", *line.split(), "--model", tiny]) == 1
    assert message in capsys.readouterr().err
