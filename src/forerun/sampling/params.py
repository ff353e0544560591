"""The options of one request. Names and defaults are vLLM's."""

import dataclasses
from typing import Any

from forerun.config.engine import MOST_SPECULATIVE_TOKENS
from forerun.config.fields import (
    Option,
    check_options,
    drop_defaults,
    option,
    options_of,
    unknown_name,
)
from forerun.errors import OptionError
from forerun.sampling.structured import StructuredOutputsParams, structured_outputs_from

MOST_CHOICES = 1024

# vLLM's other options, at the values at which they change nothing.
ONLY_AT: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (1.0,),
    "early_stopping": (False,),
    "detokenize": (True,),
    "logits_processors": ([],),
    "flat_logprobs": (False,),
    "extra_args": ({},),
}


@dataclasses.dataclass(init=False)
class SamplingParams:
    n: int = option(1, int, "how many answers to return", low=1, high=MOST_CHOICES)
    best_of: int | None = option(
        None, int, "make this many answers and return the n likeliest", low=1, high=MOST_CHOICES
    )
    temperature: float = option(1.0, float, "0 is greedy", low=0)
    top_k: int = option(0, int, "sample among this many tokens; 0 or -1 is off", low=-1)
    top_p: float = option(1.0, float, "sample within this much probability", low=0, high=1)
    min_p: float = option(0.0, float, "drop tokens under this share of the best", low=0, high=1)
    seed: int | None = option(None, int, "makes the answer repeatable")
    presence_penalty: float = option(0.0, float, "on tokens in the answer so far", low=-2, high=2)
    frequency_penalty: float = option(0.0, float, "on each use in the answer", low=-2, high=2)
    repetition_penalty: float = option(1.0, float, "on tokens in prompt or answer", low=0)
    logit_bias: dict[int, float] | None = option(None, dict, "token id to added logit")
    allowed_token_ids: list[int] | None = option(None, list, "sample only these", item=int)
    bad_words: list[str] | None = option(None, list, "words that must not appear")
    stop: str | list[str] | None = option(None, list, "end before any of these strings")
    stop_token_ids: list[int] | None = option(None, list, "end at any of these tokens", item=int)
    include_stop_str_in_output: bool = option(False, bool, "keep the stop string in the text")
    ignore_eos: bool = option(False, bool, "go on past the end-of-text token")
    min_tokens: int = option(0, int, "do not stop before this many tokens", low=0)
    max_tokens: int | None = option(16, int, "the most tokens an answer", low=0)
    logprobs: int | None = option(None, int, "also return this many top tokens", low=0)
    prompt_logprobs: int | None = option(None, int, "the same, for the prompt's tokens", low=0)
    skip_special_tokens: bool = option(True, bool, "leave special tokens out of the text")
    spaces_between_special_tokens: bool = option(
        True, bool, "let the tokenizer put spaces between special tokens"
    )
    truncate_prompt_tokens: int | None = option(
        None, int, "keep only the prompt's last tokens; -1 keeps what fits", low=-1
    )
    num_speculative_tokens: int | None = option(
        None, int, "this request's draft length; 0 is off", low=0, high=MOST_SPECULATIVE_TOKENS
    )
    prediction: str | None = option(None, str, "the expected answer, which is used as a draft")
    structured_outputs: StructuredOutputsParams | None = option(
        None, dict, "the answer's form: json (a schema), json_object, regex, choice or grammar"
    )

    def __init__(self, n: int = 1, **options: Any) -> None:
        drop_defaults(options, ONLY_AT)
        form = _structured_outputs(options)
        known = options_of(self)
        for name, value in options.items():
            if name not in known:
                raise unknown_name("sampling option", name, known)
            setattr(self, name, value)
        self.n = n
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        # For this option alone None is not the default: it means "until the context is full".
        unlimited = self.max_tokens is None
        check_options(self)
        self.structured_outputs = form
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


def _structured_outputs(options: dict[str, Any]) -> StructuredOutputsParams | None:
    """Takes it out of the options, under its present name or its older one."""
    present, older = options.pop("structured_outputs", None), options.pop("guided_decoding", None)
    if present is not None and older is not None:
        raise OptionError("Give structured_outputs or guided_decoding, not both.")
    return structured_outputs_from(older if present is None else present)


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
