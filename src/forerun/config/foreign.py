"""A table of another program's options that have no counterpart in forerun."""

import argparse
import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.config.fields import Option
from forerun.errors import OptionError
from forerun.utils.log import logger


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForeignOptions:
    """Options of another program that forerun accepts with no effect ("idle"), or refuses.

    An idle option cannot change what the user asked for, so it is accepted at any value.

    The idle ones are listed by what their flags take, as names with spaces between. An option in
    `only_at` is idle at the values given, the first of which shows its type, and refused at others.
    """

    switches: str = ""
    values: str = ""
    lists: str = ""
    mappings: str = ""
    only_at: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)  # or "leave it out"

    def options(self) -> dict[str, Option]:
        """The table as `Option`s, for flags and YAML keys that --help does not show."""
        idle = {bool: self.switches, str: self.values, list: self.lists, dict: self.mappings}
        kinds = {name: kind for kind, names in idle.items() for name in names.split()}
        kinds |= {name: type(values[0]) if values else str for name, values in self.only_at.items()}
        return {name: Option(argparse.SUPPRESS, kind) for name, kind in kinds.items()}

    def take_from(self, given: dict[str, Any], prefix: str = "") -> list[str]:
        """Removes this table's options, and returns the names of the idle ones, each after
        `prefix`. None counts as absent."""
        idle = f"{self.switches} {self.values} {self.lists} {self.mappings}".split()
        taken = {name: given.pop(name) for name in [*given] if name in self.only_at or name in idle}
        for name, value in taken.items():
            allowed = self.only_at.get(name)
            # The type is compared first, since == on an array gives no truth value.
            is_plain = isinstance(value, str | int | float | list | dict)
            if not (value is None or allowed is None or (is_plain and value in allowed)):
                shown = "" if name.endswith("_token") else f"={reprlib.repr(value)}"  # a secret
                remedy = self.remedies.get(name, "leave it out")
                raise OptionError(f"{prefix}{name}{shown} is not supported by forerun; {remedy}.")
        return [prefix + name for name, value in taken.items() if value is not None]


def log_idle(names: Iterable[str]) -> None:
    if listed := ", ".join(dict.fromkeys(names)):
        logger.info("Accepted, with nothing to do here: %s.", listed)
