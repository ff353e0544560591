"""/v1/responses and its token count: the call, and the events of a response's life."""

import itertools
import json
import time
import uuid
from collections.abc import Iterable, Iterator

from forerun.chat.chat_request import Json
from forerun.chat.events import Event, Finish
from forerun.engine.request import Request
from forerun.errors import ContextLengthError, RequestError
from forerun.outputs import CompletionOutput, RequestOutput
from forerun.server.http.api_error import ApiError
from forerun.server.http.wire_formats import ResponsesFormat
from forerun.server.protocols.answer_call import AnswerBlock, AnswerCall, count_tokens
from forerun.server.protocols.openai.request_params import answer_params, check_body
from forerun.server.protocols.responses.decoder import ResponsesDecoder, without_oldest_turns
from forerun.server.protocols.responses.output_items import (
    CALL_ITEMS,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from forerun.server.protocols.responses.schemas import ResponsesBody, TextOptions
from forerun.server.protocols.responses.store import StoredResponses
from forerun.server.protocols.responses.text_logprobs import TextLogprobs
from forerun.server.protocols.served_model import ServedModel

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def count_input_tokens(model: ServedModel, body: ResponsesBody, stored: StoredResponses) -> Json:
    check_body(model, body)
    request = ResponsesDecoder(body, stored, model.config.max_body_bytes).chat_request()
    count = count_tokens(model, request, model.config.max_reply_size)
    return {"object": "response.input_tokens", "input_tokens": count}


class ResponsesCall(AnswerCall):
    """One call of /v1/responses. Without `stored`, it neither reads nor keeps responses."""

    ends_slowly = True  # the last events repeat the whole answer, and wait for the store

    def __init__(
        self, model: ServedModel, body: ResponsesBody, stored: StoredResponses | None = None
    ) -> None:
        self.adapter = check_body(model, body)
        self._included = body.include or []
        has_logprobs = body.top_logprobs or "message.output_text.logprobs" in self._included
        params = answer_params(
            model,
            body,
            _form_of(body.text),
            max_tokens=body.max_output_tokens,
            logprobs=(body.top_logprobs or 0) if has_logprobs else None,
        )
        super().__init__(model, params, body.stream)
        self.id = f"resp_{uuid.uuid4().hex}"
        self._body = body
        self._stored = stored
        self._decoder = ResponsesDecoder(body, stored, model.config.max_body_bytes)
        self.has_grammar = model.chat.needs_grammar(self._decoder.options(), params)
        self._numbers = itertools.count()
        self._items: list[OutputItem] = []
        self._logprobs = TextLogprobs(model.token_labels, body.top_logprobs or 0)
        keeps = stored and body.store is not False and model.config.max_stored_response_bytes
        self._response: Json = self._settings() | {"status": "in_progress", "store": bool(keeps)}

    def prepare(self) -> list[Request]:
        try:  # what is sent back must be JSON, and 1e999 was read as infinity
            json.dumps([self._response, self._body.input], allow_nan=False)
        except ValueError:
            raise RequestError("The body holds a number that is too large; remove it.") from None
        request = self._decoder.chat_request()
        while True:
            try:
                return self.prepare_chat(request)
            except ContextLengthError:
                shorter = without_oldest_turns(request)
                if self._body.truncation != "auto" or not shorter:
                    raise
                request = shorter

    def refuses_in_stream(self, error: Exception) -> bool:
        # Codex CLI compacts its history only on a failed response with this error's code.
        return self.is_stream and isinstance(error, ContextLengthError)

    def opening(self) -> list[Json]:
        return list(self._numbered([self._state("created"), self._state("in_progress")]))

    def heartbeat(self) -> list[Json]:
        # Codex CLI's idle timer does not count comment lines.
        return list(self._numbered([self._state("in_progress")]))

    def failure(self, error: ApiError) -> list[Json]:
        code = _FAILURE_CODES.get(error.status, "server_error")
        detail = {
            "code": error.code if isinstance(error.code, str) else code,
            "message": str(error),
        }
        self._response |= {"status": "failed", "error": detail, "store": False}
        return list(
            self._numbered([ResponsesFormat().error_event(error, 0), self._state("failed")])
        )

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        return self._numbered(super().chunks(update))

    def read(self, answer: CompletionOutput) -> Iterator[Event]:
        if answer.logprobs is None:
            return super().read(answer)
        return self._logprobs.read(answer, super().read)

    def begin(self, block: AnswerBlock) -> Iterator[Json]:
        item: OutputItem
        if block.kind == "call":
            origin = self._decoder.toolset.origin(block.name)
            item = CALL_ITEMS[origin.kind](block, self.id, origin)
        elif block.kind == "reasoning":
            item = ReasoningItem(block, self.id)
            item.is_packed = "reasoning.encrypted_content" in self._included
        else:
            item = MessageItem(block, self.id)
        self._items.append(item)
        return item.begin()

    def extend(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        if isinstance(item := self._items[-1], MessageItem):
            item.logprobs += self._logprobs.latest
        return item.extend(text)

    def end(self, block: AnswerBlock) -> Iterator[Json]:
        return self._items[-1].end()

    def finish(self, finish: Finish) -> Iterator[Json]:
        self._response |= {"usage": self._usage()} | self.metrics()
        if finish.reason == "length":
            details = {"reason": "max_output_tokens"}
            self._response |= {"status": "incomplete", "incomplete_details": details}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        if self._stored and self._response["store"]:  # before the client can ask for it
            self._response["store"] = self._stored.save(self.document(), self._decoder.items)
        yield self._state(self._response["status"])

    def document(self) -> Json:
        return self._response | {"output": [item.shown() for item in self._items]}

    def _state(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self.document()}

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        return (event | {"sequence_number": next(self._numbers)} for event in events)

    def _usage(self) -> Json:
        generated, cached = len(self.output.outputs[0].token_ids), self.output.num_cached_tokens
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + generated,
        }

    def _settings(self) -> Json:
        """The fields of a response that are known from the start."""
        body = self._body
        text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
        return {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or self.model.names[0],
            "background": False,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "top_logprobs": body.top_logprobs or 0,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "text": {"format": {"type": "text"}} | text,
            "truncation": body.truncation or "disabled",
            "metadata": body.metadata or {},
            **dict.fromkeys(["error", "incomplete_details", "completed_at", "usage"]),
        }


def _form_of(text: TextOptions | None) -> Json:
    """The structured-output options that `text.format` stands for."""
    format = text.format if text else None
    if not format or format.type == "text":
        return {}
    if format.type == "json_object":
        return {"json_object": True}
    if format.schema_ is None:
        raise RequestError("text.format needs a schema.", "text")
    return {"json": format.schema_}
