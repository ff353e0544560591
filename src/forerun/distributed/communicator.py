"""The tensors that pass between ranks, over NCCL or Gloo.

The group is our own rather than torch's default one, which belongs to the user's program.
"""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.distributed.cluster import is_loopback
from forerun.distributed.control_channel import HEARTBEAT_SECONDS, RankProgress
from forerun.errors import first_line
from forerun.utils.log import logger

# Its types declare neither the stores nor the groups' options.
dist: Any = torch.distributed

# Rank 0's watchdog names the rank at fault, so torch's own timeouts must come later.
_SPARE_SECONDS = 15
_ABORT_SECONDS = 5.0
# Each of torch's own ways to end the process on a fault is turned off, so that open requests can
# still be answered. A group reads these when it is made.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # after a timeout or an error, only clean up
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # which kills the process if torch's watchdog is stuck
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class Rendezvous(NamedTuple):
    """Where the ranks learn each other's ports."""

    addresses: list[str]  # by which each rank is reached
    timeout: timedelta
    file: str | None = None  # for ranks on one machine
    port: int = 0  # of rank 0, for others


def open_rendezvous(addresses: list[str], seconds: float, folder: str) -> tuple[Rendezvous, Any]:
    """A rendezvous, and rank 0's store. On one machine it is a file, since torch's TCP store
    listens on every interface, and asks DNS for the name of each caller."""
    rendezvous = Rendezvous(addresses, timedelta(seconds=seconds + _SPARE_SECONDS))
    if is_loopback(addresses[0]):
        rendezvous = rendezvous._replace(file=os.path.join(folder, "rendezvous"))
        return rendezvous, _store_of(rendezvous)
    store = dist.TCPStore(addresses[0], 0, is_master=True, timeout=rendezvous.timeout)
    return rendezvous._replace(port=store.port), store


def _store_of(rendezvous: Rendezvous) -> Any:
    if rendezvous.file is None:
        return dist.TCPStore(rendezvous.addresses[0], rendezvous.port, timeout=rendezvous.timeout)
    store = dist.FileStore(rendezvous.file)
    store.set_timeout(rendezvous.timeout)
    return store


class Communicator:
    """One rank's collective operations. Every rank must make the same calls in the same order."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        rank: int,
        device: torch.device,
        progress: RankProgress,
        store: Any,  # only rank 0 has it open already
    ) -> None:
        self._rank = rank
        self._ranks = ranks = len(rendezvous.addresses)
        self._device = device
        self._progress = progress
        self._is_muted = False
        store, timeout = store or _store_of(rendezvous), rendezvous.timeout
        self._group: Any
        if device.type == "cuda":
            if rendezvous.file:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(device)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            with _environment(_NCCL_SETTINGS):
                self._group = dist.ProcessGroupNCCL(store, rank, ranks, options)
        else:
            options = dist.ProcessGroupGloo._Options()
            options._timeout = timeout
            options._devices = [dist.ProcessGroupGloo.create_device(rendezvous.addresses[rank])]
            self._group = dist.ProcessGroupGloo(store, rank, ranks, options)
        self._connect()

    def sum_parts(self, part: Tensor) -> Tensor:
        """The sum of all ranks' parts, added in rank order. An all-reduce picks its order by the
        tensor's size, so a row's sum would depend on how many drafts ran beside it.

        Each rank sums one slice and shares the result, which sends as much as a ring would.
        """
        part = part.float()
        if self._ranks == 2 or self._is_muted:  # for two, one gather sends no more
            return _sum_in_order(self._gather(part))
        cells = functional.pad(part.flatten(), (0, -part.numel() % self._ranks))
        slices = self._receiver(cells.shape)
        self._exchange(self._group.alltoall_base, slices, cells, [], [])
        sums = self._gather(_sum_in_order(slices.view(self._ranks, -1)))
        return sums.flatten()[: part.numel()].view_as(part)

    def join_parts(self, part: Tensor, width: int, for_first: bool = False) -> Tensor:
        """Joins the ranks' columns into [rows, width], without their padding.

        With `for_first` they are sent to rank 0 alone, and the other ranks get zeros.
        """
        own = part[:, : -(-width // self._ranks)].contiguous()
        if not for_first or self._is_muted:
            return self._gather(own).transpose(0, 1).flatten(1)[:, :width].contiguous()
        if self._rank == 0:
            buffers = [self._receiver(own.shape, own.dtype) for _ in range(self._ranks)]
            self._exchange(self._group.gather, buffers, own, 0)
            return torch.cat(buffers, 1)[:, :width].contiguous()
        self._exchange(self._group.gather, [], own, 0)
        return own.new_zeros(len(own), width)

    def from_first_rank(self, rows: Tensor) -> Tensor:
        """Broadcasts rank 0's rows."""
        rows = rows.to(self._device, torch.float32).contiguous()
        self._exchange(self._group.broadcast, rows, 0)
        return rows

    def muted(self) -> "Communicator":
        """A copy that sends nothing, and takes this rank's part for every rank's."""
        muted = copy.copy(self)
        muted._is_muted = True
        return muted

    def abort(self, release_graphs: Callable[[], None]) -> None:
        """Frees a GPU that waits for a rank which has gone. Gloo sees that by itself.

        NCCL's abort waits for every graph that holds one of its collectives, so those go first.
        """
        if self._device.type == "cuda":
            _within_bounds("Releasing the CUDA graphs", release_graphs)
            _within_bounds("Aborting NCCL", self._group.abort)

    def _connect(self) -> None:
        """Uses each collective once: NCCL connects on first use, which a graph cannot capture."""
        one = self.sum_parts(self.from_first_rank(torch.zeros(1, 1)))
        self.join_parts(one, self._ranks, for_first=True)

    def _gather(self, part: Tensor) -> Tensor:
        """All-gathers the ranks' parts into [ranks, *part's shape]."""
        if self._is_muted:
            self._progress.steps += 1
            return torch.stack([part] * self._ranks)
        parts = self._receiver((self._ranks * len(part), *part.shape[1:]), part.dtype)
        self._exchange(self._group._allgather_base, parts, part.contiguous())
        return parts.view(self._ranks, *part.shape)

    def _receiver(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        with torch.inference_mode(False):  # Gloo fills it from a thread of its own
            return torch.empty(shape, dtype=dtype, device=self._device)

    def _exchange(self, collective: Callable[..., Any], *arguments: Any) -> None:
        self._progress.steps += 1
        try:
            collective(*arguments).wait()
        except RuntimeError:
            # Most likely another rank has died, and the watchdog should say so first.
            time.sleep(4 * HEARTBEAT_SECONDS)
            raise


def _sum_in_order(parts: Tensor) -> Tensor:
    total, *others = parts.unbind()
    for other in others:
        total = total + other
    return total


def _within_bounds(name: str, work: Callable[[], None]) -> None:
    """Does work that may hang or fail on a broken GPU, and goes on without it if so."""

    def attempt() -> None:
        try:
            work()
        except RuntimeError as error:
            logger.warning("%s has failed (%s).", name, first_line(error))

    thread = threading.Thread(target=attempt, name="forerun-abort", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python is exiting, and the driver will free what the process holds
        return
    thread.join(_ABORT_SECONDS)
    if thread.is_alive():
        logger.warning("%s has not ended within %g s, and is left behind.", name, _ABORT_SECONDS)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Sets variables for a moment, since they are not meant for the user's own groups."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
