"""Parses the regexes of Python and JavaScript, and turns look-arounds into intersections."""

import re
from dataclasses import dataclass
from functools import cache

from forerun.sampling.syntax.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    AnyOf,
    Chars,
    Concat,
    Expr,
    Intersection,
    Repeat,
    UnsupportedSyntaxError,
    any_of,
    can_be_empty,
    char,
    concat,
    counts,
    repeat,
    suffix,
    walk,
)

_MOST_STEPS = 5000
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0"}
# What the engines of Python, JavaScript and Rust all take a class to hold, and what any does.
_AGREED = {"d": "[0-9]", "w": "[0-9A-Za-z_]", "s": r"[\x20\t-\r]", ".": r"[^\n\r\u2028\u2029]"}
_DISPUTED = {
    "d": r"\p{Nd}",
    "w": r"[\p{Alphabetic}\p{N}\p{M}\p{Pc}]",
    "s": r"[\s\x1c-\x1f\ufeff]",
    ".": r"[^\n]",
}


@dataclass(eq=False)
class Anchor(Expr):
    """The start or the end of the text."""

    parts = ()
    is_end: bool


@dataclass(eq=False)
class LookAround(Expr):
    """A look-ahead or a look-behind."""

    parts: tuple[Expr]
    is_behind: bool
    negated: bool


class RegexParser:
    """Parses one regex into an expression tree.

    If `portable`, what matches the expression matches the regex in every common engine. Otherwise
    classes such as `\\w` are Unicode's, as in Python.
    """

    def __init__(self, regex: str, flags: str = "", portable: bool = False) -> None:
        self.has_lazy_repeat = False
        self._regex, self._at = regex, 0
        self._flags = set(flags)
        self._portable = portable
        self._negated = False  # within an odd number of negations, where wider is safer

    def parse(self, negated: bool = False) -> Expr:
        self._negated = negated
        expr = self._alternatives()
        if self._at < len(self._regex):
            raise UnsupportedSyntaxError("a group is closed but not opened")
        return expr

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self._regex, self._at):
            self._at = found.end()
        return found

    def _alternatives(self) -> Expr:
        options: list[list[Expr]] = [[]]
        while True:
            if "x" in self._flags:
                self._take(r"(?:\s|#[^\n]*)*")
            if self._take(r"\|"):
                options.append([])
            elif self._take(r"(?=\))|\Z") is None:
                options[-1].append(self._repeated(self._atom()))
            else:
                return any_of(map(_sequence, options))

    def _repeated(self, atom: Expr) -> Expr:
        if found := self._take(r"([*+?]|\{(?:\d+,?\d*|,\d+)\})(\??)"):
            self.has_lazy_repeat |= bool(found[2])
            return repeat(atom, *counts(found[1]))
        return atom

    def _atom(self) -> Expr:
        if found := self._take(r"\(\?([imsux]+)\)"):
            self._flags |= set(found[1])
            return EMPTY
        if found := self._take(r"\((?:\?(?:(<?[=!])|P?<\w+>|([imsux]*)(?:-([imsx]+))?:))?"):
            return self._group(found[1] or "", found[2] or "", found[3] or "")
        if found := self._take(r"[$^]|\\[AZz]"):
            is_end = found[0] in ("$", r"\Z", r"\z")
            if "m" in self._flags and (self._negated or not self._portable):
                raise UnsupportedSyntaxError("anchors under the flag m are not supported")
            if is_end and self._negated:  # Python's $ also matches before a last line break
                return Concat((repeat(char("\n"), 0, 1), Anchor(True)))
            return Anchor(is_end)
        if found := self._take(r"[*+?]"):
            raise UnsupportedSyntaxError(f"{found[0]} follows nothing that it can repeat")
        if self._take(r"\.") or self._take(r"\[\^\](?![^\[]*\])"):
            is_dot = self._regex[self._at - 1] == "." and "s" not in self._flags
            return self._class(".") if is_dot else ANY_CHAR
        chars = self._brackets() if self._take(r"\[") else self._character()
        return Chars(f"(?i:{chars.regex})") if "i" in self._flags else chars

    def _group(self, look: str, flags_on: str, flags_off: str) -> Expr:
        outer = self._flags, self._negated
        self._flags = (self._flags | set(flags_on)) - set(flags_off)
        self._negated ^= "!" in look
        body = self._alternatives()
        self._flags, self._negated = outer
        if not self._take(r"\)"):
            raise UnsupportedSyntaxError("unclosed group")
        return LookAround((body,), "<" in look, "!" in look) if look else body

    def _brackets(self) -> Chars:
        caret = "^" if self._take(r"\^") else ""
        self._negated ^= bool(caret)
        items: list[str] = []
        while not (items and self._take(r"\]")):
            if found := self._take(r"(&&|--)\["):  # Rust's operations on classes
                items.append(found[1] + self._brackets().regex)
                continue
            if found := self._take(r"\[:\^?[a-z]+:\]"):
                items.append(found[0])
                continue
            first = char("\b") if self._take(r"\\b") else self._character()
            items.append(first.regex)
            if first.only and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                items.append(f"-{self._character().regex}")
        self._negated ^= bool(caret)
        return Chars(f"[{caret}{''.join(items)}]")

    def _character(self) -> Chars:
        if found := self._take(r"\\u([dD][89abAB]\w\w)\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return char(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        digit = "[0-9a-fA-F]"
        if found := self._take(
            rf"\\(?:[xu]\{{({digit}{{1,5}}|10{digit}{{4}})\}}|x({digit}{{2}})|u({digit}{{4}})"
            rf"|U(000{digit}{{5}}|0010{digit}{{4}}))"
        ):
            return char(chr(int(found[found.lastindex or 0], 16)))
        if found := self._take(r"\\[pP](?:\{[\w=: -]+\}|[A-Z])"):
            return Chars(found[0])
        if found := self._take(r"\\([dDwWsS])"):
            return self._class(found[1])
        if found := self._take(r"\\([nrtfva]|0(?!\d))"):
            return char(_CONTROLS[found[1]])
        if found := self._take(r"\\([^0-9A-Za-z])|([^\\])"):
            return char(found[1] or found[2])
        rest = self._regex[self._at : self._at + 2]
        raise UnsupportedSyntaxError(f"{rest} is not supported" if rest else "unclosed class")

    def _class(self, letter: str) -> Chars:
        if not self._portable:
            return Chars(r"[^\n]" if letter == "." else f"\\{letter}")
        regex = (_DISPUTED if self._negated != letter.isupper() else _AGREED)[letter.lower()]
        return Chars(f"[^{regex}]" if letter.isupper() else regex)


def _sequence(items: list[Expr]) -> Expr:
    """Resolves each look at one character that its neighbours in the sequence are sure to match."""
    for at, item in enumerate(items):
        if not (isinstance(item, LookAround) and isinstance(seen := item.parts[0], Chars)):
            continue
        near = at - 1 if item.is_behind else at + 1
        if 0 <= near < len(items) and is_plain(items[near]) and not can_be_empty(items[near]):
            edge = Concat((ANY_TEXT, seen) if item.is_behind else (seen, ANY_TEXT))
            items[at], items[near] = EMPTY, Intersection((items[near], edge), item.negated)
    return concat(items)


def is_plain(expr: Expr) -> bool:
    """Whether the expression has no anchor and no look-around."""
    return not any(isinstance(part, Anchor | LookAround) for part in walk(expr))


def as_rust(expr: Expr) -> str | None:
    """The expression in the syntax of Rust's regexes, if they can say it."""
    if any(isinstance(part, LookAround | Intersection) for part in walk(expr)):
        return None
    return _rust(expr)


def _rust(expr: Expr) -> str:
    parts = [_rust(part) for part in expr.parts]
    match expr:
        case Chars():
            return expr.regex
        case Anchor():
            return "$" if expr.is_end else "^"
        case AnyOf():
            return f"(?:{'|'.join(parts)})"
        case Repeat():
            body = parts[0] if isinstance(expr.parts[0], Chars | AnyOf) else f"(?:{parts[0]})"
            return body + suffix(expr.least, expr.most)
    return "".join(parts)


def whole_matches(expr: Expr) -> Expr:
    """The texts that match from their start to their end, as a plain expression."""
    return _Resolver().followed_by(expr, EMPTY, at_start=True)


def texts_containing(expr: Expr) -> Expr:
    """The texts in which a search finds a match, as a plain expression."""
    if is_plain(expr):
        return concat([ANY_TEXT, expr, ANY_TEXT])
    first, later = (_Resolver().followed_by(expr, ANY_TEXT, at_start) for at_start in (True, False))
    return any_of([first, concat([ANY_CHAR, ANY_TEXT, later])])


class _Resolver:
    """Rewrites anchors and look-arounds as plain expressions.

    It works from the right: a look-ahead is an intersection with all that follows it.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._is_plain = cache(is_plain)

    def followed_by(self, expr: Expr, rest: Expr, at_start: bool) -> Expr:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise UnsupportedSyntaxError("its look-arounds are too many")
        if rest is NOTHING or self._is_plain(expr):
            return concat([expr, rest])
        match expr:
            case Anchor(is_end=True):
                return EMPTY if can_be_empty(rest) else NOTHING
            case Anchor():
                return rest if at_start else NOTHING
            case LookAround(is_behind=False):
                ahead = self.followed_by(expr.parts[0], ANY_TEXT, at_start)
                return Intersection((rest, ahead), expr.negated)
            case AnyOf():
                return any_of(self.followed_by(part, rest, at_start) for part in expr.parts)
            case Concat():
                return self._sequence(expr.parts, rest, at_start)
            case Repeat():
                return self._repeat(expr, rest, at_start)
        raise UnsupportedSyntaxError("a look-behind must be at one character that is matched too")

    def _sequence(self, parts: tuple[Expr, ...], rest: Expr, at_start: bool) -> Expr:
        solid = (at for at, part in enumerate(parts) if not isinstance(part, Anchor | LookAround))
        first_solid = next(solid, len(parts))
        for at, part in reversed(list(enumerate(parts))):
            rest = self.followed_by(part, rest, at_start and at <= first_solid)
        return rest

    def _repeat(self, expr: Repeat, rest: Expr, at_start: bool) -> Expr:
        [body] = expr.parts
        match body.parts:
            # ((?!word).)*$ says that the word starts nowhere.
            case (LookAround(is_behind=False, negated=True) as look, Chars() as chars) if (
                isinstance(body, Concat) and rest is EMPTY
            ):
                word = concat([ANY_TEXT, self.followed_by(look.parts[0], ANY_TEXT, False)])
                return Intersection((repeat(chars, expr.least, expr.most), word), negated=True)
        if expr.most is None:
            raise UnsupportedSyntaxError("a look-around is repeated without a limit")
        tail = rest
        for done in reversed(range(expr.most)):
            tail = self.followed_by(body, tail, at_start and not done)
            tail = any_of([tail, rest]) if done >= expr.least else tail
        return tail
