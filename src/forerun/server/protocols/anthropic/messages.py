"""/v1/messages and its token count: the call, and the encoder of its content blocks."""

import hashlib
import uuid
from collections.abc import Iterator
from dataclasses import replace

from forerun.chat.chat_request import ChatRequest, Json
from forerun.chat.events import Finish
from forerun.checkpoints.tokenizer import TooManyTokens
from forerun.engine.request import Request
from forerun.errors import ContextLengthError
from forerun.outputs import RequestOutput
from forerun.server.protocols.answer_call import (
    AnswerBlock,
    AnswerCall,
    count_tokens,
    packed_reasoning,
)
from forerun.server.protocols.anthropic.decoder import chat_request
from forerun.server.protocols.anthropic.schemas import CountTokensBody, MessagesBody
from forerun.server.protocols.openai.request_params import answer_params, check_body
from forerun.server.protocols.openai.unknown_fields import log_once
from forerun.server.protocols.served_model import ServedModel

# A refused prompt is counted up to so many contexts. Clients cut their history by the excess.
_COUNTED_CONTEXTS = 4
# For each kind of block: its delta's type, and the key of the delta's text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_message_tokens(model: ServedModel, body: CountTokensBody) -> Json:
    request = _decoded(model, body)
    return {"input_tokens": count_tokens(model, request, model.config.max_reply_size)}


def _decoded(model: ServedModel, body: CountTokensBody) -> ChatRequest:
    # Claude Code asks for Anthropic's models by name for side tasks, whatever its main model is.
    if body.model and body.model.startswith("claude-") and not model.serves(body.model):
        log_once(f"Requests for {body.model!r:.80} are answered by {model.names[0]!r}.")
        body.model = None
    check_body(model, body)
    return chat_request(body)


class MessagesCall(AnswerCall):
    """One call of /v1/messages."""

    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        self._name = body.model or model.names[0]
        self._request = _decoded(model, body)
        self.adapter = model.adapters.get(body.model or "")
        form = (body.output_config and body.output_config.format) or body.output_format
        params = answer_params(
            model,
            body,
            {"json": form.schema_} if form else {},
            max_tokens=max(1, body.max_tokens),
            stop=body.stop_sequences,
            thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        )
        super().__init__(model, params, body.stream)
        self.id = f"msg_{uuid.uuid4().hex}"
        self.has_grammar = model.chat.needs_grammar(self._request, params)
        self._max_tokens = body.max_tokens
        self._hides_reasoning = bool(body.thinking and body.thinking.display == "omitted")
        self._content: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def prepare(self) -> list[Request]:
        try:
            return self.prepare_chat(self._request)
        except ContextLengthError:
            raise self._too_long() from None

    def _too_long(self) -> ContextLengthError:
        """The error in Anthropic's words, on which Claude Code compacts its history."""
        context = self.model.input_processor.max_model_len
        try:
            count = count_tokens(self.model, self._request, _COUNTED_CONTEXTS * context)
        except TooManyTokens as error:
            count = error.count
        return ContextLengthError(
            f"prompt is too long: {count} tokens > {context - 1} maximum; shorten it or raise "
            "--max-model-len."
        )

    def opening(self) -> list[Json]:
        # How much of the prompt is cached is not known yet. The last event corrects the usage.
        usage = _usage(self.prompt_tokens, cached=0, generated=0)
        return [{"type": "message_start", "message": self._message([], usage)}]

    def heartbeat(self) -> list[Json]:
        return [{"type": "ping"}]

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        if self._max_tokens == 0:  # the engine needs one token to compute a prompt
            output = update[0]
            empty = replace(
                output.outputs[0], text="", token_ids=[], text_offsets=[], finish_reason="length"
            )
            update = {0: replace(output, outputs=[empty])}
        return super().chunks(update)

    def begin(self, block: AnswerBlock) -> Iterator[Json]:
        start = self._shown(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": start}

    def extend(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        if block.kind != "reasoning" or not self._hides_reasoning:
            kind, key = _DELTAS[block.kind]
            yield _delta(block, {"type": kind, key: text})

    def end(self, block: AnswerBlock) -> Iterator[Json]:
        self._content.append(shown := self._shown(block))
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": shown["signature"]})
        yield {"type": "content_block_stop", "index": block.index}

    def finish(self, finish: Finish) -> Iterator[Json]:
        generated = len(self.output.outputs[0].token_ids)
        if finish.reason == "tool_calls":
            self._ending["stop_reason"] = "tool_use"
        elif finish.reason == "length":
            is_full = self.prompt_tokens + generated >= self.model.input_processor.max_model_len
            is_early = is_full and generated < self._max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
            self._ending["stop_reason"] = reason
        elif isinstance(finish.stop, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        else:
            self._ending["stop_reason"] = "end_turn"
        yield {"type": "message_delta", "delta": self._ending} | self._totals()
        yield {"type": "message_stop"}

    def document(self) -> Json:
        return self._message(self._content, {}) | self._totals()

    def _totals(self) -> Json:
        generated = len(self.output.outputs[0].token_ids)
        usage = _usage(self.prompt_tokens, self.output.num_cached_tokens, generated)
        usage["output_tokens_details"] = {"thinking_tokens": self.reasoning_tokens}
        return {"usage": usage} | self.metrics()

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._name}
        return head | {"content": content, **self._ending, "usage": usage}

    def _shown(self, block: AnswerBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":  # one that is cut off gets no arguments, lest half an edit be run
            arguments = block.arguments() or {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if self._hides_reasoning:
            return {"type": "thinking", "thinking": "", "signature": packed_reasoning(block.text)}
        # Clients drop a block without a signature. None is checked when it comes back.
        signature = hashlib.sha256(block.text.encode()).hexdigest()
        return {"type": "thinking", "thinking": block.text, "signature": signature}


def _delta(block: AnswerBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Anthropic's counts, in which the three kinds of input add up to the prompt."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": generated,
    }
