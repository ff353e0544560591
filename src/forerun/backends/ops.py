"""The operations that every model is written against, and the layers that they take.

A tensor is [rows, width], and a model may not look inside one: the native backend runs the
model's Python only once, to record it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cache_spec import ConvState, RecurrentState
from forerun.backends.quantized_weight import QuantSpec

Tensor = Any
Activation = Literal[
    "silu", "relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "relu_squared", "identity"
]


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
    # Set for a table that only `embed` reads, and that a backend may leave in its file.
    read_rows: Callable[[list[int]], NDArray[Any]] | None = None


@dataclass(frozen=True, eq=False)
class Linear:
    """A linear layer: x @ matrix.T + bias."""

    matrix: Matrix
    bias: NDArray[np.float32] | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    """Normalizes each run of len(gain) values: the whole row, or each head."""

    gain: NDArray[np.float32]
    epsilon: float
    bias: NDArray[np.float32] | None = None
    centred: bool = False  # subtracts the mean, as LayerNorm does and RMSNorm does not
    group: int = 0  # if not 0, runs of this many values are normalized; it divides len(gain)


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates the two halves of the first 2 * len(frequencies) dimensions of each head."""

    head_dim: int
    frequencies: NDArray[np.float32]
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention, and its declaration of the KV that it keeps."""

    layer: int  # whose KV it stores or, if it is given no keys, reads
    scale: float
    window: int = 0  # how many positions a row sees, itself included; 0 for all
    softcap: float = 0.0
    first_position: int = 0  # earlier positions hold no row, and are never attended to
    # [query heads]: a score that joins each head's softmax, after scale and cap, with no value.
    sinks: NDArray[np.float32] | None = None
    heads: tuple[int, int] | None = None  # KV heads and their size, if not those of the model
    # Each of these two needs spans that are chains.
    causal: bool = True  # or else a row also sees the later rows of its span
    window_from_start: bool = False  # all rows of a span have the window of its first


@dataclass(frozen=True, eq=False)
class Indexer:
    """Chooses the groups of tokens that a row attends to. Each row stores an index key, and that
    of a group's last token stands for the group.

    A row scores each whole group among its ancestors and itself, by the sum over its index heads of
    relu(query . key). It sees the best of them, the earlier if two tie, and the unfinished group.
    Groups are counted from the attention's `first_position`.
    """

    layer: int  # names its paged index keys, as `Attention.layer` does, and differs from all those
    head_dim: int
    group: int  # tokens
    groups: int  # how many are chosen


@dataclass(frozen=True, eq=False)
class NgramTable:
    """An embedding of each row's last few tokens, which the host looks up."""

    layer: int  # names its state, as `Convolution.layer` does, and differs from all those
    size: int  # tokens, the row's own included
    width: int
    # From ids [rows, size], the row's own last and -1 before the start, to [rows, width].
    read: Callable[[NDArray[np.int64]], NDArray[np.float32]]

    @cached_property
    def history(self) -> "Convolution":
        """Turns `size` copies of each row's id + 1 into its last ids + 1. It needs fp32."""
        return Convolution(self.layer, np.eye(self.size, dtype=np.float32))

    @property
    def state(self) -> ConvState:
        return self.history.state


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each column alone, over a row and its last few ancestors."""

    layer: int
    weights: NDArray[np.float32]  # [taps, width]; the last tap multiplies the row itself
    bias: NDArray[np.float32] | None = None
    activation: Activation = "identity"

    @property
    def state(self) -> ConvState:
        return ConvState(self.layer, self.weights.shape[1], len(self.weights) - 1)


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Gated DeltaNet or Mamba-2: for each token and head, with M its matrix in `state`,

        dt = clip(softplus(step + step_bias), *step_limits)
        M = M * exp(rate * dt)
        M += outer(k, sigmoid(beta) * (v - M.T @ k))    under the delta rule
        M += outer(k, dt * v)                           otherwise
        result = M.T @ q + skip * v

    The delta rule first divides q and k by sqrt(their sum of squares + 1e-6), and q also by
    sqrt(key_dim). Prompts, chains and trees all go token by token, so that they sum alike.
    """

    state: RecurrentState
    rates: NDArray[np.float32]  # [heads], negative
    step_bias: NDArray[np.float32]  # [heads]
    skip: NDArray[np.float32] | None = None  # [heads]
    step_limits: tuple[float, float] = (0.0, float("inf"))


class Expert(NamedTuple):
    """down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x)))."""

    gate: Matrix | None
    up: Matrix
    down: Matrix


class ExpertBiases(NamedTuple):
    """The experts' biases: [experts, outputs] for each matrix of an `Expert`."""

    gate: NDArray[np.float32]
    up: NDArray[np.float32]
    down: NDArray[np.float32]


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation: with g = min(gate, limit), it gives
    g * sigmoid(slope * g) * (clip(up, -limit, limit) + 1)."""

    limit: float
    slope: float


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of experts with its rule for routing. A row's scores become weights, by softmax or
    each by its sigmoid, and the row goes to the experts whose weights are highest."""

    members: Sequence[Expert]
    active: int  # how many of them each row goes to
    renormalize: bool  # those few weights are divided by their sum plus `epsilon`
    activation: Activation | ClampedSwiglu
    biases: ExpertBiases | None = None
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: NDArray[np.float32] | None = None  # [experts], added only for the choice
    # The experts fall in equal runs, ranked by the sum of their two best, and only those in the
    # best `active_groups` can be chosen.
    groups: int = 1
    active_groups: int = 1
    epsilon: float = 0.0
    scales: NDArray[np.float32] | None = None  # [experts]; they multiply the final weights


class Ops(Protocol):
    """The operations of a forward pass, which each backend implements."""

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token of the batch."""

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        """The table's row for each row's position plus the offset."""

    def embed_ngrams(self, table: NgramTable) -> Tensor: ...

    def linear(self, x: Tensor, layer: Linear) -> Tensor: ...

    def head_linears(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        """Cuts each row into one equal part for each layer, and joins the parts' products."""

    def linears(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        """Several layers over one input, which is faster than one at a time."""

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        """Sums the answers of each row's best-scoring experts, each times its weight."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor: ...

    def scale_by_position(self, x: Tensor, strength: float, period: int) -> Tensor:
        """x * (1 + strength * log(1 + position // period))"""

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, attention: Attention
    ) -> Tensor:
        """Stores the keys and values, and attends to each row's ancestors and itself. Without
        them it reads what an earlier call of this pass has stored for `attention.layer`. With keys
        alone, as in latent attention, the keys are the values too, and are stored once."""

    def attend_sparsely(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index_queries: Tensor,
        index_keys: Tensor,
        attention: Attention,
        indexer: Indexer,
    ) -> Tensor:
        """`attend`, without a window, to the tokens that the indexer chooses."""

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor: ...

    def recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        recurrence: Recurrence,
    ) -> Tensor:
        """Runs the recurrence along each row's ancestors. `steps` and, for the delta rule, `betas`
        have one value for each head."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """activation(gates) * x. If there are fewer gates, each serves an equal run of x."""

    def dots(self, a: Tensor, b: Tensor, runs: int) -> Tensor:
        """[rows, runs]: the dot product of each of so many equal runs."""

    def signed_sqrt(self, x: Tensor) -> Tensor:
        """sign(x) * sqrt(max(|x|, 1e-6))"""

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def concatenate(self, *parts: Tensor) -> Tensor: ...

    def select(self, x: Tensor, columns: NDArray[np.int32]) -> Tensor:
        """x[:, columns]"""

    def split(self, x: Tensor, *widths: int) -> list[Tensor]: ...
