"""Writes a grammar that is defined on characters for llguidance, which first cuts out lexemes.

Its lexer goes on for as long as any lexeme can, and never backs up, so `[^\\n]+` as a lexeme
swallows a full stop that should follow it. Lexemes of one character are always right, but slow.
So each part without recursion is one lexeme, and is cut up only where two readings of the same
text would disagree on whether a lexeme ends.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

from forerun.sampling.syntax.expressions import (
    EMPTY,
    NOTHING,
    AnyOf,
    Chars,
    Concat,
    Expr,
    Intersection,
    LarkWriter,
    Repeat,
    RuleRef,
    TokenRef,
    UnsupportedSyntaxError,
    any_of,
    can_be_empty,
    concat,
    joined,
    repeat,
    walk,
)
from forerun.sampling.syntax.recognizer import first_bytes

# Of the search for disagreements: about a second. Past it, every character is a lexeme.
_MOST_STEPS = 1_000_000
_STEPS_OF_A_SITE = 10
_TOKEN_BIT = 1 << 256


def write_grammar(rules: dict[str, Expr], start: str) -> str:
    grammar = _Rules(rules, start)
    writer = LarkWriter()
    for name in grammar.regular:
        writer.lines.append(f"{name.upper()}: {writer.terminal(grammar.bodies[name])}")
    try:
        roots = _Cutter(grammar).cut()
    except (_TooLargeError, RecursionError):
        bodies = {name: _by_character(body, writer) for name, body in grammar.bodies.items()}
    else:
        bodies = {name: root.written(writer) for name, root in roots.items()}
    lines = [f"{name}: {body}" for name, body in bodies.items()]
    top = grammar.start if grammar.start in bodies else grammar.start.upper()
    return "\n".join([f"start: {top}", *lines, *writer.lines])


def _by_character(expr: Expr, writer: LarkWriter) -> str:
    match expr:
        case RuleRef():
            return expr.name
        case TokenRef():
            return expr.lark
        case Chars() | Intersection():
            return writer.terminal(expr)
    return writer.rule(joined(expr, [_by_character(part, writer) for part in expr.parts]))


class _Rules:
    """The rules that the start can reach, under names that Lark takes."""

    def __init__(self, rules: dict[str, Expr], start: str) -> None:
        self._given = rules
        self._names: dict[str, str] = {}
        self._waiting: list[str] = []
        self.start = self._name(start)
        self.bodies: dict[str, Expr] = {}
        for name in self._waiting:
            self.bodies[self._names[name]] = self._renamed(_as_loop(rules[name], name))

        self._users = defaultdict(set)
        for name, body in self.bodies.items():
            for part in walk(body):
                if isinstance(part, RuleRef):
                    self._users[part.name].add(name)
        # Those without recursion or tokens, which can be lexemes; and those that match "".
        self.regular: dict[str, None] = {}
        self.nullable: dict[str, None] = {}
        for found, test in ((self.regular, self.is_regular), (self.nullable, self.can_be_empty)):
            waiting = list(self.bodies)
            while waiting:
                name = waiting.pop()
                if name not in found and test(self.bodies[name]):
                    found[name] = None
                    waiting += sorted(self._users[name])

    def is_regular(self, expr: Expr) -> bool:
        if isinstance(expr, RuleRef):
            return expr.name in self.regular
        return not isinstance(expr, TokenRef) and all(map(self.is_regular, expr.parts))

    def can_be_empty(self, expr: Expr) -> bool:
        return can_be_empty(expr, self.nullable)

    def _name(self, name: str) -> str:
        if name not in self._given:
            raise UnsupportedSyntaxError(f"the rule {name:.40} is not defined")
        if name not in self._names:
            self._names[name] = f"rule_{len(self._names)}"
            self._waiting.append(name)
        return self._names[name]

    def _renamed(self, expr: Expr) -> Expr:
        match expr:
            case RuleRef():
                return (
                    EMPTY if self._given.get(expr.name) is EMPTY else RuleRef(self._name(expr.name))
                )
            case Concat():
                return concat(map(self._renamed, expr.parts))
            case AnyOf():
                return any_of(map(self._renamed, expr.parts))
            case Repeat():
                return repeat(self._renamed(expr.parts[0]), expr.least, expr.most)
        return expr


def _as_loop(body: Expr, name: str) -> Expr:
    """Rewrites the tail recursion `a ::= x a | y` as `x* y`.

    A parser's work at each step grows with such a recursion.
    """
    again, last = _split_tail(body, name)
    return body if again is NOTHING else concat([repeat(again, 0, None), last])


def _split_tail(expr: Expr, name: str) -> tuple[Expr, Expr]:
    """What comes before the rule's name where that ends the expression, and the other cases."""
    match expr:
        case RuleRef() if expr.name == name:
            return EMPTY, NOTHING
        case Concat(parts=(*before, tail)):
            again, last = _split_tail(tail, name)
            if again is not NOTHING:
                return concat([*before, again]), concat([*before, last])
        case AnyOf():
            agains, lasts = zip(*(_split_tail(part, name) for part in expr.parts), strict=True)
            return any_of(agains), any_of(lasts)
        case Repeat(least=0, most=1):
            again, last = _split_tail(expr.parts[0], name)
            return again, any_of([last, EMPTY])
    return NOTHING, expr


class _TooLargeError(Exception):
    """The search has used up its steps."""


class _Site:
    """One occurrence of an expression. A regular rule has its own sites wherever it is used."""

    def __init__(self, expr: Expr, parent: "_Site | None", is_cut: bool) -> None:
        self.expr = expr
        self.parent = parent
        self.index = len(parent.children) if parent else 0
        self.children: list[_Site] = []
        self.is_cut = is_cut  # into its children, or else it lies within one lexeme
        self.can_be_empty = False
        # Sites that join characters where this one does, in another reading of the same text.
        self.rivals: list[set[_Site]] = []
        if parent:
            parent.children.append(self)

    @cached_property
    def first_bytes(self) -> int:
        return first_bytes(self.expr) if isinstance(self.expr, Chars) else _TOKEN_BIT

    def written(self, writer: LarkWriter) -> str:
        if not self.is_cut or isinstance(self.expr, Intersection):
            return writer.terminal(self.expr)
        if not self.children:
            return _by_character(self.expr, writer)
        return writer.rule(joined(self.expr, [child.written(writer) for child in self.children]))


# The site of a character that can come next, and the site that joins it to the one before.
# None stands for any site that is cut from the outset.
_Link = tuple[_Site, _Site | None]


class _Cutter:
    """Follows all readings of all texts at once, by the subset construction.

    It takes a rule to return to any of its callers, and a count to be any count. That can only
    cut more than is needed.
    """

    def __init__(self, rules: _Rules) -> None:
        self._rules = rules
        self._steps = 0
        self._callers: dict[str, list[_Site]] = defaultdict(list)
        self._links: dict[_Site, set[_Link]] = {}
        self._roots = {
            name: self._site(body, None)
            for name, body in rules.bodies.items()
            if name not in rules.regular
        }
        self._names = {root: name for name, root in self._roots.items()}

    def cut(self) -> dict[str, _Site]:
        """The sites of each rule that is not regular."""
        to_cut: list[_Site] = []
        for joints in self._rival_joints() if self._roots else ():
            sites = {joint for joint in joints if joint}
            if None in joints:
                to_cut += sites
            for site in sites:
                site.rivals.append(sites)
        while to_cut:
            site = to_cut.pop()
            if not site.is_cut:
                site.is_cut = True
                to_cut += [site.parent] if site.parent else []
                for rivals in site.rivals:
                    to_cut += rivals
                    rivals.clear()
        return self._roots

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooLargeError

    def _site(self, expr: Expr, parent: _Site | None) -> _Site:
        self._spend(_STEPS_OF_A_SITE)
        rules = self._rules
        if isinstance(expr, RuleRef) and expr.name in rules.regular:
            return self._site(rules.bodies[expr.name], parent)
        site = _Site(expr, parent, (not parent or parent.is_cut) and not rules.is_regular(expr))
        site.can_be_empty = rules.can_be_empty(expr)
        parts = list(expr.parts[:1] if isinstance(expr, Intersection) else expr.parts)
        if isinstance(expr, RuleRef):
            self._callers[expr.name].append(site)
        elif site.is_cut and isinstance(expr, Concat | AnyOf):
            # Regular neighbours make one lexeme.
            merge = concat if isinstance(expr, Concat) else any_of
            runs = groupby(parts, rules.is_regular)
            parts = [part for regular, run in runs for part in ([merge(run)] if regular else run)]
        for part in parts:
            self._site(part, site)
        return site

    def _rival_joints(self) -> Iterator[set[_Site | None]]:
        """The sets of sites that can join the same two characters of some text."""
        seen: set[frozenset[_Site]] = set()
        waiting: list[set[_Link]] = [
            {(site, None) for site in self._first(self._roots[self._rules.start])}
        ]
        while waiting:
            for links in self._by_first_byte(waiting.pop()):
                if len(joints := {joint for _, joint in links}) > 1:
                    yield joints
                reached = frozenset(site for site, _ in links)
                if reached not in seen:
                    seen.add(reached)
                    waiting.append({link for site in reached for link in self._after(site)})

    def _by_first_byte(self, links: set[_Link]) -> Iterator[list[_Link]]:
        by_bytes = defaultdict(list)
        for link in links:
            by_bytes[link[0].first_bytes].append(link)
        classes = [2 * _TOKEN_BIT - 1]  # of bytes that no link tells apart
        for bits in by_bytes:
            self._spend(len(classes) // 4)
            classes = [part for old in classes for part in (old & bits, old & ~bits) if part]
        for part in classes:
            found = [link for bits in by_bytes if bits & part for link in by_bytes[bits]]
            self._spend(1 + len(found))
            yield found

    def _first(self, site: _Site) -> Iterator[_Site]:
        """The sites of the characters with which a site can begin."""
        seen, stack = set(), [site]
        while stack:
            self._spend(1)
            if (site := stack.pop()) in seen:
                continue
            seen.add(site)
            if isinstance(site.expr, Chars | TokenRef):
                yield site
            elif isinstance(site.expr, RuleRef):
                stack.append(self._roots[site.expr.name])
            for child in site.children:
                stack.append(child)
                if isinstance(site.expr, Concat) and not child.can_be_empty:
                    break

    def _after(self, character: _Site) -> set[_Link]:
        if character not in self._links:
            self._links[character] = set(self._find_links(character))
        self._spend(len(self._links[character]))
        return self._links[character]

    def _find_links(self, character: _Site) -> Iterator[_Link]:
        seen, ended = set(), [character]
        while ended:
            self._spend(1)
            if (site := ended.pop()) in seen:
                continue
            seen.add(site)
            if not (parent := site.parent):
                ended += self._callers[self._names[site]]
                continue
            following, can_end = [], True
            if isinstance(parent.expr, Repeat) and parent.expr.most != 1:
                following = [site]
            elif isinstance(parent.expr, Concat):
                for at in range(site.index + 1, len(parent.children)):
                    following.append(parent.children[at])
                    if not (can_end := following[-1].can_be_empty):
                        break
            joint = None if parent.is_cut else parent
            firsts = {first for other in following for first in self._first(other)}
            if _is_loop(parent) and (loop := _loop_ended_by(character, parent)):
                # In (x+ | y)* one run of x need never follow another.
                firsts -= set(self._first(loop))
            yield from ((first, joint) for first in firsts)
            ended += [parent] if can_end else []


def _is_loop(site: _Site) -> bool:
    return isinstance(site.expr, Repeat) and site.expr.least <= 1 and site.expr.most is None


def _loop_ended_by(character: _Site, outer: _Site) -> _Site | None:
    """The regular loop around a character that is a whole alternative of an outer loop."""
    found, site = None, character.parent
    while site and site is not outer:
        if not isinstance(site.expr, AnyOf):
            found = site
        site = site.parent
    return found if site and found and _is_loop(found) and not found.is_cut else None
