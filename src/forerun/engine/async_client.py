"""Steps an engine on a thread of its own, for callers on any asyncio event loop."""

import asyncio
import math
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from forerun.engine.engine import Engine
from forerun.engine.idle_warmer import IDLE_SECONDS, IdleWarmer
from forerun.engine.request import Request
from forerun.engine.sync_client import STOP_SECONDS
from forerun.errors import DeviceError, EngineError, first_line
from forerun.outputs import RequestOutput
from forerun.utils.log import logger


class _Mailbox:
    """The outputs that wait for one caller.

    Only each request's latest snapshot is kept, so a slow reader costs no memory and holds nothing
    up. Only its event loop changes it.
    """

    def __init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()
        self.filled = asyncio.Event()
        self.outputs: dict[int, RequestOutput] = {}
        self.error: Exception | None = None


@dataclass
class _Reader:
    """Where one request's outputs go, and how often."""

    mailbox: _Mailbox
    index: int  # the request's place in its caller's list
    interval: float
    due: float  # before this moment only its end is reported


_Delivery = tuple[_Reader, RequestOutput | Exception]


def _deliver(deliveries: list[_Delivery]) -> None:
    for reader, update in deliveries:
        mailbox = reader.mailbox
        if isinstance(update, Exception):
            mailbox.error = mailbox.error or update
        else:
            mailbox.outputs[reader.index] = update
        mailbox.filled.set()


class AsyncEngineClient:
    """Runs an engine's step loop on a thread, and streams its outputs to asyncio callers.

    Other threads may read the engine's counters, but change it only through this.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._readers: dict[Request, _Reader] = {}  # the loop's thread owns this
        self._busy_since: float | None = None
        self._ending: str | None = None  # why no more orders are taken
        self._ending_lock = threading.Lock()
        self.device_error: DeviceError | None = None  # once set, the process should exit
        self._process = os.getpid()
        self._warmer = IdleWarmer(engine)
        self._thread = threading.Thread(target=self._run, name="forerun-engine", daemon=True)
        self._thread.start()

    async def stream(
        self, requests: list[Request], interval: float = 0.0
    ) -> AsyncGenerator[dict[int, RequestOutput], None]:
        """Yields cumulative outputs by place in the list. Closing it aborts what is unfinished.

        Between a request's first output and its last, each comes at least `interval` seconds
        after the one before. With an infinite interval only the last comes.
        """
        self._check_process()
        mailbox = _Mailbox()
        with self._ending_lock:
            if self._ending:
                raise EngineError(self._ending)
            self._orders.put(partial(self._add, requests, mailbox, interval))
        unfinished = len(requests)
        try:
            while unfinished:
                await mailbox.filled.wait()
                mailbox.filled.clear()
                if mailbox.error:
                    raise mailbox.error
                outputs, mailbox.outputs = mailbox.outputs, {}
                unfinished -= sum(output.finished for output in outputs.values())
                yield outputs
        finally:
            if unfinished:
                self.abort(requests)

    async def complete(self, requests: list[Request]) -> list[RequestOutput]:
        outputs: dict[int, RequestOutput] = {}
        async with aclosing(self.stream(requests, interval=math.inf)) as updates:
            async for update in updates:
                outputs |= update
        return [outputs[index] for index in range(len(requests))]

    def abort(self, requests: list[Request]) -> None:
        """Aborts the requests before the next step."""
        self._orders.put(partial(self._abort, requests))

    def check_health(self, stall_seconds: float) -> None:
        self._check_process()
        if self._ending:
            raise EngineError(self._ending)
        if ranks := self.engine.target.ranks:
            ranks.check_health()
        since = self._busy_since
        if since is not None and (seconds := time.monotonic() - since) > stall_seconds:
            raise EngineError(f"The engine has stalled: one step has taken {seconds:.0f} s.")

    def stop(self, wait: bool = True) -> None:
        """Ends the step loop. Unfinished requests fail with `EngineError`."""
        if self._process != os.getpid():  # a fork has no thread to stop
            return
        self._end("The engine has been shut down.")
        if wait and threading.current_thread() is not self._thread:
            self._thread.join(STOP_SECONDS)

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise EngineError("An AsyncLLM does not survive a fork; make one in each process.")

    def _end(self, reason: str) -> None:
        with self._ending_lock:
            self._ending = self._ending or reason
            self._orders.put(lambda: None)  # wakes the thread

    def _run(self) -> None:
        try:
            while not self._ending:
                self._turn()
        except BaseException as error:
            logger.exception("The engine's loop has died.")
            self._end(f"The engine's loop has died ({first_line(error)}); restart it.")
        self._warmer.close()
        while not self._orders.empty():
            self._orders.get()()
        self._fail(list(self._readers), EngineError(self._ending))
        if ranks := self.engine.target.ranks:
            ranks.close()

    def _turn(self) -> None:
        if not self.engine.busy:
            self._busy_since = None
            self._await_order()()
        self._busy_since = time.monotonic()
        while not self._orders.empty():
            self._orders.get()()
        if self._ending or not self.engine.busy:
            return
        try:
            changed = self._step()
        except DeviceError as error:
            logger.error("%s", error)
            self._end(str(error))
            self.device_error = error
        except EngineError as error:  # a rank has gone
            self._end(str(error))
        except Exception as error:
            logger.exception("A step failed. Its requests run again, one by one.")
            self.engine.recover(error)
            self._report_ended([request for request in self._readers if request.finished])
        else:
            self._report(changed)

    def _step(self) -> list[Request]:
        try:
            return self.engine.step()
        except EngineError:
            raise
        except Exception:
            self.engine.target.backend.wait()  # fails too if the device is lost
            raise

    def _await_order(self) -> Callable[[], None]:
        """The next order. A long wait for it goes to warming the model."""
        while True:
            try:
                order = self._orders.get(timeout=IDLE_SECONDS if self._warmer.is_due else None)
            except queue.Empty:
                self._warmer.work()
            else:
                self._warmer.pause()
                return order

    def _add(self, requests: list[Request], mailbox: _Mailbox, interval: float) -> None:
        caller = object()  # the scheduler has the calls of `stream` take turns
        due = math.inf if interval == math.inf else 0.0
        for index, request in enumerate(requests):
            for choice in request.choices:
                choice.sequence.caller = caller
            self._readers[request] = _Reader(mailbox, index, interval, due)
            try:
                if not self._ending:
                    self.engine.add(request)
            except Exception as error:
                self.engine.abort(request)
                self._fail([request], error)

    def _abort(self, requests: list[Request]) -> None:
        unfinished = [request for request in requests if request in self._readers]
        if not self._ending:
            for request in unfinished:
                self.engine.abort(request)
                for choice in request.choices:
                    choice.finish_reason = choice.finish_reason or "abort"
            self._report_ended(unfinished)

    def _fail(self, requests: list[Request], error: Exception) -> None:
        for request in requests:
            request.error = error
        self._report_ended(requests)

    def _report_ended(self, requests: list[Request]) -> None:
        """Reports requests that ended outside a step, to the engine's observers too."""
        self.engine.notify(requests)
        self._report(requests)

    def _output_of(self, request: Request) -> RequestOutput | Exception:
        try:
            return request.error or request.output()
        except Exception as error:
            self.engine.abort(request)
            request.error = error
            return error

    def _report(self, requests: list[Request]) -> None:
        """Wakes each event loop once, however many of its requests have new outputs."""
        post: dict[asyncio.AbstractEventLoop, list[_Delivery]] = defaultdict(list)
        now = time.monotonic()
        for request in requests:
            reader = self._readers[request]
            if request.finished or now >= reader.due:
                reader.due = now + reader.interval
                post[reader.mailbox.event_loop].append((reader, self._output_of(request)))
            if request.finished:
                del self._readers[request]
        for event_loop, deliveries in post.items():
            try:
                event_loop.call_soon_threadsafe(_deliver, deliveries)
            except RuntimeError:  # it is closed, so nobody is left to read
                readers = self._readers.items()
                self.abort([r for r, reader in readers if reader.mailbox.event_loop is event_loop])
