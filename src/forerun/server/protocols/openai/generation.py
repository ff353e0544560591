"""What completions and chat share: encoding the outputs of a call's prompts, streamed or not.

A reply that is not streamed is made of the same pieces as a stream, one for each choice.
"""

import time
import uuid
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from forerun.chat.chat_request import Json
from forerun.outputs import CompletionOutput, Logprob, RequestOutput, drafted_runs
from forerun.sampling.params import SamplingParams
from forerun.server.protocols.call import Call
from forerun.server.protocols.openai.schemas import GenerationBody, StreamOptions
from forerun.server.protocols.openai.token_labels import finite
from forerun.server.protocols.openai.usage import reply_metrics, usage
from forerun.server.protocols.served_model import ServedModel


@dataclass(slots=True)
class ChoiceDelta:
    """The part of one choice that has not been sent yet. It may hold many tokens, or none."""

    index: int  # among all the choices of the reply
    output: RequestOutput
    answer: CompletionOutput
    is_first: bool
    text_start: int
    token_start: int

    @property
    def text(self) -> str:
        return self.answer.text[self.text_start :]

    @property
    def token_ids(self) -> list[int]:
        return self.answer.token_ids[self.token_start :]

    @property
    def logprobs(self) -> list[dict[int, Logprob]]:
        return (self.answer.logprobs or [])[self.token_start :]


class GenerationCall(Call):
    """A call that generates text. A subclass supplies the prompts, and the shape of a choice."""

    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(
        self, model: ServedModel, body: GenerationBody, params: SamplingParams, prompts: int
    ) -> None:
        self.model = model
        self.body = body
        self.params = params
        self.id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self.sequences = prompts * (params.best_of or params.n)
        self.is_stream = bool(body.stream)
        self.has_grammar = params.structured_outputs is not None
        as_ids = body.return_tokens_as_token_ids
        self.labels_as_ids = model.config.return_tokens_as_token_ids if as_ids is None else as_ids
        self._head = {
            "id": self.id,
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }
        self._unfinished = prompts
        self._latest: dict[int, RequestOutput] = {}  # by the request's place
        self._sent: dict[int, CompletionOutput] = {}  # by the choice's index

    @abstractmethod
    def choices(self, piece: ChoiceDelta) -> list[Json]:
        """The piece as a choice; in a stream, as one or more, which become a chunk each."""

    def reasoning_tokens(self) -> int | None:
        """The reasoning tokens so far, in all choices.

        None if the route does not tell reasoning from text.
        """
        return None

    def prompt_fields(self, output: RequestOutput) -> Json:
        """The fields about the prompt that go at the top of the reply, or of its first chunk."""
        return {}

    def common_fields(self, piece: ChoiceDelta) -> Json:
        fields: Json = {
            "index": piece.index,
            "finish_reason": piece.answer.finish_reason,
            "stop_reason": piece.answer.stop_reason,
        }
        if self.body.return_drafters:
            runs = drafted_runs(piece.answer, piece.text_start)
            fields["drafters"] = [{"text": text, "drafter": drafter} for text, drafter in runs]
        return fields | ({"token_ids": piece.token_ids} if self.body.return_token_ids else {})

    def describe_prompt(self, output: RequestOutput) -> Json:
        """vLLM's fields about the prompt, if they were asked for."""
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [
                entry and {token: _described(logprob) for token, logprob in entry.items()}
                for entry in output.prompt_logprobs or ()
            ]
        return fields

    def label(self, token: int, text: str) -> str:
        return self.model.token_labels.label(token, text, self.labels_as_ids)

    def reply(self, outputs: list[RequestOutput]) -> Json:
        choices = list(self._new_choices(dict(enumerate(outputs))))
        totals = {"usage": self._usage(outputs), **self._metrics(outputs)}
        return self._head | {"choices": choices} | self.prompt_fields(outputs[0]) | totals

    def chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        self._latest |= update
        self._unfinished -= sum(output.finished for output in update.values())
        held = None  # the last chunk is the one that carries the metrics
        for chunk in self._chunks(update):
            if held:
                yield held
            held = chunk
        if held:
            has_metrics = not self._unfinished or self.body.return_drafters
            yield held | (self._metrics(self._latest.values()) if has_metrics else {})

    def _chunks(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        options, outputs = self.body.stream_options or StreamOptions(), self._latest.values()
        if self.model.config.enable_force_include_usage:
            options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        opening = {} if self._sent else self.prompt_fields(next(iter(update.values())))
        so_far: Json = {}
        for choice in self._new_choices(update):
            if options.include_usage and not so_far:
                so_far = {"usage": self._usage(outputs) if options.continuous_usage_stats else None}
            yield self._head | {"choices": [choice]} | opening | so_far
            opening = {}
        if options.include_usage and not self._unfinished:
            yield self._head | {"choices": [], "usage": self._usage(outputs)}

    def _usage(self, outputs: Collection[RequestOutput]) -> Json:
        return usage(outputs, self.params, self.reasoning_tokens())

    def _new_choices(self, update: dict[int, RequestOutput]) -> Iterator[Json]:
        return (choice for piece in self._pieces(update) for choice in self.choices(piece))

    def _pieces(self, update: dict[int, RequestOutput]) -> Iterator[ChoiceDelta]:
        for place, output in update.items():
            for answer in output.outputs:
                index = place * self.params.n + answer.index
                before = self._sent.get(index)
                text, tokens = (len(before.text), len(before.token_ids)) if before else (0, 0)
                ends_now = answer.finished() and not (before and before.finished())
                if ends_now or len(answer.token_ids) > tokens:
                    self._sent[index] = answer
                    yield ChoiceDelta(index, output, answer, before is None, text, tokens)

    def _metrics(self, outputs: Collection[RequestOutput]) -> Json:
        return reply_metrics(self.model, self.params, outputs)


def _described(logprob: Logprob) -> Json:
    return vars(logprob) | {"logprob": finite(logprob)}
