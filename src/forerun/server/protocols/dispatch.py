"""Decodes a JSON body by its route, for callers that have no HTTP server."""

from collections.abc import Callable
from typing import Any

from forerun.errors import RequestError
from forerun.server.protocols.anthropic.messages import MessagesCall
from forerun.server.protocols.anthropic.schemas import MessagesBody
from forerun.server.protocols.call import Call
from forerun.server.protocols.openai.chat import ChatCall
from forerun.server.protocols.openai.completions import CompletionCall
from forerun.server.protocols.openai.embeddings import EmbeddingCall
from forerun.server.protocols.openai.schemas import (
    Body,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    parse_body,
)
from forerun.server.protocols.responses.responses import ResponsesCall
from forerun.server.protocols.responses.schemas import ResponsesBody
from forerun.server.protocols.served_model import ServedModel

ROUTES: dict[str, tuple[type[Body], Callable[[ServedModel, Any], Call]]] = {
    "/v1/completions": (CompletionBody, CompletionCall),
    "/v1/chat/completions": (ChatBody, ChatCall),
    "/v1/embeddings": (EmbeddingBody, EmbeddingCall),
    "/v1/responses": (ResponsesBody, ResponsesCall),
    "/v1/messages": (MessagesBody, MessagesCall),
}


def decode(model: ServedModel, url: str, body: Any) -> Call:
    if url not in ROUTES:
        raise RequestError(f"The url {url!r:.80} is none of {', '.join(ROUTES)}.", "url")
    kind, call = ROUTES[url]
    return call(model, parse_body(kind, body))
