"""Implements `Backend` with PyTorch."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.backend import Precision, Program
from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape
from forerun.backends.native import machine
from forerun.backends.ops import Matrix
from forerun.backends.sampling import Ranking, SamplingMetadata
from forerun.backends.sketch import HeadGraph
from forerun.backends.torch import sampling, states, transfer
from forerun.backends.torch.cache import TorchKvCache, kv_type
from forerun.backends.torch.device_queue import TorchQueue
from forerun.backends.torch.program import Function, PlainProgram
from forerun.backends.torch.weights import TorchWeights, weight_bytes
from forerun.errors import DeviceError, OptionError, first_line
from forerun.utils.log import logger

if TYPE_CHECKING:  # needs Triton, which only a GPU calls for
    from forerun.backends.torch.kernels.compiler import Compiler

_BANDWIDTH_PROBE_BYTES = 1 << 30
_DEFAULT_MEMORY_SHARE = 0.9


class Level(IntEnum):
    """How programs run. A failed check lowers it."""

    PLAIN = 0
    KERNELS = 1
    GRAPHS = 2


class TorchBackend:
    """The PyTorch backend: Triton kernels and CUDA graphs on a GPU, plain PyTorch elsewhere."""

    def __init__(
        self,
        device: str = "auto",
        threads: int | None = None,
        enforce_eager: bool = False,
        memory_share: float | None = None,
    ) -> None:
        self.device = _open_device(device)
        self._memory_share = memory_share or _DEFAULT_MEMORY_SHARE
        self.has_own_memory = self.device.type == "cuda"
        if threads:
            torch.set_num_threads(threads)
        self._compiler: Compiler | None = None
        self.queue = TorchQueue(self, self.device)
        self._float16_only = _capability(self.device) < (8, 0)
        if self._float16_only:
            logger.warning(
                "This GPU's compute capability is below 8.0, where the Triton kernels would use no "
                "tensor cores. Plain PyTorch runs in float16, on which drafts and batches may "
                "change the tokens."
            )
        elif _has_kernels(self.device):
            with self._falling_back():
                from forerun.backends.torch.kernels import compiler

                self._compiler = compiler.Compiler(self.device, enforce_eager)
                self.queue.gumbel_max = self._compiler.gumbel_max
        self.drafter_quantization = "int8" if self._compiler else "none"

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            parts = [str(self.device), torch.cuda.get_device_name(self.device)]
        else:
            threads = torch.get_num_threads()
            parts = [str(self.device), f"{threads} thread{'s' if threads > 1 else ''}"]
        if self._compiler:
            parts.append("Triton, CUDA graphs" if self._compiler.uses_graphs else "Triton")
        return f"torch ({', '.join(parts)})"

    @property
    def level(self) -> Level:
        if not self._compiler:
            return Level.PLAIN
        return Level.GRAPHS if self._compiler.uses_graphs else Level.KERNELS

    def fall_back_to(self, level: Level) -> None:
        """Lowers the level of the programs that are compiled from now on."""
        if level == Level.PLAIN:
            self._compiler = None
        elif level == Level.KERNELS and self._compiler:
            self._compiler.uses_graphs = False

    def release_graphs(self) -> None:
        """Lets go of all CUDA graphs. Any thread may call it."""
        if compiler := self._compiler:
            compiler.release_graphs()

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return machine.free_memory()
        gc.collect()  # an engine that was dropped may still hold its KV
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return min(free, int(self._memory_share * total))

    def peak_memory(self, work: Callable[[], object]) -> int:
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device) - before

    def bandwidth(self) -> float:
        memory = torch.ones(_BANDWIDTH_PROBE_BYTES // 4, device=self.device)
        reads = 16 if self.has_own_memory else 1  # so that a GPU's launch and wait do not count
        seconds = []
        for _ in range(3):
            self.wait()
            started = time.perf_counter()
            for _ in range(reads):
                memory.sum()
            self.wait()
            seconds.append((time.perf_counter() - started) / reads)
        return _BANDWIDTH_PROBE_BYTES / min(seconds)

    def weight_bytes(self, matrices: Sequence[Matrix], precision: Precision) -> int:
        return sum(weight_bytes(matrix, precision) for matrix in matrices)

    def load(
        self,
        matrices: Sequence[Matrix],
        precision: Precision,
        on_loaded: Callable[[Matrix], None],
        origin: str | None = None,
    ) -> TorchWeights:
        weights = TorchWeights(self.device, precision, self._float16_only)
        for matrix in matrices:
            weights.add(matrix)
            on_loaded(matrix)
        return weights

    def block_bytes(self, shape: KvShape, block_size: int, precision: Precision) -> int:
        values = (1 + shape.has_values) * shape.layers * shape.heads * shape.head_dim * block_size
        return values * kv_type(precision).itemsize

    def state_bytes(self, spec: CacheSpec) -> tuple[int, int]:
        return states.state_bytes(spec.states)

    def new_cache(
        self, spec: CacheSpec, block_size: int, precision: Precision, size: CacheSize
    ) -> TorchKvCache:
        return TorchKvCache(spec, block_size, kv_type(precision), size, self.device)

    def compile(
        self,
        function: Function,
        weights: TorchWeights,
        cache: Any = None,
        input_widths: Sequence[int] = (),
        rehearsed: bool = False,
    ) -> Program:
        if self._compiler:
            with self._falling_back():
                return self._compiler.compile(function, weights, cache, input_widths, rehearsed)
        return PlainProgram(function, weights, cache)

    def compile_head(self, function: Function, weights: TorchWeights, width: int) -> Program:
        if self._compiler and (head := HeadGraph.of(function)):
            from forerun.backends.torch.kernels import sketch

            if weight_bytes(head.layer.matrix, weights.precision) >= sketch.LEAST_HEAD_BYTES:
                return sketch.SketchedHeadProgram(head, weights, width)
        return self.compile(function, weights, None, [width])

    def wait(self) -> None:
        try:
            _synchronize(self.device)
        except RuntimeError as error:  # after most of CUDA's errors, every later call fails too
            raise DeviceError(
                f"The device {self.device} has failed ({first_line(error)}), and this process "
                "cannot use it again; restart it."
            ) from error

    def new_rows(self, count: int, width: int) -> Tensor:
        if self.device.type == "cpu":  # numpy's zeros take no memory until they are written
            return torch.from_numpy(np.zeros((count, width), np.float32))
        return torch.zeros(count, width, device=self.device)

    def stack(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(rows))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def spreader(self, columns: NDArray[np.int64], width: int) -> Callable[[Tensor], Tensor]:
        width = max(width, int(columns.max()) + 1)
        index = torch.tensor(columns, dtype=torch.int64, device=self.device)
        return lambda rows: rows.new_full((len(rows), width), -np.inf).index_copy_(1, index, rows)

    def to_numpy(self, rows: Tensor) -> NDArray[np.float32]:
        return transfer.download(rows)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, count: int = 1) -> Ranking:
        return self.sample_rows(logits[None], lambda _: metadata, count)(0)

    def sample_rows(
        self,
        logits: Tensor | list[Tensor],
        metadata_of: Callable[[int], SamplingMetadata],
        count: int = 1,
    ) -> Callable[[int], Ranking]:
        metadatas = list(map(metadata_of, range(len(logits))))
        return self.queue.rankings(self.queue.sample_later(logits, metadatas, count)).__getitem__

    def probabilities(self, logits: Tensor, metadata: SamplingMetadata) -> NDArray[np.float32]:
        return self.to_numpy(sampling.probabilities(logits, metadata))

    def logprobs(self, logits: Tensor, token: int, count: int) -> tuple[float, int, Ranking]:
        return self.queue.logprobs(logits[None], [token], count)[0]

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.wait()
            self._compiler = None
            logger.warning(
                "The Triton kernels failed their check (%s: %s). Plain PyTorch stands in, which "
                "is slower, and on which drafts and batches may change the tokens.",
                type(error).__name__,
                first_line(error),
            )
            logger.debug("The kernels' failure:", exc_info=True)


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _capability(device: torch.device) -> tuple[float, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (math.inf, 0)


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _open_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=name).cpu().to(name).device  # with its index filled in
    except Exception as error:  # torch raises many kinds, by the kind of device
        raise OptionError(
            f"PyTorch cannot use the device {name!r} ({first_line(error)}); name another, such as "
            "cpu or cuda:0."
        ) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
