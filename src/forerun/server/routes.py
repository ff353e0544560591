"""Every route. The docstrings appear at /docs."""

from datetime import datetime, timezone
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.security import HTTPBearer

from forerun import __version__
from forerun.server.call_runner import CallRunner
from forerun.server.capabilities import capabilities
from forerun.server.guarded_route import GuardedRoute
from forerun.server.http.api_error import ApiError
from forerun.server.http.encoding import Json
from forerun.server.protocols.anthropic.messages import MessagesCall, count_message_tokens
from forerun.server.protocols.anthropic.schemas import (
    AnthropicErrorReply,
    CountTokensBody,
    MessagesBody,
)
from forerun.server.protocols.infill.infill import InfillBody, InfillCall
from forerun.server.protocols.openai import tokenize as tokens
from forerun.server.protocols.openai.chat import ChatCall
from forerun.server.protocols.openai.completions import CompletionCall
from forerun.server.protocols.openai.embeddings import EmbeddingCall
from forerun.server.protocols.openai.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    ErrorReply,
    TokenizeBody,
)
from forerun.server.protocols.responses import retrieval
from forerun.server.protocols.responses.responses import ResponsesCall, count_input_tokens
from forerun.server.protocols.responses.schemas import ResponsesBody
from forerun.server.protocols.responses.store import StoredResponses
from forerun.server.service import Service


async def _service(request: Request) -> Any:
    return request.app.state.service


async def _runner(request: Request) -> CallRunner:
    return CallRunner(request.app.state.service, request.state.key_label, request.state.body_bytes)


async def _stored(request: Request) -> StoredResponses:
    return StoredResponses(request.app.state.service.responses, request.state.key_label)


Served = Annotated[Service, Depends(_service)]
Runs = Annotated[CallRunner, Depends(_runner)]
Stored = Annotated[StoredResponses, Depends(_stored)]

# What a token's text counts as against --max-reply-size, since it can be long.
_TOKEN_TEXT_SIZE = 16

_ANTHROPIC_ERRORS: dict[int | str, Json] = {"4XX": {"model": AnthropicErrorReply}}

# For probes and scrapers, which have no key.
public = APIRouter()
# HTTPBearer only tells /docs about the key; GuardedRoute checks it.
guarded = APIRouter(
    route_class=GuardedRoute,
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": ErrorReply}},
)


@guarded.post("/v1/completions")
async def create_completion(body: CompletionBody, service: Served, runner: Runs) -> Response:
    """Continues text or token ids. With `echo` and `max_tokens=0` it scores them."""
    return runner.run(CompletionCall(service.model, body))


@guarded.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, service: Served, runner: Runs) -> Response:
    """Answers a conversation."""
    return runner.run(ChatCall(service.model, body))


@guarded.post("/v1/responses")
async def create_response(
    body: ResponsesBody, service: Served, runner: Runs, stored: Stored
) -> Response:
    """Answers a conversation in OpenAI's Responses protocol."""
    return runner.run(ResponsesCall(service.model, body, stored))


@guarded.post("/v1/responses/input_tokens")
async def count_response_input(
    body: ResponsesBody, service: Served, runner: Runs, stored: Stored
) -> Response:
    """The length of the prompt that /v1/responses would run."""
    return runner.compute(partial(count_input_tokens, service.model, body, stored))


@guarded.get("/v1/responses/{id}")
async def retrieve_response(
    id: str, runner: Runs, stored: Stored, stream: bool = False
) -> Response:
    """A finished response of this API key's."""
    if stream:
        raise ApiError(400, "A stored response cannot be streamed; leave stream out.", "stream")
    return runner.compute(partial(retrieval.retrieve, stored, id, "response"))


@guarded.delete("/v1/responses/{id}")
async def delete_response(id: str, runner: Runs, stored: Stored) -> Response:
    """Forgets a response. Those that continued it keep their own copy of the conversation."""
    return runner.compute(partial(retrieval.delete, stored, id))


@guarded.get("/v1/responses/{id}/input_items")
async def list_input_items(
    id: str,
    runner: Runs,
    stored: Stored,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    """The conversation that a response answered."""
    return runner.compute(partial(retrieval.input_items, stored, id, order, after, limit))


@guarded.post("/v1/messages", responses=_ANTHROPIC_ERRORS)
async def create_message(body: MessagesBody, service: Served, runner: Runs) -> Response:
    """Answers a conversation in Anthropic's Messages protocol."""
    return runner.run(MessagesCall(service.model, body))


@guarded.post("/v1/messages/count_tokens", responses=_ANTHROPIC_ERRORS)
async def count_tokens(body: CountTokensBody, service: Served, runner: Runs) -> Response:
    """The length of the prompt that /v1/messages would run."""
    return runner.compute(partial(count_message_tokens, service.model, body))


@guarded.post("/infill")
async def infill(body: InfillBody, service: Served, runner: Runs) -> Response:
    """The code between a prefix and a suffix, as llama.cpp's server gives it."""
    return runner.run(InfillCall(service.model, body))


@guarded.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingBody, service: Served, runner: Runs) -> Response:
    """Pooled hidden states of unit length. The server needs `--task embed`."""
    return runner.run(EmbeddingCall(service.model, body))


@guarded.post("/tokenize")
async def tokenize(body: TokenizeBody, service: Served, runner: Runs) -> Response:
    """The token ids of a prompt or a conversation."""
    limit = service.config.max_reply_size // (_TOKEN_TEXT_SIZE if body.return_token_strs else 1)
    return runner.compute(partial(tokens.tokenize, service.model, body, limit))


@guarded.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: Served, runner: Runs) -> Response:
    """The text of token ids."""
    if len(body.tokens) > (limit := service.config.max_reply_size // _TOKEN_TEXT_SIZE):
        message = f"There are over {limit:,} tokens; send fewer or raise --max-reply-size."
        raise ApiError(400, message, "tokens")
    return runner.compute(partial(tokens.detokenize, service.model, body))


@guarded.get("/v1/models")
async def list_models(service: Served) -> Json:
    """One entry for each of the model's names, and for each adapter."""
    model = service.model
    cards = [_model_card(service, name) for name in (*model.names, *model.adapters)]
    return {"object": "list", "data": cards, "has_more": False}


@guarded.get("/v1/models/{name:path}")
async def retrieve_model(name: str, service: Served) -> Json:
    service.model.check_name(name)
    return _model_card(service, name)


@guarded.get("/v1/capabilities")
async def describe_capabilities(service: Served) -> Json:
    """The model, the drafters' live state, the limits and the request fields."""
    return capabilities(service)


@public.get("/health", response_class=Response, responses={503: {"model": ErrorReply}})
async def health(service: Served) -> Response:
    """Fails when the engine's loop has died or stalled."""
    service.engine_client.check_health(service.config.stall_timeout)
    return Response()


@public.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    """Prometheus metrics under vLLM's names."""
    return Response(service.metrics.scrape(), media_type="text/plain; version=0.0.4")


@public.get("/version")
async def version() -> Json:
    return {"version": __version__}


def _model_card(service: Service, name: str) -> Json:
    root, parent = service.engine.config.model, None
    if served := service.model.adapters.get(name):
        root = served.wanted.lora_path
        parent = served.wanted.base_model_name or service.model.names[0]
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "forerun",
        "root": root,
        "parent": parent,
        "max_model_len": service.model.input_processor.max_model_len,
        # What Anthropic's clients read.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, timezone.utc).isoformat(),
        "lifecycle": "active",
    }
