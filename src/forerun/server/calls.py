"""Runs a decoded call on the engine, and sends its reply."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from fastapi import Response

from forerun.engine.request import Request
from forerun.server.http.responses import CancellableResponse, Client, Json
from forerun.server.protocols.call import Call
from forerun.server.service import Service


def respond(service: Service, call: Call) -> Response:
    return CancellableResponse(partial(_answer, service, call))


async def _answer(service: Service, call: Call, client: Client) -> None:
    with service.seats(call.sequences):
        threads = service.compilers if call.has_grammar else None
        requests = await asyncio.get_running_loop().run_in_executor(threads, call.prepare)
        service.announce(requests, call.id)
        if call.is_stream:
            await client.send_events(_chunks(service, call, requests))
        else:
            outputs = await service.loop.complete(requests)
            await client.send_json(partial(call.reply, outputs))


async def _chunks(
    service: Service, call: Call, requests: list[Request]
) -> AsyncGenerator[list[Json], None]:
    interval = service.config.min_chunk_interval
    async with aclosing(service.loop.stream(requests, interval)) as updates:
        async for news in updates:
            if chunks := list(call.chunks(news)):
                yield chunks
