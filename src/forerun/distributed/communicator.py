"""The tensors that pass between ranks, over NCCL or Gloo.

The group is our own rather than torch's default one, which belongs to the user's program.
"""

import copy
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.distributed.cluster import is_loopback
from forerun.distributed.control_channel import HEARTBEAT_SECONDS, RankProgress

# Its types declare neither the stores nor the groups' options.
dist: Any = torch.distributed

# Rank 0's watchdog names the rank at fault, so torch's own timeouts must come later.
_SPARE_SECONDS = 15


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
        self._ranks = ranks = len(rendezvous.addresses)
        self._device = device
        self._progress = progress
        self._is_muted = False
        store, timeout = store or _store_of(rendezvous), rendezvous.timeout
        self._group: Any
        if device.type == "cuda":
            if rendezvous.file:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            # Or torch would end the process on a fault, rather than let requests fail.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            torch.cuda.set_device(device)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(store, rank, ranks, options)
        else:
            options = dist.ProcessGroupGloo._Options()
            options._timeout = timeout
            options._devices = [dist.ProcessGroupGloo.create_device(rendezvous.addresses[rank])]
            self._group = dist.ProcessGroupGloo(store, rank, ranks, options)
        # NCCL connects on first use, which must not be inside the capture of a graph.
        self.sum_parts(self.from_first_rank(torch.zeros(1, 1)))

    def sum_parts(self, part: Tensor) -> Tensor:
        """The sum of all ranks' parts, added in rank order. An all-reduce picks its order by the
        tensor's size, so a row's sum would depend on how many drafts ran beside it."""
        total, *others = self._gather(part.float()).unbind()
        for other in others:
            total = total + other
        return total

    def join_parts(self, part: Tensor, width: int) -> Tensor:
        """All-gathers the ranks' columns into [rows, width], without their padding."""
        each = -(-width // self._ranks)
        return self._gather(part[:, :each]).transpose(0, 1).flatten(1)[:, :width].contiguous()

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

    def abort(self) -> None:
        """Frees a GPU that waits for a rank which has gone. Gloo sees that by itself."""
        if self._device.type == "cuda":
            self._group.abort()

    def _gather(self, part: Tensor) -> Tensor:
        """All-gathers the ranks' parts into [ranks, rows, width]."""
        if self._is_muted:
            self._progress.steps += 1
            return torch.stack([part] * self._ranks)
        with torch.inference_mode(False):  # Gloo fills it from a thread of its own
            parts = torch.empty((self._ranks, *part.shape), dtype=part.dtype, device=part.device)
            flat = parts.flatten(0, 1)
        self._exchange(self._group._allgather_base, flat, part.contiguous())
        return parts

    def _exchange(self, collective: Callable[..., Any], *arguments: Any) -> None:
        self._progress.steps += 1
        try:
            collective(*arguments).wait()
        except RuntimeError:
            # Most likely another rank has died, and the watchdog should say so first.
            time.sleep(4 * HEARTBEAT_SECONDS)
            raise
