"""Follows a grammar along a sequence's answer, and along any path of draft tokens after it."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

# Each step tokenizes all the text that is forced next, and every request waits for that.
_MOST_FORCED_BYTES = 2**14


class Grammar:
    """Compiled, and shared by all the requests that give it."""

    def __init__(self, matcher: LLMatcher, index: LLTokenizer) -> None:
        self.index = index
        # Its places share one automaton, which stays broken once it has grown past its limits.
        self.spoilt = False
        self.start = Place(self, matcher)


class Place:
    """A point in a grammar. Moving on makes a new one, so a draft never needs to be undone."""

    def __init__(self, grammar: Grammar, matcher: LLMatcher) -> None:
        self.grammar = grammar
        self._matcher = matcher
        self._mask: NDArray[np.uint32] | None = None
        self.fault: str | None = None  # why nothing can follow
        self.is_end = matcher.is_stopped()  # only the end-of-text token can follow
        self.forced_text = b"" if self.is_end else matcher.compute_ff_bytes()
        if len(self.forced_text) > _MOST_FORCED_BYTES:
            self.fault = f"it forces over {_MOST_FORCED_BYTES:,} bytes in a row"
            self.forced_text = b""
        # The last of the forced text is left out where a token could span it and what follows.
        self.forced_tokens = matcher.compute_ff_tokens() if self.forced_text else []
        self._note_fault()

    def after(self, tokens: Sequence[int]) -> "Place":
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(tokens))
        return Place(self.grammar, matcher)

    def can_spell(self, tokens: Sequence[int]) -> bool:
        """Whether their text can follow, be it in these tokens or in others."""
        return not self.is_end and self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def allows(self, token: int) -> bool:
        """As `mask` would say, but cheaper. The end-of-text token is not worth a guess."""
        if self.forced_tokens:
            return token == self.forced_tokens[0]
        return not self.fault and self.can_spell([token])

    def mask(self) -> NDArray[np.uint32]:
        if self._mask is None:
            self._mask = np.zeros(-(-self.grammar.index.vocab_size // 32), np.uint32)
            bits = b"" if self.fault else self._matcher.compute_bitmask()
            self._note_fault()
            if not self.fault:
                self._mask[:] = np.frombuffer(bits, np.uint32, len(self._mask))
        return self._mask

    def _note_fault(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error()
            self.fault = "no text can match it" if reason.startswith("NoExtension") else reason
            self.grammar.spoilt = True


class Constraint:
    """`tokens` is the sequence's own list: the prompt now, and the answer as it grows."""

    def __init__(self, grammar: Grammar, tokens: list[int]) -> None:
        self.index = grammar.index
        self._tokens = tokens
        self._read = len(tokens)
        # By their path from the answer's end.
        self._places: dict[tuple[int, ...], Place] = {(): grammar.start}

    def place(self, path: Sequence[int] = ()) -> Place:
        if len(self._tokens) > self._read:
            self._places = {(): self._reach(tuple(self._tokens[self._read :]))}
            self._read = len(self._tokens)
        return self._reach(tuple(path))

    def _reach(self, path: tuple[int, ...]) -> Place:
        """One token at a time, so that a place is the same however the answer got there."""
        if path not in self._places:
            before = self._reach(path[:-1])
            self._places[path] = before if before.is_end else before.after(path[-1:])
        return self._places[path]
