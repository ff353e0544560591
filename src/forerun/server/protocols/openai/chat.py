"""/v1/chat/completions: a decoder into the conversation layer, and an encoder of its events."""

from dataclasses import replace

from forerun.chat.chat_model import EventStream, PreparedChat
from forerun.chat.chat_request import ChatRequest, Json
from forerun.chat.events import (
    ArgumentsDelta,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    TextDelta,
    ToolCall,
    fold,
)
from forerun.chat.messages import read_messages, read_tool_choice, read_tools
from forerun.engine.request import Request
from forerun.errors import RequestError
from forerun.outputs import RequestOutput
from forerun.server.protocols.openai.generation import ChoiceDelta, GenerationCall
from forerun.server.protocols.openai.request_params import (
    cache_salt_of,
    check_body,
    sampling_params,
)
from forerun.server.protocols.openai.schemas import ChatBody, ConversationFields
from forerun.server.protocols.served_model import ServedModel


def chat_request(messages: list[Json], body: ConversationFields) -> ChatRequest:
    effort, thinking = body.reasoning_effort, body.enable_thinking
    verbosity = {"verbosity": body.verbosity} if body.verbosity else {}
    parallel: Json = {"parallel_tool_calls": body.parallel_tool_calls is not False}
    return ChatRequest(
        read_messages(messages),
        read_tools(body.tools),
        thinking=effort != "none" if effort and thinking is None else thinking,
        reasoning_effort=effort,
        documents=body.documents,
        variables=verbosity | (body.chat_template_kwargs or {}),
        continue_final_message=bool(body.continue_final_message),
        add_generation_prompt=body.add_generation_prompt,
        add_special_tokens=bool(body.add_special_tokens),
        **parallel | read_tool_choice(body.tool_choice),
    )


class ChatCall(GenerationCall):
    """One call of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _prepared: PreparedChat

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        self.adapter = check_body(model, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs set to true.", "top_logprobs")
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        defaults = {"max_tokens": None, **model.defaults}
        params = sampling_params(body, model.config, defaults, logprobs=logprobs)
        super().__init__(model, body, params, prompts=1)
        self._request = replace(chat_request(body.messages, body), cache_salt=cache_salt_of(body))
        self.has_grammar = model.chat.needs_grammar(self._request, params)
        last = self._request.messages[-1]
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last.role if continues else model.config.response_role
        self._echo = last.text if body.echo and last.role == self._role else ""
        self.repeats_prompt = bool(self._echo)
        self._streams: dict[int, EventStream] = {}  # by the choice's index

    def prepare(self) -> list[Request]:
        self._prepared = self.model.chat.prepare(
            self._request, self.params, self.model.config.max_reply_size
        )
        return [self._prepared.request]

    def prompt_fields(self, output: RequestOutput) -> Json:
        text = {"prompt_text": output.prompt} if self.body.return_prompt_text else {}
        return self.describe_prompt(output) | text

    def reasoning_tokens(self) -> int:
        return sum(stream.reasoning_tokens for stream in self._streams.values())

    def choices(self, piece: ChoiceDelta) -> list[Json]:
        if piece.is_first:
            self._streams[piece.index] = self._prepared.events()
        events = self._streams[piece.index].read(piece.answer)
        if self.body.include_reasoning is False:
            events = [event for event in events if not isinstance(event, ReasoningDelta)]
        choice = self.common_fields(piece) | {"logprobs": self._logprobs(piece)}
        if events and isinstance(events[-1], Finish):
            choice["finish_reason"] = events[-1].reason
        if not self.is_stream:
            return [choice | {"message": self._message(events)}]

        opening = [{"role": self._role, "content": self._echo}] if piece.is_first else []
        *earlier, last = opening + (_deltas(events) or [{"content": ""}])
        leading = {"index": piece.index, "logprobs": None, "finish_reason": None}
        return [*(leading | {"delta": delta} for delta in earlier), choice | {"delta": last}]

    def _message(self, events: list[Event]) -> Json:
        answer = fold(events)
        content = self._echo + answer.text or (None if answer.calls else "")
        message: Json = {"role": self._role, "content": content}
        if answer.reasoning:
            message |= _reasoning(answer.reasoning)
        return message | ({"tool_calls": list(map(_call, answer.calls))} if answer.calls else {})

    def _logprobs(self, piece: ChoiceDelta) -> Json | None:
        if self.params.logprobs is None:
            return None
        labels, top = self.model.token_labels, self.params.logprobs
        pairs = zip(piece.token_ids, piece.logprobs, strict=True)
        return {"content": [labels.entry(*pair, top, self.labels_as_ids) for pair in pairs]}


def _deltas(events: list[Event]) -> list[Json]:
    """The events as the `delta`s of stream chunks.

    Clients count on a chunk for each call, and on the finish reason coming after the last.
    """
    deltas: list[Json] = []
    for event in events:
        calls = deltas[-1].get("tool_calls") if deltas else None
        match event:
            case ReasoningDelta(text):
                deltas.append(_reasoning(text))
            case TextDelta(text):
                deltas.append({"content": text})
            case CallStart(index, id, name):
                deltas.append({"tool_calls": [{"index": index} | _call(ToolCall(id, name))]})
            case ArgumentsDelta(_, text) if calls:
                calls[0]["function"]["arguments"] += text
            case ArgumentsDelta(index, text):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
            case Finish() if calls:
                deltas.append({})
    return deltas


def _reasoning(text: str) -> Json:
    """The reasoning under both of the names that clients read."""
    return {"reasoning": text, "reasoning_content": text}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
