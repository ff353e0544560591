"""Rank 0's thread that hears the other ranks, and ends them all when one dies or stalls."""

import dataclasses
import queue
import threading
from contextlib import ExitStack
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from forerun.distributed.control_channel import HEARTBEAT_SECONDS, ControlChannel, RankProgress
from forerun.distributed.launchers import Launcher
from forerun.utils.log import logger


@dataclasses.dataclass
class Peer:
    """Another rank, as rank 0 knows it."""

    rank: int
    process: int
    machine: str
    address: str
    channel: ControlChannel
    progress: RankProgress = dataclasses.field(default_factory=RankProgress)
    silence: float = 0.0  # seconds
    answers: queue.SimpleQueue[Any] = dataclasses.field(default_factory=queue.SimpleQueue)

    def __str__(self) -> str:
        return f"Rank {self.rank} (process {self.process} on {self.machine})"


class Watchdog:
    """Receives the ranks' heartbeats, answers and logs, and keeps the first fault."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.peers: list[Peer] = []
        self.own_progress = RankProgress()
        # Rank 0 is sending an order or waiting for answers, of which no rank may yet be aware.
        self.is_awaited = False
        self.fault: str | None = None  # why the ranks have ended
        self.at_end = ExitStack()
        self._launcher = launcher
        self._timeout = timeout
        self._ending = threading.RLock()

    def start(self) -> None:
        threading.Thread(target=self._run, name="forerun-ranks", daemon=True).start()

    def end(self, reason: str, is_fault: bool = True) -> None:
        """Stops all ranks, and wakes any thread that waits for one. The first reason stands."""
        with self._ending:
            if self.fault:
                return
            self.fault = reason
            if is_fault:  # first, since what follows may take long
                logger.error("%s All ranks are stopped.", reason)
            for peer in self.peers:
                peer.channel.hang_up()
                peer.answers.put(None)
            self._launcher.stop()
        self.at_end.close()  # it may wait for a GPU, and so for a thread that needs the lock

    def _run(self) -> None:
        channels: list[Any] = [peer.channel for peer in self.peers]
        places: list[tuple[int, int]] = []
        standstill, then = 0.0, monotonic()
        while not self.fault:
            ready: list[Any] = wait(channels, HEARTBEAT_SECONDS)
            # Time for which this process was itself suspended counts against nobody.
            elapsed, then = min(monotonic() - then, 4 * HEARTBEAT_SECONDS), monotonic()
            for peer in self.peers:
                peer.silence = 0.0 if peer.channel in ready else peer.silence + elapsed
                if peer.channel in ready:
                    self._hear(peer)
                elif peer.silence > self._timeout:
                    self.end(f"{peer} has stalled: it has been silent for {self._timeout:g} s.")
            progress = [self.own_progress, *(peer.progress for peer in self.peers)]
            before, places = places, [(each.marks, each.steps) for each in progress]
            has_work = self.is_awaited or any(each.is_busy for each in progress)
            is_stuck = has_work and places == before
            standstill = standstill + elapsed if is_stuck else 0.0
            if standstill > self._timeout:
                self._blame_the_slowest(places)
        with self._ending:
            for channel in channels:
                channel.close()

    def _hear(self, peer: Peer) -> None:
        try:
            kind, report = peer.channel.receive()
        except (EOFError, OSError):
            if not self.fault:
                how = self._launcher.ending(peer.rank, patience=2 * HEARTBEAT_SECONDS)
                self.end(f"{peer} has died{f' ({how})' if how else ''}.")
            return
        if kind == "heartbeat":
            peer.progress = report
        elif kind == "answer":
            peer.answers.put(report)
        elif kind == "log":
            logger.log(report[0], "Rank %d: %s", peer.rank, report[1])
        else:
            self.end(f"{peer} has failed ({report}).")

    def _blame_the_slowest(self, places: list[tuple[int, int]]) -> None:
        names = ["Rank 0 (this process)", *map(str, self.peers)]
        slowest = [name for name, place in zip(names, places, strict=True) if place == min(places)]
        self.end(
            f"{' or '.join(slowest)} has stalled: it has done nothing for {self._timeout:g} s."
        )
