"""Follows a grammar along a sequence's answer, and along any path of draft tokens after it.

llguidance builds its lexer's automaton as texts explore it. All copies of a matcher share that
automaton, and it breaks for all of them once it outgrows its limits. So a break says nothing about
the answer that met it: the answer is followed again on a new automaton, and fails only if it also
breaks one of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar
from weakref import WeakSet

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from forerun.sampling.syntax.recognizer import is_lexer_broken

# Each step tokenizes all the text that is forced next, and every request waits for that.
_MOST_FORCED_BYTES = 2**14
# A shared automaton starts small, and each that replaces it is larger. A state takes 1 to 2 kB.
FEWEST_STATES, MOST_STATES = 2**12, 2**16
_OWN_STATES = 2**18
# The lexer's work before the first mask, and from one mask to the next. An automaton of one's own
# gets more, since it follows a whole answer at once and no earlier step has warmed it.
_SHARED_FUEL, _OWN_FUEL = (1_000_000, 200_000), (20_000_000, 1_000_000)
_TOKENS_BETWEEN_MASKS = 256

# An answer as a linked list: all that came before, and the last tokens.
_Trail: TypeAlias = "tuple[_Trail, list[int]] | None"
_Result = TypeVar("_Result")


class Automaton:
    """One compilation of a grammar. Without `shared_states` it is for one answer alone."""

    def __init__(self, lark: str, index: LLTokenizer, shared_states: int | None) -> None:
        self.most_states = shared_states or _OWN_STATES
        self._is_shared = shared_states is not None
        initial_fuel, step_fuel = _SHARED_FUEL if self._is_shared else _OWN_FUEL
        limits = LLParserLimits(
            max_lexer_states=self.most_states,
            initial_lexer_fuel=initial_fuel,
            step_lexer_fuel=step_fuel,
            # A grammar that is cut into single characters needs more than the defaults.
            max_items_in_row=20_000,
            step_max_items=1_000_000,
            verbose_errors=False,
        )
        self._start = LLMatcher(index, lark, log_level=0, limits=limits)
        self.places: WeakSet[Place] = WeakSet()
        self._index = index
        self._is_released = False

    def is_broken(self, probe_token: int) -> bool:
        """Whether the lexer has outgrown its limits.

        A broken one frees its states at once, since finished answers would keep them.
        """
        if not self._is_released and is_lexer_broken(self._start, probe_token):
            self._is_released = True
            self._start = LLMatcher(self._index, "", log_level=0)  # takes nothing
            for place in self.places:
                place.matcher = self._start
        return self._is_released

    def matcher_after(self, trail: _Trail) -> LLMatcher:
        steps = []
        while trail:
            trail, tokens = trail
            steps.append(tokens)
        matcher = self._start.deep_copy()
        for done, tokens in enumerate(reversed(steps)):
            if self._is_shared and not done % _TOKENS_BETWEEN_MASKS:
                matcher.compute_bitmask()  # which renews the fuel
            matcher.consume_tokens(tokens)
        return matcher


class Grammar:
    """A compiled grammar, which all the requests that give it share."""

    def __init__(self, lark: str, index: LLTokenizer) -> None:
        self.index = index
        self._lark = lark
        # llguidance allows these for their text, but they would end the answer before its time.
        self.textual_eos = [t for t in index.eos_tokens if not index.is_special_token(t)]
        self._shared = Automaton(lark, index, min(max(FEWEST_STATES, len(lark)), MOST_STATES))
        self.probe_token = next(t for t in range(index.vocab_size) if t not in index.eos_tokens)
        self.start = Place(self, self._shared, self._shared.matcher_after(None), None)
        # A probe is far cheaper with a token that can begin an answer.
        firsts = np.flatnonzero(np.unpackbits(self.start.mask().view(np.uint8), bitorder="little"))
        texts = (int(token) for token in firsts if token not in index.eos_tokens)
        self.probe_token = next(texts, self.probe_token)

    @property
    def most_states(self) -> int:
        """How many states it can come to hold, as a measure of its memory."""
        return sum(automaton.most_states for automaton in {self._shared, self.start.automaton})

    def replacements(self) -> Iterator[Automaton]:
        """The automata to try in place of a broken one: the shared one, then one's own."""
        if self._shared.is_broken(self.probe_token):
            states = min(4 * self._shared.most_states, MOST_STATES)
            self._shared = Automaton(self._lark, self.index, states)
        yield self._shared
        yield Automaton(self._lark, self.index, None)


class Place:
    """A point in a grammar. Moving on makes a new one, so a draft never needs to be undone."""

    def __init__(
        self, grammar: Grammar, automaton: Automaton, matcher: LLMatcher, trail: _Trail
    ) -> None:
        self.grammar = grammar
        self.automaton = automaton
        self.matcher = matcher
        automaton.places.add(self)
        self._trail = trail
        self._mask: NDArray[np.uint32] | None = None
        self.fault: str | None = None  # why nothing can follow
        # At the end, only the end-of-text token can follow. The last of the forced text is left
        # out of the forced tokens where a token could span it and what follows.
        self.is_end, self.forced_text, self.forced_tokens = self._ask(_what_is_forced)
        if len(self.forced_text) > _MOST_FORCED_BYTES:
            self.fault = f"it forces over {_MOST_FORCED_BYTES:,} bytes in a row"
        if self.fault:
            self.forced_text, self.forced_tokens = b"", []

    def after(self, tokens: Sequence[int]) -> "Place":
        if self.fault:
            return self
        # The start is repaired itself, or every new answer would have to be.
        matcher = self.matcher.deep_copy() if self._trail else self._ask(LLMatcher.deep_copy)
        matcher.consume_tokens(list(tokens))
        return Place(self.grammar, self.automaton, matcher, (self._trail, list(tokens)))

    def can_spell(self, tokens: Sequence[int]) -> bool:
        """Whether the tokens' text can follow, be it in these tokens or in others."""
        if self.is_end or self.fault:
            return False

        def fits(matcher: LLMatcher) -> bool:
            return matcher.validate_tokens(list(tokens)) == len(tokens)

        # A broken automaton takes nothing, so only a refusal is in doubt.
        return fits(self.matcher) or (
            self.automaton.is_broken(self.grammar.probe_token) and self._ask(fits)
        )

    def allows(self, token: int) -> bool:
        """Whether the token can follow, as `mask` would say but cheaper.

        The end-of-text token is not worth a guess.
        """
        if self.forced_tokens:
            return token == self.forced_tokens[0]
        return self.can_spell([token])

    def mask(self) -> NDArray[np.uint32]:
        if self._mask is None:
            self._mask = np.zeros(-(-self.grammar.index.vocab_size // 32), np.uint32)
            bits = b"" if self.fault else self._ask(LLMatcher.compute_bitmask)
            if not self.fault:
                self._mask[:] = np.frombuffer(bits, np.uint32, len(self._mask))
                if self.grammar.textual_eos and not (
                    self.is_end or self._ask(LLMatcher.is_accepting)
                ):
                    for token in self.grammar.textual_eos:
                        self._mask[token // 32] &= ~np.uint32(1 << token % 32)
        return self._mask

    def _ask(self, question: Callable[[LLMatcher], _Result]) -> _Result:
        """The matcher's answer, from an automaton that is whole. It is void if `fault` is set."""
        result = question(self.matcher)
        if self.automaton.is_broken(self.grammar.probe_token):
            for automaton in self.grammar.replacements():
                self.automaton, self.matcher = automaton, automaton.matcher_after(self._trail)
                automaton.places.add(self)
                result = question(self.matcher)
                if not automaton.is_broken(self.grammar.probe_token):
                    break
            else:
                self.fault = "it is too complex: one step takes too many states of its lexer"
        if self.matcher.is_error() and not self.fault:
            reason = self.matcher.get_error()
            self.fault = "no text can match it" if reason.startswith("NoExtension") else reason
        return result


def _what_is_forced(matcher: LLMatcher) -> tuple[bool, bytes, list[int]]:
    is_end = matcher.is_stopped()
    text = b"" if is_end else matcher.compute_ff_bytes()
    return is_end, text, matcher.compute_ff_tokens() if 0 < len(text) <= _MOST_FORCED_BYTES else []


class Constraint:
    """One sequence's places in a grammar.

    `tokens` is the sequence's own list: the prompt now, and the answer as it grows.
    """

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
        """The place after a path of tokens.

        It moves one token at a time, so that a place is the same however the answer got there.
        """
        if path not in self._places:
            before = self._reach(path[:-1])
            self._places[path] = before if before.is_end else before.after(path[-1:])
        return self._places[path]
