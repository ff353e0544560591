"""A `Backend` that spreads a model over the ranks. Engine, planner and drafters cannot tell."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from forerun.backends.backend import Backend, Precision, Rows, Span
from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape, PagedKv
from forerun.backends.graph import Function, trace
from forerun.backends.ops import Matrix
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.pending import pending_in
from forerun.config.engine import EngineConfig
from forerun.distributed.rank import ProgramSpec
from forerun.distributed.rank_shard import RankShard
from forerun.distributed.ranks import Ranks
from forerun.distributed.sharding_plan import ShardingPlan, kv_heads_of_a_rank, plan_for
from forerun.models.source import ModelSource
from forerun.utils.log import logger

Heads = TypeVar("Heads", KvShape, PagedKv)


def start_ranks(config: EngineConfig, source: ModelSource, backend: Backend) -> Ranks:
    """Starts the ranks. A model that cannot be split is refused before any process starts."""
    plan_for(source.name, source.outline, config.tensor_parallel_size)
    assert isinstance(backend, TorchBackend)
    return Ranks(config, backend.device)


def sharded(ranks: Ranks, source: ModelSource | None) -> Backend:
    """A tensor-parallel backend for the model of `source`.

    Draft heads, which have no source, are cut by outputs alone.
    """
    plan = plan_for(source.name, source.outline, ranks.count) if source else ShardingPlan()
    return ShardedBackend(ranks, plan)


class ShardedWeights:
    """A handle to weights of which each rank holds a shard."""

    def __init__(self, ranks: Ranks, shards: list[RankShard]) -> None:
        self.key = ranks.new_key(self)
        self.shards = shards


class ShardedCache:
    """A `KvCache` that forwards each change to every rank's own."""

    def __init__(self, ranks: Ranks) -> None:
        self.key = ranks.new_key(self)
        self._ranks = ranks

    def gather(
        self, pool: int, block_table: Sequence[int], sources: Sequence[int], start: int, /
    ) -> None:
        self._ranks.tell("gather", self.key, pool, block_table, sources, start)

    def replay(self, source: int, target: int, log_rows: Sequence[int], /) -> None:
        self._ranks.tell("replay", self.key, source, target, log_rows)


class ShardedProgram:
    """A `Program` that runs on all ranks, and returns rank 0's results."""

    def __init__(self, ranks: Ranks, vocab_size: int | None) -> None:
        self.key = ranks.new_key(self)
        self._ranks = ranks
        self._vocab_size = vocab_size

    def __call__(self, spans: Sequence[Span], *inputs: Rows) -> list[Rows]:
        size = self._vocab_size
        # No rank would claim it, and it would be embedded as zeros.
        if size and not all(min(s.tokens) >= 0 and max(s.tokens) < size for s in spans):
            raise ValueError("a token id lies outside the vocabulary")
        rows = len(inputs[0]) if inputs else 0
        if pending := pending_in(spans):  # they cannot be pickled, and follow from the device
            spans = [span._replace(tokens=list(map(int, span.tokens))) for span in spans]
        order = "run", self.key, spans, rows, list(pending)
        return list(self._ranks.tell(*order, inputs=inputs, pending=list(pending.values())))

    def take_profile(self) -> dict[str, float]:
        return dict(self._ranks.first.held[self.key].run.take_profile())


class ShardedBackend:
    """A `Backend` for tensor parallelism, run from rank 0.

    The sizes that it reports are those on one rank. Whatever needs no weights, such as sampling, is
    rank 0's.
    """

    def __init__(self, ranks: Ranks, plan: ShardingPlan) -> None:
        self._ranks = ranks
        self._plan = plan
        self._own = own = ranks.first.backend
        self.has_own_memory = own.has_own_memory
        self.drafter_quantization = own.drafter_quantization
        self.bandwidth, self.peak_memory = own.bandwidth, own.peak_memory
        self.new_rows, self.stack, self.concatenate = own.new_rows, own.stack, own.concatenate
        self.spreader, self.to_numpy = own.spreader, own.to_numpy
        self.sample, self.sample_rows = own.sample, own.sample_rows
        self.probabilities, self.logprobs = own.probabilities, own.logprobs
        self.queue = own.queue
        self.state_bytes = own.state_bytes  # every rank keeps the whole of each state

    @property
    def description(self) -> str:
        return f"{self._own.description}, the first of {self._ranks.count} ranks"

    def free_memory(self) -> int:
        free = self._ranks.ask("free_memory", [()] * self._ranks.count)
        machines = self._ranks.machines
        if not self._own.has_own_memory:
            free = [size // machines.count(at) for size, at in zip(free, machines, strict=True)]
        return int(min(free))

    def weight_bytes(self, matrices: Sequence[Matrix], precision: Precision) -> int:
        shards = self._shards(matrices)
        return max(self._own.weight_bytes(shard.pieces, precision) for shard in shards)

    def load(
        self,
        matrices: Sequence[Matrix],
        precision: Precision,
        on_loaded: Callable[[Matrix], None],
        origin: str | None = None,
    ) -> ShardedWeights:
        weights = ShardedWeights(self._ranks, self._shards(matrices))
        wholes = dict(zip(weights.shards[0].pieces, matrices, strict=True))
        orders = [(weights.key, shard.pieces, precision) for shard in weights.shards]
        sizes = self._ranks.ask("load", orders, on_loaded=lambda piece: on_loaded(wholes[piece]))
        total = self._own.weight_bytes(matrices, precision)
        for rank, size in enumerate(sizes):
            logger.info("Rank %d has loaded %.1f of %.1f MB.", rank, size / 1e6, total / 1e6)
        return weights

    def block_bytes(self, shape: KvShape, block_size: int, precision: Precision) -> int:
        return self._own.block_bytes(self._own_heads(shape), block_size, precision)

    def new_cache(
        self, spec: CacheSpec, block_size: int, precision: Precision, size: CacheSize
    ) -> ShardedCache:
        cache = ShardedCache(self._ranks)
        own = dataclasses.replace(spec, kv=tuple(map(self._own_heads, spec.kv)))
        order = cache.key, own, block_size, precision, size
        self._ranks.ask("new_cache", [order] * self._ranks.count)
        return cache

    def compile(
        self,
        function: Function,
        weights: ShardedWeights,
        cache: Any = None,
        input_widths: Sequence[int] = (),
    ) -> ShardedProgram:
        graph = trace(function, len(input_widths))
        vocabulary = weights.shards[0].vocabulary(graph)
        program = ShardedProgram(self._ranks, vocabulary.size if vocabulary else None)
        held = weights.key, cache and cache.key, input_widths
        specs = [
            ProgramSpec(shard.rewrite(graph), shard.vocabulary(graph), *held)
            for shard in weights.shards
        ]
        # Graphs pad their rows and kernels round their inputs, so all ranks must run alike.
        levels = self._ranks.ask("rehearse", [(program_spec,) for program_spec in specs])
        while True:
            orders = [(program.key, program_spec, min(levels)) for program_spec in specs]
            levels = self._ranks.ask("compile", orders)
            if len(set(levels)) == 1:
                return program

    def compile_head(
        self, function: Function, weights: ShardedWeights, width: int
    ) -> ShardedProgram:
        return self.compile(function, weights, None, [width])

    def wait(self) -> None:
        """Waits for rank 0's device, and raises if a rank has failed.

        A GPU that was freed from waiting for a dead rank has computed nonsense.
        """
        self._own.wait()
        self._ranks.check_health()

    def _shards(self, matrices: Sequence[Matrix]) -> list[RankShard]:
        count = self._ranks.count
        return [RankShard(self._plan, matrices, rank, count) for rank in range(count)]

    def _own_heads(self, shape: Heads) -> Heads:
        if (shape.heads, shape.head_dim, shape.has_values) not in self._plan.cut_pools:
            return shape
        return dataclasses.replace(shape, heads=kv_heads_of_a_rank(shape.heads, self._ranks.count))
