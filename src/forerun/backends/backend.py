"""What the engine asks of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from forerun.backends.adapter import Adapter
from forerun.backends.cache_spec import NO_BLOCK, CacheSize, CacheSpec, KvShape
from forerun.backends.ops import Matrix, Tensor
from forerun.backends.readout import DeviceQueue
from forerun.backends.sampling import Ranking, SamplingMetadata

# The backend's own [rows, width] array of float32. Callers only index it, as they would numpy's.
Rows = Any
# The backend's own handle to matrices that it has loaded.
Weights = Any
Index = slice | list[int]
# A sequence's block ids, in one table for each of `CacheSpec.tables`.
BlockTables = Sequence[Sequence[int]]


def index_of(rows: list[int]) -> Index:
    """An index for these rows.

    It is a slice where one will do, which copies nothing, and does not make the host wait for a
    GPU.
    """
    is_run = rows and rows == list(range(rows[0], rows[0] + len(rows)))
    return slice(rows[0], rows[-1] + 1) if is_run else rows


class StateSlots(NamedTuple):
    """Where a span's convolutions and recurrences start from, and what is kept of them.

    The rows up to the last save are a chain, and certain. Those after it are drafts, whose parents
    lie within the span or just before it. A pass never writes to `source`, so it can be repeated.
    """

    source: int = NO_BLOCK  # the slot with the states before the first row; NO_BLOCK for zeros
    # (count, slot), by ascending count: the slot gets the states after so many leading rows.
    saves: Sequence[tuple[int, int]] = ()
    # The draft rows are logged from this log row on, for `KvCache.replay`; NO_BLOCK for not at all.
    log: int = NO_BLOCK


class Span(NamedTuple):
    """Consecutive rows of one sequence: a prompt chunk, a chain or a tree.

    Row i keeps its KV at index start + i of each block table. `parents` gives the parent's index
    for each of the last len(parents) indices, which may reach back into earlier passes. Any other
    index follows the one before it. A row's position is its parent's plus one.

    A drafter may leave blocks out of its table. `skipped` counts their tokens, and is added to the
    positions that embeddings and rotations see.
    """

    tokens: Sequence[int]
    start: int
    block_tables: BlockTables
    parents: Sequence[int] = ()
    skipped: int = 0
    states: StateSlots = StateSlots()  # only a model with `CacheSpec.states` reads it
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Precision:
    """The types in which a model's weights, activations and KV are held."""

    float_type: str | None = None  # converts float weights to this; None keeps them as stored
    quantization: str | None = None  # int8 or int4
    exact: bool = False  # activations and KV stay in fp32
    int8_kv: bool = False  # whatever `exact` says

    def format_of(self, matrix: Matrix) -> str:
        if matrix.quant_spec:
            return matrix.quant_spec.format
        if self.quantization:
            return "int8" if matrix.sensitive else self.quantization
        return self.float_type or matrix.stored_type


class KvCache(Protocol):
    """A backend's storage for pages of KV and slots of states, which `CacheManager` shares out."""

    def gather(
        self, pool: int, block_table: Sequence[int], sources: Sequence[int], start: int, /
    ) -> None:
        """Moves the KV at index sources[i] to start + i: an accepted path becomes a chain."""

    def replay(self, source: int, target: int, log_rows: Sequence[int], /) -> None:
        """Gives slot `target` the states of `source` after these logged rows, with the very bits
        that a pass over them would save. The slots may be the same; with no rows it is a copy."""


class Program(Protocol):
    """A model's function, compiled by a backend for any number of rows."""

    def __call__(self, spans: Sequence[Span], *inputs: Rows) -> list[Rows]:
        """Runs one pass. A program that neither embeds, rotates nor attends needs no spans."""

    def take_profile(self) -> dict[str, float]:
        """Seconds by kind of operation since the last call."""


class OwnMemory(Protocol):
    """What a backend that `has_own_memory` also does."""

    def peak_memory(self, work: Callable[[], object]) -> int:
        """The most bytes that the work holds at once."""


@runtime_checkable
class PagesWeights(Protocol):
    """A backend that maps its weights from the disk, so that they need not all fit in memory."""

    def paging_obstacle(self, weight_bytes: int) -> str | None:
        """What the user must provide before so many bytes can be mapped, if anything."""


class Backend(Protocol):
    """Loads weights, allocates the cache, compiles programs and samples, on one device."""

    has_own_memory: bool  # as a GPU has: what the engine does not take lies idle
    drafter_quantization: str  # the default: int8 where that is faster than floats, or else none

    @property
    def queue(self) -> DeviceQueue | None:
        """None if each call has done its work by the time it returns."""

    @property
    def description(self) -> str: ...

    def free_memory(self) -> int:
        """Bytes that weights and KV may still take."""

    def bandwidth(self) -> float:
        """Measures the bytes a second at which memory can be read."""

    def weight_bytes(self, matrices: Sequence[Matrix], precision: Precision) -> int: ...

    def load(
        self,
        matrices: Sequence[Matrix],
        precision: Precision,
        on_loaded: Callable[[Matrix], None],
        origin: str | None = None,
    ) -> Weights:
        """Reads the matrices into the backend's own format.

        `origin` identifies the matrices' contents, and lets the result be kept on disk.
        """

    def block_bytes(self, shape: KvShape, block_size: int, precision: Precision) -> int: ...

    def state_bytes(self, spec: CacheSpec) -> tuple[int, int]:
        """The bytes of one state slot, and of one log row."""

    def new_cache(
        self, spec: CacheSpec, block_size: int, precision: Precision, size: CacheSize
    ) -> KvCache: ...

    def compile(
        self,
        function: Callable[..., Sequence[Tensor]],
        weights: Weights,
        cache: KvCache | None = None,
        input_widths: Sequence[int] = (),
    ) -> Program:
        """Makes a program of function(ops, *inputs)."""

    def compile_head(
        self, function: Callable[..., Sequence[Tensor]], weights: Weights, width: int
    ) -> Program:
        """`compile` for a drafter's LM head, which may estimate all but its largest outputs."""

    def wait(self) -> None:
        """Returns once the device has done its work. A program may return sooner.

        Raises `DeviceError` if the device is lost, so call it after any failure.
        """

    def new_rows(self, count: int, width: int) -> Rows:
        """A [count, width] array of zeros."""

    def stack(self, rows: Sequence[Rows]) -> Rows:
        """Single rows as one array."""

    def concatenate(self, parts: Sequence[Rows]) -> Rows: ...

    def spreader(self, columns: NDArray[np.int64], width: int) -> Callable[[Rows], Rows]:
        """Makes a function that moves column i to columns[i], in rows of -inf at least so wide."""

    def to_numpy(self, rows: Rows) -> NDArray[np.float32]: ...

    def sample(self, logits: Rows, metadata: SamplingMetadata, count: int = 1) -> Ranking:
        """The best tokens of one row, the sample first; none if the edits leave none.

        When count > 1, each comes with a share, which serves as a confidence, from 0 to 1.
        """

    def sample_rows(
        self, logits: Rows, metadata_of: Callable[[int], SamplingMetadata], count: int = 1
    ) -> Callable[[int], Ranking]:
        """`sample` by row number, for an array or a list of rows. A GPU samples all of them at
        once, and a CPU only those that are asked for."""

    def probabilities(self, logits: Rows, metadata: SamplingMetadata) -> NDArray[np.float32]:
        """The distribution that `sample` draws from."""

    def logprobs(self, logits: Rows, token: int, count: int) -> tuple[float, int, Ranking]:
        """One row's unedited log-probability and rank of a token, and its top tokens."""


def take_rows(backend: Backend, rows: Rows, index: list[int]) -> Rows:
    """rows[index], without a copy where they are a run, and without waiting for a device."""
    return backend.queue.take(rows, index) if backend.queue else rows[index_of(index)]
