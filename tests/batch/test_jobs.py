"""No finished row is lost or made twice, and no other job's output is harmed."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from forerun.engine.engine import Engine
from forerun.utils import progress
from forerun.utils.atomic import locked
from support.runs import greedy, plain

# The first row ends last.
ROWS = [{"id": 0, "prompt": "red", "max_tokens": 40}] + [
    {"id": number, "prompt": f"fox {number}"} for number in range(1, 12)
]


def ids(lines):
    return [line.get("id") for line in lines]


def assert_complete(job, rows=ROWS):
    lines = job.lines()
    assert ids(lines) == ids(rows)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    params = [greedy(max_tokens=row.get("max_tokens", 4)) for row in rows]
    expected = plain(job.model).chat(chats, params, use_tqdm=False)
    assert [line["text"] for line in lines] == [each.outputs[0].text for each in expected]
    assert sorted(os.listdir(job.output.parent)) == ["in.jsonl", "out.jsonl", "out.jsonl.job"]


def signal_when_only_the_first_row_runs(monkeypatch, number):
    step = Engine.step

    def signalled(engine):
        news = step(engine)
        if engine.stats().running == 1 and sum(request.finished for request in news):
            monkeypatch.setattr(Engine, "step", step)
            signal.raise_signal(number)  # before the step's rows are written
        return news

    monkeypatch.setattr(Engine, "step", signalled)


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_ctrl_c_keeps_every_finished_row(job, monkeypatch, caplog, flags):
    job.write(ROWS)
    signal_when_only_the_first_row_runs(monkeypatch, signal.SIGINT)
    assert sorted(ids(job.run(*flags, status=130))) == list(range(1, 12))
    assert "holds 11 of 12 rows, and the same command goes on" in caplog.text
    job.run(*flags)
    assert len(job.requests) == 1
    assert_complete(job)


def test_sigterm_releases_the_rows_that_a_pipe_was_waiting_for(job, monkeypatch, capsys):
    job.write(ROWS)
    signal_when_only_the_first_row_runs(monkeypatch, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        job.run("--output", "-")
    assert ids(map(json.loads, capsys.readouterr().out.splitlines())) == list(range(1, 12))


def test_a_kill_during_the_final_ordering(job):
    job.write(ROWS)
    program = """if True:
        import os, pathlib, signal, sys
        from forerun.cli.main import main
        replace = pathlib.Path.replace
        pathlib.Path.replace = lambda old, new: (
            os.kill(os.getpid(), signal.SIGKILL) if new.name == "out.jsonl" else replace(old, new)
        )
        main(sys.argv[1:])"""
    killed = subprocess.run([sys.executable, "-c", program, *map(str, job.words())])
    assert killed.returncode == -signal.SIGKILL and ids(job.lines())[-1] == 0
    job.run()
    assert not job.requests
    assert_complete(job)


@pytest.mark.parametrize(
    ("damage", "missing"),
    [
        (lambda lines: [*lines[3:7], lines[0][:30]], 8),
        (lambda lines: [lines[5], lines[2][:-1]], 10),
        (lambda lines: [lines[1][:1]], 12),
        (lambda lines: [*lines[:4], b"\0" * 99 + lines[4][99:], *lines[5:]], 1),
        (lambda lines: [line.replace(b"\n", b"\r\n\r\n") for line in lines[::-2]], 6),
    ],
    ids=["mid-line", "before-newline", "first-byte", "power-cut", "edited"],
)
def test_only_the_missing_rows_are_made(job, damage, missing):
    job.write(ROWS)
    job.run()
    job.output.write_bytes(b"".join(damage(job.output.read_bytes().splitlines(keepends=True))))
    job.run()
    assert len(job.requests) == missing
    assert_complete(job)


def test_a_finished_job_is_left_alone_unless_forced(job):
    job.write(["same"] * 3 + [{"prompt": "same", "text": "a", "forerun_text": "b", "error": None}])
    job.run("--temperature", 5)
    before = job.output.read_bytes()
    job.run("--temperature", 5, "--threads", 1, "--num-speculative-tokens", 0)
    assert job.output.read_bytes() == before and not job.requests
    job.run("--temperature", 5, "--force")
    assert len(job.requests) == 4 == len(job.lines())


def test_rows_may_be_added_mended_and_moved(job):
    job.write([*ROWS[:5], b'{"id": 5, "prompt": fox 5}', {"id": 6, "prompt": "", "n": 0}])
    job.run(status=1)
    job.write(ROWS[::-1])
    job.run()
    assert len(job.requests) == 7
    assert_complete(job, ROWS[::-1])


def test_another_job_needs_force(job, bad):
    job.write(ROWS)
    job.run()
    assert "another setting of temperature" in job.refusal("--temperature", 1)
    assert "another setting of raw" in job.refusal("--raw")
    assert "another setting of quantization" in job.refusal("-q", "int8")
    job.write([*ROWS[1:], {"id": 0, "prompt": "blue"}])
    assert "not in this input (1 of them)" in job.refusal()
    job.model = job.input.parent / "no model"
    assert "no model" in job.refusal("--force")
    job.model = bad
    assert "weights" in job.refusal()
    job.run("--force")
    assert_complete(job, [*ROWS[1:], {"id": 0, "prompt": "blue"}])


def test_new_weights_in_the_same_folder_are_another_job(job, bad, tmp_path):
    job.model = shutil.copytree(job.model, tmp_path / "model")
    job.write(ROWS)
    job.run()
    shutil.copytree(bad, job.model, dirs_exist_ok=True)
    assert "the model's weights" in job.refusal()


@pytest.mark.parametrize("text", ["my notes", '{"a": 1}', '{"text": "b"}\n', "[1]\n"])
def test_a_file_of_the_user_is_not_overwritten(job, text):
    job.write(ROWS)
    job.output.write_text(text)
    assert "--force" in job.refusal()
    assert sorted(os.listdir(job.output.parent)) == ["in.jsonl", "out.jsonl"]
    job.run("--force")
    job.output.write_text(text)
    assert "--force" in job.refusal()


def test_the_job_file_has_a_version(job):
    job.write(ROWS)
    job.run()
    path = Path(f"{job.output}.job")
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "later version" in job.refusal()


def test_a_second_run_at_once_is_refused(job):
    job.write(ROWS)
    job.run()
    with locked(Path(f"{job.output}.job")):
        assert "Another run is writing" in job.refusal("--force")


def test_a_link_stays_a_link_and_a_private_file_private(job, tmp_path):
    (real := tmp_path / "real").touch(0o600)
    job.output.symlink_to(real)
    job.write(ROWS)
    assert ids(job.run()) == ids(ROWS) and job.output.is_symlink()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("real*")} == {0o600}


def test_a_full_disk_leaves_whole_lines(job):
    job.write(ROWS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    step = Engine.step

    def on_a_small_disk(engine):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        return step(engine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", on_a_small_disk)
        try:
            kept = len(job.run(status=1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < kept < 12 and f"Cannot write to {job.output}" in job.printed.err
    job.run()
    assert len(job.requests) == 12 - kept
    assert_complete(job)


def test_an_input_that_changes_under_the_job_stops_it(job, monkeypatch):
    rows = [{"prompt": "a", "id": number, "padding": "x" * 9000} for number in range(9)]
    job.write(rows)
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: job.write(rows[::-1]) or step(engine))
    lines = job.run("--max-num-seqs", 1, status=1)
    assert "changed while" in job.printed.err and ids(lines) == list(range(len(lines)))


def test_a_bad_row_costs_that_row(job):
    bad = {
        "not valid JSON": b'{"prompt": "cut',
        "not UTF-8": b'"Gr\xfc\xdfe"',
        "exactly one": {"question": "a"},
        "context": {"prompt": "a b " * 4000},
        "surrogate": {"prompt": "\ud800"},
        "must be text": 7,
        "whole numbers": {"prompt_token_ids": [[5], [6]]},
        "temperature": {"prompt": "a", "temperature": -1},
    }
    job.write([row for each in bad.values() for row in (each, "fine")])
    lines = job.run(status=1)
    assert "8 of 16 rows failed" in job.printed.err
    assert all(line["outputs"] and "error" not in line for line in lines[1::2])
    for at, (reason, line) in enumerate(zip(bad, lines[::2], strict=True)):
        assert reason in line["error"] and f"line {2 * at + 1}" in line["error"]
    assert lines[0]["input"] == '{"prompt": "cut' and lines[4]["question"] == "a"
    assert job.run(status=1) == lines and not job.requests


def test_no_depth_of_a_column_ends_the_job(job):
    depths = [*range(900, 1001), 400]
    job.write(b'{"prompt": "a", "x": %s}' % (b"[" * depth + b"]" * depth) for depth in depths)
    *failed, good = job.run(status=1)
    assert good["outputs"] and all("too deep" in line["error"] for line in failed)


def test_a_row_that_breaks_every_step_fails_alone(job, monkeypatch):
    job.write([*ROWS, {"prompt_token_ids": [7, 7, 7]}])
    draft = Engine._draft

    def breaking(engine, chunks, has_room):
        if any(chunk.sequence.tokens[:3] == [7, 7, 7] for chunk in chunks):
            raise ZeroDivisionError("planted")
        return draft(engine, chunks, has_room)

    monkeypatch.setattr(Engine, "_draft", breaking)
    *good, failed = job.run(status=1)
    assert "line 13" in failed["error"] and "planted" in failed["error"]
    assert [len(line["outputs"][0]["token_ids"]) for line in good] == [40] + [4] * 11


def test_rows_are_written_as_they_end_and_few_are_held(job, monkeypatch):
    job.write(ROWS)
    step, held = Engine.step, []

    def watched(engine):
        assert len(job.lines()) == sum(request.finished for request in job.requests)
        held.append(sum(not request.finished for request in job.requests))
        return step(engine)

    monkeypatch.setattr(Engine, "step", watched)
    job.run("--max-num-seqs", 3)
    assert max(held) == 3


@pytest.mark.parametrize("output", [[], ["--output", "-"], ["--output", "/dev/stdout"]])
def test_standard_input_and_output(job, monkeypatch, output):
    job.write(ROWS)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(job.input.read_bytes())))
    job.command("generate", job.model, "--input", "-", "--max-tokens", 4, "--ignore-eos", *output)
    assert ids(map(json.loads, job.printed.out.splitlines())) == ids(ROWS)


def test_named_pipes(job):
    os.mkfifo(job.input)
    os.mkfifo(job.output)
    lines = []
    threads = [
        threading.Thread(target=work, daemon=True)
        for work in (lambda: job.write(ROWS), lambda: lines.extend(job.lines()))
    ]
    for thread in threads:
        thread.start()
    job.command(*job.words())
    threads[1].join(60)
    assert ids(lines) == ids(ROWS) and len(os.listdir(job.output.parent)) == 2


def test_progress_gives_the_time_left(job, monkeypatch, caplog):
    job.write(ROWS)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    job.run()
    assert "Rows: 6 of 12, 0:00:" in caplog.text
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    job.run("--force")
    assert "12/12" in job.printed.err and "left" in job.printed.err
