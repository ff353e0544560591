"""What the routes share: the model, its names, and the room that is left for requests."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from forerun.config.server import ServerConfig
from forerun.engine.async_client import AsyncEngineClient
from forerun.engine.request import Request
from forerun.errors import UnknownModelError
from forerun.server.http.errors import ApiError
from forerun.server.http.metrics import Metrics
from forerun.server.protocols.served_model import ServedModel
from forerun.server.workers import Workers
from forerun.utils.log import logger

_COMPILING_THREADS = 8


class Service:
    def __init__(self, engine_client: AsyncEngineClient, config: ServerConfig) -> None:
        self.config = config
        self.loop = engine_client
        self.engine = self.loop.engine
        self.input_processor = self.engine.input_processor
        self.model = ServedModel(self.engine, config)
        self.names = self.model.names
        self.conversations = self.model.chat
        self.started = int(time.time())
        # Slow grammars must not use up the threads that prepare other requests.
        self.compilers = ThreadPoolExecutor(_COMPILING_THREADS, "forerun-grammar")
        self.metrics = Metrics(self.engine, self.names[0])
        self.engine.add_observer(self.metrics)
        self.workers = Workers()
        self._seats = self.engine.config.max_num_seqs + config.max_queued
        self._taken = 0  # only the event loop touches it

    def check_name(self, name: str | None) -> None:
        try:
            if name:
                self.model.check_name(name)
        except UnknownModelError as error:
            raise ApiError(404, str(error), error.param) from None

    @contextmanager
    def seats(self, sequences: int) -> Iterator[None]:
        """Held from before a request is tokenized until it has been answered."""
        self.loop.check_health(stall_seconds=math.inf)  # while a stream can still get a status
        if sequences > self._seats:
            raise ApiError(
                400,
                f"The request makes {sequences:,} sequences, and the server holds {self._seats:,}; "
                "split it or raise --max-queued.",
            )
        if self._taken + sequences > self._seats:
            raise ApiError(
                429, "The server's queue is full; try again shortly.", headers={"Retry-After": "1"}
            )
        self._taken += sequences
        try:
            yield
        finally:
            self._taken -= sequences

    def announce(self, requests: list[Request], reply_id: str) -> None:
        """Names the requests after their reply, and logs them if that was asked for."""
        for index, request in enumerate(requests):
            request.id = f"{reply_id}-{index}"
            if self.config.enable_log_requests:
                prompt = (request.prompt or request.prompt_token_ids)[: self.config.max_log_len]
                logger.info("Request %r: prompt %r", request.id, prompt)
        if self.config.enable_log_requests:
            logger.info("Request %r: %r", reply_id, requests[0].params)
