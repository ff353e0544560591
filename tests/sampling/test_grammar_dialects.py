"""GBNF and Lark mean what they say on characters, however they are divided into rules."""

import itertools
import random
import re

import pytest

from forerun import ForerunError, SamplingParams
from forerun.sampling.syntax import lexemes
from forerun.sampling.syntax.translate import as_lark
from support.grammars import language, start_of, takes
from support.runs import answer, plain

LONGEST = 5
NAMES = ["root", "start", "a-b", "a_b"]
SIGNS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3)}


def random_expression(rng, depth):
    kind = rng.choice(["text", "class", "rule"] + ["all", "all", "any", "repeat"] * 2 * bool(depth))
    if kind == "text":
        return kind, "".join(rng.choices("abc", k=rng.choice([0, 1, 1, 2, 3])))
    if kind == "class":
        return kind, "".join(rng.sample("abc", rng.randint(1, 3)))
    if kind == "rule":
        return kind, rng.randrange(len(NAMES))
    if kind == "repeat":
        return kind, (random_expression(rng, depth - 1), rng.choice(list(SIGNS)))
    return kind, [random_expression(rng, depth - 1) for _ in range(rng.randint(2, 3))]


def spelt(expression, is_lark):
    kind, value = expression
    if kind == "text":
        return f'"{value}"'
    if kind == "class":
        return f"/[{value}]/" if is_lark else f"[{value}]"
    if kind == "rule":
        return ["start", "b", "c", "d"][value] if is_lark else NAMES[value]
    if kind == "repeat":
        return f"({spelt(value[0], is_lark)}){value[1]}"
    return f"({(' ' if kind == 'all' else ' | ').join(spelt(part, is_lark) for part in value)})"


def joined(ones, others):
    return {a + b for a in ones for b in others if len(a) + len(b) <= LONGEST}


def texts_of(expression, known):
    """The oracle: the short texts of an expression, given those known for each rule."""
    kind, value = expression
    if kind in ("text", "class"):
        return {value} if kind == "text" else set(value)
    if kind == "rule":
        return known[value]
    if kind == "repeat":
        least, most = SIGNS[value[1]]
        powers = itertools.accumulate([texts_of(value[0], known)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])
    parts = [texts_of(part, known) for part in value]
    return set().union(*parts) if kind == "any" else list(itertools.accumulate(parts, joined))[-1]


@pytest.mark.parametrize("dialect", ["gbnf", "lark", "gbnf by character"])
def test_random_grammars_take_exactly_their_texts(dialect, monkeypatch):
    if dialect == "gbnf by character":
        monkeypatch.setattr(lexemes, "_MOST_STEPS", 0)
    rng, is_lark, tried = random.Random(dialect), dialect == "lark", 0
    while tried < 40:
        rules = [random_expression(rng, 2) for _ in NAMES]
        known = [set() for _ in rules]
        while known != (known := [texts_of(rule, known) for rule in rules]):
            pass
        if len(known[0]) < 3:
            continue
        grammar = "\n".join(
            spelt(("rule", at), is_lark) + (": " if is_lark else " ::= ") + spelt(rule, is_lark)
            for at, rule in enumerate(rules)
        )
        assert language(start_of(grammar=grammar), "abc", LONGEST) == known[0], grammar
        tried += 1


SUMS = """
    // Sums, as the tutorials of Lark write them.
    ?start: sum
    ?sum: product
        | sum "+" product   -> add
        // a comment between two bars

        | sum "-" product   -> subtract
    !product.2: atom ("*" atom)*
    ?atom: NUMBER | NAME | "(" sum ")" | _list{atom, ","}
    _list{item, sign}: "[" [item (sign item)*] "]"
    NAME.-1: ("a".."z" | "_")~1..3
    %import common.NUMBER
    %import common (WS_INLINE, SH_COMMENT)
    %ignore WS_INLINE
    %ignore SH_COMMENT
"""
CASES = [
    ('root ::= text "."\ntext ::= [^\\n]+', ["a.", "a.b.", ".."], ["a", ".", "a\n."]),
    ('root ::= "(" root ")" | text "."\ntext ::= [^\\n]+', ["(a.)", "(.).", "(a)."], ["(a.))"]),
    ('start: TEXT "."\nTEXT: /[^\\n]+/', ["a.", "a.b."], ["a"]),
    (r'root ::= "\u00e9\x41\U0001F600\t\"\\" [\u00e0-\u00e5]', ['éA😀\t"\\ä'], ['éA😀\t"\\a']),
    ('root ::= "é" root | "è"', ["ééè"], ["é"]),
    ('root ::= start "!"\nstart ::= "go"', ["go!"], ["go"]),
    ('root ::= "a"\n  | "b" # why\n\n  # not\n  | "c" |\n "d"', ["a", "b", "c", "d"], ["ab", ""]),
    ('# first\r\nroot ::=\r\n  A a\r\n  a-a a_a\r\nA ::= "1"\r\na ::= "2"\r\n'
     'a-a ::= "3"\r\na_a ::= "4"\r\n', ["1234"], ["2234", "1244"]),
    ('root ::= | "a"{2} | "b"{ 2, } | "c"{0,1} "d"{0}', ["", "aa", "bbb", "c"], ["a", "b", "cd"]),
    ("root ::= . [-+] [a-] [\\]\\[^&~] [^a-y#]", ["\n+-]z", "é-a^é"], ["x+b]z", "x+a]#"]),
    ('root ::= "#" "::=" "start:" "|"', ["#::=start:|"], [""]),
    ('root ::= [a-z] root | "."', ["a" * 3000 + "."], ["a"]),
    (SUMS, ["1+2", " (a - 1.5e3) * b # so", "[1, [ ], ab]"], ["1+", "abcd", "[1,]", "1 2"]),
    ('start: "select"i /".*?"/ /\\/+/', ['SeLect"a"/'], ['select"a"b"/']),
    ('start: a\na: "x"\n%extend a: "y"\nb: "z"', ["x", "y"], ["z"]),
    ('start: "(" ")"\n%import common (WS, SH_COMMENT)\n%ignore WS\n%ignore SH_COMMENT',
     ["( # x\n) # y"], ["( # x)"]),
    ("query: 'a' | 'b' query", ["bba"], ["b"]),
    ('start: S\n%import common.ESCAPED_STRING -> S', ['"a\\"b"'], ['"a"b"']),
    ('?start: "=" %json {"type": "integer"}', ["=12"], ["=a"]),
]  # fmt: skip


@pytest.mark.parametrize(("grammar", "good", "bad"), CASES, ids=range(len(CASES)))
def test_spellings(grammar, good, bad):
    start = start_of(grammar=grammar)
    assert [text for text in good + bad if takes(start, text)] == good


@pytest.mark.parametrize("text", ['"<" [^>]* ">"', "[a-z]+"])
def test_a_part_that_nothing_runs_into_stays_one_lexeme(text):
    grammar = f'root ::= "[" (root | text)* "]"\ntext ::= {text}'
    rules = [line for line in as_lark(grammar).splitlines() if line[0].islower()]
    assert rules and not any("/" in rule for rule in rules)


def test_a_named_part_changes_no_token_and_tokens_can_be_named(tiny):
    llm = plain(tiny, threads=1)

    def answers(grammar, bias=None):
        options = {"structured_outputs": {"grammar": grammar}, "max_tokens": 300}
        return [
            answer(llm, "a", SamplingParams(seed=i, logit_bias=bias, **options)) for i in (1, 2)
        ]

    to_the_end = {llm.get_tokenizer().convert_tokens_to_ids("."): 5, 0: 8}
    named = answers('root ::= text "."\ntext ::= [^\\n]+', to_the_end)
    whole = answers('root ::= [^\\n]+ "."', to_the_end)
    assert [found.token_ids for found in named] == [found.token_ids for found in whole]
    assert all(found.finish_reason == "stop" and found.text.endswith(".") for found in named)
    for found in answers("root ::= <|start|> !<|start|> <[70-71]>"):
        assert found.token_ids[0] == 1 != found.token_ids[1] and found.token_ids[2] in (70, 71)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("root ::= missing", "missing is not defined"),
        ('top ::= "a"', "root is not defined"),
        ('root ::= "a"\nb ::= ("b"', "line 2: expected a closing parenthesis"),
        ('root ::= "a', "line 1"),
        ('root ::= "\\q"', "\\q is not an escape"),
        ('root ::= "\\ud800"', "surrogate"),
        ('root ::= "a"{3,2}', "wrong order"),
        ("root ::= " + "(" * 5000, "too complex"),
        ("top: t{top}\nt{x}: t{t{x}}", "without end"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named(grammar, words):
    with pytest.raises(ForerunError, match=re.escape(words)):
        as_lark(grammar)


@pytest.mark.parametrize(
    "regex",
    [
        "(?!ab)[ab]+",
        "(?=.*a)(?=.*b)(?!.*cc).{2,4}",
        "a(?=b)..|c(?!$)a*",
        "((?!ab).)*",
        "((?!c)[a-c]{1,2}(?<!b)c)+",
        "(a(?!b)){0,2}[bc]",
        "(?!^a*$)(a|b$)c?",
    ],
)
def test_look_arounds_in_a_regex(regex):
    texts = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product("abc", repeat=n)]
    expected = {text for text in texts if re.fullmatch(regex, text)}
    assert language(start_of(regex=regex), "abc", LONGEST) == expected


@pytest.mark.parametrize(
    "regex", [r"a{1,2}\Z", "a{,2}-", r"[\d-a]{2}", r"{a+}", "^a{-}$", r"(?i)A{,1}\.?", r"\d-a|\<"]
)
def test_a_regex_in_pythons_syntax(regex):
    letters, oracle = "a1-{}<", regex.replace(r"\d-a]", r"\d\-a]")
    texts = ["".join(each) for size in range(5) for each in itertools.product(letters, repeat=size)]
    expected = {text for text in texts if re.fullmatch(oracle, text)}
    assert language(start_of(regex=regex), letters, 4) == expected
