"""Settings from a checkpoint's JSON, with errors that name the key, and a record of reads."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from forerun.config.fields import Option
from forerun.errors import ModelError, OptionError
from forerun.utils.log import logger

_Kind = TypeVar("_Kind", bound="Settings")
_MOST_NAMED = 12


class Settings:
    """A mapping whose values are checked as they are read.

    A key without a default is required, and a null value stands for the default. A key that
    nothing has read shows in `unread`. Looking into `values` does not count as reading.
    """

    def __init__(self, name: str, values: Mapping[str, Any], place: str = "config.json") -> None:
        self.name = name
        self.values = values
        self._place = place
        self._path: tuple[str, ...] = ()  # the keys that lead to this section
        # The paths of the keys read and the sections opened, shared with all derived settings.
        self._read: set[tuple[str, ...]] = set()
        self._opened: set[tuple[str, ...]] = set()

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = 2**24) -> int:
        return int(self.get(key, default, Option("", int, low=low, high=high)))

    def number(self, key: str, default: float | None = None, low: float | None = None) -> float:
        return float(self.get(key, default, Option("", float, low=low)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, default, Option("", bool)))

    def choice(self, key: str, default: str | None, choices: tuple[str, ...]) -> str:
        return str(self.get(key, default, Option("", str, choices=choices)))

    def items(self, key: str, item: type) -> list[Any]:
        value = self.raw(key)
        is_uniform = type(value) is list and set(map(type, value)) == {item}
        if is_uniform and (item is str or (item is int and max(map(abs, value)) < 2**63)):
            return list(value)  # checking a vocabulary's items one by one would slow every start
        return list(self.get(key, [], Option("", list, item=item)))

    def raw(self, key: str) -> Any:
        """The value as it is stored, or None."""
        self.ignore(key)
        return self.values.get(key)

    def ignore(self, *keys: str) -> None:
        """Counts keys as read that are known to change nothing."""
        self._read.update((*self._path, key) for key in keys)

    def section(self: _Kind, key: str) -> _Kind:
        section = self._over(self._checked(key, {}, Option("", dict)))
        section._path = (*self._path, key)
        self._opened.add(section._path)
        return section

    def under(self: _Kind, prefix: str) -> _Kind:
        """The section of a flat file's keys that start with the prefix."""
        keys = [key for key in self.values if key.startswith(prefix)]
        values = {key.removeprefix(prefix): self.values[key] for key in keys}
        return type(self)(self.name, values, self._place)

    def with_defaults(self: _Kind, **defaults: Any) -> _Kind:
        """A copy in which absent keys have these values. A key that is null stays null."""
        return self._over({**defaults, **self.values})

    def with_values(self: _Kind, **values: Any) -> _Kind:
        return self._over({**self.values, **values})

    def allow_only(self, key: str, *harmless: Any) -> None:
        """Refuses a setting that would change the maths in a way that is not implemented."""
        value = self.raw(key)
        if value is not None and value not in harmless:
            raise self.not_implemented(key, value)

    def not_implemented(self, key: str, value: Any) -> ModelError:
        return ModelError(
            f"{self.name} sets {key[:80]} to {str(value)[:80]}, which is not implemented; use a "
            "model without it."
        )

    def get(self, key: str, default: Any, spec: Option) -> Any:
        self.ignore(key)
        return self._checked(key, default, spec)

    def unread(self) -> dict[tuple[str, ...], Any]:
        """The values that nothing has read, by their paths, here and in the opened sections.
        Nulls are left out, and so are private keys, which start with an underscore."""
        found: dict[tuple[str, ...], Any] = {}
        for key, value in self.values.items():
            path = (*self._path, key)
            if value is None or path in self._read or str(key).startswith("_"):
                continue
            found |= self.section(key).unread() if path in self._opened else {path: value}
        return found

    def warn_of(self, paths: Iterable[tuple[str, ...]]) -> None:
        """Names keys that are ignored although they might matter."""
        if names := [".".join(map(str, path))[:80] for path in paths]:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            logger.warning(
                "These keys in the %s of %s are ignored: %s%s. If it was trained by code that "
                "reads them, its results here may differ.",
                self._place,
                self.name,
                ", ".join(names[:_MOST_NAMED]),
                more,
            )

    def _over(self: _Kind, values: Mapping[str, Any]) -> _Kind:
        derived = copy.copy(self)
        derived.values = values
        return derived

    def _checked(self, key: str, default: Any, spec: Option) -> Any:
        value = self.values.get(key)
        try:
            return spec.checked(key, default if value is None else value)
        except OptionError as error:
            raise ModelError(f"In the {self._place} of {self.name}, {error}") from None
