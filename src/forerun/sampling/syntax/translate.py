"""Tells which dialect a grammar is in, and translates it for llguidance."""

import re
from collections.abc import Mapping
from contextlib import suppress

from llguidance import regex_to_lark

from forerun.errors import RequestError
from forerun.sampling.syntax.expressions import LarkWriter, UnsupportedSyntaxError
from forerun.sampling.syntax.gbnf import GbnfParser, is_gbnf
from forerun.sampling.syntax.lark import LarkParser
from forerun.sampling.syntax.lexemes import write_grammar
from forerun.sampling.syntax.regex import RegexParser, as_rust, whole_matches

# A grammar that begins so is in llguidance's dialect, and is left as it is.
NATIVE = "%llguidance {}\n"
_START = re.compile(r"(?m)^[ \t]*(?:%llguidance\b|[!?]{0,2}start\b)")
# Signs of Python's or JavaScript's syntax that Rust's refuses: \Z, \<, [\w-.], [^], a surrogate
# pair, {,3} and a brace that stands for itself.
_NOT_RUST = re.compile(
    r"\\[Z<>]|\\[dswDSW]-[^\]]|\[\^\]|\\u[dD][89abAB]|(?<!\\)(?<!\\[pPxu])\{(?!\d+,?\d*\})"
)


def regex_as_lark(regex: str) -> str:
    """A grammar for the texts that match whole. Only look-arounds are beyond llguidance."""
    if not re.search(r"\(\?<?[=!]", regex):
        return f"{NATIVE}start: /{regex_to_lark(_in_rusts_syntax(regex), use_ascii='d')}/"
    writer = LarkWriter()
    try:
        start = writer.terminal(whole_matches(RegexParser(regex, portable=True).parse()))
    except (UnsupportedSyntaxError, RecursionError) as error:
        raise RequestError(f"The regex is invalid or not supported: {error}.") from None
    return "\n".join([f"{NATIVE}start: {start}", *writer.lines])


def _in_rusts_syntax(regex: str) -> str:
    """What cannot be parsed here stays as it is, for llguidance to judge."""
    if _NOT_RUST.search(regex):
        with suppress(UnsupportedSyntaxError, RecursionError):
            return as_rust(RegexParser(regex).parse()) or regex
    return regex


def as_lark(grammar: str, vocabulary: Mapping[str, int] | None = None) -> str:
    """GBNF or Lark in llguidance's dialect. `vocabulary` is for the tokens that GBNF names."""
    if grammar.startswith(NATIVE):
        return grammar
    try:
        if is_gbnf(grammar):
            return NATIVE + write_grammar(GbnfParser(grammar, vocabulary or {}).rules(), "root")
        try:
            rules, start = LarkParser(grammar).rules()
        except UnsupportedSyntaxError as error:
            if _START.search(grammar):
                return grammar  # llguidance extends Lark, and names the faults that it finds
            raise RequestError(
                "The grammar is neither Lark with a rule `start` nor GBNF with a rule `root` "
                f"({error})."
            ) from None
        return NATIVE + write_grammar(rules, start)
    except UnsupportedSyntaxError as error:
        raise RequestError(f"The grammar is invalid or not supported: {error}.") from None
    except RecursionError:
        raise RequestError("The grammar is too complex: its groups nest too deep.") from None
