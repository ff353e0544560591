"""Settings from a checkpoint's JSON, with errors that name the key."""

from collections.abc import Mapping
from typing import Any, TypeVar

from forerun.config.fields import Option
from forerun.errors import ModelError, OptionError

_Kind = TypeVar("_Kind", bound="Settings")


class Settings:
    """A key without a default is required. A null value stands for the default."""

    def __init__(self, name: str, values: Mapping[str, Any], place: str = "config.json") -> None:
        self.name = name
        self.values = values
        self._place = place

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = 2**24) -> int:
        return int(self.get(key, default, Option("", int, low=low, high=high)))

    def number(self, key: str, default: float | None = None, low: float | None = None) -> float:
        return float(self.get(key, default, Option("", float, low=low)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, default, Option("", bool)))

    def choice(self, key: str, default: str | None, choices: tuple[str, ...]) -> str:
        return str(self.get(key, default, Option("", str, choices=choices)))

    def items(self, key: str, item: type) -> list[Any]:
        return list(self.get(key, [], Option("", list, item=item)))

    def section(self: _Kind, key: str) -> _Kind:
        return type(self)(self.name, self.get(key, {}, Option("", dict)), self._place)

    def under(self: _Kind, prefix: str) -> _Kind:
        """The section of a flat file's keys that start with the prefix."""
        keys = [key for key in self.values if key.startswith(prefix)]
        values = {key.removeprefix(prefix): self.values[key] for key in keys}
        return type(self)(self.name, values, self._place)

    def with_defaults(self: _Kind, **defaults: Any) -> _Kind:
        """For keys that are absent. One that is present and null stays null."""
        return type(self)(self.name, {**defaults, **self.values}, self._place)

    def allow_only(self, key: str, *harmless: Any) -> None:
        """Refuses a setting that would change the maths in a way that is not implemented."""
        value = self.values.get(key)
        if value is not None and value not in harmless:
            raise ModelError(
                f"{self.name} sets {key} to {str(value)[:80]}, which is not implemented; use a "
                "model without it."
            )

    def get(self, key: str, default: Any, spec: Option) -> Any:
        value = self.values.get(key)
        try:
            return spec.checked(key, default if value is None else value)
        except OptionError as error:
            raise ModelError(f"In the {self._place} of {self.name}, {error}") from None
