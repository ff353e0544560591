"""Implements `Backend` on the CPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.backend import Precision
from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape
from forerun.backends.native import machine
from forerun.backends.native.cache import NativeKvCache, kv_layout, state_layout
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.sketch import sketch_of
from forerun.backends.native.weight_cache import WeightCache
from forerun.backends.native.weights import PackedWeights, pack, packed_bytes
from forerun.backends.ops import Matrix, Tensor
from forerun.backends.sampling import Ranking, SamplingMetadata
from forerun.backends.sketch import HeadGraph

# Several times the largest processor caches.
_BANDWIDTH_PROBE_BYTES = 1 << 30


class NativeBackend:
    """The CPU backend, on the C++ kernels of one instruction set. Rows are numpy arrays."""

    has_own_memory = False
    queue = None
    drafter_quantization = "int8"

    def __init__(self, threads: int | None = None) -> None:
        isa = machine.choose_isa()
        threads = threads or machine.usable_cores()
        self._device = _native.Device(isa, threads)
        self.description = f"native ({isa}, {threads} thread{'s' if threads > 1 else ''})"

    def free_memory(self) -> int:
        return machine.free_memory()

    def bandwidth(self) -> float:
        memory = machine.allocate(_BANDWIDTH_PROBE_BYTES)
        memory.fill(1)
        seconds = []
        for prefetch in (True, False) * 2:
            started = time.perf_counter()
            self._device.stream(memory, prefetch)
            seconds.append(time.perf_counter() - started)
        return len(memory) / min(seconds)

    def weight_bytes(self, matrices: Sequence[Matrix], precision: Precision) -> int:
        return sum(packed_bytes(matrix, precision) for matrix in matrices)

    def paging_obstacle(self, weight_bytes: int) -> str | None:
        return WeightCache().obstacle(weight_bytes)

    def load(
        self,
        matrices: Sequence[Matrix],
        precision: Precision,
        on_loaded: Callable[[Matrix], None],
        origin: str | None = None,
    ) -> PackedWeights:
        return pack(self._device, matrices, precision, on_loaded, origin)

    def block_bytes(self, shape: KvShape, block_size: int, precision: Precision) -> int:
        return kv_layout(shape, block_size, precision).block_bytes

    def state_bytes(self, spec: CacheSpec) -> tuple[int, int]:
        layout = state_layout(spec)
        return layout.bytes(1, 0), layout.bytes(0, 1)

    def new_cache(
        self, spec: CacheSpec, block_size: int, precision: Precision, size: CacheSize
    ) -> NativeKvCache:
        return NativeKvCache(self._device, spec, block_size, precision, size)

    def compile(
        self,
        function: Callable[..., Sequence[Tensor]],
        weights: PackedWeights,
        cache: Any = None,
        input_widths: Sequence[int] = (),
    ) -> NativeProgram:
        return NativeProgram(self._device, function, weights, cache, input_widths)

    def compile_head(
        self, function: Callable[..., Sequence[Tensor]], weights: PackedWeights, width: int
    ) -> NativeProgram:
        if head := HeadGraph.of(function):
            function = head.function(sketch_of(self._device, weights, head.layer.matrix))
        return self.compile(function, weights, None, [width])

    def wait(self) -> None:
        pass

    def new_rows(self, count: int, width: int) -> NDArray[np.float32]:
        return np.zeros((count, width), np.float32)

    def stack(self, rows: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return np.stack(rows)

    def concatenate(self, parts: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return np.concatenate(parts)

    def spreader(self, columns: NDArray[np.int64], width: int) -> Callable[[Any], Any]:
        width = max(width, int(columns.max()) + 1)

        def spread(rows: NDArray[np.float32]) -> NDArray[np.float32]:
            wide = np.full((len(rows), width), -np.inf, np.float32)
            for to, row in zip(wide, rows, strict=True):
                to[columns] = row
            return wide

        return spread

    def to_numpy(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return rows

    def sample(
        self, logits: NDArray[np.float32], metadata: SamplingMetadata, count: int = 1
    ) -> Ranking:
        return _native.sample(self._device, _dense(logits), *metadata, count)

    def sample_rows(
        self,
        logits: NDArray[np.float32],
        metadata_of: Callable[[int], SamplingMetadata],
        count: int = 1,
    ) -> Callable[[int], Ranking]:
        return lambda row: self.sample(logits[row], metadata_of(row), count)

    def probabilities(
        self, logits: NDArray[np.float32], metadata: SamplingMetadata
    ) -> NDArray[np.float32]:
        out = np.empty(len(logits), np.float32)
        _native.probabilities(self._device, _dense(logits), metadata.edits, metadata.filters, out)
        return out

    def logprobs(
        self, logits: NDArray[np.float32], token: int, count: int
    ) -> tuple[float, int, Ranking]:
        return _native.logprobs(self._device, _dense(logits), token, count)


def _dense(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """The logits as contiguous float32, since the native module converts no array."""
    return np.ascontiguousarray(logits, np.float32)
