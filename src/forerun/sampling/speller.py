"""Spells fixed texts in Lark, for a vocabulary in which some tags are tokens that are not text."""

import re
from collections.abc import Mapping

from forerun.checkpoints.markers import any_of
from forerun.sampling.syntax.expressions import literal, nested

# The lexer never backs up, so texts that may begin alike are cut into short lexemes. One that may
# also be the start of a JSON answer is cut as JSON is.
_LEXEME = re.compile(r"(?s)\w+|.")
_JSON_LEXEME = re.compile(r'(?s)"[^"]*"|[:,] |\w+|.')


class Speller:
    """Lark's expressions for texts. `special` has the ids of the tokens that no regex matches."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._pattern = re.compile(f"({any_of(special).pattern})")

    def spell(self, text: str, as_json: bool = False) -> str:
        lexemes = _JSON_LEXEME if as_json else _LEXEME
        parts = (
            f"<[{self._special[part]}]>"
            if at % 2
            else " ".join(map(literal, lexemes.findall(part)))
            for at, part in enumerate(self._pattern.split(text))
        )
        return " ".join(filter(None, parts))

    def split(self, text: str) -> tuple[str, str]:
        """The text before its first special token, and the rest."""
        plain = self._pattern.split(text, 1)[0]
        return plain, text[len(plain) :]

    def text_until(self, tag: str) -> str:
        """Any text up to and including a tag."""
        plain, rest = self.split(tag)
        if not rest:
            return nested(f"start: text\ntext[lazy]: /(?s:.*)/ {literal(tag)}")
        text = nested(f"start: TEXT\nTEXT: /(?s:.*)/ {literal(plain)}") if plain else "/(?s:.+)/?"
        return f"{text} {self.spell(rest)}"
