"""Parses the grammars of the Lark toolkit. What only shapes a parse tree is read and dropped."""

from forerun.sampling.syntax.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    Chars,
    Concat,
    Expr,
    Intersection,
    Repeat,
    RuleRef,
    UnsupportedSyntaxError,
    any_of,
    can_be_empty,
    concat,
    counts,
    escaped,
    exactly,
    repeat,
)
from forerun.sampling.syntax.recognizer import first_bytes
from forerun.sampling.syntax.regex import RegexParser, is_plain
from forerun.sampling.syntax.scanner import Scanner, unescaped

_COMMENT = r"(?:#|//)[^\n]*(?![^\n])"
_LINE_ENDS = rf"(?:\s|{_COMMENT})*"
_NAME = r"_*[A-Za-z](?:\w|-(?!>))*"
_STRING = r"""(?:"((?:\\.|[^"\\\n])*)"|'((?:\\.|[^'\\\n])*)')"""
_LINE_BREAK, _PRINTABLE = 1 << ord("\n"), (1 << 0x7F) - (1 << 0x20)  # sets of bytes
_MOST_INSTANCES = 200
_Argument = tuple[str, Expr]  # of a template: its spelling, and its meaning
# Names that no grammar can spell.
_IGNORED, _WHOLE = "%ignore", "%whole"

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = r"[eE][+-]?[0-9]+"
_FLOAT = rf"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|[0-9]+)"}
# The terminals of `%import common`.
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{regex}" for name, regex in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


class LarkParser(Scanner):
    """Parses Lark into expression trees by rule name.

    Text that is ignored may stand before each terminal of a rule, and at the very end.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text, rf"(?:[^\S\n]|\\[^\S\n]*\n|{_COMMENT})*")
        self._rules: dict[str, Expr] = {}
        self._ignored: list[Expr] = []
        self._in_terminal = False
        # A template is parsed again for each use, from where its body starts.
        self._templates: dict[str, tuple[list[str], int]] = {}
        self._uses: dict[str, tuple[str, list[_Argument]]] = {}
        self._arguments: dict[str, _Argument] = {}  # by parameter

    def rules(self) -> tuple[dict[str, Expr], str]:
        """The rules, and the name of the one that the whole text matches."""
        while self.take(_LINE_ENDS) and not self.take(r"\Z"):
            self._statement()
            self.expect(r"\n|\Z", "the line's end")
        # vLLM starts from the first rule if none is named start.
        first = next((name for name in self._rules if not _is_terminal(name)), "start")
        start = RuleRef("start" if "start" in self._rules else first)
        self._instantiate_templates()
        # A line comment must not stop short, or its rest would be read as the text itself.
        comments = [expr for expr in self._ignored if self._runs_to_line_end(expr)]
        ignored = [expr for expr in self._ignored if expr not in comments]
        line_end = exactly("\n" if any(map(self._takes_line_break, ignored)) else "")
        ignored += [concat([comment, line_end]) for comment in comments]
        self._rules[_IGNORED] = repeat(any_of(ignored), 0, None)
        self._rules[_WHOLE] = concat([start, RuleRef(_IGNORED), repeat(any_of(comments), 0, 1)])
        return self._rules, _WHOLE

    def _runs_to_line_end(self, expr: Expr) -> bool:
        match expr:
            case RuleRef() if expr.name in self._rules:
                return self._runs_to_line_end(self._rules[expr.name])
            case Concat(parts=(*_, last)):
                return self._runs_to_line_end(last)
            case Repeat(parts=(Chars() as chars,), most=None):
                return first_bytes(chars) & (_PRINTABLE | _LINE_BREAK) == _PRINTABLE
        return False

    def _takes_line_break(self, expr: Expr) -> bool:
        match expr:
            case RuleRef() if expr.name in self._rules:
                return self._takes_line_break(self._rules[expr.name])
            case Concat():
                solid = [part for part in expr.parts if not can_be_empty(part)]
                return len(solid) == 1 and self._takes_line_break(solid[0])
            case Chars():
                return bool(first_bytes(expr) & _LINE_BREAK)
        return any(map(self._takes_line_break, expr.parts))

    def _statement(self) -> None:
        if self.take(r"%ignore\b"):
            self._in_terminal = True
            self._ignored.append(self._alternatives())
        elif self.take(r"%import\b"):
            self._import()
        else:
            self._definition()

    def _import(self) -> None:
        self.expect(r"common\b", "common, the only module that can be imported")
        if found := self.take(r"\(([\w\s,]+)\)"):
            names = {name: name for name in found[1].replace(",", " ").split()}
        else:
            found = self.expect(r"\.(\w+)(?:[ \t]*->[ \t]*(\w+))?", "a terminal's name")
            names = {found[2] or found[1]: found[1]}
        for name, original in names.items():
            if original not in _COMMON:
                raise self.error(f"common has no terminal {original:.40}")
            self._rules[name] = RegexParser(_COMMON[original]).parse()

    def _definition(self) -> None:
        change = self.take(r"%(override|extend)\b")
        name = self.expect(rf"[!?]{{0,2}}({_NAME})", "a rule")[1]
        parameters = self.take(r"\{([\w\s,]+)\}")
        self.take(r"\.\s*[+-]?\d+")
        self.expect(":", "a colon")
        self._in_terminal = _is_terminal(name)
        if parameters:
            self._templates[name] = parameters[1].replace(",", " ").split(), self.at
            uses = dict(self._uses)
            self._alternatives()
            self._uses = uses
            return
        if (name in self._rules) != bool(change):
            raise self.error(f"{name:.40} is {'not defined yet' if change else 'defined twice'}")
        earlier = [self._rules[name]] if change and change[1] == "extend" else []
        self._rules[name] = any_of([*earlier, self._alternatives()])

    def _instantiate_templates(self) -> None:
        self._in_terminal = False
        while waiting := [use for use in self._uses if use not in self._rules]:
            for use in waiting:
                name, arguments = self._uses[use]
                parameters, self.at = self._templates.get(name, ([], self.at))
                if len(parameters) != len(arguments):
                    raise self.error(f"no template {name:.40} takes {len(arguments)} arguments")
                if len(self._uses) > _MOST_INSTANCES or len(use) > _MOST_INSTANCES:
                    raise self.error(f"the template {name:.40} grows without end")
                self._arguments = dict(zip(parameters, arguments, strict=True))
                self._rules[use] = self._alternatives()

    def _alternatives(self) -> Expr:
        options: list[list[Expr]] = [[]]
        while True:
            if self.take(rf"{_LINE_ENDS}\|"):
                options.append([])
            elif self.take(r"(?=[\n)\]])|\Z"):
                return any_of(map(concat, options))
            elif not self.take(rf"->\s*{_NAME}"):
                options[-1].append(self._repeated(self._atom()))

    def _repeated(self, atom: Expr) -> Expr:
        if found := self.take(r"~\s*(\d+)(?:\s*\.\.\s*(\d+))?"):
            return repeat(atom, *counts(f"{{{found[1]},{found[2] or found[1]}}}"))
        found = self.take(r"[*+?]|\{\s*(?:\d+\s*(?:,\s*\d*)?|,\s*\d+)\s*\}")
        return repeat(atom, *counts(found[0])) if found else atom

    def _atom(self) -> Expr:
        if found := self.take(r"[(\[]"):
            group = self._alternatives()
            self.expect(r"\)" if found[0] == "(" else r"\]", "the group's end")
            return group if found[0] == "(" else repeat(group, 0, 1)
        if found := self.take(_NAME):
            if found[0] in self._arguments:
                return self._arguments[found[0]][1]
            if self.take(r"\{(?!\s*[\d,])"):
                return self._template_use(found[0])
            if not _is_terminal(found[0]):
                return RuleRef(found[0])
        terminal = RuleRef(found[0]) if found else self._literal()
        return terminal if self._in_terminal else concat([RuleRef(_IGNORED), terminal])

    def _template_use(self, name: str) -> Expr:
        arguments: list[_Argument] = []
        while not arguments or self.take(","):
            self.expect(r"(?![(\[])", "a name or a literal")
            start, argument = self.at, self._atom()
            spelling = self.text[start : self.at].strip()
            own = argument.name if isinstance(argument, RuleRef) else spelling
            arguments.append(self._arguments.get(spelling, (own, argument)))
        self.expect(r"\}", "a closing brace")
        use = f"{name}{{{','.join(spelling for spelling, _ in arguments)}}}"
        self._uses.setdefault(use, (name, arguments))
        return RuleRef(use)

    def _literal(self) -> Expr:
        if found := self.take(r"/((?:\\.|[^/\\])+)/([imsux]*)"):
            parser = RegexParser(found[1], found[2])
            expr = parser.parse()
            if not is_plain(expr):
                raise self.error("a terminal cannot have an anchor or this look-around")
            if parser.has_lazy_repeat:  # it ends as soon as it can
                return Intersection((expr, concat([expr, ANY_CHAR, ANY_TEXT])), negated=True)
            return expr
        text = self._string()
        if self.take(r"\.\."):
            last = self._string()
            if len(text) != 1 or len(last) != 1:
                raise UnsupportedSyntaxError("a range needs one character at each end")
            return Chars(f"[{escaped(text)}-{escaped(last)}]")
        if self.take(r"(?<=[\"'])i(?!\w)"):
            return concat(Chars(f"(?i:{escaped(letter)})") for letter in text)
        return exactly(text)

    def _string(self) -> str:
        found = self.expect(_STRING, "a text, a regex or a name")
        return unescaped(found[1] or found[2] or "", keeps_backslash=True)


def _is_terminal(name: str) -> bool:
    return name.isupper()
