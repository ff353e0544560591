"""/v1/embeddings"""

import asyncio
import base64
import time
import uuid

import numpy as np

from forerun.engine.request import Request
from forerun.server.http.responses import Client, Json
from forerun.server.protocols.openai.fields import prompts_of
from forerun.server.protocols.openai.schemas import EmbeddingBody
from forerun.server.service import Service


class Embeddings:
    def __init__(self, service: Service, body: EmbeddingBody) -> None:
        self._service = service
        self._body = body
        self._prompts = prompts_of(body.input, "input", service.config.max_prompts)
        self._id = f"embd-{uuid.uuid4().hex}"

    async def answer(self, client: Client) -> None:
        with self._service.seats(len(self._prompts)):
            requests = await asyncio.to_thread(self._requests)
            self._service.announce(requests, self._id)
            await self._service.loop.complete(requests)
            await client.send_json(lambda: self._reply(requests))

    def _requests(self) -> list[Request]:
        keep, adds_special = self._body.truncate_prompt_tokens, self._body.add_special_tokens
        input_processor = self._service.input_processor
        return input_processor.embedding_requests(self._prompts, keep, adds_special is not False)

    def _reply(self, requests: list[Request]) -> Json:
        tokens = sum(len(request.prompt_token_ids) for request in requests)
        return {
            "id": self._id,
            "object": "list",
            "created": int(time.time()),
            "model": self._body.model or self._service.names[0],
            "data": [
                {"object": "embedding", "index": index, "embedding": self._encoded(request)}
                for index, request in enumerate(requests)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _encoded(self, request: Request) -> list[float] | str:
        vector = request.embedding_output().outputs.embedding
        if self._body.encoding_format == "base64":
            return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        return vector
