"""What Responses and Messages share: one conversation in, and one answer out as a row of blocks."""

import base64
import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import pydantic_core

from forerun.chat.chat_model import EventStream
from forerun.chat.chat_request import ChatRequest, Json
from forerun.chat.events import (
    ArgumentsDelta,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    TextDelta,
)
from forerun.engine.request import Request
from forerun.outputs import CompletionOutput, RequestOutput
from forerun.sampling.params import SamplingParams
from forerun.server.protocols.call import Call
from forerun.server.protocols.openai.usage import reply_metrics
from forerun.server.protocols.served_model import ServedModel

# The version of the form in which reasoning travels through a client.
_PACKED = "forerun.1."


@dataclass
class AnswerBlock:
    """A run of an answer's reasoning or text, or one tool call, whose text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    is_cut_off: bool = False

    def arguments(self) -> Json | None:
        """A call's arguments, or None if they are not a whole JSON object."""
        with suppress(ValueError):
            if isinstance(value := pydantic_core.from_json(self.text), dict):
                json.dumps(value, allow_nan=False)  # 1e999 is read as a number that JSON lacks
                return value
        return None


class AnswerCall(Call):
    """A call that answers one conversation once. A subclass writes the blocks as its events.

    A reply that is not streamed is what the same events leave behind.
    """

    sequences = 1
    output: RequestOutput  # the latest
    _events: EventStream

    def __init__(self, model: ServedModel, params: SamplingParams, is_stream: bool | None) -> None:
        self.model = model
        self.params = params
        self.is_stream = bool(is_stream)
        self.block: AnswerBlock | None = None  # the one that is being written
        self.prompt_tokens = 0

    @abstractmethod
    def begin(self, block: AnswerBlock) -> Iterator[Json]:
        """The events that open a block, which is still empty."""

    @abstractmethod
    def extend(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        """The events for text that has just been added to the block."""

    @abstractmethod
    def end(self, block: AnswerBlock) -> Iterator[Json]:
        """The events that close a block."""

    @abstractmethod
    def finish(self, finish: Finish) -> Iterator[Json]:
        """The events after the last block."""

    @abstractmethod
    def document(self) -> Json:
        """The reply as it stands after the events so far."""

    def prepare_chat(self, request: ChatRequest) -> list[Request]:
        prepared = self.model.chat.prepare(request, self.params, self.model.config.max_reply_size)
        self._events = prepared.events()
        self.prompt_tokens = len(prepared.request.prompt_token_ids)
        return [prepared.request]

    @property
    def reasoning_tokens(self) -> int:
        return self._events.reasoning_tokens

    def metrics(self) -> Json:
        return reply_metrics(self.model, self.params, [self.output])

    def reply(self, outputs: list[RequestOutput]) -> Json:
        for _ in self.chunks({0: outputs[0]}):
            pass
        return self.document()

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        self.output = update[0]
        for event in self.read(self.output.outputs[0]):
            match event:
                case ReasoningDelta(text):
                    yield from self._add("reasoning", text)
                case TextDelta(text):
                    yield from self._add("text", text)
                case CallStart():
                    yield from self._open("call", event.id, event.name)
                case ArgumentsDelta(_, text):
                    yield from self._add("call", text)
                case Finish(reason):
                    if block := self.block:
                        is_call = block.kind == "call"
                        block.is_cut_off = (
                            block.arguments() is None if is_call else reason == "length"
                        )
                        self.block = None
                        yield from self.end(block)
                    yield from self.finish(event)

    def read(self, answer: CompletionOutput) -> Iterator[Event]:
        """The conversation layer's events since the last snapshot."""
        return iter(self._events.read(answer))

    def _add(self, kind: Any, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self.block or self.block.kind != kind:
            yield from self._open(kind)
        assert self.block
        self.block.text += text
        yield from self.extend(self.block, text)

    def _open(self, kind: Any, call_id: str = "", name: str = "") -> Iterator[Json]:
        if before := self.block:
            yield from self.end(before)
        self.block = AnswerBlock(kind, before.index + 1 if before else 0, call_id, name)
        yield from self.begin(self.block)


def count_tokens(model: ServedModel, request: ChatRequest, limit: int) -> int:
    """The length of a conversation's prompt. One of over `limit` tokens raises TooManyTokens."""
    prompt = model.chat.prompt(request, limit)
    adds_special = request.add_special_tokens
    return len(model.tokenizer.encode(prompt.text, adds_special, prompt.literal, limit=limit))


def packed_reasoning(text: str) -> str:
    """Reasoning for a field that clients send back unread. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpacked_reasoning(given: Any) -> str:
    """The text that `packed_reasoning` was given. Another provider's value holds none for us."""
    if isinstance(given, str) and given.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(given.removeprefix(_PACKED)).decode()
    return ""
