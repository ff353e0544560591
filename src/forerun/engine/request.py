"""A prompt with its choices."""

import copy
import hashlib
import time
from dataclasses import dataclass, field

from forerun.backends.adapter import Adapter
from forerun.config.lora import LoRARequest
from forerun.engine.output_processor import CompletionState
from forerun.engine.pooling import Pooler
from forerun.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
)
from forerun.sampling.params import SamplingParams


@dataclass(eq=False)
class Request:
    """One tokenized prompt in the engine, with a choice for each of `n` (or `best_of`)."""

    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    choices: list[CompletionState]
    # One entry for each prompt token so far. The first token has no logprob.
    prompt_logprobs: list[dict[int, Logprob] | None] = field(default_factory=lambda: [None])
    metrics: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.time()))
    error: Exception | None = None  # ends this request alone
    pooler: Pooler | None = None  # if it asks for an embedding
    lora_request: LoRARequest | None = None

    @property
    def finished(self) -> bool:
        # Choices run in order, so one that has not ended is soonest found from the last.
        choices = reversed(self.choices)
        return self.error is not None or all(choice.finish_reason for choice in choices)

    @property
    def picks_best(self) -> bool:
        return len(self.choices) > self.params.n

    def isolate(self, label: str) -> None:
        """Shares cached prefixes and learnt drafts only with requests that got the same labels,
        in the same order. Call it before the request is added to an engine."""
        own = hashlib.sha256(label.encode(errors="surrogatepass")).digest()
        for choice in self.choices:
            choice.sequence.namespace = hashlib.sha256(choice.sequence.namespace + own).digest()

    def use_adapter(self, wanted: LoRARequest, adapter: Adapter) -> None:
        """Runs with this adapter, and so with prefixes of its own. See `isolate`."""
        self.lora_request = wanted
        self.isolate(f"adapter {adapter.digest}")
        for choice in self.choices:
            choice.sequence.adapter = adapter

    def embedding_output(self) -> EmbeddingRequestOutput:
        assert self.pooler and self.finished
        embedding = EmbeddingOutput(self.pooler.embedding())
        return EmbeddingRequestOutput(self.id, self.prompt_token_ids, embedding)

    def output(self) -> RequestOutput:
        """A snapshot of everything generated so far.

        With `best_of`, no choice is shown before the end.
        """
        choices = self.choices
        if self.picks_best:
            ranked = sorted(choices, key=lambda choice: -choice.cumulative_logprob)
            choices = ranked[: self.params.n] if self.finished else []
        has_prompt_logprobs = self.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=self.prompt_logprobs.copy() if has_prompt_logprobs else None,
            outputs=[choice.output(index) for index, choice in enumerate(choices)],
            finished=self.finished,
            metrics=copy.copy(self.metrics),
            num_cached_tokens=self.choices[0].sequence.cached_tokens or 0,
            lora_request=self.lora_request,
        )
