"""What the routes share: the engine, the model, the threads, and the room left for calls."""

import time

from forerun.config.server import ServerConfig
from forerun.engine.async_client import AsyncEngineClient
from forerun.server.admission import Admission
from forerun.server.http.metrics import Metrics
from forerun.server.protocols.responses.store import ResponseStorage, ResponseStore
from forerun.server.protocols.served_model import ServedModel
from forerun.server.workers import Workers


class Service:
    """The state of one served engine, which routes find in `app.state.service`."""

    def __init__(
        self,
        engine_client: AsyncEngineClient,
        config: ServerConfig,
        responses: ResponseStorage | None,
    ) -> None:
        self.config = config
        self.engine_client = engine_client
        self.engine = engine_client.engine
        self.model = ServedModel(self.engine, config)
        self.responses = responses or ResponseStore(config.max_stored_response_bytes)
        self.started = int(time.time())
        self.workers = Workers()
        self.admission = Admission(config, self.engine.config.max_num_seqs, engine_client.abort)
        self.metrics = Metrics(self.engine, self.model.names[0])
        self.engine.add_observer(self.metrics)

    def fail_open_calls(self) -> None:
        self.engine_client.stop(wait=False)
        self.workers.stop()
