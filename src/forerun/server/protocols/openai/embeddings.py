"""/v1/embeddings: pooled hidden states, as floats or in base64."""

import base64
import time
import uuid

import numpy as np

from forerun.chat.chat_request import Json
from forerun.engine.request import Request
from forerun.outputs import RequestOutput
from forerun.server.protocols.call import Call
from forerun.server.protocols.openai.request_params import cache_salt_of, check_body, prompts_of
from forerun.server.protocols.openai.schemas import EmbeddingBody
from forerun.server.protocols.served_model import ServedModel


class EmbeddingCall(Call):
    """One call of /v1/embeddings, with one or more inputs."""

    def __init__(self, model: ServedModel, body: EmbeddingBody) -> None:
        self.adapter = check_body(model, body)
        self._model = model
        self._body = body
        self._prompts = prompts_of(
            body.input, "input", model.config.max_prompts, cache_salt_of(body)
        )
        self._requests: list[Request] = []
        self.id = f"embd-{uuid.uuid4().hex}"
        self.sequences = len(self._prompts)

    def prepare(self) -> list[Request]:
        body = self._body
        self._requests = self._model.input_processor.embedding_requests(
            self._prompts,
            body.truncate_prompt_tokens,
            body.add_special_tokens is not False,
            body.dimensions,
            self._model.config.max_reply_size,
        )
        return self._requests

    def reply(self, outputs: list[RequestOutput]) -> Json:
        tokens = sum(len(output.prompt_token_ids) for output in outputs)
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self._body.model or self._model.names[0],
            "data": [
                {"object": "embedding", "index": index, "embedding": self._encoded(request)}
                for index, request in enumerate(self._requests)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _encoded(self, request: Request) -> list[float] | str:
        vector = request.embedding_output().outputs.embedding
        if self._body.encoding_format == "base64":
            return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        return vector
