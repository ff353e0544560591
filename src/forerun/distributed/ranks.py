"""The tensor-parallel ranks of one engine, as rank 0 starts and commands them."""

import atexit
import dataclasses
import itertools
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import cloudpickle
import torch

from forerun.backends.native.machine import usable_cores
from forerun.config.engine import EngineConfig
from forerun.distributed.communicator import open_rendezvous
from forerun.distributed.control_channel import ControlListener
from forerun.distributed.launchers import Actors, Launcher, Processes
from forerun.distributed.rank import Rank
from forerun.distributed.watchdog import Peer, Watchdog
from forerun.errors import EngineError, ForerunError, OptionError, first_line
from forerun.utils.log import logger

_SHUT_DOWN = "The ranks have been shut down."


class Ranks:
    """Rank 0 and its channels to the other ranks, which end with this object or with this process.

    Only rank 0 decides anything. One thread at a time may use it.
    """

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise OptionError(f"Ranks run on cpu or cuda, not {device}; use one rank there.")
        self.count = config.tensor_parallel_size
        self._timeout = config.distributed_timeout_seconds
        uses_ray = config.distributed_executor_backend == "ray"
        launcher = Actors(config, device) if uses_ray else Processes(config, device)
        self._watchdog = Watchdog(launcher, self._timeout)
        self.first = Rank(self._watchdog.own_progress)
        self._keys = itertools.count(1)
        self._unused_keys: list[int] = []
        self.close = weakref.finalize(self, self._watchdog.end, _SHUT_DOWN, is_fault=False)
        atexit.register(self.close)  # before Ray's own, which would look like a fault
        with self._together():
            self._start(launcher)
            self._join(config, launcher)

    @property
    def machines(self) -> list[str]:
        return [socket.gethostname(), *(peer.machine for peer in self._watchdog.peers)]

    def check_health(self) -> None:
        if self._watchdog.fault:
            raise EngineError(self._watchdog.fault)

    def new_key(self, owner: object) -> int:
        """A key for an object on every rank, which is freed there when `owner` is collected."""
        key = next(self._keys)
        weakref.finalize(owner, self._unused_keys.append, key).atexit = False
        return key

    def tell(self, order: str, *arguments: Any, **own: Any) -> Any:
        """Sends all ranks one order. Returns rank 0's answer, and waits for no other."""
        data = pickle.dumps((order, arguments, False))
        with _interrupts_deferred(), self._together():
            for peer in self._watchdog.peers:
                self._send(peer, data)
            return self.first.obey(order, arguments, **own)

    def ask(self, order: str, arguments: Sequence[Sequence[Any]], **own: Any) -> list[Any]:
        """Sends each rank an order with its own arguments (closures too). Returns all answers."""
        if self._unused_keys:
            self.tell("forget", [self._unused_keys.pop() for _ in list(self._unused_keys)])
        with self._together():
            for peer in self._watchdog.peers:
                self._send(peer, cloudpickle.dumps((order, arguments[peer.rank], True)))
            first = self.first.obey(order, arguments[0], **own)
            return [first, *(peer.answers.get() for peer in self._watchdog.peers)]

    def _send(self, peer: Peer, data: bytes) -> None:
        with suppress(OSError):  # the watchdog says what has become of it
            peer.channel.send_pickle(data)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Wraps work that all ranks share. Any error ends them, as they are then out of step."""
        self.check_health()
        self._watchdog.is_awaited = True
        try:
            yield
        except Exception as error:
            is_first = not self._watchdog.fault
            is_refusal = isinstance(error, ForerunError)
            reason = f"Rank 0 has failed ({type(error).__name__}: {first_line(error)})."
            self._watchdog.end(reason, is_fault=not is_refusal)
            if is_first and is_refusal:
                raise
            raise EngineError(self._watchdog.fault) from (error if is_first else None)
        except BaseException:
            self.close()
            raise
        finally:
            self._watchdog.is_awaited = False
        self.check_health()

    def _start(self, launcher: Launcher) -> None:
        logger.info("Rank 0 (process %d on %s) has started.", os.getpid(), self.machines[0])
        deadline = time.monotonic() + self._timeout
        peers, absent = self._watchdog.peers, set(range(1, self.count))
        with closing(ControlListener(launcher.host)) as listener:
            for rank in sorted(absent):
                launcher.launch(listener.invitation(rank))
            while absent:
                if arrival := listener.accept():
                    rank, process, machine = arrival.greeting
                    peer = Peer(rank, process, machine, arrival.address, arrival.channel)
                    logger.info("%s has started.", peer)
                    peers.append(peer)
                    absent.remove(peer.rank)
                for rank in absent:
                    how = launcher.ending(rank, patience=0)
                    if how or time.monotonic() > deadline:
                        why = f"({how})" if how else f"within {self._timeout:g} s"
                        self._watchdog.end(f"Rank {rank} has not started {why}.")
                self.check_health()
        peers.sort(key=lambda peer: peer.rank)
        self._watchdog.start()

    def _join(self, config: EngineConfig, launcher: Launcher) -> None:
        threads = config.threads or max(1, usable_cores() // self.machines.count(self.machines[0]))
        config = dataclasses.replace(config, backend="torch", threads=threads, drafters=())
        configs = [[dataclasses.replace(config, device=device)] for device in launcher.devices]
        for rank, description in enumerate(self.ask("open", configs)):
            logger.info("Rank %d has opened its backend, %s.", rank, description)

        addresses = [launcher.host, *(peer.address for peer in self._watchdog.peers)]
        folder = tempfile.TemporaryDirectory(prefix="forerun-")
        self._watchdog.at_end.callback(folder.cleanup)
        rendezvous, store = open_rendezvous(addresses, self._timeout, folder.name)
        self.ask("join", [(rendezvous, rank) for rank in range(self.count)], store=store)
        self._watchdog.at_end.callback(
            self.first.communicator.abort, self.first.backend.release_graphs
        )
        for rank in range(self.count):
            logger.info("Rank %d has reached the other ranks.", rank)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the end of the pass, so that the engine can be used after it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)
