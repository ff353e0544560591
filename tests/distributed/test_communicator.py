"""The collectives, over Gloo between threads, and the end of NCCL, with a stand-in for it."""

import os
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from forerun.distributed import communicator
from forerun.distributed.communicator import Communicator, open_rendezvous
from forerun.distributed.control_channel import RankProgress
from forerun.distributed.watchdog import Watchdog


class Metered:
    """A group that counts the numbers which its rank receives from the others."""

    def __init__(self, group):
        self._group, self.received = group, Counter()

    def __getattr__(self, name):
        def call(target, *arguments):
            cells = sum(map(torch.numel, target)) if name == "gather" else target.numel()
            self.received[name] += cells - cells // self._group.size()
            return getattr(self._group, name)(target, *arguments)

        return call


def on_ranks(count, folder, work):
    rendezvous, store = open_rendezvous(["127.0.0.1"] * count, 20, str(folder))

    def run(rank):
        own = store if rank == 0 else None
        links = Communicator(rendezvous, rank, torch.device("cpu"), RankProgress(), own)
        links._group = Metered(links._group)
        with torch.inference_mode():
            return work(links, rank), links._group.received.total(), links

    with ThreadPoolExecutor(count) as threads:
        return [result[:2] for result in list(threads.map(run, range(count)))]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_sum_is_in_rank_order_at_a_rings_traffic(tmp_path, count):
    parts = torch.randn(count, 5, 101) * 10.0 ** torch.arange(count).flip(0)[:, None, None]
    expected = sum(parts[1:], parts[0])
    for total, received in on_ranks(count, tmp_path, lambda own, at: own.sum_parts(parts[at])):
        assert torch.equal(total, expected)
        assert received <= 2 * (count - 1) * -(-505 // count)


def test_logits_go_to_the_first_rank_alone(tmp_path):
    parts = torch.randn(3, 2, 16)
    first, *others = on_ranks(3, tmp_path, lambda own, at: own.join_parts(parts[at], 29, True))
    assert torch.equal(first[0], torch.cat(list(parts[..., :10]), 1)[:, :29])
    assert [received for _, received in others] == [0, 0]


@pytest.fixture
def nccl(monkeypatch):
    """A communicator on NCCL, whose abort waits for its graphs to go, as it does from 2.26 on."""

    class Group:
        Options = SimpleNamespace

        def __init__(self, *_):
            self.environment = dict(os.environ)
            self.graphs_gone, self.aborted = threading.Event(), False

        def abort(self):
            self.aborted = self.graphs_gone.wait(60)

    monkeypatch.setattr(communicator, "dist", SimpleNamespace(ProcessGroupNCCL=Group))
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setattr(Communicator, "_connect", lambda self: None)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    rendezvous = communicator.Rendezvous(["a", "b"], None)
    own = Communicator(rendezvous, 0, torch.device("cuda:0"), RankProgress(), "store")
    yield own
    own._group.graphs_gone.set()


def test_torch_may_not_end_the_process_and_the_users_groups_are_left_alone(nccl):
    names = "ASYNC_ERROR_HANDLING", "RETHROW_CUDA_ERRORS", "ENABLE_MONITORING"
    assert [nccl._group.environment[f"TORCH_NCCL_{name}"] for name in names] == ["2", "0", "0"]
    assert [os.environ.get(f"TORCH_NCCL_{name}") for name in names] == ["1", None, None]


def test_graphs_are_released_before_the_abort(nccl, kernels):
    from forerun.backends.backend import Precision
    from forerun.backends.torch.backend import TorchBackend

    backend = TorchBackend()
    program = backend.compile(lambda ops, x: [x], backend.load([], Precision(), id), None, [1])
    program._graphs[1] = torch.zeros(1)
    weakref.finalize(program._graphs[1], nccl._group.graphs_gone.set)
    nccl.abort(backend.release_graphs)
    assert nccl._group.aborted


def test_a_fault_is_logged_first_and_a_stuck_abort_holds_nothing_up(nccl, monkeypatch, caplog):
    watchdog, seen = Watchdog(SimpleNamespace(stop=lambda: None), 1), []

    def meanwhile():  # on another thread, as the engine's would be
        watchdog.end("Rank 0 has failed.")
        seen.append(caplog.text)

    watchdog.at_end.callback(nccl.abort, meanwhile)
    monkeypatch.setattr(communicator, "_ABORT_SECONDS", 0.5)
    watchdog.end("Rank 1 has died.")
    assert "Rank 1 has died. All ranks are stopped." in seen[0]
    assert "Aborting NCCL has not ended within" in caplog.text
    assert watchdog.fault == "Rank 1 has died."
