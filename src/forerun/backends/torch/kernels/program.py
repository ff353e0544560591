"""Runs a model with the kernels: from its Python, or from a CUDA graph for the row count."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.torch.adapter import with_adapters
from forerun.backends.torch.batch import Batch, Tree
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.kernels import layout, recurrence
from forerun.backends.torch.kernels.layout import Layout
from forerun.backends.torch.kernels.ops import KernelOps, ProgramFacts
from forerun.backends.torch.pending import fill_in
from forerun.backends.torch.program import Function
from forerun.backends.torch.transfer import staged, upload
from forerun.backends.torch.weights import TorchWeights

# Beyond these a pass takes longer than its launches. A program without attention is short, and
# its graph would hold a row of logits for each row.
BUCKETS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
_MOST_ROWS_WITHOUT_CACHE = 32
_LAYOUT_CAPACITY = 1 << 20


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: list[Tensor]


class KernelProgram:
    """A `Program` on the Triton kernels, with a CUDA graph for each bucket of row counts."""

    def __init__(
        self,
        function: Function,
        weights: TorchWeights,
        cache: TorchKvCache | None,
        input_widths: Sequence[int],
        tile_rows: int = 0,
    ) -> None:
        self.function = function
        self.weights = weights
        self.cache = cache
        self.input_widths = input_widths
        self.facts = ProgramFacts()
        self.tile_rows = tile_rows  # unless 0, every product has the tile for so many rows
        self._buckets = [rows for rows in BUCKETS if cache or rows <= _MOST_ROWS_WITHOUT_CACHE]
        self._graphs: dict[int, _Graph] = {}
        if cache:
            cache.states.replayer = recurrence.replay

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compiles the kernels and learns the facts. Rows of padding write no KV and no state."""
        for rows in (1, 32, 64, 128, 256) if self.weights.device.type == "cuda" else (1,):
            array = layout.pack(self._batch(()), rows)
            self._run(upload(array, self.weights.device), rows, self._blank_inputs(rows))

    @torch.inference_mode()
    def capture(self) -> None:
        """Captures a CUDA graph for each bucket.

        The graphs share their working memory, so each one's outputs are copied out at once.
        """
        device = self.weights.device
        self._array = torch.zeros(_LAYOUT_CAPACITY, dtype=torch.int32, device=device)
        self._inputs = self._blank_inputs(self._buckets[-1])
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # a capture cannot take memory back from torch's own reserve
        with torch.cuda.stream(torch.cuda.Stream(device)):
            for rows in reversed(self._buckets):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = self._run(self._array, rows, [x[:rows] for x in self._inputs])
                finally:
                    graph.capture_end()
                graphs[rows] = _Graph(graph, outputs)
        self._graphs = graphs

    def drop_graphs(self) -> None:
        self._graphs = {}

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], *inputs: Tensor) -> list[Tensor]:
        batch, device = self._batch(spans), self.weights.device
        if spans:
            batch.check_tokens(self.facts.tokens)
            batch.check_positions(self.facts.positions)
        if not self.facts.causal and any(map(_is_more_than_a_tile, batch.trees)):
            raise ValueError("a span whose rows see each other must be a short chain")
        rows = len(inputs[0]) if inputs else len(batch.token_ids)
        inputs = tuple(torch.as_tensor(x, device=device) for x in inputs)
        bucket = self._buckets[min(bisect_left(self._buckets, rows), len(self._buckets) - 1)]
        has_graph = rows <= bucket and not any(span.adapter for span in spans)
        if has_graph and (outputs := self._replay(batch, bucket, inputs)):
            return [output[:rows].to(torch.float32, copy=True) for output in outputs]
        array = upload(layout.pack(batch, rows), device)
        self._fill_in(array, batch)
        return [output.float() for output in self._run(array, rows, inputs, spans)]

    def take_profile(self) -> dict[str, float]:
        return {}

    def ops(self, array: Tensor, rows: int) -> KernelOps:
        views = Layout.within(array, rows, len(self.cache.spec.tables) if self.cache else 0)
        views = views._replace(tokens=views.tokens[:rows], positions=views.positions[:rows])
        return KernelOps(self.weights, views, self.cache, self.facts, self.tile_rows)

    def _replay(self, batch: Batch, bucket: int, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        if not (graph := self._graphs.get(bucket)):  # another thread may drop them at any time
            return None
        if batch.trees:
            array = layout.pack(batch, bucket)
            if len(array) > _LAYOUT_CAPACITY:
                return None
            self._array[: len(array)].copy_(staged(array, self._array.device), non_blocking=True)
            self._fill_in(self._array, batch)
        for held, given in zip(self._inputs, inputs, strict=True):
            held[: len(given)].copy_(given)
        graph.graph.replay()
        return graph.outputs

    def _fill_in(self, array: Tensor, batch: Batch) -> None:
        if batch.pending:
            fill_in(array[layout.COUNTS :], batch.pending, self.facts.tokens)

    def _run(
        self, array: Tensor, rows: int, inputs: Sequence[Tensor], spans: Sequence[Span] = ()
    ) -> list[Tensor]:
        ops = with_adapters(self.ops(array, rows), spans)
        return list(self.function(ops, *(x.contiguous() for x in inputs)))

    def _batch(self, spans: Sequence[Span]) -> Batch:
        return Batch(spans, self.cache, self.weights.device)

    def _blank_inputs(self, rows: int) -> list[Tensor]:
        return [torch.zeros(rows, width, device=self.weights.device) for width in self.input_widths]


def _is_more_than_a_tile(tree: Tree) -> bool:
    return bool(tree.paths) or len(tree.span.tokens) > layout.TILE_ROWS
