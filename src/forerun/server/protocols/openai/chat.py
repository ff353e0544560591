"""/v1/chat/completions"""

import uuid

from forerun.engine.request import Request
from forerun.outputs import Logprob, RequestOutput
from forerun.sampling.structured import END_THINK, THINK
from forerun.server.conversation import text_of
from forerun.server.http.errors import ApiError
from forerun.server.http.responses import Json
from forerun.server.protocols.openai.fields import sampling_params
from forerun.server.protocols.openai.generation import ChoiceDelta, Generation, finite
from forerun.server.protocols.openai.schemas import ChatBody
from forerun.server.service import Service
from forerun.server.tools.formats import TAGS
from forerun.server.tools.output_parser import CallPart, Delta, OutputParser
from forerun.server.tools.tool_choice import tool_choice

# Mistral's templates refuse any other length.
_CALL_ID_LENGTH = 9


class Chat(Generation):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        limit = body.max_completion_tokens
        params = sampling_params(
            body,
            service.config,
            service.input_processor.model_defaults() | {"max_tokens": None},
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        super().__init__(service, body, params, prompts=1)
        last = body.messages[-1]
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last.role if continues else service.config.response_role
        self._echo = text_of(last) if body.echo and last.role == self._role else ""
        self._continued = text_of(last) if body.continue_final_message else ""
        self._tools = tool_choice(
            body, service.conversations.tool_format, params.structured_outputs
        )
        self._reasoning: str | None = None
        self._readers: dict[int, OutputParser] = {}  # by the choice's index

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self._tools and self._tools.needs_grammar)

    def requests(self) -> list[Request]:
        input_processor, conversations = self.service.input_processor, self.service.conversations
        text = conversations.render(self.body.messages, self.body)
        self._reasoning = conversations.reasoning_after(text, self._continued)
        form = self.params.structured_outputs
        if self._tools and self._tools.needs_grammar:
            form = self._tools.grammar(input_processor.grammars)
        if form:
            self._reasoning = form.reasoning = form.reasoning or self._reasoning
            self.params.structured_outputs = form

        tags = [*(TAGS if self._tools else ()), *((THINK, END_THINK) if self._reasoning else ())]
        vocabulary = input_processor.tokenizer.vocabulary
        shown = {vocabulary[tag] for tag in tags if tag in vocabulary}
        return input_processor.requests(
            [text], self.params, bool(self.body.add_special_tokens), shown
        )

    def prompt_fields(self, output: RequestOutput) -> Json:
        return self.describe_prompt(output)

    def choices(self, piece: ChoiceDelta) -> list[Json]:
        if piece.is_first:
            self._readers[piece.index] = OutputParser(self._reasoning, self._tools)
        reader = self._readers[piece.index]
        delta = reader.feed(piece.text, piece.answer.finished())
        choice = self.common_fields(piece) | {"logprobs": self._logprobs(piece)}
        if choice["finish_reason"] == "stop" and reader.calls and not reader.is_within_call:
            choice["finish_reason"] = "tool_calls"

        texts = self._texts(delta)
        calls = list(map(self._call, delta.calls))
        if not self.body.stream:
            content = self._echo + delta.content or (None if calls else "")
            message = texts | {"role": self._role, "content": content}
            return [choice | {"message": message | ({"tool_calls": calls} if calls else {})}]

        # Clients count on a chunk for each call, and on the finish reason coming after the last.
        deltas: list[Json] = [{"role": self._role, "content": self._echo}] if piece.is_first else []
        if texts or not calls:
            deltas.append(texts or {"content": ""})
        deltas += [{"tool_calls": [call]} for call in calls]
        if calls and choice["finish_reason"]:
            deltas.append({})
        leading = {"index": piece.index, "logprobs": None, "finish_reason": None}
        return [
            *(leading | {"delta": each} for each in deltas[:-1]),
            choice | {"delta": deltas[-1]},
        ]

    def _texts(self, delta: Delta) -> Json:
        reasoning = "" if self.body.include_reasoning is False else delta.reasoning
        # Clients read one name for it or the other.
        texts = {"content": delta.content, "reasoning": reasoning, "reasoning_content": reasoning}
        return {name: text for name, text in texts.items() if text}

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self.body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        call_id = uuid.uuid4().hex[:_CALL_ID_LENGTH]
        return call | {"id": call_id, "type": "function", "function": function}

    def _logprobs(self, piece: ChoiceDelta) -> Json | None:
        if self.params.logprobs is None:
            return None
        content = []
        for token, entry in zip(piece.token_ids, piece.logprobs, strict=True):
            ranked = sorted(entry.items(), key=lambda item: -item[1].logprob)
            top = [self._token(*item) for item in ranked[: self.params.logprobs]]
            content.append(self._token(token, entry[token]) | {"top_logprobs": top})
        return {"content": content}

    def _token(self, token: int, logprob: Logprob) -> Json:
        return {
            "token": self.label(token, logprob.decoded_token),
            "logprob": finite(logprob),
            "bytes": list(self.service.token_labels.bytes_of(token, logprob.decoded_token)),
        }
