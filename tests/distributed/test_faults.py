"""Ranks that cannot start, die or stall. Each ends in an error that names it."""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from forerun import LLM, EngineError, ForerunError
from forerun.cli.main import main
from forerun.config.engine import EngineConfig
from forerun.distributed import launchers, matrix_shard
from support.architectures import write_model
from support.models import CYCLE
from support.processes import assert_only_loopback, leaving_nothing, logged_process
from support.runs import answer, greedy
from support.servers import PATIENCE, serve_process

TWO = {"tensor_parallel_size": 2, "device": "cpu", "threads": 1}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "forerun")
    return caplog


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "6 attention heads and 2 KV heads.*use one of 1, 2, 6"),
        ({"tensor_parallel_size": 3}, "cannot be shared among 3 ranks"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"tensor_parallel_size": 2, "backend": "native"}, "needs the torch backend"),
        (TWO | {"speculative_draft_tensor_parallel_size": 4}, r"1 or tensor_parallel_size \(2\)"),
        ({"distributed_executor_backend": "mp", "worker_use_ray": True}, "given twice"),
        ({"distributed_executor_backend": "mpi"}, "one of mp, ray"),
        ({"data_parallel_size": 2}, "forerun serve"),
    ],
)
def test_refused_before_any_rank_starts(tiny, options, message, log):
    with pytest.raises(ForerunError, match=message):
        LLM(tiny, **options)
    assert "Rank" not in log.text


def test_too_few_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    config = EngineConfig("any", tensor_parallel_size=2)
    assert launchers.Processes(config, torch.device("cuda:1")).devices == ["cuda:1", "cuda:2"]
    with pytest.raises(ForerunError, match="is 2, but only 1 of this machine's 3 GPUs"):
        launchers.Processes(config, torch.device("cuda:2"))


def test_too_few_gpus_on_the_cluster(local_ray):
    config = EngineConfig("any", tensor_parallel_size=200)
    with pytest.raises(ForerunError, match="needs 200 GPUs, and Ray has"):
        launchers.Actors(config, torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("code", "message"),
    [("exit(3)", r"\(exit code 3\)"), ("import time; time.sleep(99)", "within 2 s")],
)
def test_a_rank_that_does_not_start(tiny, monkeypatch, code, message):
    monkeypatch.setattr(launchers, "_WORKER", code)
    before = set(psutil.Process().children())  # of other tests; they may end meanwhile
    timeout = 2 if "sleep" in code else PATIENCE
    with pytest.raises(EngineError, match=f"Rank 1 has not started {message}"):
        LLM(tiny, **TWO, distributed_timeout_seconds=timeout)
    assert set(psutil.Process().children()) <= before


def test_a_rank_that_ends_before_it_is_invited(tiny, monkeypatch):
    class Ended(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.wait()

    monkeypatch.setattr(launchers, "_WORKER", "exit(3)")
    monkeypatch.setattr(subprocess, "Popen", Ended)
    with pytest.raises(EngineError, match=r"Rank 1 has not started \(exit code 3\)"):
        LLM(tiny, **TWO)


def test_a_rank_that_cannot_load(tiny, monkeypatch, capsys, log):
    first_rank, by_inputs = os.getpid(), matrix_shard.by_inputs

    def unreadable_elsewhere(matrix, columns):
        piece = by_inputs(matrix, columns)
        if columns.start:
            object.__setattr__(piece, "read", lambda: open(f"/no/such/{first_rank}"))  # noqa: SIM115
        return piece

    monkeypatch.setattr(matrix_shard, "by_inputs", unreadable_elsewhere)
    before = set(psutil.Process().children())  # of other tests; they may end meanwhile
    assert main(["generate", tiny, "-tp", "2", "--device", "cpu", "--prompt", "a"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("forerun: Rank 1 (process") and "No such file" in line
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("executor", ["mp", "ray"])
def test_a_rank_that_freezes(tiny, executor, log, request):
    if executor == "ray":
        request.getfixturevalue("local_ray")
    llm = LLM(tiny, **TWO, worker_use_ray=executor == "ray")
    for stage in ("has started", "has opened", "has reached", "has loaded"):
        assert sum(stage in message for message in log.messages) == 2
    rank = logged_process(log.text, "Rank 1")
    assert (rank.ppid() == os.getpid()) == (executor == "mp")
    llm._engine.target.ranks._watchdog._timeout = 2  # too short for a start on a busy machine
    with leaving_nothing([rank]):
        rank.suspend()
        for _ in range(2):
            with pytest.raises(EngineError, match=rf"Rank 1 \(process {rank.pid} .* has stalled"):
                answer(llm, CYCLE, greedy())


def test_a_rank_that_lives_but_hangs(tiny, log):
    llm = LLM(tiny, **TWO)
    ranks = llm._engine.target.ranks
    ranks._watchdog._timeout = 2
    time.sleep(3)  # being idle is no stall
    assert len(answer(llm, CYCLE, greedy()).token_ids) == 32

    class Hang:
        def __reduce__(self):
            return time.sleep, (999,)

    with (
        leaving_nothing([logged_process(log.text, "Rank 1")]),
        pytest.raises(EngineError, match=r"^Rank 1 \([^)]*\) has stalled: it has done nothing"),
    ):
        ranks.ask("forget", [[[]], [Hang()]])


# Gives a rank the kernels, in Triton's interpreter. On rank 1 a later operation is wrong.
WITH_KERNELS = """
from forerun.backends.torch import backend
from forerun.backends.torch.kernels import checks, ops
backend._has_kernels = lambda device: True
checks._ROWS, checks._ROW_COUNTS = 2, (1,)
"""
WRONG_GATE = "ops.KernelOps.gate = lambda self, gates, x, activation: x\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("is_wrong", [False, True])
def test_ranks_use_the_kernels_or_fall_back_together(tmp_path, is_wrong, monkeypatch, log):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    model = write_model(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2)
    options = {"dtype": "float32", "num_speculative_tokens": 0, "num_gpu_blocks_override": 4}
    prompt, params = {"prompt_token_ids": [5, 6]}, greedy(max_tokens=2, logprobs=1)
    wanted = answer(LLM(model, backend="native", **options), prompt, params)

    monkeypatch.setattr("forerun.backends.torch.backend._has_kernels", lambda device: True)
    monkeypatch.setattr("forerun.backends.torch.kernels.checks._ROWS", 2)
    monkeypatch.setattr("forerun.backends.torch.kernels.checks._ROW_COUNTS", (1,))
    worker = f"import sys; sys.path[:] = sys.argv[2:]{WITH_KERNELS}{WRONG_GATE * is_wrong}"
    monkeypatch.setattr(launchers, "_WORKER", worker + launchers._WORKER)
    llm = LLM(model, **TWO, **options)
    found = answer(llm, prompt, params)
    assert found.token_ids == wanted.token_ids
    assert found.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)
    assert ("Triton" in llm._engine.target.backend.description) != is_wrong
    warnings = [message[:7] for message in log.messages if "failed their check" in message]
    assert warnings == ["Rank 1:"] * is_wrong


def test_ranks_end_with_their_engine(tmp_path, tiny, log):
    """Also when it is refused after they have started."""
    drafter = write_model(tmp_path, "llama", num_attention_heads=3, num_key_value_heads=3)
    before = set(psutil.Process().children())  # of other tests; they may end meanwhile
    with pytest.raises(ForerunError, match="3 attention heads") as refusal:
        LLM(tiny, **TWO, speculative_model=drafter, speculative_draft_tensor_parallel_size=2)
    assert refusal.traceback and set(psutil.Process().children()) <= before

    llm = LLM(tiny, **TWO, speculative_model=drafter)
    with leaving_nothing([logged_process(log.text, "Rank 1")]):
        del llm
        gc.collect()


def test_a_killed_rank_fails_open_requests_and_health(tiny):
    with serve_process(tiny, "-tp", 2, "--device", "cpu") as server:
        assert server.http.get("/health").status_code == 200
        assert_only_loopback(psutil.Process(server.process.pid))
        rank = logged_process(server.log(), "Rank 1")
        body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 8}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            rank.kill()
            *_, failure, done = lines
        named = f"Rank 1 (process {rank.pid} "
        assert named in json.loads(failure.removeprefix("data: "))["error"]["message"]
        assert "has died (signal 9" in failure and done == "data: [DONE]"
        for response in (
            server.http.get("/health"),
            server.http.post("/v1/completions", json=body),
        ):
            assert response.status_code == 503 and named in response.text
        assert "Traceback" not in server.log()


# It has no __main__ guard, and goes on after the first Ctrl-C.
SCRIPT = """
import sys
from forerun import LLM, SamplingParams
from forerun.distributed.communicator import Communicator
llm = LLM(sys.argv[1], tensor_parallel_size=2, device="cpu", threads=1)
def run(tokens):
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return llm.generate("red green", params, use_tqdm=False)[0].outputs[0].token_ids
before, sum_parts = run(8), Communicator.sum_parts
def pause_within_the_pass(*arguments):
    Communicator.sum_parts = sum_parts
    print("inside", flush=True)
    input()
    return sum_parts(*arguments)
Communicator.sum_parts = pause_within_the_pass
try:
    run(8)
except KeyboardInterrupt:
    print("the same" if run(8) == before else "different", flush=True)
Communicator.sum_parts = pause_within_the_pass
run(8)
"""


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_a_script_that_is_interrupted_and_then_ended(tiny, tmp_path, end):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, tmp_path / "script.py", tiny]
    with subprocess.Popen(command, start_new_session=True, **pipes) as script:

        def signal_within_a_pass(number):
            os.killpg(script.pid, number)  # as a terminal does
            if number == signal.SIGINT:
                print(file=script.stdin, flush=True)

        assert script.stdout.readline() == "inside\n"
        own = psutil.Process(script.pid)
        with leaving_nothing([own, *own.children(recursive=True)]):
            assert len(own.children()) == 1
            signal_within_a_pass(signal.SIGINT)
            assert [script.stdout.readline() for _ in range(2)] == ["the same\n", "inside\n"]
            signal_within_a_pass(end)
