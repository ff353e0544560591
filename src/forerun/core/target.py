"""The target model before its weights are read, and the memory that a model takes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.backends.backend import Backend, Precision
from forerun.backends.cache_spec import CacheSpec
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.core.cost_model import CPU_FREE_ROWS, DENSE, GPU_FREE_ROWS, CostModel, Mixture
from forerun.models.cache_needs import cache_spec_of, mixtures_of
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
        """A copy with the drafter's backend. `source` is a draft model's, and None for heads."""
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
        return cache_spec_of(self.source.outline, self.config.max_model_len)

    def footprint(self, source: ModelSource, precision: Precision) -> "Footprint":
        spec, block_size = cache_spec_of(source.outline).without_windows(), self.config.block_size
        return Footprint(
            source.weight_bytes(self.backend, precision),
            sum(self.backend.block_bytes(page, block_size, precision) for page in spec.pages),
            *(self.backend.state_bytes(spec) if spec.states else (0, 0)),
            self._mixture(source, precision),
        )

    def _mixture(self, source: ModelSource, precision: Precision) -> Mixture:
        if not (layers := mixtures_of(source.outline)):
            return DENSE
        backend = self.ranks.first.backend if self.ranks else self.backend  # to size them whole
        # A layer's experts are alike.
        sizes = [
            len(layer.members)
            * backend.weight_bytes(list(filter(None, layer.members[0])), precision)
            for layer in layers
        ]
        weight = min(1.0, sum(sizes) / source.weight_bytes(backend, precision))
        return Mixture(layers[0].active / len(layers[0].members), weight)

    def cost_model(self, footprint: "Footprint") -> CostModel:
        key_bytes = footprint.block_bytes / self.config.block_size
        free_rows = GPU_FREE_ROWS if self.backend.has_own_memory else CPU_FREE_ROWS
        # A pass reads each sequence's states, and writes them.
        keys_per_state = 2 * footprint.slot_bytes / key_bytes
        return CostModel(
            footprint.weight_bytes / key_bytes,
            free_rows,
            keys_per_state,
            footprint.mixture,
            footprint.weight_bytes,
        )


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes."""

    weight_bytes: int = 0
    block_bytes: int = 0  # for each block of tokens, if every layer keeps them all
    slot_bytes: int = 0  # for the states of its convolutions and recurrences, after one token
    log_row_bytes: int = 0  # for replaying those over one draft row
    mixture: Mixture = DENSE

    @property
    def snapshot_interval(self) -> int:
        """The blocks between periodic snapshots, which then take no more than the KV does."""
        return max(1, -(-self.slot_bytes // max(1, self.block_bytes)))
