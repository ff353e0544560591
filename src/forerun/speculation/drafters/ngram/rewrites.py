"""Other spellings of a sequence's text, in which a model may copy it.

A file that is copied into a tool call's string gains escapes. One that is copied out of a tool's
result loses them, and the numbers before its lines. Each spelling has other tokens.
"""

import json
import re
from collections.abc import Callable

from forerun.checkpoints.tokenizer import Tokenizer

# Only so many of a sequence's last tokens are rewritten, since that holds up a step.
_MOST_TOKENS = 32_768
# Fewer escaped or numbered lines than this are no file.
_LEAST_LINES = 4
_ESCAPES = re.compile(r"""\\'|(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+""")
# As `cat -n`, `grep -n` and the agents' own tools write them.
_NUMBERED_LINE = re.compile(r"^ {0,8}\d{1,7}(?:\t|→|: ?| ?\| ?)(.*\n?)", re.MULTILINE)


def _as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_python(text: str) -> str:
    return _as_json(text).replace('\\"', '"').replace("'", "\\'")


# By what follows a backslash in the answer: the escaping that the model is using.
_ESCAPINGS: dict[str, Callable[[str], str]] = {
    "n": _as_json,
    '"': _as_json,
    "u": json.dumps,
    "'": _as_python,
}
_ESCAPE_START = re.compile(rf"\\([{''.join(_ESCAPINGS)}])")


def bare_texts(text: str) -> list[str]:
    """The files that the text holds with escapes or line numbers, without those."""
    strings = "\n".join(line for line in text.split("\n") if line.count("\\n") >= _LEAST_LINES)
    unescaped = _ESCAPES.sub(lambda run: _unescaped(run[0]), strings)
    listings = [_NUMBERED_LINE.findall(each) for each in (text, unescaped)]
    found = [unescaped, *("".join(lines) for lines in listings if len(lines) >= _LEAST_LINES)]
    return [each for each in found if each]


def _unescaped(escapes: str) -> str:
    return "'" if escapes == "\\'" else str(json.loads(f'"{escapes}"'))


class Rewriter:
    """Spells one sequence's text in the ways that its answer turns out to call for."""

    def __init__(self, tokenizer: Tokenizer, prompt_length: int) -> None:
        self._tokenizer = tokenizer
        self._read = prompt_length
        self._is_begun = False
        self._escapings: set[Callable[[str], str]] = set()

    def new_spellings(self, tokens: list[int]) -> list[list[int]]:
        """The tokens of each spelling that has become of use since the last call."""
        # A vocabulary writes ASCII marks as they are. An escape may span two tokens.
        news = "".join(map(self._tokenizer.piece, tokens[self._read - 1 :]))
        self._read = len(tokens)
        escapings = {_ESCAPINGS[mark] for mark in _ESCAPE_START.findall(news)} - self._escapings
        if self._is_begun and not escapings:
            return []
        text = self._tokenizer.decode(tokens[-_MOST_TOKENS:])
        bare = bare_texts(text)
        spellings = [escape("\n".join([text, *bare])) for escape in escapings]
        if bare and not self._is_begun:
            spellings.append("\n".join(bare))
        self._is_begun = True
        self._escapings |= escapings
        return self._tokenizer.encode_all(spellings, add_special_tokens=False)
