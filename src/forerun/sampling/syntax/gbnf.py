"""Parses GBNF, the grammars of llama.cpp.

llguidance has a converter, but it misreads `\\u` escapes and `.`, confuses rules whose names differ
by case or a dash, and makes lexemes that swallow what should follow them.
"""

import re
from collections.abc import Mapping

from forerun.sampling.syntax.expressions import (
    ANY_CHAR,
    NOTHING,
    Chars,
    Expr,
    RuleRef,
    TokenRef,
    any_of,
    concat,
    counts,
    escaped,
    exactly,
    repeat,
)
from forerun.sampling.syntax.scanner import ESCAPE, Scanner, unescaped

_BLANKS = r"(?:\s|#[^\r\n]*(?![^\r\n]))*"
_HEAD = rf"([\w-]+){_BLANKS}::="
_CHARACTER = rf"{ESCAPE}|[^\\]"


def is_gbnf(text: str) -> bool:
    return re.match(_BLANKS + _HEAD, text) is not None


class GbnfParser(Scanner):
    """Parses GBNF into expression trees by rule name.

    A rule runs to the head of the next, so a line may begin with a bar or anything else.
    """

    def __init__(self, text: str, vocabulary: Mapping[str, int]) -> None:
        super().__init__(text, _BLANKS)
        self._vocabulary = vocabulary

    def rules(self) -> dict[str, Expr]:
        rules = {}
        while not self.take(r"\Z"):
            name = self.expect(_HEAD, "a rule")[1]
            rules[name] = self._alternatives()
        return rules

    def _alternatives(self) -> Expr:
        options: list[list[Expr]] = [[]]
        while not self.take(rf"(?={_HEAD}|\)|\Z)"):
            if self.take(r"\|"):
                options.append([])
                continue
            item = self._atom()
            while found := self.take(r"[*+?]|\{\s*(?:\d+\s*(?:,\s*\d*)?|,\s*\d+)\s*\}"):
                item = repeat(item, *counts(found[0]))
            options[-1].append(item)
        return any_of(map(concat, options))

    def _atom(self) -> Expr:
        if found := self.take(r'"((?:\\.|[^"\\])*)"'):
            return exactly(_text(found[1]))
        if found := self.take(r"\[(\^?)((?:\\.|[^\]\\])*)\]"):
            ranges = re.findall(rf"({_CHARACTER})(?:-({_CHARACTER}))?", found[2], re.DOTALL)
            items = ["-".join(escaped(_text(end)) for end in ends if end) for ends in ranges]
            if not items:
                return ANY_CHAR if found[1] else NOTHING
            return Chars(f"[{found[1]}{''.join(items)}]")
        if self.take(r"\."):
            return ANY_CHAR
        if found := self.take(r"(!?)(?:<\[([\d,-]+)\]>|(<[^<>\s]+>))"):
            ids = found[2] or self._vocabulary.get(found[3])
            if ids is None and found[1]:
                raise self.error(f"{found[3]:.40} is not known as one token; give its id")
            return TokenRef(found[3] if ids is None else f"<[{'^' * len(found[1])}{ids}]>")
        if self.take(r"\("):
            group = self._alternatives()
            self.expect(r"\)", "a closing parenthesis")
            return group
        return RuleRef(self.expect(r"[\w-]+", "a text, a class or a name")[0])


def _text(spelling: str) -> str:
    return unescaped(spelling, keeps_backslash=False)
