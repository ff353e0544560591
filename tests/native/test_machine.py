import os

import psutil
import pytest

from forerun import ForerunError
from forerun.backends.backend import Precision
from forerun.backends.cache_spec import KvShape
from forerun.backends.native import machine
from forerun.backends.native.backend import NativeBackend
from support.runs import answer, greedy, plain


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_cgroup_quota(
    tmp_path, monkeypatch, membership, files, cores
):
    for name, text in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    assert machine.usable_cores() == cores


def test_an_unknown_instruction_set_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "mmx")
    with pytest.raises(ForerunError, match=r"FORERUN_ISA=mmx.*portable"):
        NativeBackend()


def test_a_head_too_large_for_the_kernels_is_refused():
    with pytest.raises(ForerunError, match=r"size 2048 .*1 to 1024"):
        NativeBackend(1).block_bytes(KvShape(2, 1, 2048), 16, Precision())


@pytest.mark.skipif(not psutil.LINUX, reason="reads thread states as Linux reports them")
def test_idle_threads_sleep(tiny):
    before = {thread.id for thread in psutil.Process().threads()}
    llm = plain(tiny, threads=3)
    workers = {thread.id for thread in psutil.Process().threads()} - before
    answer(llm, "red", greedy())
    assert len(workers) >= 2
    for _ in range(1000):
        if all(psutil.Process(worker).status() == psutil.STATUS_SLEEPING for worker in workers):
            return
        psutil.cpu_percent(interval=0.01)
    pytest.fail("the workers never went to sleep")


@pytest.mark.parametrize("look", [bool, len, lambda x: x[0], lambda x: x > 0])
def test_a_model_that_looks_at_its_tensors_cannot_be_recorded(look):
    backend = NativeBackend(1)
    with pytest.raises(TypeError, match="recorded once"):
        backend.compile(lambda ops, x: look(x), backend.load([], Precision(), print), None, [4])
