"""The check of a GPU, as far as it runs without one."""

import functools
import importlib.util
import logging
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from forerun.backends.native.backend import NativeBackend
from forerun.engine.logprobs import named_logprobs


@functools.cache
def script(path):
    spec = importlib.util.spec_from_file_location("script", Path(__file__).parents[2] / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def rehearse(monkeypatch):
    gpu = script("benchmarks/gpu.py")
    monkeypatch.setattr(NativeBackend, "bandwidth", lambda self: 2e10)
    monkeypatch.setattr(gpu, "run_together", lambda jobs: [[*gpu.steps_of(j)][1] for j in jobs])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse", *arguments])
        gpu.main()

    return run


def test_the_benchmark_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="no GPU"):
        script("benchmarks/gpu.py").main()


def test_the_table_has_both_shapes(rehearse, capsys):
    rehearse("--formats", "int4")
    table = capsys.readouterr().out.splitlines()[-2:]
    for line, shape in zip(table, ("llama-8b", "qwen3.5-9b"), strict=True):
        assert re.fullmatch(rf"{shape} +int4 .*\(aim 65%\).*\(aim 1.1\).*( +identical){{3}}", line)


def test_a_failed_start_up_check_and_a_changed_logprob_fail_it(rehearse, monkeypatch, capsys):
    gpu, engines = script("benchmarks/gpu.py"), []
    load = gpu.load_engine

    def load_with_a_warning(config):
        logging.getLogger("forerun").warning("The kernels failed their check of the row count.")
        engines.append(load(config))
        return engines[-1]

    def off_in_a_batch(tokenizer, token, found):
        running = sum(engine.stats().running for engine in engines)
        return named_logprobs(tokenizer, token, (found[0] + 1e-6 * running, *found[1:]))

    monkeypatch.setattr(gpu, "load_engine", load_with_a_warning)
    monkeypatch.setattr("forerun.engine.engine.named_logprobs", off_in_a_batch)
    with pytest.raises(SystemExit, match=r"(?s)failed their check.*Bits changed in a batch"):
        rehearse("--formats", "int8", "--shapes", "llama-8b")
    assert re.search("identical +DIFFERENT", capsys.readouterr().out)


def test_only_what_fits_loads_together():
    gpu = script("benchmarks/gpu.py")
    jobs = [gpu.Job("", name, "", "", False, False) for name in ("bfloat16", "int4") * 2]
    for gigabytes, sizes in {20: [1, 1, 1, 1], 60: [2, 2], 139: [4]}.items():
        assert list(map(len, gpu.waves_of(jobs, gigabytes << 30))) == sizes


def test_a_stage_that_hangs_is_cut_short_and_leaves_its_log(tmp_path, capsys):
    stages = script("scripts/gpu_check.py").Stages(tmp_path, dict(os.environ), seconds=0)
    assert not stages.run("slow", "-Suc", "import time; print('so far'); time.sleep(99)")
    assert stages.failed == ["slow"] and "slow: CUT SHORT" in capsys.readouterr().out
    assert (tmp_path / "slow.log").exists()


def test_the_summary_names_failed_and_unfinished_tests():
    log = """tests/a.py::one[x y]
tests/a.py::two
tests/a.py::three
[gw1] [ 33%] FAILED tests/a.py::one[x y]
[gw0] [ 66%] PASSED tests/a.py::two
ERROR tests/b.py - ModuleNotFoundError
1 failed"""
    assert script("scripts/gpu_check.py").summarize_tests(log.splitlines()) == [
        "ERROR tests/b.py - ModuleNotFoundError",
        "FAILED tests/a.py::one[x y]",
        "UNFINISHED tests/a.py::three",
        "1 failed",
    ]
