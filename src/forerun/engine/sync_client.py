"""Lets callers on any thread step one engine in turn, through forks and the interpreter's exit."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import closing
from weakref import WeakSet

from forerun.backends.native.backend import NativeBackend
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import EngineError

# An exit or a shutdown waits this long for the step in progress.
STOP_SECONDS = 10.0


class SyncEngineClient:
    """Steps an engine on the caller's own thread. A lock makes callers take turns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._is_forked = False
        self._is_exiting = False
        _ALL.add(self)

    def run(self, requests: list[Request], report: Callable[[list[Request]], None]) -> None:
        """Runs the requests to their end, and gives `report` what each step returns."""
        if self._is_forked and not isinstance(self._engine.runner.backend, NativeBackend):
            raise EngineError(
                "The torch backend does not survive a fork; load the model in each process."
            )
        with self._lock, closing(self._engine.run(requests)) as updates:
            self._leave_if_exiting()
            for changed in updates:
                report(changed)
                self._leave_if_exiting()

    def reset(self) -> bool:
        """Empties the prefix cache. Returns False if files on disk could not be deleted."""
        with self._lock:
            disk = self._engine.cache.disk
            is_cleared = disk.clear() if disk else True
            self._engine.reset()
            return is_cleared

    def _leave_if_exiting(self) -> None:
        if self._is_exiting and threading.current_thread().daemon:
            raise SystemExit  # ends the thread without a word

    def _before_exit(self) -> None:
        """Waits for the step in progress: a thread in a kernel must not outlive Python."""
        self._is_exiting = True
        if self._lock.acquire(timeout=STOP_SECONDS):
            self._lock.release()

    def _after_fork(self) -> None:
        self._is_forked = True
        if self._lock.locked():  # by a thread that this process does not have
            self._lock = threading.Lock()
            self._engine.reset()


_ALL: WeakSet[SyncEngineClient] = WeakSet()


def _for_all(method: Callable[[SyncEngineClient], None]) -> None:
    for client in list(_ALL):
        method(client)


atexit.register(_for_all, SyncEngineClient._before_exit)
os.register_at_fork(after_in_child=lambda: _for_all(SyncEngineClient._after_fork))
