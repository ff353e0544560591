"""The shapes of the strings, numbers and listed values that fit a case."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Any

from llguidance import LLMatcher

from forerun.sampling.schema.cases import Case, bounds, held
from forerun.sampling.schema.document import identity, refusal, type_of
from forerun.sampling.schema.shapes import (
    NumberShape,
    Shape,
    StringShape,
    UnionShape,
    UnsatisfiableError,
    ValuesShape,
)
from forerun.sampling.schema.string_formats import format_regex
from forerun.sampling.syntax.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    Expr,
    Intersection,
    UnsupportedSyntaxError,
    any_of,
    exactly,
    repeat,
)
from forerun.sampling.syntax.recognizer import Recognizer
from forerun.sampling.syntax.regex import RegexParser, as_rust, texts_containing

# llguidance holds a bound as a double and then as an int64. This is the largest that is both.
_LARGEST = 2**63 - 1024
# Some of the patterns that begin so lack an anchor at the end, and so take any text.
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"


def pattern_texts(pattern: str, keyword: str, negated: bool = False) -> tuple[Expr, str | None]:
    """The strings that fit a pattern, and the pattern in Rust's syntax if that can say it."""
    try:
        anchor = "$" if pattern.startswith(_PYDANTIC_DECIMAL) and not negated else ""
        expr = RegexParser(pattern + anchor, portable=True).parse(negated)
        return texts_containing(expr), as_rust(expr)
    except UnsupportedSyntaxError as error:
        raise refusal(keyword, f"in {pattern!r:.80}, {error}") from None


@lru_cache(maxsize=64)
def _format_texts(regex: str) -> tuple[Expr, str]:
    return RegexParser(regex, portable=True).parse(), f"^(?:{regex})$"


def string_shape(case: Case, with_formats: bool = True) -> StringShape:
    least, most = bounds(case, "Length")
    if least > most:
        raise UnsatisfiableError(f"minLength {least} is over maxLength {most}")
    wanted = [pattern_texts(pattern, "pattern") for pattern in held(case, "pattern")]
    names = held(case, "format") or held(case, "contentEncoding")
    regexes = [format_regex(name, bool(wanted), most) for name in names if with_formats]
    wanted += [_format_texts(regex) for regex in dict.fromkeys(regexes) if regex]
    unwanted = [
        pattern_texts(negated["pattern"], "not", negated=True)[0]
        if "pattern" in negated
        else any_of(exactly(value) for value in negated["enum"] if isinstance(value, str))
        for negated in held(case, "not")
    ]

    limit = None if most == math.inf else int(most)
    texts = repeat(ANY_CHAR, least, limit) if least or limit is not None else ANY_TEXT
    for expr, _ in wanted:
        texts = expr if texts is ANY_TEXT else Intersection((texts, expr))
    for expr in unwanted:
        texts = Intersection((texts, expr), negated=True)
    patterns = [rust for _, rust in wanted if rust is not None]
    is_native = not unwanted and len(patterns) == len(wanted)
    if (unwanted or held(case, "pattern")) and with_formats and Recognizer(texts).is_empty():
        raise UnsatisfiableError("no string fits its pattern")
    return StringShape(least, limit, texts, patterns if is_native else None)


def values_shape(case: Case, values: list[Any]) -> ValuesShape:
    """Those of the values that fit. One that the schema lists is taken to have its format."""
    banned = {identity(value) for negated in held(case, "not") for value in negated.get("enum", ())}
    kept = [value for value in values if identity(value) not in banned]
    if any(isinstance(value, str) for value in kept):
        texts = string_shape(case, with_formats=False).texts
        if texts is not ANY_TEXT:
            strings = Recognizer(texts)
            kept = [value for value in kept if not isinstance(value, str) or strings.takes(value)]
    kept = [value for value in kept if type(value) not in (int, float) or _fits(value, case)]
    if not kept:
        raise UnsatisfiableError("its keyword enum or const lists no value that fits")
    return ValuesShape(kept)


def _fits(number: float, case: Case) -> bool:
    return (
        all(number >= bound for bound in held(case, "minimum"))
        and all(number <= bound for bound in held(case, "maximum"))
        and all(number > bound for bound in held(case, "exclusiveMinimum"))
        and all(number < bound for bound in held(case, "exclusiveMaximum"))
        and all(not Fraction(str(number)) % Fraction(str(n)) for n in held(case, "multipleOf"))
    )


def number_shape(case: Case, kind: str) -> Shape:
    banned = [value for negated in held(case, "not") for value in negated.get("enum", ())]
    gaps = sorted({value for value in banned if type_of(value) in ("integer", "number")})
    options: list[Shape] = [
        shape
        for low, high in pairwise([-math.inf, *gaps, math.inf])
        for shape in _range((*case, {"exclusiveMinimum": low, "exclusiveMaximum": high}), kind)
    ]
    if not options:
        raise UnsatisfiableError(f"no {kind} fits its minimum, maximum and multipleOf")
    return UnionShape(options) if len(options) > 1 else options[0]


def _range(case: Case, kind: str) -> Iterator[NumberShape]:
    """Yields the shape of the numbers within a case's bounds, unless there are none."""
    low, is_low_open = _least(held(case, "minimum"), held(case, "exclusiveMinimum"), kind)
    negated = ([-n for n in held(case, keyword)] for keyword in ("maximum", "exclusiveMaximum"))
    high, is_high_open = _least(next(negated), next(negated), kind)
    high = -high
    if low > high or (low == high and (is_low_open or is_high_open)):
        return
    if low > _LARGEST or high < -_LARGEST:
        raise refusal(
            "minimum" if low > 0 else "maximum", "numbers past 64 bits cannot be required"
        )
    # An open end next to a bound of 19 digits overflows too.
    if low >= 10**17 or high <= -(10**17):
        low, high = max(low, -_LARGEST), min(high, _LARGEST)
    # llguidance lets an open whole bound through if the other lies within the same unit.
    if high - low < 1:
        margin = 10.0 ** (math.floor(math.log10(high - low or 1)) - 6)
        if is_low_open and not low % 1:
            low, is_low_open = max(low + margin, math.nextafter(low, high)), False
        if is_high_open and not high % 1:
            high, is_high_open = min(high - margin, math.nextafter(high, low)), False
    keywords: dict[str, Any] = {"type": kind}
    if low > -math.inf:
        keywords["exclusiveMinimum" if is_low_open else "minimum"] = low
    if high < math.inf:
        keywords["exclusiveMaximum" if is_high_open else "maximum"] = high
    if steps := held(case, "multipleOf"):
        keywords["allOf"] = [{"multipleOf": step} for step in steps]
        if fault := LLMatcher.validate_grammar(f"start: %json {json.dumps(keywords)}"):
            if "Unsatisfiable" in fault:
                return
            raise refusal("multipleOf", f"{steps[0]!r:.30} has too many digits for llguidance")
    yield NumberShape(keywords)


def _least(closed: list[float], opened: list[float], kind: str) -> tuple[float, bool]:
    """The lower bound, moved up to one that llguidance holds exactly, and whether it is open."""
    bound, is_open = max([(n, False) for n in closed] + [(n, True) for n in opened])
    if bound == -math.inf:
        return bound, False
    if kind == "integer":
        bound, is_open = math.floor(bound) + 1 if is_open else math.ceil(bound), False
    if abs(bound) > _LARGEST:
        return (bound if bound > 0 else -_LARGEST), False
    if float(bound) < bound:
        return math.nextafter(float(bound), math.inf), False
    return bound, is_open
