"""What a request returns. The names are vLLM's."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before penalties, bias and temperature."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass
class SpecDecodeMetrics:
    """What speculation did for one completion. A step counts only if it verified a draft."""

    num_spec_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    # Entry i counts the steps that accepted exactly i draft tokens.
    acceptance_histogram: list[int] = field(default_factory=list)
    draft_tokens_by_drafter: dict[str, int] = field(default_factory=dict)
    accepted_tokens_by_drafter: dict[str, int] = field(default_factory=dict)

    @property
    def mean_acceptance_length(self) -> float:
        """The mean number of tokens that a speculative step gives, the bonus token included."""
        return 1 + self.num_accepted_draft_tokens / max(1, self.num_spec_steps)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(1, self.num_draft_tokens)


@dataclass
class RequestMetrics:
    """Moments in a request's life, in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class CompletionOutput:
    """One answer to a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop", "length" or "abort"; None while it is running
    stop_reason: int | str | None  # the stop token or string; None for the end-of-text token
    spec_decode_metrics: SpecDecodeMetrics
    # For each token: where its text starts, and the drafter that supplied it (None: the target).
    text_offsets: list[int] = field(repr=False)
    token_drafters: list[str | None] = field(repr=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


def drafted_runs(answer: CompletionOutput, start: int) -> Iterator[tuple[str, str | None]]:
    """Each token's part of the text from `start` on, with the drafter that supplied it."""
    first = max(0, bisect(answer.text_offsets, start) - 1)
    borders = pairwise([*answer.text_offsets[first:], len(answer.text)])
    for (begin, end), drafter in zip(borders, answer.token_drafters[first:], strict=True):
        if text := answer.text[max(begin, start) : end]:
            yield text, drafter


@dataclass
class RequestOutput:
    """A prompt with its answers."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    lora_request: Any = None  # the `LoRARequest` that it ran with


def delta_since(earlier: RequestOutput | None, output: RequestOutput) -> RequestOutput:
    """What `output` adds to an earlier output of its request. Unchanged answers are left out.

    `cumulative_logprob`, `spec_decode_metrics` and `text_offsets` still refer to the whole answer.
    """
    before = {answer.index: answer for answer in earlier.outputs} if earlier else {}
    answers = []
    for answer in output.outputs:
        old = before.get(answer.index)
        tokens = len(old.token_ids) if old else 0
        new = replace(
            answer,
            text=answer.text[len(old.text) if old else 0 :],
            token_ids=answer.token_ids[tokens:],
            logprobs=answer.logprobs and answer.logprobs[tokens:],
            text_offsets=answer.text_offsets[tokens:],
            token_drafters=answer.token_drafters[tokens:],
        )
        if new.token_ids or new.text or (new.finished() and not (old and old.finished())):
            answers.append(new)
    prompt_logprobs = None if earlier else output.prompt_logprobs
    return replace(output, outputs=answers, prompt_logprobs=prompt_logprobs)


@dataclass
class EmbeddingOutput:
    """One prompt's embedding."""

    embedding: list[float]  # of unit length


@dataclass
class EmbeddingRequestOutput:
    """A prompt with its embedding."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
