"""Decides which calls the server has room for: places in the queue, and memory for replies."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from forerun.config.server import ServerConfig
from forerun.engine.request import Request
from forerun.server.http.api_error import ApiError, busy
from forerun.server.http.quota import Quota, QuotaClaim
from forerun.server.reply_size import LOGPROB, ReplySize

# Calls of at most so many sequences, and replies of at most this size, have room kept for them.
_FEW_SEQUENCES = 8
_SMALL_REPLY = 2**16
_CHECK_SECONDS = 0.25
_MEMORY_IS_FULL = "The server holds all the replies that --max-total-reply-size allows"


@dataclass(eq=False)
class Ticket:
    """What one admitted call holds."""

    seats: QuotaClaim  # one for each unfinished sequence
    memory: QuotaClaim
    sizes: list[ReplySize] = field(default_factory=list)  # by the request's place
    error: ApiError | None = None  # why its requests were aborted

    @property
    def requests(self) -> list[Request]:
        return [size.request for size in self.sizes]

    def check(self) -> None:
        if self.error:
            raise self.error


class Admission:
    """Admission control: gives each call a `Ticket`, and aborts those that grow too large.

    It looks at the requests themselves, so what it knows does not depend on how fast a client
    reads. Only the event loop calls it.
    """

    def __init__(
        self, config: ServerConfig, max_num_seqs: int, abort: Callable[[list[Request]], None]
    ) -> None:
        self._config = config
        self._abort = abort
        queued, total = config.max_queued, config.max_total_reply_size
        self._seats = Quota(max_num_seqs + queued, _FEW_SEQUENCES, reserve=queued // 16)
        # The other half is for admitted replies to grow into.
        self._memory = Quota(total // 2, _SMALL_REPLY, reserve=total // 16)
        self._running: set[Ticket] = set()
        self._watcher: asyncio.Task[None] | None = None

    @contextmanager
    def admit(self, sequences: int, key_label: str) -> Iterator[Ticket]:
        if sequences > self._seats.capacity:
            raise ApiError(
                400,
                f"The request makes {sequences:,} sequences, and the server holds "
                f"{self._seats.capacity:,}; split it or raise --max-queued.",
            )
        with self._seats.claim(key_label) as seats, self._memory.claim(key_label) as memory:
            if not seats.try_resize(sequences):
                self._update()
                if not seats.try_resize(sequences):
                    raise busy("The server's queue is full")
            ticket = Ticket(seats, memory)
            try:
                yield ticket
            finally:
                self._running.discard(ticket)

    def start(self, ticket: Ticket, requests: list[Request], repeats_prompt: bool) -> None:
        """Reserves memory for a call's reply, and starts to watch its growth.

        Call it before the requests go to the engine.
        """
        ticket.sizes = [ReplySize.of(request, repeats_prompt) for request in requests]
        if (asked := sum(size.asked for size in ticket.sizes)) > self._config.max_reply_size:
            raise self._too_large(f"could reach {asked:,}")
        self.reserve(ticket, sum(size.least for size in ticket.sizes))
        self._running.add(ticket)
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.ensure_future(self._watch())

    def reserve(self, ticket: Ticket, size: int) -> None:
        if not ticket.memory.try_resize(size):
            raise busy(_MEMORY_IS_FULL)

    async def _watch(self) -> None:
        while self._running:
            await asyncio.sleep(_CHECK_SECONDS)
            self._update()

    def _update(self) -> None:
        for ticket in list(self._running):
            choices = (choice for request in ticket.requests for choice in request.choices)
            ticket.seats.resize(sum(not choice.finish_reason for choice in choices))
            ticket.memory.resize(max(ticket.memory.size, sum(s.so_far for s in ticket.sizes)))
            if not ticket.seats.size:
                self._running.remove(ticket)
            elif ticket.memory.size > self._config.max_reply_size:
                self._stop(ticket, self._too_large(f"has reached {ticket.memory.size:,}"))
        if self._running and self._memory.held > self._config.max_total_reply_size:
            largest = max(self._running, key=lambda ticket: ticket.memory.size)
            if largest.memory.size > _SMALL_REPLY:
                self._stop(largest, busy(_MEMORY_IS_FULL))

    def _stop(self, ticket: Ticket, error: ApiError) -> None:
        ticket.error = error
        ticket.seats.resize(0)
        self._running.remove(ticket)
        self._abort(ticket.requests)

    def _too_large(self, outcome: str) -> ApiError:
        return ApiError(
            400,
            f"The reply {outcome} tokens, counting each choice's prompt, and each logprob as "
            f"{LOGPROB}; the limit is {self._config.max_reply_size:,}. Lower n, max_tokens or "
            "logprobs, send fewer prompts, or raise --max-reply-size.",
        )
