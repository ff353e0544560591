"""Puts the routes and the error handlers together."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from forerun import __version__
from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.engine.async_client import AsyncEngineClient
from forerun.engine.loader import load_engine
from forerun.errors import EngineError, ForerunError
from forerun.server import playground, routes
from forerun.server.http.api_error import ApiError
from forerun.server.http.wire_formats import handle_error
from forerun.server.protocols.responses.store import ResponseStorage
from forerun.server.service import Service

# Only what falls through to `Exception` is logged with its traceback.
_ERRORS = (ApiError, ForerunError, EngineError, RequestValidationError, HTTPException, Exception)


def start_engine(config: EngineConfig) -> AsyncEngineClient:
    """Loads an engine and starts its step loop. The caller must stop it."""
    engine = load_engine(config)
    engine.input_processor.grammars.prepare()
    return AsyncEngineClient(engine)


def build_app(
    engine_client: AsyncEngineClient, config: ServerConfig, responses: ResponseStorage | None = None
) -> FastAPI:
    """The app of one engine. Replicas pass the store of responses that they share."""
    app = FastAPI(
        title="forerun",
        version=__version__,
        openapi_url=None if config.disable_fastapi_docs else "/openapi.json",
        root_path=config.root_path,
        exception_handlers=dict.fromkeys(_ERRORS, handle_error),
    )
    app.state.service = Service(engine_client, config, responses)
    app.include_router(routes.guarded)
    app.include_router(routes.public)
    app.include_router(playground.router)
    return app
