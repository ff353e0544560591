"""What completions and chat share: running a request's prompts, streamed or not.

A reply that is not streamed is made of the same pieces as a stream, one for each choice.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from forerun.engine.request import Request
from forerun.outputs import CompletionOutput, Logprob, RequestOutput, drafted_runs
from forerun.sampling.params import SamplingParams
from forerun.server.http.responses import Client, Json
from forerun.server.protocols.openai.schemas import GenerationBody, StreamOptions
from forerun.server.protocols.openai.usage import speculation_figures, usage
from forerun.server.service import Service

# JSON has no infinity.
_LEAST_LOGPROB = -9999.0


def finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)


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


class Generation:
    """One call of a route. A subclass supplies the prompts, and the shape of a choice."""

    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(
        self, service: Service, body: GenerationBody, params: SamplingParams, prompts: int
    ) -> None:
        self.service = service
        self.body = body
        self.params = params
        self._sequences = prompts * (params.best_of or params.n)
        self._head = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": body.model or service.names[0],
        }
        self._sent: dict[int, CompletionOutput] = {}  # by the choice's index

    @property
    def has_grammar(self) -> bool:
        return self.params.structured_outputs is not None

    def requests(self) -> list[Request]:
        """Runs off the event loop."""
        raise NotImplementedError

    def choices(self, piece: ChoiceDelta) -> list[Json]:
        """The piece as a choice; in a stream, as one or more, which become a chunk each."""
        raise NotImplementedError

    def prompt_fields(self, output: RequestOutput) -> Json:
        """For the top of the reply, or of its first chunk."""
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
        return self.service.token_labels.label(
            token, text, bool(self.body.return_tokens_as_token_ids)
        )

    async def answer(self, client: Client) -> None:
        with self.service.seats(self._sequences):
            threads = self.service.compilers if self.has_grammar else None
            requests = await asyncio.get_running_loop().run_in_executor(threads, self.requests)
            self.service.announce(requests, str(self._head["id"]))
            if self.body.stream:
                await client.send_events(self._chunks(requests))
            else:
                outputs = await self.service.loop.complete(requests)
                await client.send_json(lambda: self._reply(outputs))

    def _reply(self, outputs: list[RequestOutput]) -> Json:
        choices = self._new_choices(dict(enumerate(outputs)))
        totals = {"usage": usage(outputs, self.params), **self._metrics(outputs)}
        return self._head | {"choices": choices} | self.prompt_fields(outputs[0]) | totals

    async def _chunks(self, requests: list[Request]) -> AsyncGenerator[list[Json], None]:
        options = self.body.stream_options or StreamOptions()
        latest: dict[int, RequestOutput] = {}
        unfinished = len(requests)
        interval = self.service.config.min_chunk_interval
        async with aclosing(self.service.loop.stream(requests, interval)) as updates:
            async for news in updates:
                latest |= news
                unfinished -= sum(output.finished for output in news.values())
                is_first = not self._sent
                chunks = [self._head | {"choices": [choice]} for choice in self._new_choices(news)]
                if not chunks:
                    continue
                if is_first:
                    chunks[0] |= self.prompt_fields(next(iter(news.values())))
                if options.include_usage:
                    running = options.continuous_usage_stats
                    so_far = usage(latest.values(), self.params) if running else None
                    chunks = [chunk | {"usage": so_far} for chunk in chunks]
                if not unfinished and options.include_usage:
                    totals = usage(latest.values(), self.params)
                    chunks.append(self._head | {"choices": [], "usage": totals})
                if not unfinished or self.body.return_drafters:
                    chunks[-1] |= self._metrics(list(latest.values()))
                yield chunks

    def _new_choices(self, news: dict[int, RequestOutput]) -> list[Json]:
        return [choice for piece in self._pieces(news) for choice in self.choices(piece)]

    def _pieces(self, news: dict[int, RequestOutput]) -> Iterator[ChoiceDelta]:
        for place, output in news.items():
            for answer in output.outputs:
                index = place * self.params.n + answer.index
                before = self._sent.get(index)
                text, tokens = (len(before.text), len(before.token_ids)) if before else (0, 0)
                ends_now = answer.finished() and not (before and before.finished())
                if ends_now or len(answer.token_ids) > tokens:
                    self._sent[index] = answer
                    yield ChoiceDelta(index, output, answer, before is None, text, tokens)

    def _metrics(self, outputs: list[RequestOutput]) -> Json:
        if self.service.config.per_request_spec_decode_metrics == "none":
            return {}
        length = self.params.num_speculative_tokens
        length = self.service.engine.config.num_speculative_tokens if length is None else length
        return {"metrics": {"speculative_decoding": speculation_figures(outputs, length)}}


def _described(logprob: Logprob) -> Json:
    return vars(logprob) | {"logprob": finite(logprob)}
