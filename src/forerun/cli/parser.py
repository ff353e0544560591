"""An argument parser that takes flags as vLLM's users write them."""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, TypeAlias

from forerun.config.fields import unknown_name
from forerun.utils.log import printable

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

_LONG_FLAG = re.compile(r"(--[\w-]+)(?:=(.*))?", re.DOTALL)
_TRUTH = {"true": True, "false": False}


class Parser(argparse.ArgumentParser):
    """Underscores count as hyphens, a switch may be followed by true or false, and an unknown
    flag is answered with the nearest known one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        is_command = self._subparsers is None
        return super().parse_known_args(self._tidy(words) if is_command else words, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")

    def _tidy(self, words: list[str]) -> list[str]:
        tidied = []
        while words:
            match = _LONG_FLAG.fullmatch(words[0])
            if not match:
                tidied.append(words.pop(0))
                continue
            words.pop(0)
            flag, value = match[1].replace("_", "-"), match[2]
            action = self._option_string_actions.get(flag)
            if action is None:
                self.error(str(unknown_name("flag", flag, self._option_string_actions)))
            if isinstance(action, argparse.BooleanOptionalAction):
                if value is None and words and words[0].lower() in _TRUTH:
                    value = words.pop(0)
                if value and value.lower() in _TRUTH:
                    opposite = next(name for name in action.option_strings if name != flag)
                    flag, value = flag if _TRUTH[value.lower()] else opposite, None
            tidied.append(flag if value is None else f"{flag}={value}")
        return tidied


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
