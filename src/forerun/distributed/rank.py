"""What every rank does, the first included. It holds things by the keys that rank 0 gives them."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import torch

from forerun.backends.backend import Precision, Program, Rows, Span
from forerun.backends.cache_spec import CacheSize, CacheSpec
from forerun.backends.graph import Graph
from forerun.backends.ops import Matrix
from forerun.backends.selection import open_backend
from forerun.backends.torch.backend import Level, TorchBackend
from forerun.backends.torch.pending import PendingToken, fill_in
from forerun.config.engine import EngineConfig
from forerun.distributed.communicator import Communicator, Rendezvous
from forerun.distributed.control_channel import RankProgress
from forerun.distributed.rank_shard import Vocabulary


class ProgramSpec(NamedTuple):
    """What a rank compiles. Weights and cache go by their keys."""

    graph: Graph
    vocabulary: Vocabulary | None
    weights: int
    cache: int | None
    input_widths: Sequence[int]


class _Program(NamedTuple):
    run: Program
    input_widths: Sequence[int]
    vocabulary: Vocabulary | None


class Rank:
    """One tensor-parallel worker. Its methods are the orders that rank 0 can send."""

    backend: TorchBackend
    communicator: Communicator

    def __init__(self, progress: RankProgress) -> None:
        self.held: dict[int, Any] = {}
        self._progress = progress

    def obey(self, order: str, arguments: Sequence[Any], **own: Any) -> Any:
        """Runs one order. `own` are arguments that only rank 0 has."""
        self._progress.mark(is_busy=True)
        answer = getattr(self, order)(*arguments, **own)
        self._progress.mark(is_busy=False)
        return answer

    def settle(self) -> None:
        """Waits for the device while marked as busy.

        An order returns before a GPU has done it, so only this shows one that hangs.
        """
        self._progress.is_busy = True
        self.backend.wait()
        self._progress.is_busy = False

    def open(self, config: EngineConfig) -> str:
        self.backend = cast(TorchBackend, open_backend(config))
        self._device = self.backend.device
        return self.backend.description

    def join(self, meeting: Rendezvous, rank: int, store: Any = None) -> None:
        self.communicator = Communicator(meeting, rank, self._device, self._progress, store)

    def free_memory(self) -> int:
        return self.backend.free_memory()

    def load(
        self, key: int, pieces: list[Matrix], precision: Precision, on_loaded: Any = id
    ) -> int:
        """Loads this rank's shards, and returns their size in bytes."""

        def count(piece: Matrix) -> None:
            self._progress.steps += 1
            on_loaded(piece)

        self.held[key] = self.backend.load(pieces, precision, count)
        return self.backend.weight_bytes(pieces, precision)

    def new_cache(
        self, key: int, spec: CacheSpec, block_size: int, precision: Precision, size: CacheSize
    ) -> None:
        self.held[key] = self.backend.new_cache(spec, block_size, precision, size)

    def gather(
        self, key: int, pool: int, table: Sequence[int], sources: Sequence[int], start: int
    ) -> None:
        self.held[key].gather(pool, table, sources, start)

    def replay(self, key: int, source: int, target: int, log_rows: Sequence[int]) -> None:
        self.held[key].replay(source, target, log_rows)

    def rehearse(self, program_spec: ProgramSpec) -> Level:
        """Builds a program without communicating, and returns the level that passed its checks.

        A check that fails midway would leave the other ranks waiting in a sum. So each rank first
        runs its checks alone.
        """
        if self.backend.level != Level.PLAIN:
            self._build(program_spec, self.communicator.muted(), rehearsed=False)
        return self.backend.level

    def compile(self, key: int, program_spec: ProgramSpec, level: Level) -> Level:
        self.backend.fall_back_to(level)
        program = self._build(program_spec, self.communicator, rehearsed=True)
        self.held[key] = _Program(program, program_spec.input_widths, program_spec.vocabulary)
        return self.backend.level

    def run(
        self,
        key: int,
        spans: Sequence[Span],
        rows: int,
        pending_rows: Sequence[int],
        inputs: Sequence[Rows] = (),
        pending: Sequence[PendingToken] = (),
    ) -> list[Rows]:
        program, widths, vocabulary = self.held[key]
        if vocabulary:
            spans = [span._replace(tokens=vocabulary.rows_of(span.tokens)) for span in spans]
            if pending_rows:
                spans = self._with_pending(spans, pending_rows, pending, vocabulary)
        inputs = inputs or [torch.empty(rows, width, device=self._device) for width in widths]
        return list(program(spans, *map(self.communicator.from_first_rank, inputs)))

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self.held.pop(key, None)

    def _with_pending(
        self,
        spans: Sequence[Span],
        rows: Sequence[int],
        pending: Sequence[PendingToken],
        vocabulary: Vocabulary,
    ) -> list[Span]:
        """The spans with rank 0's pending tokens, which pass from device to device, at `rows`."""
        ids, own = torch.zeros(len(rows), device=self._device), vocabulary.own
        fill_in(ids, dict(enumerate(pending)), vocabulary.size)
        ids = self.communicator.from_first_rank(ids[:, None]) - own.start
        table = ids.where((ids >= 0) & (ids < len(own)), len(own))  # as `Vocabulary.rows_of`
        tokens = [token for span in spans for token in span.tokens]
        for at, row in enumerate(rows):
            tokens[row] = PendingToken.at(table, at)
        left = iter(tokens)
        return [span._replace(tokens=list(islice(left, len(span.tokens)))) for span in spans]

    def _build(
        self, program_spec: ProgramSpec, communicator: Communicator, rehearsed: bool
    ) -> Program:
        graph, _, weights, cache, input_widths = program_spec
        own_cache = self.held[cache] if cache else None
        function = partial(graph.run, communicator)
        return self.backend.compile(
            function, self.held[weights], own_cache, input_widths, rehearsed
        )
