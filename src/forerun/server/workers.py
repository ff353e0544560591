"""Threads for the work that must stay off the event loop, in lanes by kind and size."""

import asyncio
import gc
import sys
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, TypeVar

from forerun.server.http.api_error import shutting_down

_Result = TypeVar("_Result")
Stage = Literal["parse", "prepare", "compile", "encode"]

# The largest job of each lane but the last: a body's bytes, or a reply's size.
_LANE_SIZES = (2**12, 2**16, 2**20)
# Large jobs get few threads, since each takes memory in proportion and competes for the GIL.
_THREADS: dict[Stage, tuple[int, ...]] = {
    "parse": (1, 1, 1, 1),
    "prepare": (4, 2, 1, 1),
    "compile": (8, 8, 2, 1),
    "encode": (2, 1, 1, 1),
}


def shorten_pauses() -> None:
    """Tunes the GIL and the garbage collector for serving. Call it once the model has loaded.

    The engine's thread gives up the GIL at every kernel, and beside a busy worker it waits one
    switch interval to get it back. And a collection stops every thread for as long as it takes.
    """
    sys.setswitchinterval(0.0005)
    gc.collect()
    gc.freeze()


class Workers:
    """A thread pool in which a job waits only for jobs of its own stage and of about its size.

    Each such lane has a limit on its threads.
    """

    def __init__(self) -> None:
        self._lanes = {
            stage: [asyncio.Semaphore(count) for count in counts]
            for stage, counts in _THREADS.items()
        }
        self._threads = ThreadPoolExecutor(sum(map(sum, _THREADS.values())), "forerun-worker")
        self._callers: set[asyncio.Task[Any] | None] = set()
        self._is_stopped = False

    async def run(self, stage: Stage, size: int, job: Callable[[], _Result]) -> _Result:
        """Runs a job on a thread of its lane.

        A job that is cancelled while it waits leaves nothing behind. One that has begun keeps its
        place in the lane until it ends.
        """
        self._callers.add(asyncio.current_task())
        try:
            return await self._run(stage, size, job)
        except asyncio.CancelledError:
            if self._is_stopped:
                raise shutting_down() from None
            raise
        finally:
            self._callers.remove(asyncio.current_task())

    def stop(self) -> None:
        """Cancels the callers that wait for a job, which then get a 503."""
        self._is_stopped = True
        for caller in filter(None, self._callers):
            caller.cancel()

    async def _run(self, stage: Stage, size: int, job: Callable[[], _Result]) -> _Result:
        lane, loop = self._lanes[stage][bisect_left(_LANE_SIZES, size)], asyncio.get_running_loop()

        def make_way(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lane.release)

        await lane.acquire()
        running = self._threads.submit(job)
        running.add_done_callback(make_way)
        return await asyncio.wrap_future(running)
