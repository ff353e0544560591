"""Declares options as dataclass fields, from which checks and command-line flags both follow."""

import dataclasses
import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from forerun.config.llama_cpp import EQUIVALENTS
from forerun.errors import OptionError


@dataclasses.dataclass(frozen=True)
class Option:
    """An option's description, type and range."""

    help: str
    kind: type  # bool, int, float, str; or list or dict, which their owner checks further
    low: float | None = None
    high: float | None = None
    choices: tuple[str, ...] = ()
    item: type = str  # of a list
    is_size: bool = False  # of an int: also takes text such as 8k (8,000) or 8K (8,192)
    has_auto: bool = False  # of a size: "auto" and -1 stand for the default

    def describe(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        noun = _NOUNS[self.kind]
        if self.is_size:
            return f"{'auto, or ' * self.has_auto}a size of at least {self.low}, such as 4096 or 8K"
        if self.low is not None and self.high is not None:
            return f"{noun} from {self.low} to {self.high}"
        return noun if self.low is None else f"{noun} of at least {self.low}"

    def checked(self, name: str, value: Any) -> Any:
        """The value as the option's own type."""
        if self.has_auto and str(value).lower() in ("auto", "-1"):
            return None
        if self.is_size and isinstance(value, str):
            value = _size(value)
        if self.kind is str and isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)  # tables export whole numbers as 3.0
        if not self._admits(value):
            raise OptionError(f"{name} must be {self.describe()}, not {reprlib.repr(value)}.")
        if self.kind is list:
            return [Option("", self.item).checked(f"Each of {name}", item) for item in value]
        return self.kind(value)

    def _admits(self, value: Any) -> bool:
        if not isinstance(value, _ACCEPTED.get(self.kind, self.kind)):
            return False
        if self.kind not in (int, float):
            return not self.choices or value in self.choices
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return not isinstance(value, bool) and abs(value) < 1e38 and low <= value <= high


_NOUNS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}
_ACCEPTED: dict[type, Any] = {
    int: numbers.Integral,
    float: numbers.Real,
    list: (list, tuple, set, range),
    dict: Mapping,
}


def _size(text: str) -> int | str:
    """Small letters are powers of 1,000 and capitals of 1,024. Other text comes back as it is."""
    match = re.fullmatch(r"(\d{1,30}(?:\.\d{1,30}(?=[a-z]))?)([kmgtKMGT]?)", text.strip())
    if not match:
        return text
    number, unit = match.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(Decimal(number) * (1024 if unit.isupper() else 1000) ** power)


def option(default: Any, kind: type, help: str, **limits: Any) -> Any:
    """A dataclass field that `check_options` validates. None always stands for the default."""
    return dataclasses.field(default=default, metadata={"option": Option(help, kind, **limits)})


def options_of(owner: Any) -> dict[str, tuple[Option, Any]]:
    """Each declared option of a dataclass, with its default."""
    return {
        field.name: (field.metadata["option"], field.default)
        for field in dataclasses.fields(owner)
        if "option" in field.metadata
    }


def check_options(owner: Any) -> None:
    for name, (spec, default) in options_of(owner).items():
        value = getattr(owner, name)
        setattr(owner, name, default if value is None else spec.checked(name, value))


def unknown_name(what: str, name: str, known: Iterable[str]) -> OptionError:
    """The error for an unknown option or flag. It names what was meant, if that is clear."""
    spelled = {_bare(each): each for each in known}
    bare, remedy = _bare(name), "remove it."
    if spelled.get(ours := EQUIVALENTS.get(bare, "")):
        remedy = f"that is llama.cpp's name, and forerun's is {spelled[ours]!r}."
    elif bare in EQUIVALENTS:
        remedy = "that is llama.cpp's, and has no equivalent here."
    elif len(bare) > 3 and (nearest := difflib.get_close_matches(bare[:100], spelled, 1, 0.75)):
        remedy = f"did you mean {spelled[nearest[0]]!r}?"
    return OptionError(f"There is no {what} {name!r:.80}; {remedy}")


def _bare(name: str) -> str:
    return str(name).lstrip("-").replace("-", "_")


def drop_defaults(given: dict[str, Any], only_at: Mapping[str, tuple[Any, ...]]) -> None:
    """Removes the unsupported options that stand at a harmless value, and refuses the others."""
    for name in [name for name in given if name in only_at]:
        value = given.pop(name)
        if value is not None and value not in only_at[name]:
            raise OptionError(
                f"{name}={reprlib.repr(value)} is not supported by forerun; leave it out."
            )
