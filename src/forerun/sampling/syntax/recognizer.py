"""Asks llguidance what an expression matches, so that the answer holds for its regexes."""

from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from forerun.sampling.syntax.expressions import (
    Chars,
    Concat,
    Expr,
    LarkWriter,
    UnsupportedSyntaxError,
    char,
)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def first_bytes(chars: Chars) -> int:
    """The bytes with which these characters can begin in UTF-8, one bit each."""
    return 1 << chars.only.encode()[0] if chars.only else _first_bytes(chars.regex)


@lru_cache(maxsize=1024)
def _first_bytes(regex: str) -> int:
    matcher = LLMatcher(_byte_tokenizer(), f"start: /{regex}/", log_level=0)
    return int.from_bytes(matcher.compute_bitmask()[:32], "little")


class Recognizer:
    """Tests texts against an expression. Unlike with `re`, the time that it takes is bounded."""

    def __init__(self, expr: Expr) -> None:
        writer = LarkWriter()
        # The mark makes a lexeme of the empty text too.
        start = writer.terminal(Concat((expr, char("!"))))
        lark = "\n".join([f"start: {start}", *writer.lines])
        self._matcher = LLMatcher(_byte_tokenizer(), lark, log_level=0)
        if self._matcher.is_error():
            raise UnsupportedSyntaxError(self._matcher.get_error().partition("\n")[0][:200])

    def takes(self, text: str) -> bool:
        matcher, tokens = self._matcher.deep_copy(), [*text.encode(), ord("!")]
        is_taken = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        if not is_taken:
            self._check()
        return is_taken

    def is_empty(self) -> bool:
        can_start = any(self._matcher.validate_tokens([byte]) for byte in range(0xF5))
        if not can_start:
            self._check()
        return not can_start

    def _check(self) -> None:
        if is_lexer_broken(self._matcher):
            raise UnsupportedSyntaxError("it is too complex")


def is_lexer_broken(matcher: LLMatcher, token: int = 0) -> bool:
    """Whether a matcher's lexer has passed its limits.

    Most calls then just give wrong answers, but taking a token tells, even one that cannot follow.
    It must not be the end-of-text token.
    """
    probe = matcher.deep_copy()
    probe.consume_token(token)
    return probe.get_error().startswith("lexer error")
