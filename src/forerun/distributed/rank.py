"""What every rank does, the first included. It holds things by the keys that rank 0 gives them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from forerun.backends.backend import Backend, KvShape, Precision, Program, Rows, Span
from forerun.backends.choice import open_backend
from forerun.backends.ops import Matrix
from forerun.config.engine import EngineConfig
from forerun.distributed.graph import Graph
from forerun.distributed.line import Progress
from forerun.distributed.links import Links, Meeting
from forerun.distributed.share import Vocabulary


class _Program(NamedTuple):
    run: Program
    input_widths: Sequence[int]
    vocabulary: Vocabulary | None


class Rank:
    backend: Backend
    links: Links

    def __init__(self, progress: Progress) -> None:
        self.held: dict[int, Any] = {}
        self._progress = progress

    def obey(self, order: str, arguments: Sequence[Any], **own: Any) -> Any:
        """`own` are arguments that only rank 0 has."""
        self._progress.steps += 1
        self._progress.is_busy = True
        answer = getattr(self, order)(*arguments, **own)
        self._progress.steps += 1
        self._progress.is_busy = False
        return answer

    def settle(self) -> None:
        """An order returns before a GPU has done it, so only this shows one that hangs."""
        self._progress.is_busy = True
        self.backend.wait()
        self._progress.is_busy = False

    def open(self, config: EngineConfig) -> str:
        self.backend = open_backend(config)
        self._device = torch.device(config.device)
        return self.backend.description

    def join(self, meeting: Meeting, rank: int, store: Any = None) -> None:
        self.links = Links(meeting, rank, self._device, self._progress, store)

    def free_memory(self) -> int:
        return self.backend.free_memory()

    def load(
        self, key: int, pieces: list[Matrix], precision: Precision, on_loaded: Any = id
    ) -> int:
        """Returns their size in bytes."""

        def count(piece: Matrix) -> None:
            self._progress.steps += 1
            on_loaded(piece)

        self.held[key] = self.backend.load(pieces, precision, count)
        return self.backend.weight_bytes(pieces, precision)

    def new_cache(
        self, key: int, shape: KvShape, block_size: int, precision: Precision, blocks: int
    ) -> None:
        self.held[key] = self.backend.new_cache(shape, block_size, precision, blocks)

    def gather(self, key: int, table: Sequence[int], sources: Sequence[int], start: int) -> None:
        self.held[key].gather(table, sources, start)

    def compile(
        self,
        key: int,
        graph: Graph,
        vocabulary: Vocabulary | None,
        weights: int,
        cache: int | None,
        input_widths: Sequence[int],
    ) -> None:
        function, own_cache = partial(graph.run, self.links), self.held[cache] if cache else None
        program = self.backend.compile(function, self.held[weights], own_cache, input_widths)
        self.held[key] = _Program(program, input_widths, vocabulary)

    def run(
        self, key: int, spans: Sequence[Span], rows: int, inputs: Sequence[Rows] = ()
    ) -> list[Rows]:
        program, widths, vocabulary = self.held[key]
        if vocabulary:
            spans = [span._replace(tokens=vocabulary.rows_of(span.tokens)) for span in spans]
        inputs = inputs or [torch.empty(rows, width, device=self._device) for width in widths]
        return list(program(spans, *map(self.links.from_first_rank, inputs)))

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self.held.pop(key, None)
