"""Puts the routes, the error handlers and CORS together."""

import dataclasses

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from forerun import __version__
from forerun.async_llm import AsyncLLM
from forerun.config.engine import EngineConfig
from forerun.config.server import ServerConfig
from forerun.errors import EngineError, ForerunError
from forerun.server import playground, routes
from forerun.server.http.errors import ApiError, handle_error
from forerun.server.service import Service

# Only what falls through to `Exception` is logged with its traceback.
_ERRORS = (ApiError, ForerunError, EngineError, RequestValidationError, HTTPException, Exception)


def load_llm(config: EngineConfig, template: str | None) -> AsyncLLM:
    fields = dataclasses.fields(config)
    llm = AsyncLLM(**{field.name: getattr(config, field.name) for field in fields})
    if template is not None:
        llm.engine_client.engine.input_processor.tokenizer.chat_template.source = template
    return llm


def build_app(llm: AsyncLLM, config: ServerConfig) -> FastAPI:
    app = FastAPI(
        title="forerun",
        version=__version__,
        openapi_url=None if config.disable_fastapi_docs else "/openapi.json",
        root_path=config.root_path,
        exception_handlers=dict.fromkeys(_ERRORS, handle_error),
    )
    app.state.service = Service(llm, config)
    app.include_router(routes.guarded)
    app.include_router(routes.public)
    app.include_router(playground.router)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods or ["*"],
            allow_headers=config.allowed_headers or ["*"],
            allow_credentials=config.allow_credentials,
            expose_headers=["Retry-After"],
        )
    return app
