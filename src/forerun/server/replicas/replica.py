"""What runs on the cluster: the ordinary server without its socket, and a way to log."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple

import ray
from ray import serve
from starlette.types import Message, Scope

from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.distributed import cluster
from forerun.errors import ForerunError, first_line
from forerun.server.app import build_app, start_engine
from forerun.server.protocols.responses.store import Section
from forerun.server.workers import shorten_pauses
from forerun.utils.log import Relay, logger


class Entry(NamedTuple):
    """One log record of a replica. `stage` says if it marks its start or a failed load."""

    replica: int
    level: int
    text: str
    stage: Literal["started", "failed"] | None = None


class Logbook:
    """An actor that carries the replicas' logs to the command, and that dies with the command."""

    def __init__(self) -> None:
        self._entries: asyncio.Queue[Entry] = asyncio.Queue()

    async def add(self, entry: Entry) -> None:
        self._entries.put_nowait(entry)

    async def take(self, seconds: float) -> Entry | None:
        try:
            return await asyncio.wait_for(self._entries.get(), seconds)
        except asyncio.TimeoutError:
            return None

    async def ping(self) -> None:
        pass


@dataclasses.dataclass
class SharedResponses:
    """The `ResponseStorage` of a replica: an actor that all share, and that outlives each."""

    actor: Any  # of a ResponseStore

    def put(self, owner: str, id: str, sections: dict[Section, bytes]) -> bool:
        return bool(ray.get(self.actor.put.remote(owner, id, sections)))

    def get(self, owner: str, id: str, section: Section) -> bytes | None:
        data: bytes | None = ray.get(self.actor.get.remote(owner, id, section))
        return data

    def delete(self, owner: str, id: str) -> bool:
        return bool(ray.get(self.actor.delete.remote(owner, id)))


class Replica:
    """One data-parallel replica: an engine and the server's app, as a Ray Serve deployment."""

    def __init__(
        self,
        engine_config: EngineConfig,
        config: ServerConfig,
        logbook: Any,
        log_level: int,
        responses: Any,
    ) -> None:
        context = serve.get_replica_context()
        self._number = number = context.rank.rank
        self._application = context.app_name
        self._stall_timeout = config.stall_timeout
        self._logbook = logbook
        logger.setLevel(log_level)
        logger.addHandler(Relay(lambda level, text: logbook.add.remote(Entry(number, level, text))))
        address = cluster.own_address()
        if cluster.is_loopback(address):
            _keep_serve_on(address)
        started = f"Started as process {os.getpid()} on {address}."
        logbook.add.remote(Entry(number, logging.INFO, started, "started"))

        # With one seed, all replicas would give the same run of answers.
        seed = None if engine_config.seed is None else engine_config.seed + number
        own_config = dataclasses.replace(engine_config, data_parallel_size=1, seed=seed)
        try:
            self._client = start_engine(own_config)
        except Exception as error:
            reason = str(error) if isinstance(error, ForerunError) else f"{first_line(error)}."
            ray.get(logbook.add.remote(Entry(number, logging.ERROR, reason, "failed")))
            raise
        self._app = build_app(self._client, config, SharedResponses(responses))
        shorten_pauses()

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Yields the app's messages in batches, of which the first is empty and comes at once."""
        yield []
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        working = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        working.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            batch: list[Message] = []
            while message := await outgoing.get():
                batch.append(message)
                if outgoing.empty():
                    yield batch
                    batch = []
            if batch:
                yield batch
            if error := working.exception():  # the app has already answered with a 500
                logger.error("A request is answered with an internal error.", exc_info=error)
        finally:
            incoming.put_nowait({"type": "http.disconnect"})

    async def metrics(self) -> tuple[int, bytes]:
        return self._number, self._app.state.service.metrics.scrape()

    async def stop(self) -> None:
        self._app.state.service.fail_open_calls()

    async def check_health(self) -> None:
        """Ray Serve calls this, and replaces the replica if it keeps failing."""
        try:
            await self._logbook.ping.remote()
        except ray.exceptions.ActorDiedError:
            # The command was killed, and a cluster would keep its application for ever.
            await asyncio.to_thread(serve.delete, self._application, _blocking=False)
            return
        try:
            self._client.check_health(self._stall_timeout)
        except Exception as error:
            logger.error("Its health check fails. %s", error)
            raise


def _keep_serve_on(address: str) -> None:
    """Makes Serve's gRPC port listen on this address alone.

    Once a replica is built, Serve opens a port for it on every interface, with no option to choose
    one.
    """
    internals: Any = serve._private.replica
    add_port = internals.add_port_to_grpc_server
    host = f"[{address}]" if ":" in address else address
    internals.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")
