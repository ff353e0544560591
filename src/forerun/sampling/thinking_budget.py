"""Ends an answer's reasoning after so many tokens, by forcing the closing tag.

What is forced depends only on the tokens before it, so it is the same along any path of drafts.
Tags are found in the tokens' bytes, since a tag that is not one token can be cut in many ways.
"""

import re
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Literal, NamedTuple

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.sampling.reasoning import ReasoningFormat

_WITHIN_CHARACTER = re.compile(rb"([\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_MOST_EXTRA_TOKENS = 3  # to finish a character


class Progress(NamedTuple):
    """How far an answer's reasoning has come."""

    phase: Literal["before", "within", "after"]
    spent: int = 0  # tokens of reasoning
    forced: int = 0  # tokens of the closing tag
    tail: bytes = b""  # the phase's latest text


class ThinkingBudget:
    """The most tokens of reasoning, for a request whose prompt may have opened it already."""

    def __init__(
        self, tokens: int, format: ReasoningFormat, is_started: bool, tokenizer: Tokenizer
    ) -> None:
        self.start = Progress("within" if is_started else "before")
        self._most = tokens
        self._opener, self._closer = format.opener.rstrip().encode(), format.closer.encode()
        self._closing = tokenizer.encode(format.closer, False)
        self._bytes_of = lru_cache(maxsize=None)(tokenizer.token_bytes)
        # A reply of several messages can reason again. This is the header without its last tag.
        self._reopening: list[int] = []
        if format.has_channels:
            self._reopening = tokenizer.encode(format.opener.rpartition("<")[0], False)
        self._reopening_start = b"".join(map(self._bytes_of, self._reopening[:-1]))

    def after(self, progress: Progress, token: int) -> Progress:
        phase, spent, forced, tail = progress
        if phase == "after" and not self._reopening:
            return progress
        tail += self._bytes_of(token)
        if phase == "within":
            if self._closer in tail:
                return Progress("after", spent)
            forced = forced + 1 if token == self.forced(progress) else 0
            return Progress(phase, spent + 1, forced, tail[-len(self._closer) :])
        if self._reopening:
            is_open, tail = self._opener in tail, tail[-len(self._opener) :]
            return Progress("within", spent) if is_open else Progress("after", spent, 0, tail)
        tail = tail.lstrip(b"\n")
        if tail.startswith(self._opener):
            return Progress("within", tail=tail[len(self._opener) :])
        return Progress("before" if self._opener.startswith(tail) else "after", tail=tail)

    def forced(self, progress: Progress) -> int | None:
        """The token that must come next, if any."""
        over = progress.spent - self._most
        if progress.phase != "within" or over < 0:
            return None
        if over < _MOST_EXTRA_TOKENS and _WITHIN_CHARACTER.search(progress.tail):
            return None
        return self._closing[progress.forced % len(self._closing)]

    def banned(self, progress: Progress) -> list[int]:
        """The token that would open more reasoning once the budget is spent."""
        is_spent = progress.phase != "within" and progress.spent >= self._most
        is_next = self._reopening_start and progress.tail.endswith(self._reopening_start)
        return self._reopening[-1:] if is_spent and is_next else []


class BudgetTracker:
    """One sequence's progress. `tokens` is its own list: the prompt now, and then the answer."""

    def __init__(self, budget: ThinkingBudget, tokens: list[int]) -> None:
        self._budget = budget
        self._tokens = tokens
        self._read = len(tokens)
        self._progress = budget.start

    def forced(self, path: Sequence[int]) -> int | None:
        return self._budget.forced(self._after(path))

    def banned(self, path: Sequence[int]) -> list[int]:
        return self._budget.banned(self._after(path))

    def _after(self, path: Sequence[int]) -> Progress:
        self._progress = reduce(self._budget.after, self._tokens[self._read :], self._progress)
        self._read = len(self._tokens)
        return reduce(self._budget.after, path, self._progress)
