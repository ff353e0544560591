"""What the parsers of GBNF and Lark share: a place in the text, and the escapes of strings."""

import re

from forerun.sampling.syntax.expressions import UnsupportedSyntaxError

ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)"
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "b": "\b", "v": "\v", "0": "\0"}


class Scanner:
    """Reads a text from left to right, and skips `blanks` before each item."""

    def __init__(self, text: str, blanks: str) -> None:
        self.text, self.at = text, 0
        self._blanks = re.compile(blanks)

    def take(self, pattern: str) -> re.Match[str] | None:
        if blanks := self._blanks.match(self.text, self.at):
            self.at = blanks.end()
        if found := re.compile(pattern, re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str, name: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        rest = self.text[self.at : self.at + 20]
        raise self.error(f"expected {name} at {repr(rest) if rest else 'the end'}")

    def error(self, reason: str) -> UnsupportedSyntaxError:
        line = self.text.count("\n", 0, self.at) + 1
        return UnsupportedSyntaxError(f"line {line}: {reason}")


def unescaped(spelling: str, keeps_backslash: bool) -> str:
    """The text of a string. Lark keeps the backslash of an escape that means nothing."""

    def meaning(found: re.Match[str]) -> str:
        code = found[0][1:]
        if len(code) > 1:
            return chr(int(code[1:], 16))
        if code in _CONTROLS or code in "\"'\\/":
            return _CONTROLS.get(code, code)
        if code.isalnum() and not keeps_backslash:
            raise UnsupportedSyntaxError(f"\\{code} is not an escape")
        return found[0] if keeps_backslash else code

    text = re.sub(ESCAPE, meaning, spelling, flags=re.DOTALL)
    # Two escapes may spell one character, as in JSON.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
