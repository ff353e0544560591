"""Runs a decoded call: admits it, prepares it off the event loop, and sends its reply."""

import math
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from fastapi import Response

from forerun.checkpoints.tokenizer import TooManyTokens
from forerun.engine.request import Request
from forerun.errors import first_line
from forerun.outputs import RequestOutput
from forerun.server.admission import Ticket
from forerun.server.http.api_error import ApiError
from forerun.server.http.encoding import PIECE_BYTES, Json, json_pieces
from forerun.server.http.responses import CancellableResponse, ReplyWriter
from forerun.server.http.wire_formats import WireFormat
from forerun.server.protocols.call import Call
from forerun.server.reply_size import TOKEN_BYTES
from forerun.server.service import Service
from forerun.server.workers import Stage
from forerun.utils.log import logger

# A stream's update of up to this size is encoded on the event loop, in a few milliseconds at most.
_INLINE_SIZE = 2**11
# Making a sequence takes about as long as tokenizing so many bytes.
_BYTES_A_SEQUENCE = 64


@dataclass
class CallRunner:
    """Answers one HTTP request."""

    service: Service
    key_label: str
    body_bytes: int
    _is_encoding: bool = False  # a stream's chunks have been made, but not all sent

    def run(self, call: Call) -> Response:
        return CancellableResponse(partial(self._answer, call))

    def compute(self, reply: Callable[[], Json]) -> Response:
        """Answers a call that needs the tokenizer but not the engine."""
        return CancellableResponse(partial(self._compute, reply))

    async def _compute(self, reply: Callable[[], Json], writer: ReplyWriter) -> None:
        admission, workers = self.service.admission, self.service.workers
        try:
            pieces = await workers.run("prepare", self.body_bytes, lambda: json_pieces(reply()))
        except TooManyTokens as error:
            raise ApiError(400, f"{first_line(error)}, or raise --max-reply-size.") from None
        with admission.admit(0, self.key_label) as ticket:
            admission.reserve(ticket, len(pieces) * PIECE_BYTES // TOKEN_BYTES)
            await writer.send_json(pieces)

    async def _answer(self, call: Call, writer: ReplyWriter) -> None:
        service = self.service
        service.engine_client.check_health(math.inf)  # while a stream can still get a status
        with service.admission.admit(call.sequences, self.key_label) as ticket:
            stage: Stage = "compile" if call.has_grammar else "prepare"
            work = self.body_bytes + _BYTES_A_SEQUENCE * call.sequences
            send_events = partial(
                writer.send_events,
                keep_alive=service.config.sse_keep_alive_interval,
                heartbeat=lambda: [] if self._is_encoding else call.heartbeat(),
                failure=call.failure,
            )
            try:
                requests = await service.workers.run(stage, work, partial(self._prepare, call))
            except Exception as error:
                if not call.refuses_in_stream(error):
                    raise
                await send_events(_failing(writer.wire.pieces(call.opening()), error))
                return
            service.admission.start(ticket, requests, call.repeats_prompt)
            if call.is_stream:
                await send_events(self._stream(call, ticket, writer.wire))
            else:
                await writer.send_json(await self._whole(call, ticket))

    def _prepare(self, call: Call) -> list[Request]:
        requests, config = call.requests(), self.service.config
        for place, request in enumerate(requests):
            request.isolate(self.key_label)
            request.id = f"{call.id}-{place}"
            if config.enable_log_requests:
                prompt = (request.prompt or request.prompt_token_ids)[: config.max_log_len]
                logger.info("Request %r: prompt %r", request.id, prompt)
        if config.enable_log_requests:
            logger.info("Request %r: %r", call.id, requests[0].params)
        return requests

    async def _whole(self, call: Call, ticket: Ticket) -> list[bytes]:
        latest: dict[int, RequestOutput] = {}
        async with aclosing(self._updates(call, ticket)) as updates:
            async for update in updates:
                latest |= update
        outputs = [latest[place] for place in range(len(latest))]
        size = sum(size.so_far for size in ticket.sizes)
        return await self.service.workers.run(
            "encode", size, lambda: json_pieces(call.reply(outputs))
        )

    async def _stream(
        self, call: Call, ticket: Ticket, wire: WireFormat
    ) -> AsyncGenerator[bytes, None]:
        """Yields the reply's server-sent events.

        A large update is encoded a piece at a time, as the client takes it.
        """
        workers, sent = self.service.workers, [0] * len(ticket.sizes)
        self._is_encoding = True
        for piece in wire.pieces(call.opening()):
            yield piece
        self._is_encoding = False
        async with aclosing(self._updates(call, ticket)) as updates:
            async for update in updates:
                size, is_slow = 0, False
                for place, output in update.items():
                    before, sent[place] = sent[place], ticket.sizes[place].in_output(output)
                    size += sent[place] - before
                    is_slow |= output.finished and call.ends_slowly
                is_inline = size <= _INLINE_SIZE and not is_slow
                self._is_encoding = True
                take = partial(next, wire.pieces(call.chunks(update)), b"")
                while piece := take() if is_inline else await workers.run("encode", size, take):
                    yield piece
                self._is_encoding = False

    async def _updates(
        self, call: Call, ticket: Ticket
    ) -> AsyncGenerator[dict[int, RequestOutput], None]:
        """Runs the call's requests, and yields their outputs by place, until all have ended."""
        is_watched = call.is_stream or call.may_end_early
        interval = self.service.config.min_chunk_interval if is_watched else math.inf
        unfinished = len(ticket.sizes)
        updates = self.service.engine_client.stream(ticket.requests, interval)
        async with aclosing(updates):  # which aborts a request that the call has cut short
            while unfinished:
                update = {
                    place: call.cut(output) for place, output in (await anext(updates)).items()
                }
                ticket.check()
                self._log(update.values())
                unfinished -= sum(output.finished for output in update.values())
                yield update

    def _log(self, outputs: Iterable[RequestOutput]) -> None:
        config = self.service.config
        for output in outputs if config.enable_log_outputs else ():
            for answer in output.outputs if output.finished else ():
                text, reason = answer.text[: config.max_log_len], answer.finish_reason
                logger.info("Request %r: answer %r (%s)", output.request_id, text, reason)


async def _failing(pieces: Iterable[bytes], error: Exception) -> AsyncGenerator[bytes, None]:
    for piece in pieces:
        yield piece
    raise error
