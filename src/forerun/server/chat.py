"""/v1/chat/completions"""

from forerun.engine.request import Request
from forerun.outputs import Logprob, RequestOutput
from forerun.server.conversation import render, text_of
from forerun.server.errors import ApiError
from forerun.server.exchange import Json
from forerun.server.fields import sampling_params
from forerun.server.generation import Generation, Piece, finite
from forerun.server.schemas import ChatBody
from forerun.server.service import Service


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
            service.intake.model_defaults() | {"max_tokens": None},
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        super().__init__(service, body, params, prompts=1)
        last = body.messages[-1]
        continues = body.continue_final_message or body.add_generation_prompt is False
        self._role = last.role if continues else service.config.response_role
        self._echo = text_of(last) if body.echo and last.role == self._role else ""

    def requests(self) -> list[Request]:
        intake = self.service.intake
        text = render(intake.tokenizer.chat_template, self.body.messages, self.body)
        return [intake.request(text, self.params, bool(self.body.add_special_tokens))]

    def prompt_fields(self, output: RequestOutput) -> Json:
        return self.describe_prompt(output)

    def choices(self, piece: Piece) -> list[Json]:
        choice = self.common_fields(piece) | {"logprobs": self._logprobs(piece)}
        if not self.body.stream:
            return [choice | {"message": {"role": self._role, "content": self._echo + piece.text}}]
        choice["delta"] = {"content": piece.text}
        if not piece.is_first:
            return [choice]
        opening = {"role": self._role, "content": self._echo}
        return [
            {"index": piece.index, "delta": opening, "logprobs": None, "finish_reason": None},
            choice,
        ]

    def _logprobs(self, piece: Piece) -> Json | None:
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
            "bytes": list(self.service.spelling.bytes_of(token, logprob.decoded_token)),
        }
