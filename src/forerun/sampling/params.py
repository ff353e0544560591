"""The options of one request. Names and defaults are vLLM's."""

import dataclasses
import enum
import functools
from typing import Any

from forerun.config.engine import MOST_SPECULATIVE_TOKENS
from forerun.config.fields import (
    Option,
    check_options,
    option,
    options_of,
    unknown_name,
)
from forerun.config.foreign import ForeignOptions, log_idle
from forerun.errors import OptionError
from forerun.sampling.structured import StructuredOutputsParams, structured_outputs_from

MOST_CHOICES = 1024

# vLLM's other options, at the values at which they change nothing.
ONLY_AT: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (1.0,),
    "early_stopping": (False,),
    "logits_processors": ([],),
    "extra_args": ({},),
    "logprob_token_ids": ([],),
    "prompt_logprob_token_ids": (),
    "prompt_logprob_start": (0,),
    "repetition_detection": (),
    "trace_decode_token_ids": (),
}
VLLM_OPTIONS = ForeignOptions(
    switches="detokenize flat_logprobs skip_clone skip_reading_prefix_cache watermarking",
    values="output_text_buffer_length routed_experts_prompt_start stream_interval",
    only_at=ONLY_AT,
)


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the last output
    FINAL_ONLY = 2  # everything, once, at the end


@dataclasses.dataclass(init=False)
class SamplingParams:
    """How one request's answers are sampled, and when they end."""

    n: int = option(1, int, "how many answers to return", low=1, high=MOST_CHOICES)
    best_of: int | None = option(
        None, int, "make this many answers and return the n likeliest", low=1, high=MOST_CHOICES
    )
    temperature: float = option(1.0, float, "divides the logits; 0 is greedy", low=0)
    top_k: int = option(0, int, "sample among this many tokens; 0 or -1 is off", low=-1)
    top_p: float = option(1.0, float, "sample within this much probability", low=0, high=1)
    min_p: float = option(0.0, float, "drop tokens under this share of the best", low=0, high=1)
    seed: int | None = option(None, int, "makes the answer repeatable; -1 is no seed")
    presence_penalty: float = option(
        0.0, float, "taken from the logit of each token in the answer so far", low=-2, high=2
    )
    frequency_penalty: float = option(0.0, float, "the same, once for each use", low=-2, high=2)
    repetition_penalty: float = option(
        1.0, float, "scales down tokens of the prompt or the answer; 1 is off", low=0
    )
    logit_bias: dict[int, float] | None = option(
        None, dict, "maps token ids to what is added to their logits"
    )
    allowed_token_ids: list[int] | None = option(None, list, "sample only these tokens", item=int)
    bad_words: list[str] | None = option(None, list, "words that must not appear")
    stop: str | list[str] | None = option(None, list, "end before any of these strings")
    stop_token_ids: list[int] | None = option(None, list, "end at any of these tokens", item=int)
    include_stop_str_in_output: bool = option(False, bool, "keep the stop string in the text")
    ignore_eos: bool = option(False, bool, "go on past the end-of-text token")
    min_tokens: int = option(0, int, "do not stop before this many tokens", low=0)
    max_tokens: int | None = option(
        16, int, "the most tokens an answer; None fills the context", low=0
    )
    thinking_token_budget: int | None = option(
        None, int, "end the reasoning after this many tokens; -1 is no limit", low=-1
    )
    logprobs: int | None = option(
        None, int, "return each token's logprob, and those of so many top tokens", low=0
    )
    prompt_logprobs: int | None = option(None, int, "the same, for the prompt's tokens", low=0)
    skip_special_tokens: bool = option(True, bool, "leave special tokens out of the text")
    spaces_between_special_tokens: bool = option(
        True, bool, "let the tokenizer put spaces between special tokens"
    )
    truncate_prompt_tokens: int | None = option(
        None,
        int,
        "keep only the prompt's last tokens; -1 keeps what fits beside max_tokens",
        low=-1,
    )
    num_speculative_tokens: int | None = option(
        None, int, "this request's draft length; 0 is off", low=0, high=MOST_SPECULATIVE_TOKENS
    )
    prediction: str | None = option(None, str, "the expected answer, which is used as a draft")
    structured_outputs: StructuredOutputsParams | None = option(
        None, dict, "the answer's form: json (a schema), json_object, regex, choice or grammar"
    )
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __init__(self, n: int = 1, **options: Any) -> None:
        _log_once(*VLLM_OPTIONS.take_from(options))
        self.output_kind = _output_kind(options.pop("output_kind", None))
        form = _structured_outputs(options)
        known = options_of(self)
        for name, value in options.items():
            if name not in known:
                raise unknown_name("sampling option", name, [*known, *VLLM_OPTIONS.options()])
            setattr(self, name, value)
        self.n = n
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        # For this option alone None is not the default: it means "until the context is full".
        unlimited = self.max_tokens is None
        check_options(self)
        self.structured_outputs = form
        self.seed = None if self.seed == -1 else self.seed
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if unlimited:
            self.max_tokens = None
        if self.logit_bias:
            self.logit_bias = dict(map(_checked_bias, self.logit_bias.items()))
        self._check_together()

    def clone(self) -> "SamplingParams":
        """An independent copy, checked again."""
        return dataclasses.replace(self)

    def _check_together(self) -> None:
        faults = {
            "top_p must be above 0; use temperature=0 for greedy.": self.top_p == 0,
            "repetition_penalty must be above 0; 1 turns it off.": self.repetition_penalty == 0,
            "best_of must be at least n.": (self.best_of or self.n) < self.n,
            "min_tokens must not exceed max_tokens.": (
                self.max_tokens is not None and self.min_tokens > self.max_tokens
            ),
            "max_tokens must be at least 1, unless prompt_logprobs is set.": (
                self.max_tokens == 0 and self.prompt_logprobs is None
            ),
            "truncate_prompt_tokens must be -1 or at least 1.": self.truncate_prompt_tokens == 0,
            "allowed_token_ids must not be empty; None allows all.": self.allowed_token_ids == [],
            "stop must not hold an empty string.": "" in (self.stop or ()),
            "bad_words must not hold an empty word.": not all(map(str.strip, self.bad_words or ())),
            "ignore_eos cannot go with a schema, a grammar or a forced tool call, which ends the "
            "answer itself; leave it out.": self.ignore_eos and self.structured_outputs,
        }
        for message, found in faults.items():
            if found:
                raise OptionError(message)


@functools.lru_cache(64)
def _log_once(*idle: str) -> None:
    log_idle(idle)


def _output_kind(kind: Any) -> RequestOutputKind:
    try:
        return RequestOutputKind(kind or 0)
    except ValueError:
        raise OptionError(f"output_kind must be a RequestOutputKind, not {kind!r:.40}.") from None


def _structured_outputs(options: dict[str, Any]) -> StructuredOutputsParams | None:
    """Pops and checks `structured_outputs`, or its older name `guided_decoding`."""
    present, older = options.pop("structured_outputs", None), options.pop("guided_decoding", None)
    if present is not None and older is not None:
        raise OptionError("Give structured_outputs or guided_decoding, not both.")
    return structured_outputs_from(older if present is None else present)


@dataclasses.dataclass
class PoolingParams:
    """The options of a request for an embedding."""

    dimensions: int | None = option(None, int, "keep only so many of the first", low=1)
    truncate_prompt_tokens: int | None = option(None, int, "as in SamplingParams", low=-1)

    def __post_init__(self) -> None:
        check_options(self)


def _checked_bias(entry: tuple[Any, Any]) -> tuple[int, float]:
    token, bias = entry
    if isinstance(token, str) and token.isdecimal() and len(token) < 12:
        token = int(token)  # JSON's keys are text
    if bias == float("-inf"):
        bias = -1e30
    return (
        Option("", int).checked("Each key of logit_bias", token),
        Option("", float).checked("Each value of logit_bias", bias),
    )
