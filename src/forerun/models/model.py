"""What an architecture provides, and the config that it reads."""

from collections.abc import Callable, Sequence
from typing import Protocol

from forerun.backends.cache_spec import KvShape
from forerun.backends.ops import Activation, Linear, Matrix, Ops, Tensor
from forerun.checkpoints.settings import Settings

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Model(Protocol):
    """A language model, in parts so that callers can read hidden states or skip layers."""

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
        """Turns the last layer's output into the hidden state that `logits` reads."""

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor: ...


def streams_of(model: Model) -> int:
    """How many residual streams, each of the hidden size, lie side by side between its layers."""
    return int(getattr(model, "streams", 1))


class ModelConfig(Settings):
    """The settings of a model's config.json."""

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS[self.choice(key, default, tuple(_ACTIVATIONS))]
