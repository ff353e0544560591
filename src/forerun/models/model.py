"""What an architecture provides, and the config that it reads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from forerun.backends.backend import KvShape
from forerun.backends.ops import Activation, Linear, Matrix, Ops, Tensor
from forerun.config.fields import Option
from forerun.errors import ModelError, OptionError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Model(Protocol):
    """A model comes in parts, so that layers can be tapped or skipped from outside."""

    vocab_size: int
    hidden_size: int  # the width of what `finish` returns
    max_length: int
    kv_shape: KvShape
    # Draft heads that have no table or projection of their own borrow these.
    embedding: Matrix
    head: Linear

    @property
    def layers(self) -> Sequence[Callable[[Ops, Tensor], Tensor]]: ...

    def embed(self, ops: Ops) -> Tensor: ...

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        """From the last layer's output to the hidden state that `logits` reads."""

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor: ...


class ModelConfig:
    """config.json, with errors that name the key. A key without a default is required."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        self.name = name
        self.values = values

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, Option("", int, low=1, high=2**24)))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, Option("", float)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, Option("", bool)))

    def section(self, key: str) -> "ModelConfig":
        return ModelConfig(self.name, self._get(key, {}, Option("", dict)))

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS[self._get(key, default, Option("", str, choices=tuple(_ACTIVATIONS)))]

    def _get(self, key: str, default: Any, spec: Option) -> Any:
        value = self.values.get(key)
        try:
            return spec.checked(key, default if value is None else value)
        except OptionError as error:
            raise ModelError(f"In the config.json of {self.name}, {error}") from None
