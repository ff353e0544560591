"""Starts the ranks after the first, as local processes or as Ray actors."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, Protocol

import torch

from forerun.config.engine import EngineConfig
from forerun.distributed import cluster
from forerun.distributed.control_channel import Invitation
from forerun.distributed.worker import work
from forerun.errors import OptionError, first_line

# A new interpreter that imports as this one does, and that never runs the user's script.
_WORKER = "import sys; sys.path[:] = sys.argv[2:]; import forerun.distributed.worker as w; w.main()"


class Launcher(Protocol):
    """Starts and stops ranks 1 and up; rank 0 is this process. Building one checks the devices."""

    host: str  # where the other ranks reach this process
    devices: list[str]

    def launch(self, invitation: Invitation) -> None: ...

    def ending(self, rank: int, patience: float) -> str | None:
        """How a rank's process ended, if it does within so many seconds."""

    def stop(self) -> None: ...


class Processes:
    """A launcher of child processes on this machine."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        ranks = config.tensor_parallel_size
        self.host = "127.0.0.1"
        self.devices = ["cpu"] * ranks
        if device.type == "cuda":
            gpus = torch.cuda.device_count()
            if device.index + ranks > gpus:
                raise OptionError(
                    f"tensor_parallel_size is {ranks}, but only {gpus - device.index} of this "
                    f"machine's {gpus} GPUs can be used from {device} on; lower it, or use Ray "
                    "for those of other machines."
                )
            self.devices = [f"cuda:{device.index + rank}" for rank in range(ranks)]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def launch(self, invitation: Invitation) -> None:
        self._processes[invitation.rank] = process = subprocess.Popen(
            [sys.executable, "-c", _WORKER, f"forerun-rank-{invitation.rank}", *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for rank 0, which may want to go on
        )
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:  # `ending` says why it has already gone
            pickle.dump(invitation, process.stdin)

    def ending(self, rank: int, patience: float) -> str | None:
        try:
            code = self._processes[rank].wait(patience)
        except subprocess.TimeoutExpired:
            return None
        return f"exit code {code}" if code >= 0 else f"signal {-code}: {signal.strsignal(-code)}"

    def stop(self) -> None:
        for process in self._processes.values():
            process.kill()
        for rank in self._processes:
            self.ending(rank, patience=5)


class _Actor:
    """The class that Ray runs for a rank, or to hold a GPU for rank 0."""

    def work(self, invitation: Invitation) -> None:
        work(invitation)

    def gpus(self) -> list[str]:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")


class Actors:
    """A launcher of Ray actors."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        cluster.require_ray()
        cluster.connect()
        import ray

        self._ray: Any = ray
        self._actors: list[Any] = []
        self._lives: dict[int, Any] = {}
        self._gpus_each = int(device.type == "cuda")
        self.host = cluster.own_address()
        ranks = config.tensor_parallel_size
        # Ray shows each actor only its own GPU.
        self.devices = [str(device), *["cuda:0" if self._gpus_each else "cpu"] * (ranks - 1)]
        if self._gpus_each:
            has_one = bool(ray.get_gpu_ids())  # as a replica has
            cluster.check_free_gpus(ranks - has_one, f"tensor_parallel_size={ranks}")
            if not has_one:
                self.devices[0] = self._reserve_own_gpu(config.distributed_timeout_seconds)
        elif config.device == "auto" and "GPU" in ray.cluster_resources():
            raise OptionError(
                "The cluster has GPUs, but the first rank runs here, where PyTorch sees none; "
                "start on a node that has one, or set device to cpu."
            )

    def launch(self, invitation: Invitation) -> None:
        self._lives[invitation.rank] = self._new_actor(must_be_here=False).work.remote(invitation)

    def ending(self, rank: int, patience: float) -> str | None:
        if not self._ray.is_initialized():
            return "Ray was shut down"
        try:
            self._ray.get(self._lives[rank], timeout=patience)
        except self._ray.exceptions.GetTimeoutError:
            return None
        except self._ray.exceptions.RayError as error:
            return first_line(getattr(error, "cause", None) or error)
        return "its actor has ended"

    def stop(self) -> None:
        for actor in self._actors if self._ray.is_initialized() else ():
            with suppress(self._ray.exceptions.RayError, ValueError):  # of an earlier cluster
                self._ray.kill(actor)

    def _new_actor(self, must_be_here: bool) -> Any:
        """An actor, on this node while that has a GPU to spare, since ranks talk at every layer."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        node = self._ray.get_runtime_context().get_node_id()
        place = NodeAffinitySchedulingStrategy(
            node, soft=not must_be_here, _spill_on_unavailable=not must_be_here
        )
        remote = self._ray.remote(num_cpus=0, num_gpus=self._gpus_each, scheduling_strategy=place)
        self._actors.append(remote(_Actor).remote())
        return self._actors[-1]

    def _reserve_own_gpu(self, timeout: float) -> str:
        """Rank 0's device. Ray does not count what this process uses, so an idle actor holds it."""
        try:
            (gpu,) = self._ray.get(
                self._new_actor(must_be_here=True).gpus.remote(), timeout=timeout
            )
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            return f"cuda:{visible.split(',').index(gpu) if visible else gpu}"
        except (self._ray.exceptions.RayError, ValueError) as error:
            self.stop()
            raise OptionError(
                f"Ray has no GPU on this node for the first rank ({first_line(error)}); start on "
                "a node that has one free."
            ) from None
