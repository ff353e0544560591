"""The forms of JSON value that a schema comes down to, with no logic left in them."""

from dataclasses import dataclass, field
from typing import Any

from forerun.sampling.syntax.expressions import Expr


class Shape:
    """A set of JSON values. This base class is all of them."""


@dataclass(eq=False)
class ValuesShape(Shape):
    """A finite list of values, as from `enum` or `const`."""

    values: list[Any]  # no array and no object


@dataclass(eq=False)
class NumberShape(Shape):
    """A range of numbers or integers."""

    keywords: dict[str, Any]  # a schema that llguidance takes


@dataclass(eq=False)
class StringShape(Shape):
    """Strings within bounds on their length, that match some patterns."""

    least: int
    most: int | None
    texts: Expr  # all that it can be, lengths included
    patterns: list[str] | None  # the same without the lengths, if Rust's regexes can say it


@dataclass(eq=False)
class ArrayShape(Shape):
    """Arrays with a shape for each of the `first` items, and one for the `rest`."""

    first: list[Shape]
    rest: Shape | None
    least: int
    most: int | None


@dataclass(eq=False)
class SetShape(Shape):
    """An array in which no value comes twice."""

    values: list[Any]
    least: int
    most: int


@dataclass(eq=False)
class ObjectShape(Shape):
    """Objects with listed properties, perhaps other keys, and bounds on their count."""

    properties: dict[str, Shape | None]  # None forbids the key
    required: set[str]
    # The keys that may follow those, with their values. None is any key.
    others: list[tuple[Expr | None, Shape]]
    least: int
    most: int | None


@dataclass(eq=False)
class UnionShape(Shape):
    """The values of any of the options.

    Shapes can form cycles, and each cycle passes through a union.
    """

    options: list[Shape] = field(default_factory=list)


ANY = Shape()


class UnsatisfiableError(Exception):
    """No value fits. That is a fault only if the value cannot be left out."""
