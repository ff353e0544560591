"""A model's Python as plain data, which can be examined, edited and sent to another process."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from forerun.backends.ops import Tensor

Function = Callable[..., Sequence[Tensor]]


class Value(int):
    """The id of a tensor in a `Graph`. A function's inputs come first."""


class Step(NamedTuple):
    """One traced call, with `Value`s in place of its tensors."""

    operation: str  # a method of `Ops`, or of `Communicator`
    arguments: tuple[Any, ...]
    results: tuple[Value, ...]


# These return a list, with a tensor for each argument after the first.
_LISTING = ("linears", "split")
_COLLECTIVES = ("sum_parts", "join_parts")


@dataclass(frozen=True)
class Graph:
    """A traced forward function: its calls in order, and the values that it returns."""

    steps: list[Step]
    outputs: list[Value]

    def run(self, communicator: Any, ops: Any, *inputs: Tensor) -> list[Tensor]:
        """Replays the steps, and returns the outputs.

        A step may give a value anew. Each is let go after its last use, as Python would.
        """
        tensors = dict(enumerate(inputs))
        for (operation, arguments, results), spent in zip(self.steps, self._spent, strict=True):
            method = getattr(communicator if operation in _COLLECTIVES else ops, operation)
            made = method(*[tensors[a] if type(a) is Value else a for a in arguments])
            tensors.update(zip(results, made if operation in _LISTING else [made], strict=True))
            for value in spent:
                del tensors[value]
        return [tensors[value] for value in self.outputs]

    @cached_property
    def _spent(self) -> list[list[Value]]:
        """For each step, the values that it is the last to read."""
        last = {a: at for at, s in enumerate(self.steps) for a in s.arguments if type(a) is Value}
        spent: list[list[Value]] = [[] for _ in self.steps]
        for value, at in last.items():
            if value not in self.outputs:
                spent[at].append(value)
        return spent


def trace(function: Function, input_count: int) -> Graph:
    tracer = _Tracer(input_count)
    outputs = function(tracer, *map(Value, range(input_count)))
    return Graph(tracer.steps, list(outputs))


class _Tracer:
    """Implements `Ops`. A `linear` is noted as `linears` of one layer."""

    def __init__(self, first_value: int) -> None:
        self.steps: list[Step] = []
        self._values = map(Value, itertools.count(first_value))

    def linear(self, x: Value, layer: Any) -> Any:
        return self._note("linears", x, layer)[0]

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return partial(self._note, operation)

    def _note(self, operation: str, *arguments: Any) -> Any:
        is_listing = operation in _LISTING
        results = tuple(itertools.islice(self._values, len(arguments) - 1 if is_listing else 1))
        self.steps.append(Step(operation, arguments, results))
        return list(results) if is_listing else results[0]
