"""Turns tokens into text one at a time, with the result of decoding them all at once."""

from collections.abc import Collection

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.sampling.params import SamplingParams

_INCOMPLETE = "\ufffd"
# Decoders treat a text's first token specially, so each token is decoded after a few others.
_LEAD_TOKENS = 4
# A run of bytes that never becomes a character is given up on after this many tokens.
_LONGEST_WINDOW = 64


class Detokenizer:
    """One sequence's incremental detokenizer. Special tokens in `shown` are never skipped."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt: list[int],
        shown: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skips_special = params.skip_special_tokens
        self._shown = shown
        self._joins_special = not (
            params.skip_special_tokens or params.spaces_between_special_tokens
        )
        self._window: list[int] = []  # the tokens that are decoded together
        self._given = 0  # characters of the window's text that are accounted for
        self._restart([token for token in prompt[-2 * _LEAD_TOKENS :] if not self._skips(token)])

    def push(self, token: int) -> str:
        """The text that this token completes. A character may take several tokens."""
        if self._skips(token):
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        whole = text if len(self._window) > _LONGEST_WINDOW else text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        self._given = max(self._given, len(whole))
        added = self._tokenizer.added_ids
        if self._joins_special and len(self._window) > 1 and added.issuperset(self._window[-2:]):
            new = self._tokenizer.decode([token])
        if whole == text and len(self._window) >= 2 * _LEAD_TOKENS:
            self._restart(self._window[-2 * _LEAD_TOKENS :])
        return new

    def flush(self) -> str:
        """What is left at the end: the marks of an unfinished character."""
        return self._tokenizer.decode(self._window)[self._given :]

    def _skips(self, token: int) -> bool:
        is_hidden = token in self._tokenizer.special_ids and token not in self._shown
        return self._skips_special and is_hidden

    def _restart(self, lead: list[int]) -> None:
        """Starts a new window from the last few tokens of `lead`.

        Some decoders spoil a whole run of byte tokens if it starts inside a character.
        """
        starts = range(max(0, len(lead) - _LEAD_TOKENS), len(lead))
        for start in starts:
            text = self._tokenizer.decode(lead[start:])
            if not text.startswith(_INCOMPLETE):
                self._window, self._given = lead[start:], len(text)
                return
        self._window, self._given = [], 0
