"""An argument parser that takes flags as vLLM's users write them."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, TypeAlias

from forerun.config.fields import unknown_name
from forerun.utils.log import printable

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

# The flag, the keys after it, and a value that is joined to it.
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+){0,32}\+?)(?:=(.*))?", re.DOTALL)
_TRUTH = {"true": True, "false": False}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser with vLLM's spellings. Underscores count as hyphens, a switch may be followed by
    true or false, and `--flag.key value` sets one key of a flag that takes JSON.

    A prefix of a flag is no flag: `-t`, which is threads in llama.cpp, must not become `-tp`.
    """

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        is_command = self._subparsers is None
        return super().parse_known_args(self._tidy(words) if is_command else words, namespace)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Turns off argparse's search by prefix, which `allow_abbrev=False` leaves on for -x."""
        return []

    def _on_unknown(self, flag: str) -> None:
        """Called for an unknown flag, which by default is left to argparse."""

    def _on_keys_alone(self, action: argparse.Action) -> None:
        """Called for a JSON flag that was given only key by key."""

    def _tidy(self, words: list[str]) -> list[str]:
        tidied: list[str] = []
        keyed: dict[argparse.Action, list[tuple[str, str]]] = {}
        whole: dict[argparse.Action, str] = {}
        while words and words[0] != "--":
            word = words.pop(0)
            match = _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word))
            if not match:
                tidied.append(word)
                continue
            flag, keys, value = match.groups()
            flag = flag if flag in self._option_string_actions else flag.replace("_", "-")
            action = self._option_string_actions.get(flag)
            if action is None or (keys and action.metavar != "JSON"):
                self._on_unknown(flag + keys)
                tidied.append(word)
                continue
            if isinstance(action, argparse.BooleanOptionalAction):
                flag, value = _switch(action, flag, value, words)
            elif action.metavar == "JSON" and value is None and words and words[0][:2] != "--":
                value = words.pop(0)
            if keys:
                if value is None:
                    self.error(f"argument {flag}{keys}: expected one argument")
                keyed.setdefault(action, []).append((keys[1:], value))
                continue
            if value is not None:
                whole[action] = value
            tidied.append(flag if value is None else f"{flag}={value}")
        for action, entries in keyed.items():
            mapping = _json_or_text(whole.get(action, "{}"))
            if not isinstance(mapping, dict):
                self.error(f"argument {action.option_strings[0]}: must be a JSON object")
            if action not in whole:
                self._on_keys_alone(action)
            for keys, value in entries:
                _set_nested(mapping, keys, value)
            tidied.append(f"{action.option_strings[0]}={json.dumps(mapping)}")
        return tidied + words


class Parser(FlexibleArgumentParser):
    """The parser of forerun's commands. An error is one line, which for an unknown flag names
    the flag that was probably meant."""

    def _on_keys_alone(self, action: argparse.Action) -> None:
        """Notes that the keys add to a --config file's mapping, which whole JSON replaces."""
        self.set_defaults(**{f"{action.dest}_is_partial": True})

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")

    def _on_unknown(self, flag: str) -> None:
        long_flags = [name for name in self._option_string_actions if name.startswith("--")]
        self.error(str(unknown_name("flag", flag, long_flags)))


def _switch(
    action: argparse.Action, flag: str, value: str | None, words: list[str]
) -> tuple[str, str | None]:
    """Turns a switch with true or false, joined to it or next in `words`, into a bare switch."""
    if value is None and words and words[0].lower() in _TRUTH:
        value = words.pop(0)
    if value is None or value.lower() not in _TRUTH:
        return flag, value
    on, off = action.option_strings[:2]
    return on if _TRUTH[value.lower()] != (flag == off) else off, None


def _set_nested(mapping: dict[str, Any], keys: str, text: str) -> None:
    """Sets one value in nested dictionaries.

    `keys` has dots between the levels. With a + at its end, the text's items join a list.
    """
    *parents, last = keys.removesuffix("+").split(".")
    for key in parents:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    if keys.endswith("+"):
        earlier = mapping.get(last)
        mapping[last] = (earlier if isinstance(earlier, list) else []) + text.split(",")
    else:
        mapping[last] = _TRUTH.get(text.lower(), _json_or_text(text))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def not_negative(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 0, not {text!r}")
    return int(text)
