"""/infill, in llama.cpp's shape, which llama.vim and llama.vscode speak."""

import re
import time
import uuid
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from forerun.chat.chat_request import Json
from forerun.engine.request import Request
from forerun.errors import ContextLengthError
from forerun.outputs import RequestOutput
from forerun.server.protocols.call import Call
from forerun.server.protocols.infill.template import ContextFile, require_infill
from forerun.server.protocols.openai.dialects import translated
from forerun.server.protocols.openai.request_params import answer_params, cache_salt_of, check_body
from forerun.server.protocols.openai.schemas import AnswerBody, Texts
from forerun.server.protocols.openai.usage import reply_metrics
from forerun.server.protocols.served_model import ServedModel


class ExtraChunk(BaseModel):
    """A piece of another file."""

    text: str
    filename: str = "other"


class InfillBody(AnswerBody):
    """The body of /infill."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input_prefix": "def ", "input_suffix": "\n    pass"}]}
    )
    without_effect: ClassVar = frozenset(["t_max_prompt_ms"])
    only_at: ClassVar = {**AnswerBody.only_at, "guided_grammar": (), "guided_json": ()}

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraChunk], Field(fail_fast=True)] | None = None
    prompt: str | None = Field(None, description="the current line up to the cursor")
    n_indent: int | None = Field(None, ge=0, le=2**16, description="end at a line indented less")
    t_max_predict_ms: float | None = Field(None, description="then end with the current line")
    response_fields: Texts | None = Field(None, description="such as content, timings/prompt_n")

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, given: Any) -> Any:
        return translated(given) if isinstance(given, dict) else given


class InfillCall(Call):
    """One call of /infill."""

    sequences = 1

    def __init__(self, model: ServedModel, body: InfillBody) -> None:
        self.adapter = check_body(model, body)
        self._model = model
        self._body = body
        self._template = require_infill(model.infill, "input_suffix")
        # Editors send 0 to have their context cached. The engine needs one token for that.
        self._only_caches = body.max_tokens == 0
        self._params = answer_params(model, body, {}, max_tokens=1 if self._only_caches else None)
        self._template.end_at_markers(self._params)
        self.id = f"infill-{uuid.uuid4().hex}"
        self.is_stream = bool(body.stream)
        self.has_grammar = self._params.structured_outputs is not None
        self.may_end_early = bool(body.n_indent or body.t_max_predict_ms or self._only_caches)
        self._is_truncated = False
        self._characters_in_time = 0
        self._characters_sent = 0

    def prepare(self) -> list[Request]:
        """The request, without as many of the oldest other files as leave the answer no room."""
        body, processor = self._body, self._model.input_processor
        files = [ContextFile(chunk.filename, chunk.text) for chunk in body.input_extra or ()]
        prefix, salt = body.input_prefix + (body.prompt or ""), cache_salt_of(body)
        room = processor.max_model_len - min(body.max_tokens or 0, processor.max_model_len // 2)
        while True:
            prompt = self._template.prompt(prefix, body.input_suffix, salt, files)
            try:
                request = processor.request(prompt, self._params)
                if not files or len(request.prompt_token_ids) <= room:
                    return [request]
            except ContextLengthError:
                if not files:
                    raise
            files, self._is_truncated = files[(len(files) + 1) // 2 :], True

    def cut(self, output: RequestOutput) -> RequestOutput:
        answer = output.outputs[0]
        ends = [0] if self._only_caches else [*self._line_endings(output)]
        if not ends:
            return output
        text = answer.text[: min(ends)]
        tokens = answer.token_ids[: bisect_left(answer.text_offsets, len(text))]
        answer = replace(
            answer, text=text, token_ids=tokens, finish_reason="length", stop_reason=None
        )
        return replace(output, outputs=[answer], finished=True)

    def _line_endings(self, output: RequestOutput) -> Iterator[int]:
        """The places at which `n_indent` and `t_max_predict_ms` end the text."""
        text, indent = output.outputs[0].text, self._body.n_indent
        if indent and (line := re.search(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])", text)):
            yield line.end()
        limit = self._body.t_max_predict_ms or 0
        if limit <= 0 or _milliseconds_since(output.metrics.first_token_time) <= limit:
            self._characters_in_time = len(text)
        elif (newline := text.find("\n", self._characters_in_time)) >= 0:
            yield newline + 1

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        output = update[0]
        text = output.outputs[0].text
        if new := text[self._characters_sent :]:
            self._characters_sent = len(text)
            yield {"index": 0, "content": new, "stop": False} | _counts(output)
        if output.finished:
            yield self.reply([output]) | {"content": ""}

    def reply(self, outputs: list[RequestOutput]) -> Json:
        [output] = outputs
        answer = output.outputs[0]
        word = answer.stop_reason if isinstance(answer.stop_reason, str) else ""
        reply = {
            "index": 0,
            "content": answer.text,
            "model": self._body.model or self._model.names[0],
            "stop": True,
            "stop_type": "limit" if answer.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "has_new_line": "\n" in answer.text,
            "truncated": self._is_truncated,
            "tokens_cached": len(output.prompt_token_ids) + len(answer.token_ids),
            "timings": _timings(output),
            **_counts(output),
            **reply_metrics(self._model, self._params, outputs),
        }
        if not self._body.response_fields:
            return reply
        flat = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
        return {name: flat[name] for name in self._body.response_fields if name in flat}


def _counts(output: RequestOutput) -> Json:
    generated = len(output.outputs[0].token_ids)
    return {"tokens_predicted": generated, "tokens_evaluated": len(output.prompt_token_ids)}


def _timings(output: RequestOutput) -> Json:
    moments, cached = output.metrics, output.num_cached_tokens
    decoding = _milliseconds_since(moments.first_token_time)
    prefill = _milliseconds_since(moments.first_scheduled_time) - decoding
    timings: Json = {"cache_n": cached}
    for name, count, spent in (
        ("prompt", len(output.prompt_token_ids) - cached, prefill),
        ("predicted", len(output.outputs[0].token_ids), decoding),
    ):
        timings |= {
            f"{name}_n": count,
            f"{name}_ms": spent,
            f"{name}_per_token_ms": spent / count if count else 0.0,
            f"{name}_per_second": 1000 * count / spent if spent > 0 else 0.0,
        }
    return timings


def _milliseconds_since(moment: float | None) -> float:
    return 1000 * (time.time() - moment) if moment else 0.0
