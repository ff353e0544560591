"""A drafter that has been checked and sized, but not yet loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from forerun.backends.backend import Backend, Precision
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.models.runner import Runner
from forerun.models.source import ModelSource
from forerun.speculation.costs import CPU_FREE_ROWS, GPU_FREE_ROWS, CostModel
from forerun.speculation.drafter import BatchDrafter
from forerun.speculation.ledger import Ledger

if TYPE_CHECKING:  # it imports torch
    from forerun.distributed.ranks import Ranks


@dataclass(frozen=True)
class Target:
    """What is known of the target before its weights are read."""

    config: EngineConfig
    backend: Backend
    source: ModelSource
    precision: Precision
    tokenizer: Tokenizer
    ranks: "Ranks | None" = None  # under tensor parallelism

    def for_drafter(self, source: ModelSource | None = None) -> "Target":
        """With the backend for a draft model of its own weights, or without one for heads."""
        if self.ranks is None:
            return self
        if self.config.speculative_draft_tensor_parallel_size == 1:
            return replace(self, backend=self.ranks.first.backend)
        from forerun.distributed.backend import sharded

        return replace(self, backend=sharded(self.ranks, source))

    @property
    def weight_format(self) -> str:
        return self.source.format_name(self.precision)

    @property
    def weight_bytes(self) -> int:
        return self.source.weight_bytes(self.backend, self.precision)

    def footprint(self, source: ModelSource, precision: Precision) -> "Footprint":
        shape, block_size = source.outline.kv_shape, self.config.block_size
        block_bytes = self.backend.block_bytes(shape, block_size, precision)
        return Footprint(source.weight_bytes(self.backend, precision), block_bytes)

    def cost_model(self, footprint: "Footprint") -> CostModel:
        keys_per_stream = footprint.weight_bytes / footprint.block_bytes * self.config.block_size
        free_rows = GPU_FREE_ROWS if self.backend.has_own_memory else CPU_FREE_ROWS
        return CostModel(keys_per_stream, free_rows)


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int = 0
    block_bytes: int = 0  # for each block of the shared KV budget


@dataclass(frozen=True)
class Workshop:
    """What a recipe builds with, once the target is loaded and the KV budget is known."""

    runner: Runner
    blocks: int
    new_ledger: Callable[[], Ledger]


@dataclass(frozen=True)
class Recipe:
    description: str
    build: Callable[[Workshop], BatchDrafter]
    footprint: Footprint = Footprint()
    # Downloads and checks the drafter's files, before the target's weights are read.
    prepare: Callable[[], object] = lambda: None
    tapped_layers: tuple[int, ...] = ()  # of the target, for `BatchDrafter.observe`
