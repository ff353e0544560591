"""The target model before its weights are read, and the memory that a model takes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.backends.backend import Backend, Precision
from forerun.backends.cache_spec import CacheSpec
from forerun.backends.graph import trace
from forerun.backends.ops import Ops, Tensor
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.core.cost_model import CPU_FREE_ROWS, GPU_FREE_ROWS, CostModel
from forerun.models.source import ModelSource

if TYPE_CHECKING:  # it imports torch
    from forerun.distributed.ranks import Ranks


@dataclass(frozen=True)
class TargetModel:
    """What is known of the target before its weights are read."""

    config: EngineConfig
    backend: Backend
    source: ModelSource
    precision: Precision
    tokenizer: Tokenizer
    ranks: "Ranks | None" = None  # under tensor parallelism

    def for_drafter(self, source: ModelSource | None = None) -> "TargetModel":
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

    @cached_property
    def cache_spec(self) -> CacheSpec:
        """What the layers keep, as they declare it in their calls of `Ops.attend`."""
        model = self.source.outline

        def layers(ops: Ops, x: Tensor) -> list[Tensor]:
            return [layer(ops, x) for layer in model.layers]

        longest = self.config.max_model_len or model.max_length
        seen: dict[int, int] = {}  # by layer of the cache: the most positions that are read
        for step in trace(layers, 1).steps:
            if step.operation == "attend":
                attention = step.arguments[-1]
                reach = attention.window or longest
                seen[attention.layer] = max(reach, seen.get(attention.layer, 0))
        # A window as long as the context frees nothing, so it needs no group of its own.
        reaches = (seen.get(layer, longest) for layer in range(model.kv_shape.layers))
        return CacheSpec(model.kv_shape, tuple(n if n < longest else 0 for n in reaches))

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
    """The bytes that a model takes."""

    weight_bytes: int = 0
    block_bytes: int = 0  # for each block of tokens, if every layer keeps them all
