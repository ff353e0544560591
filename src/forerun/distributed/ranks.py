"""The ranks of one engine, as the first of them sees them. Only that one ever decides anything."""

import atexit
import dataclasses
import hmac
import itertools
import os
import pickle
import secrets
import signal
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import torch

from forerun.backends.native.machine import usable_cores
from forerun.config.engine import EngineConfig
from forerun.distributed.communicator import open_meeting
from forerun.distributed.control_channel import BEAT_SECONDS, ControlChannel, Invitation, readable
from forerun.distributed.launchers import Actors, Launcher, Processes
from forerun.distributed.rank import Rank
from forerun.distributed.watchdog import Peer, Watchdog
from forerun.errors import EngineError, ForerunError, OptionError, first_line
from forerun.utils.log import logger

_SHUT_DOWN = "The ranks have been shut down."
# A caller that sends no secret in this time is no rank of ours.
_GREETING_SECONDS = 2.0


class Ranks:
    """Serves one thread at a time. The other ranks end with this object, or with this process."""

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
            self._meet(config, launcher)

    @property
    def machines(self) -> list[str]:
        return [socket.gethostname(), *(peer.machine for peer in self._watchdog.peers)]

    def check_health(self) -> None:
        if self._watchdog.fault:
            raise EngineError(self._watchdog.fault)

    def new_key(self, owner: object) -> int:
        """What the ranks hold under it is freed when the owner is."""
        key = next(self._keys)
        weakref.finalize(owner, self._unused_keys.append, key).atexit = False
        return key

    def tell(self, order: str, *arguments: Any, **own: Any) -> Any:
        """The same order for all. Returns the first rank's answer, and waits for no other."""
        data = pickle.dumps((order, arguments, False))
        with _interrupts_deferred(), self._together():
            for peer in self._watchdog.peers:
                self._send(peer, data)
            return self.first.obey(order, arguments, **own)

    def ask(self, order: str, arguments: Sequence[Sequence[Any]], **own: Any) -> list[Any]:
        """Each rank gets its own arguments, which may hold closures. Returns all answers."""
        if self._unused_keys:
            self.tell("forget", [self._unused_keys.pop() for _ in list(self._unused_keys)])
        with self._together():
            for peer in self._watchdog.peers:
                self._send(peer, cloudpickle.dumps((order, arguments[peer.rank], True)))
            first = self.first.obey(order, arguments[0], **own)
            return [first, *(peer.answers.get() for peer in self._watchdog.peers)]

    def _send(self, peer: Peer, data: bytes) -> None:
        with suppress(OSError):  # the watch says what has become of it
            peer.channel.send_pickle(data)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Ranks that have fallen out of step cannot be brought back, so any error ends them."""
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
        secret, deadline = secrets.token_bytes(32), time.monotonic() + self._timeout
        peers, absent = self._watchdog.peers, set(range(1, self.count))
        with _listen(launcher.host) as listener:
            for rank in sorted(absent):
                launcher.launch(Invitation(launcher.host, listener.getsockname()[1], secret, rank))
            while absent:
                if readable([listener], BEAT_SECONDS) and (peer := _admit(listener, secret)):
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

    def _meet(self, config: EngineConfig, launcher: Launcher) -> None:
        threads = config.threads or max(1, usable_cores() // self.machines.count(self.machines[0]))
        config = dataclasses.replace(config, backend="torch", threads=threads, drafters=())
        configs = [[dataclasses.replace(config, device=device)] for device in launcher.devices]
        for rank, description in enumerate(self.ask("open", configs)):
            logger.info("Rank %d has opened its backend, %s.", rank, description)

        addresses = [launcher.host, *(peer.address for peer in self._watchdog.peers)]
        folder = tempfile.TemporaryDirectory(prefix="forerun-")
        self._watchdog.at_end.callback(folder.cleanup)
        meeting, store = open_meeting(addresses, self._timeout, folder.name)
        self.ask("join", [(meeting, rank) for rank in range(self.count)], store=store)
        self._watchdog.at_end.callback(self.first.communicator.abort)
        for rank in range(self.count):
            logger.info("Rank %d has reached the other ranks.", rank)


def _listen(host: str) -> socket.socket:
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


def _admit(listener: socket.socket, secret: bytes) -> Peer | None:
    connection, (address, *_) = listener.accept()
    with suppress(OSError):
        connection.settimeout(_GREETING_SECONDS)
        if hmac.compare_digest(connection.recv(len(secret)), secret):
            channel = ControlChannel(connection)
            rank, process, machine = pickle.loads(channel.receive_pickle())
            return Peer(rank, process, machine, address, channel)
    connection.close()
    return None


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C waits for the end of the pass, so that the engine can be used after it."""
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
