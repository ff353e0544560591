"""One answer as it grows. Tokens arrive one at a time, whether or not they were drafted."""

import copy

from forerun.core.sequence import Sequence
from forerun.engine.detokenizer import Detokenizer
from forerun.outputs import CompletionOutput, Logprob


class CompletionState:
    def __init__(self, sequence: Sequence, detokenizer: Detokenizer) -> None:
        self.sequence = sequence
        self.finish_reason: str | None = None
        self.cumulative_logprob = 0.0
        self._rules = sequence.sampler.rules
        self._params = self._rules.params
        self._stops = list(self._params.stop or ())
        self._detokenizer = detokenizer
        self._stop_reason: int | str | None = None
        self._text = ""
        self._offsets: list[int] = []
        self._drafters: list[str | None] = []
        self._logprobs: list[dict[int, Logprob]] = []

    def append(self, token: int, drafter: str | None, logprobs: dict[int, Logprob] | None) -> None:
        sequence = self.sequence
        sequence.tokens.append(token)
        self._offsets.append(len(self._text))
        self._drafters.append(drafter)
        if logprobs:
            self._logprobs.append(logprobs)
            self.cumulative_logprob += logprobs[token].logprob

        if token in self._rules.ending_tokens:
            self.finish_reason = "stop"
            self._stop_reason = None if token in self._rules.eos_token_ids else token
        if not self.finish_reason or self._params.include_stop_str_in_output:
            self._text += self._detokenizer.push(token)
        if not self.finish_reason and len(sequence.tokens) >= sequence.max_length:
            self.finish_reason = "length"
        if self.finish_reason:
            self._text += self._detokenizer.flush()
        if sequence.generated > self._params.min_tokens:
            self._check_stop_strings(self._offsets[-1])

    def _check_stop_strings(self, old_length: int) -> None:
        """Of those that the newest text completes, the one that ends first wins."""
        found = []
        for stop in self._stops:
            start = self._text.find(stop, max(0, old_length - len(stop) + 1))
            if start >= 0:
                found.append((start + len(stop), start, stop))
        if found:
            end, start, self._stop_reason = min(found)
            self.finish_reason = "stop"
            self._text = self._text[: end if self._params.include_stop_str_in_output else start]

    def _settled_text(self) -> str:
        """Without an ending that may yet turn out to be the start of a stop string."""
        if self.finish_reason or self._params.include_stop_str_in_output or not self._stops:
            return self._text
        earliest = max(0, len(self._text) - max(map(len, self._stops)) + 1)
        for start in range(earliest, len(self._text)):
            ending = self._text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return self._text[:start]
        return self._text

    def output(self, index: int) -> CompletionOutput:
        """A snapshot, which later steps do not change."""
        has_logprobs = self._params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=self._settled_text(),
            token_ids=self.sequence.tokens[self.sequence.prompt_length :],
            cumulative_logprob=self.cumulative_logprob if has_logprobs else None,
            logprobs=self._logprobs.copy() if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            spec_decode_metrics=copy.deepcopy(self.sequence.metrics),
            text_offsets=self._offsets.copy(),
            token_drafters=self._drafters.copy(),
        )
