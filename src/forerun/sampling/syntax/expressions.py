"""The expression tree that regexes and grammars are parsed into, and its spelling in Lark."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cache


class UnsupportedSyntaxError(Exception):
    """A text has no expression tree. The message says what is in the way."""


class Expr:
    """A set of texts. Expressions are compared by identity, and may share parts."""

    parts: tuple["Expr", ...]


@dataclass(eq=False)
class Chars(Expr):
    """Any one character of a set."""

    parts = ()
    regex: str  # in Rust's syntax
    only: str | None = None  # the character, if there is just one


@dataclass(eq=False)
class Concat(Expr):
    """The parts, one after another."""

    parts: tuple[Expr, ...]


@dataclass(eq=False)
class AnyOf(Expr):
    """Any one of the parts."""

    parts: tuple[Expr, ...]


@dataclass(eq=False)
class Repeat(Expr):
    """The part, from `least` to `most` times. None is no limit."""

    parts: tuple[Expr]
    least: int
    most: int | None


@dataclass(eq=False)
class Intersection(Expr):
    """What matches both parts or, if `negated`, the first and not the second."""

    parts: tuple[Expr, Expr]
    negated: bool = False


@dataclass(eq=False)
class RuleRef(Expr):
    """A reference to a rule by name."""

    parts = ()
    name: str


@dataclass(eq=False)
class TokenRef(Expr):
    """One token of the model's, such as `<[1000]>`."""

    parts = ()
    lark: str


EMPTY = Concat(())
NOTHING = Chars(r"[^\s\S]")
ANY_CHAR = Chars(r"[\s\S]")
ANY_TEXT = Repeat((ANY_CHAR,), 0, None)
SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def escaped(character: str) -> str:
    """A character as it can stand anywhere in a regex."""
    if not character.isascii():
        return f"\\x{{{ord(character):x}}}"
    return character if character.isalnum() else f"\\x{ord(character):02x}"


def char(character: str) -> Chars:
    if "\ud800" <= character <= "\udfff":
        raise UnsupportedSyntaxError("a lone surrogate is no character")
    return Chars(escaped(character), character)


def concat(parts: Iterable[Expr]) -> Expr:
    kept = tuple(part for part in parts if part is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    return Concat(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def any_of(parts: Iterable[Expr]) -> Expr:
    kept = tuple(part for part in parts if part is not NOTHING)
    return AnyOf(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(part: Expr, least: int, most: int | None) -> Expr:
    if most is not None and most < least:
        raise UnsupportedSyntaxError(f"the counts {{{least},{most}}} are in the wrong order")
    if most == 0 or part is EMPTY or (part is NOTHING and not least):
        return EMPTY
    return Repeat((part,), least, most)


def exactly(text: str) -> Expr:
    return concat(map(char, text))


def counts(text: str) -> tuple[int, int | None]:
    """The least and most repetitions that `*`, `+`, `?`, `{2}`, `{2,}` or `{2,5}` allows."""
    if text in SIGNS:
        return SIGNS[text]
    least, comma, most = (part.strip() for part in text[1:-1].partition(","))
    if max(len(least), len(most)) > 9:
        raise UnsupportedSyntaxError(f"the count {text:.30} is too large")
    return int(least or 0), int(most) if most else None if comma else int(least)


def suffix(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def walk(expr: Expr) -> Iterator[Expr]:
    """The expression and all within it, each once."""
    seen, stack = {expr}, [expr]
    while stack:
        yield (found := stack.pop())
        stack += (new := [part for part in dict.fromkeys(found.parts) if part not in seen])
        seen.update(new)


def can_be_empty(whole: Expr, empty_rules: Container[str] = ()) -> bool:
    @cache
    def can(expr: Expr) -> bool:
        match expr:
            case Concat():
                return all(map(can, expr.parts))
            case Repeat(least=0):
                return True
            case Intersection():
                return can(expr.parts[0]) and can(expr.parts[1]) != expr.negated
            case RuleRef():
                return expr.name in empty_rules
        return any(map(can, expr.parts))

    return can(whole)


def literal(text: str) -> str:
    """Lark's expression for this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def nested(lark: str) -> str:
    """Lark's expression for a whole grammar, whose names stay its own."""
    return f"%lark {{\n{lark}\n}}"


class LarkWriter:
    """Collects the lines of a grammar. Each group gets a name, as llguidance limits nesting."""

    def __init__(self, spell: Callable[[Chars], str] | None = None) -> None:
        self.lines: list[str] = []
        self._spell = spell
        self._names: dict[tuple[str, str], str] = {}
        self._terminals: dict[Expr, str] = {}

    def rule(self, body: str) -> str:
        """The name of a rule with this body."""
        return self._named("part", body)

    def lexeme(self, body: str) -> str:
        """The name of a terminal with this body."""
        return self._named("PART", body)

    def terminal(self, expr: Expr) -> str:
        """The expression as one lexeme. A rule that it refers to must be written in capitals."""
        if expr not in self._terminals:
            self._terminals[expr] = self._terminal(expr)
        return self._terminals[expr]

    def _terminal(self, expr: Expr) -> str:
        if isinstance(expr, RuleRef):
            return expr.name.upper()
        if isinstance(expr, Chars):
            if self._spell:
                return self.lexeme(self._spell(expr))
            return literal(expr.only) if expr.only else f"/{expr.regex}/"
        if isinstance(expr, Concat) and not (self._spell and expr.parts):
            text = [part.only for part in expr.parts if isinstance(part, Chars) and part.only]
            if len(text) == len(expr.parts):
                return literal("".join(text))
        return self.lexeme(joined(expr, [self.terminal(part) for part in expr.parts]))

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = f"{prefix}_{len(self._names)}"
            self.lines.append(f"{name}: {body}")
        return self._names[prefix, body]


def joined(expr: Expr, parts: list[str]) -> str:
    """Lark's expression for a group, given those for its parts."""
    match expr:
        case AnyOf():
            return " | ".join(parts)
        case Repeat():
            return parts[0] + suffix(expr.least, expr.most)
        case Intersection():
            return (" & ~" if expr.negated else " & ").join(parts)
    return " ".join(parts) or '""'
