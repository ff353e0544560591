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
from forerun.server.http.encoding import PIECE_BYTES, Json, event_pieces, json_pieces
from forerun.server.http.responses import CancellableResponse, ReplyWriter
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
            requests = await service.workers.run(stage, work, partial(self._prepare, call))
            service.admission.start(ticket, requests, call.repeats_prompt)
            if call.is_stream:
                interval = service.config.sse_keep_alive_interval
                await writer.send_events(self._stream(call, ticket), interval)
            else:
                await writer.send_json(await self._whole(call, ticket))

    def _prepare(self, call: Call) -> list[Request]:
        requests, config = call.prepare(), self.service.config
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
        outputs = await self.service.engine_client.complete(ticket.requests)
        ticket.check()
        self._log(outputs)
        size = sum(size.so_far for size in ticket.sizes)
        return await self.service.workers.run(
            "encode", size, lambda: json_pieces(call.reply(outputs))
        )

    async def _stream(self, call: Call, ticket: Ticket) -> AsyncGenerator[bytes, None]:
        """Yields the reply's server-sent events.

        A large update is encoded a piece at a time, as the client takes it.
        """
        service, sent = self.service, [0] * len(ticket.sizes)
        updates = service.engine_client.stream(ticket.requests, service.config.min_chunk_interval)
        async with aclosing(updates):
            async for update in updates:
                ticket.check()
                self._log(update.values())
                size = 0
                for place, output in update.items():
                    before, sent[place] = sent[place], ticket.sizes[place].in_output(output)
                    size += sent[place] - before
                take = partial(next, event_pieces(call.chunks(update)), b"")
                while piece := (
                    take()
                    if size <= _INLINE_SIZE
                    else await service.workers.run("encode", size, take)
                ):
                    yield piece

    def _log(self, outputs: Iterable[RequestOutput]) -> None:
        config = self.service.config
        for output in outputs if config.enable_log_outputs else ():
            for answer in output.outputs if output.finished else ():
                text, reason = answer.text[: config.max_log_len], answer.finish_reason
                logger.info("Request %r: answer %r (%s)", output.request_id, text, reason)
