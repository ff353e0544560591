import io
import json
import signal
import subprocess
import sys

import pytest

from forerun.cli.main import main
from support.models import CYCLE, SMOL
from support.runs import answer, greedy, plain

FORERUN = [sys.executable, "-m", "forerun"]


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*words, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            returned = main(list(map(str, words)))
        except SystemExit as exit:
            returned = exit.code
        captured = capsys.readouterr()
        assert returned == status, captured.err
        return captured

    return run


def test_a_real_model_answers_to_the_end_and_sums_up():
    words = ["generate", SMOL, "--draft-model", SMOL, "--parallel_decoding_lookahead=4"]
    done = subprocess.run([*FORERUN, *words], input="Hi there\n", capture_output=True, text=True)
    assert done.stdout == "Hello! How can I help you today?\n"
    for part in ("tokens/s", "tokens/step", "acceptance rate 100.0%", "by position", "chains of 3"):
        assert part in done.stderr


def test_flags_reach_the_engine_and_the_sampler(run, tiny):
    expected = answer(
        plain(tiny), CYCLE, greedy(temperature=0.9, seed=4, allowed_token_ids=[70, 71])
    )
    flags = "--raw --temperature 0.9 --seed 4 --max_tokens 32 --allowed-token-ids 70 71 -tp 1"
    flags += " --ignore-eos True --enable-prefix-caching=false --use_v2_block_manager -sc"
    lookup = '{"method": "ngram", "num_speculative_tokens": 3}'
    out, err = run("generate", "--model", tiny, "--prompt", CYCLE, *flags.split(), lookup)
    assert out == expected.text + "\n"
    assert "lookup: " in err


def test_model_text_cannot_steer_the_terminal_but_drafts_are_coloured(run, tiny):
    [escape] = plain(tiny).get_tokenizer().encode("\x1b")
    words = ["generate", tiny, "--prompt", "a", "--allowed-token-ids", escape, "--max-tokens", 3]
    words += ["--speculative-model", tiny, "--num-speculative-tokens", 1]
    assert run(*words).out == r"\x1b" * 3 + "\n"
    assert run(*words, "--show-drafts").out == "\\x1b\x1b[32m\\x1b\x1b[0m\\x1b\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_shapes_the_answer(run, tiny, tmp_path, encoding):
    schema = tmp_path / "schema.json"
    schema.write_bytes('{\r\n"const": {"town": "Zürich"}\r\n}\r\n'.encode(encoding))
    out, err = run("generate", tiny, "--prompt", "a", "--json-schema", schema)
    assert out == '{"town": "Zürich"}\n'
    assert "grammar: " in err


def test_a_broken_schema_file_is_named_before_the_model_loads(run, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "object",\n}')
    err = run("generate", tmp_path / "none", "--prompt", "a", "--json-schema", schema, status=1).err
    assert "schema.json" in err and "not valid JSON" in err


RECORDS = [
    {"id": "é", "prompt": "the fox", "max_tokens": 9},
    {"messages": [{"role": "user", "content": "the fox"}]},
    {"prompt_token_ids": [5, 6], "logprobs": 1},
    {"turns": ["the fox", "unused"]},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(RECORDS, indent=2).encode(),
    ],
    ids=["clean", "windows", "utf-16", "array"],
)
def test_json_lines_in_and_out(run, tiny, tmp_path, saved):
    source, result = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(saved)
    run("generate", tiny, "--input", source, "--output", result, "--max-tokens", 4, "--ignore-eos")
    lines = [json.loads(line) for line in result.read_text().splitlines()]
    assert all(line.items() >= record.items() for line, record in zip(lines, RECORDS, strict=True))
    [expected] = plain(tiny).chat(RECORDS[1]["messages"], greedy(max_tokens=9))[0].outputs
    ids = [line["outputs"][0]["token_ids"] for line in lines]
    assert (ids[0], lines[0]["text"]) == (expected.token_ids, expected.text)
    assert ids[1] == ids[3] == expected.token_ids[:4]
    assert len(lines[2]["outputs"][0]["logprobs"]) == 4


@pytest.mark.parametrize(
    ("words", "stdin", "status", "message"),
    [
        ("generate --prompt a", b"", 1, "No model was given"),
        ("generate ./nowhere --prompt a", b"", 1, "does not exist"),
        ("generate MODEL --model other --prompt a", b"", 1, "given twice"),
        ("generate MODEL", b"", 1, "prompt is empty"),
        ("generate MODEL", b"\xff", 1, "not UTF-8"),
        ("generate MODEL --prompt a --top-p 2", b"", 1, "top_p must be"),
        ("generate MODEL --prompt a --top-k many", b"", 2, "--top-k"),
        ("generate MODEL --prompt a --temprature 1", b"", 2, "did you mean '--temperature'"),
        ("generate MODEL --prompt a --enable-sleep-mode", b"", 1, "enable_sleep_mode=True is not"),
        ("generate MODEL --prompt a --output /nowhere/out", b"", 1, "Cannot write"),
        ("generate MODEL --input nowhere.jsonl", b"", 1, "Cannot read nowhere.jsonl"),
        ("generate MODEL --input -", b"\n\nplain\ntext", 1, "line 3, is not valid JSON"),
        ("generate MODEL --input -", b"\n", 1, "holds no rows"),
        ("generate MODEL --input rows.csv", b"", 1, "is a table"),
        ("run-batch MODEL -i - -o http://localhost/out", b"", 1, "output URL is not supported"),
        ("run-batch MODEL -i - -o - --enable-metrics", b"", 1, "enable_metrics"),
        ("bench speculation MODEL --prompts -", b'"a"\n{"text": "b"}', 1, "line 2: A row needs"),
        ("index MODEL nowhere.txt --output store", b"", 1, "nowhere.txt does not exist"),
        ("bench rows MODEL --plot plot.txt", b"", 1, "must end in .png"),
        ("bench latency MODEL --input-len 2000", b"", 1, "exceed the context"),
    ],
)
def test_bad_input_gets_one_line(run, tiny, words, stdin, status, message):
    out, err = run(*words.replace("MODEL", tiny).split(), stdin=stdin, status=status)
    assert out == ""
    [line] = err.splitlines()
    assert message in line


def test_the_input_file_is_never_overwritten(run, tiny, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(LINES)
    assert (
        "also the input" in run("generate", tiny, "--input", path, "--output", path, status=1).err
    )
    assert path.read_text() == LINES


def test_ctrl_c_ends_an_answer_but_not_the_chat():
    words = ["chat", SMOL, "--max-tokens", "4000", "--ignore-eos", "--stop", "today"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FORERUN, *words], text=True, **pipes) as chat:
        chat.stdin.write("Count from 1 to 5000.\n")
        chat.stdin.flush()
        assert chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        out, err = chat.communicate("/clear\nHi there\n", timeout=120)
    assert chat.returncode == 0
    assert "Traceback" not in err
    assert out.endswith("Hello! How can I help you \n")
    assert len(out) < 2000


class TestBench:
    @pytest.fixture
    def bench(self, run, tiny, tmp_path):
        def bench(kind, *words):
            table = run("bench", kind, tiny, *words, "--output-json", tmp_path / "report.json").out
            report = json.loads((tmp_path / "report.json").read_text())
            assert all(key.replace("_", " ") in table for key in report["rows"][0])
            return report["rows"]

        return bench

    def test_latency(self, bench):
        rows = bench("latency", "--input-len", 20, "--output-len", 5, "--batch-size", 2)
        assert [row["measure"] for row in rows] == ["time to first token", "time per token"]
        assert all(0 < row["p10_ms"] <= row["p90_ms"] for row in rows)

    def test_rows(self, bench, tmp_path):
        rows = bench(
            "rows", "--rows", 4, "--num-iters", 1, "--profile", "--plot", tmp_path / "p.svg"
        )
        assert [row["rows"] for row in rows] == [1, 4]
        assert all(0 < row["linear_ms"] < row["ms"] for row in rows)
        assert "Cost of a pass" in (tmp_path / "p.svg").read_text()

    @pytest.mark.parametrize("concurrency", [1, 4])
    def test_speculation(self, bench, tiny, tmp_path, concurrency):
        prompts = tmp_path / "prompts.jsonl"
        prompts.write_text('{"turns": ["a"], "category": "$x^"}\n{"prompt": "b", "category": "y"}')
        words = ["--prompts", prompts, "--speculative-model", tiny, "--lengths", 1, 3]
        words += ["--max-tokens", 9, "--ignore-eos", "--concurrency", concurrency]
        rows = bench("speculation", *words, "--plot", tmp_path / "p.png")
        totals = [row for row in rows if row["category"] == "all"]
        assert len(rows) == (6 if concurrency == 1 else 2)
        assert [row["tokens_per_step"] for row in totals] == [2, 4]
        assert all(row["identical"] == row["prompts"] == max(2, concurrency) for row in totals)
        assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    def test_quality(self, bench):
        exact, int8, int4 = (
            bench("quality", "--text", __file__, "--tokens", 90, "--window", 50, "-q", name)[0]
            for name in ("none", "int8", "int4")
        )
        assert exact["tokens"] == 89
        assert 0 == exact["mean_KL"] < int8["mean_KL"] < int4["mean_KL"]
