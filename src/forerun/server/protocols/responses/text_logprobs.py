"""Tells the logprobs of an answer's text from those of its reasoning, calls and tags."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from forerun.chat.chat_request import Json
from forerun.chat.events import Event, TextDelta
from forerun.outputs import CompletionOutput
from forerun.server.protocols.openai.token_labels import TokenLabels


class TextLogprobs:
    """Has an answer parsed a token at a time, so that each text event lies at the end so far."""

    def __init__(self, labels: TokenLabels, top: int) -> None:
        self.latest: list[Json] = []  # of the tokens that spell the last text event
        self._labels = labels
        self._top = top
        self._tokens_read = 0
        self._tokens_shown = 0

    def read(
        self, answer: CompletionOutput, parse: Callable[[CompletionOutput], Iterable[Event]]
    ) -> Iterator[Event]:
        offsets, count = [*answer.text_offsets, len(answer.text)], len(answer.token_ids)
        # The newest token's text may not be all there yet, for a stop string that it may start.
        settled = (
            count if answer.finish_reason else bisect_right(offsets, offsets[-1], hi=count) - 1
        )
        for read in range(self._tokens_read + 1, settled + 1):
            self._tokens_read, step = read, answer
            if read < count:
                text = answer.text[: offsets[read]]
                step = replace(answer, text=text, text_offsets=offsets[:read], finish_reason=None)
            for event in parse(step):
                if isinstance(event, TextDelta):
                    start = step.text.rfind(event.text)
                    self.latest = self._spelling(step, start, start + len(event.text))
                yield event

    def _spelling(self, answer: CompletionOutput, start: int, end: int) -> list[Json]:
        """The logprobs of the tokens that overlap these characters, and have not been shown."""
        offsets, entries = answer.text_offsets, answer.logprobs or []
        # The tokens of one character share an offset.
        first = bisect_left(offsets, offsets[max(0, bisect_right(offsets, start) - 1)])
        places = range(max(first, self._tokens_shown), bisect_left(offsets, end))
        self._tokens_shown = max(self._tokens_shown, places.stop)
        return [self._labels.entry(answer.token_ids[at], entries[at], self._top) for at in places]
