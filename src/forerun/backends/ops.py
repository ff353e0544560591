"""The operations that every model is written against, and the layers that they take.

A tensor is [rows, width], and a model may not look inside one: the native backend runs the
model's Python only once, to record it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import QuantSpec

Tensor = Any
Activation = Literal["silu", "relu", "gelu", "gelu_tanh", "tanh"]


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights [outputs, inputs] that have been found and checked, but not yet read."""

    name: str
    outputs: int
    inputs: int
    stored_type: str  # float32, bfloat16 or float16
    read: Callable[[], NDArray[Any]]
    # It loses much from rounding, so it never goes below 8 bits. This says nothing of its role.
    sensitive: bool = False
    # Set where the checkpoint is already quantized. Loading then reads the codes, not the floats.
    quant_spec: QuantSpec | None = None
    # An earlier matrix over the same input, whose weights show better which inputs are large.
    guide: "Matrix | None" = None


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Matrix
    bias: NDArray[np.float32] | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    """Normalizes each run of len(gain) values: the whole row, or each head."""

    gain: NDArray[np.float32]
    epsilon: float
    bias: NDArray[np.float32] | None = None
    centred: bool = False  # subtracts the mean, as LayerNorm does and RMSNorm does not


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates the two halves of the first 2 * len(frequencies) dimensions of each head."""

    head_dim: int
    frequencies: NDArray[np.float32]
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    layer: int  # of the KV cache
    scale: float
    window: int = 0  # how many positions a row sees, itself included; 0 for all
    softcap: float = 0.0
    first_position: int = 0  # earlier positions hold no row, and are never attended to


class Expert(NamedTuple):
    """down(activation(gate(x)) * up(x))"""

    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False)
class Experts:
    members: Sequence[Expert]
    active: int  # how many of them each row goes to
    renormalize: bool  # the weights of those few sum to one, rather than the weights of all
    activation: Activation


class Ops(Protocol):
    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token of the batch."""

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        """The table's row for each row's position plus the offset."""

    def linear(self, x: Tensor, layer: Linear) -> Tensor: ...

    def linears(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        """Several layers over one input, which is faster than one at a time."""

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        """Sums the answers of each row's best-scoring experts, by the softmax of the scores."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor: ...

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        """Stores the keys and values, and attends to each row's ancestors and itself."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """activation(gates) * x"""

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def concatenate(self, *parts: Tensor) -> Tensor: ...

    def split(self, x: Tensor, *widths: int) -> list[Tensor]: ...
