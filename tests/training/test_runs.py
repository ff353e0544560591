"""Stopping and resuming, the limits on time and disk, and what is refused."""

import errno
import fcntl
import itertools
import logging
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from forerun.cli.main import main
from forerun.config.engine import EngineConfig
from forerun.config.training import TrainingConfig
from forerun.engine.engine import Engine
from forerun.errors import ForerunError
from forerun.speculation.speculator import Speculator
from forerun.training import run
from forerun.training.features import Features
from forerun.training.trainer import Trainer
from support.training import arguments, refusal, train, weights_in

BY_TIME = {"conversations": None, "steps": None}


def before_each(monkeypatch, owner, name, action):
    """Calls action(number, *arguments) before each call of a method."""
    method, numbers = getattr(owner, name), itertools.count(1)

    def wrapped(*given):
        action(next(numbers), *given)
        return method(*given)

    monkeypatch.setattr(owner, name, wrapped)


def interrupt_at(*numbers):
    def action(number, *_):
        if number in numbers:
            raise KeyboardInterrupt

    return action


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    """One in each seven steps, so that some steps are lost and taken again."""
    steps = [0]
    before_each(monkeypatch, Trainer, "step", lambda *given: steps.append(steps.pop() + 1))
    monkeypatch.setattr("forerun.cli.train.time", type("T", (), {"monotonic": lambda: steps[0]}))
    monkeypatch.setattr(run, "_REPORT_SECONDS", 7)


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("method", ["eagle3", "medusa", "mlp"])
def test_a_resumed_run_equals_an_unbroken_one(
    method, language, trained, tmp_path, monkeypatch, caplog
):
    unbroken = trained(method)
    before_each(monkeypatch, Features, "save", interrupt_at(40))
    before_each(monkeypatch, Trainer, "step", interrupt_at(25))
    for _ in range(2):
        assert main(arguments(language.path, tmp_path, method=method)) == 130
        assert [path.name for path in tmp_path.iterdir()] == [".training"]
    with caplog.at_level(logging.INFO):
        train(language.path, tmp_path, method=method)
    assert "and 21 steps" in caplog.text
    assert re.search(r"Step 28: loss \d.*agreement by position \d+% \d+% \d+%", caplog.text)
    assert weights_in(tmp_path) == weights_in(unbroken)


def test_a_killed_run_resumes(language, trained, tmp_path):
    command = [sys.executable, "-m", "forerun", *arguments(language.path, tmp_path)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and len(list(tmp_path.glob(".training/features/*"))) <= 20:
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "config.json").exists()
    assert len(list(tmp_path.glob(".training/features/*"))) > 20
    assert weights_in(train(language.path, tmp_path)) == weights_in(trained("eagle3"))


@pytest.mark.usefixtures("frequent_checkpoints")
def test_a_full_disk_spares_the_last_checkpoint(language, trained, tmp_path, monkeypatch, capsys):
    unbroken, checkpoints = trained("eagle3"), itertools.count(1)

    def fill(_, path, data):
        if path.name.startswith("checkpoint.") and next(checkpoints) == 3:
            path.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

    before_each(monkeypatch, Path, "write_bytes", fill)
    assert re.search(
        "No space left.*same command resumes", refusal(capsys, language.path, tmp_path)
    )
    assert not list(tmp_path.rglob("*.partial"))
    assert "another --seed" in refusal(capsys, language.path, tmp_path, seed=1)
    assert weights_in(train(language.path, tmp_path)) == weights_in(unbroken)


def test_the_disk_cap_is_kept_by_rounds_which_resume_too(language, tmp_path, monkeypatch, capsys):
    cap, sizes = 1e6, []

    def measure(_, features, *__):
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("a/.training/features/*")))

    before_each(monkeypatch, Trainer, "step", measure)
    unbroken = train(language.path, tmp_path / "a", max_disk_gb=cap / 1e9)
    assert cap / 2 < max(sizes) <= cap
    assert "Learnt from 4,320 tokens in 60 steps" in capsys.readouterr().out
    before_each(monkeypatch, Features, "save", interrupt_at(25))
    assert main(arguments(language.path, tmp_path / "b", max_disk_gb=cap / 1e9)) == 130
    train(language.path, tmp_path / "b", max_disk_gb=cap / 1e9)
    assert weights_in(tmp_path / "b") == weights_in(unbroken)


@pytest.fixture
def run_by_time(language, tmp_path, monkeypatch):
    """Only passes take time. Returns the results, and the seconds of each kind of pass."""

    def timed(budget, pass_seconds, **options):
        spent = {Engine: 0.0, Trainer: 0.0}
        with monkeypatch.context() as patch:
            # On the real clock, the planner would make the number of passes vary from run to run.
            ticks = itertools.count()
            patch.setattr(Speculator.__init__, "__defaults__", (lambda: next(ticks) / 1000,))
            for owner, seconds in ((Engine, pass_seconds), (Trainer, 0.7)):

                def tick(*_, owner=owner, seconds=seconds):
                    spent[owner] += seconds

                before_each(patch, owner, "step", tick)
            results = run.train(
                EngineConfig(
                    language.path, max_model_len=96, max_num_batched_tokens=512, threads=1
                ),
                TrainingConfig(str(tmp_path), time_budget=budget, **options),
                lambda: sum(spent.values()),
            )
        return results, spent

    return timed


@pytest.mark.parametrize("cap", [8, 0.001])
def test_the_time_budget_is_used_and_kept(run_by_time, cap):
    results, spent = run_by_time("1m10s", 0.2, max_disk_gb=cap)
    assert 60 < sum(spent.values()) <= 70
    assert min(spent.values()) > 20
    assert "tokens a step" in results[2]


def test_a_budget_too_short_to_learn_can_be_extended(run_by_time):
    with pytest.raises(ForerunError, match=r"too short to learn anything.*longer --time-budget"):
        run_by_time("30s", 3)
    _, spent = run_by_time("70s", 0.2)
    assert sum(spent.values()) < 60  # the first sitting counts


def test_a_drafter_is_replaced_only_by_force(language, trained, tmp_path, capsys):
    output = shutil.copytree(trained("medusa"), tmp_path / "drafter")
    (output / "notes.txt").write_text("mine")
    assert "--force replaces it" in refusal(capsys, language.path, output)
    assert weights_in(output) == weights_in(trained("medusa"))
    train(language.path, output, "--force")
    assert weights_in(output) == weights_in(trained("eagle3"))
    assert (output / "notes.txt").read_text() == "mine"


def test_other_files_are_never_replaced(language, tmp_path, capsys):
    model = shutil.copytree(language.path, tmp_path / "model")
    (tmp_path / "README.md").write_text("mine")
    for output in (model, tmp_path):
        assert "not a drafter's" in refusal(capsys, model, output, "--force")
    assert "is a file" in refusal(capsys, model, tmp_path / "README.md")


def test_two_runs_cannot_share_a_folder(language, tmp_path, capsys):
    (tmp_path / ".training").mkdir()
    with (tmp_path / ".training/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another run" in refusal(capsys, language.path, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BY_TIME | {"time_budget": "5s"}, "too short to learn anything"),
        (BY_TIME | {"time_budget": "40"}, "with its unit"),
        ({"time_budget": "5m"}, "either --time-budget, or both"),
        ({"steps": None}, "either --time-budget, or both"),
        ({"max_disk_gb": 1e-5}, "--max-disk-gb must be at least"),
        ({"method": "mlp", "draft_vocab_size": 100}, "no reduced vocabulary"),
        ({"method": "eagle4"}, "one of eagle3, medusa, mlp"),
        ({"speculative_model": "[ngram]"}, "--init"),
        ({"data": "nowhere.jsonl"}, "Cannot read nowhere.jsonl"),
    ],
)
def test_bad_options_leave_nothing_behind(options, message, language, tmp_path, capsys):
    assert message in refusal(capsys, language.path, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_init_must_be_fitting_heads(language, tiny, trained, tmp_path, capsys):
    heads = trained("medusa")
    assert "is a whole model" in refusal(capsys, language.path, tmp_path, init=tiny)
    assert "holds medusa heads" in refusal(
        capsys, language.path, tmp_path, init=heads, method="mlp"
    )
    assert "is needed beside this model" in refusal(capsys, tiny, tmp_path, init=heads)


@pytest.mark.parametrize(
    ("text", "seconds"), [("40m", 2400), ("1h30m", 5400), ("1.5 hours", 5400), ("8 min", 480)]
)
def test_spellings_of_a_budget(text, seconds):
    assert TrainingConfig("out", time_budget=text).seconds == seconds
