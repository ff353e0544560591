"""One answer as it grows. Tokens arrive one at a time, whether or not they were drafted."""

import copy
from collections.abc import Mapping

from forerun.core.sequence import Sequence
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.stop_strings import StopScope, StopStrings
from forerun.outputs import CompletionOutput, Logprob


class CompletionState:
    """One choice's text, logprobs and ending. `stop_tokens` has the text of each special token
    that a stop string holds, if the answer leaves that token out."""

    def __init__(
        self,
        sequence: Sequence,
        detokenizer: Detokenizer,
        stop_tokens: Mapping[int, str],
        stop_scope: StopScope | None,
    ) -> None:
        self.sequence = sequence
        self.finish_reason: str | None = None
        self.cumulative_logprob = 0.0
        self._rules = sequence.sampler.rules
        self._params = self._rules.params
        stops = list(self._params.stop or ())
        self._stops = StopStrings(stops, stop_tokens.values(), stop_scope) if stops else None
        self._stop_tokens = stop_tokens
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
        if self._stops:
            self._check_stop_strings(self._stops, token)

    def _check_stop_strings(self, stops: StopStrings, token: int) -> None:
        """Ends the answer if its text now holds a stop string.

        Of those that the newest token completes, the one that ends first wins.
        """
        is_end = token in self._rules.ending_tokens
        hidden = "" if is_end else self._stop_tokens.get(token, "")
        found = stops.find(self._text, self._offsets[-1], hidden, self.finish_reason is not None)
        if found and self.sequence.generated > self._params.min_tokens:
            self.finish_reason, self._stop_reason = "stop", found.stop
            kept = found.stop if self._params.include_stop_str_in_output else ""
            self._text = self._text[: found.start] + kept

    def _settled_text(self) -> str:
        """The text, without an ending that a stop string may yet cut off."""
        if self.finish_reason or not self._stops:
            return self._text
        return self._text[: self._stops.settled(len(self._text))]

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
