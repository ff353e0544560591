"""One rank's share of some matrices, and a program rewritten to run on that share."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.graph import Graph, Step, Value
from forerun.backends.ops import Attention, Expert, ExpertBiases, Experts, Linear, Matrix
from forerun.distributed import matrix_shard
from forerun.distributed.sharding_plan import Block, Feed, ShardingPlan, kv_heads_of_a_rank
from forerun.errors import OptionError

# Kernels like their rows in multiples of this.
_TILE = 16
# Operations that may follow an LM head. They keep nothing, and send nothing.
_FINISHING = ("scale", "activate", "select", "split", "concatenate", "add")


class _Cut(NamedTuple):
    """How a matrix is cut, and so what its product is on one rank.

    whole: all of it. feed: the rank's range of a block's inner tensor. last: one term of a sum.
    outputs: a range to be joined with the others. heads: the same, once its input is joined too.
    """

    kind: Literal["whole", "feed", "last", "outputs", "heads"]
    piece: Matrix
    find_rows: matrix_shard.RowFinder | None = None
    widths: tuple[int, ...] = ()  # of a fused matrix's runs


class Vocabulary(NamedTuple):
    """The part of a table that one rank holds, which is followed by a row of zeros."""

    own: range
    size: int

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        own = self.own
        return [token - own.start if token in own else len(own) for token in tokens]


class RankShard:
    """One rank's tensor-parallel shards of some matrices, cut as the plan says."""

    def __init__(
        self, plan: ShardingPlan, matrices: Sequence[Matrix], rank: int, ranks: int
    ) -> None:
        self._rank, self._ranks = rank, ranks
        self._cut_layers = plan.cut_layers
        self._cuts: dict[Matrix, _Cut] = {}
        by_name = {matrix.name: matrix for matrix in matrices}
        for block in plan.blocks:
            self._cut_block(block, by_name)
        for place, matrix in enumerate(matrices):
            if matrix.name in plan.whole:
                self._cuts[matrix] = _Cut("whole", matrix)
            cut = self._cuts.get(matrix) or self._cut_outputs("outputs", matrix)
            guide = self._cuts[matrix.guide].piece if matrix.guide in self._cuts else None
            fields: dict[str, Any] = vars(cut.piece) | {"guide": guide, "place": place}
            fields["read_rows"] = None  # it would give rows of the whole
            self._cuts[matrix] = cut._replace(piece=matrix_shard.MatrixShard(**fields))
        self.pieces = [self._cuts[matrix].piece for matrix in matrices]

    def rewrite(self, graph: Graph) -> Graph:
        fused: dict[Value, tuple[int, ...]] = {}
        steps = [new for step in graph.steps for new in self._rewrite(step, fused)]
        # A program's results are read on rank 0 alone, so its logits need go nowhere else.
        for at, step in reversed(list(enumerate(steps))):
            if step.operation == "join_parts":
                steps[at] = step._replace(arguments=(*step.arguments, True))
            elif step.operation not in _FINISHING:
                break
        return Graph(steps, graph.outputs)

    def vocabulary(self, graph: Graph) -> Vocabulary | None:
        """This rank's part of the table that a program embeds its tokens by, if it has one."""
        sizes = {step.arguments[0].outputs for step in graph.steps if step.operation == "embed"}
        if not sizes:
            return None
        (size,) = sizes
        return Vocabulary(self._range_of(size), size)

    def _range_of(self, total: int) -> range:
        """This rank's range of `total` items. All ranges are equal, but for the last."""
        each = -(-total // self._ranks)
        return range(total)[self._rank * each :][:each]

    def _cut_outputs(self, kind: Literal["outputs", "heads"], matrix: Matrix) -> _Cut:
        """Cuts a matrix by its outputs (column-parallel).

        Zeros make all pieces the same size, and leave each at least one row of them.
        """
        own = self._range_of(matrix.outputs)
        count = (-(-matrix.outputs // self._ranks) // _TILE + 1) * _TILE
        find_rows = partial(np.arange, own.start, own.stop)
        return _Cut(kind, matrix_shard.by_outputs(matrix, find_rows, count), find_rows)

    def _cut_block(self, block: Block, by_name: dict[str, Matrix]) -> None:
        last = by_name[block.last]
        if block.head_dim:
            ranges = [
                self._heads_of(feed.width, feed.head_width or block.head_dim)
                for feed in block.feeds
            ]
            finders = [partial(np.arange, own.start, own.stop) for own in ranges]
            self._cuts[last] = self._cut_after_heads(last, ranges[0])
        elif columns := self._columns_of(last):
            # Feeding reordered codes in their own order lets them be cut like any others.
            ranges = [columns] * len(block.feeds)
            finders = [partial(matrix_shard.inputs_behind, last, columns)] * len(block.feeds)
            self._cuts[last] = _Cut("last", matrix_shard.by_inputs(last, columns))
        else:
            for name in (block.last, *(feed.matrix for feed in block.feeds)):
                self._cuts[by_name[name]] = _Cut("whole", by_name[name])
            return

        runs: dict[str, list[_ShardedRun]] = defaultdict(list)
        for feed, own, finder in zip(block.feeds, ranges, finders, strict=True):
            runs[feed.matrix].append(_ShardedRun(feed, len(own), finder))
        for name, own_runs in runs.items():
            own_runs.sort(key=lambda run: run.feed.start)
            widths, find_rows = tuple(run.width for run in own_runs), partial(_rows_of, own_runs)
            piece = matrix_shard.by_outputs(by_name[name], find_rows, sum(widths))
            self._cuts[by_name[name]] = _Cut("feed", piece, find_rows, widths)

    def _heads_of(self, width: int, head_dim: int) -> range:
        heads = width // head_dim
        first, count = self._rank * heads // self._ranks, max(1, heads // self._ranks)
        return range(first * head_dim, (first + count) * head_dim)

    def _cut_after_heads(self, last: Matrix, columns: range) -> _Cut:
        """Cuts attention's output projection, by its inputs where that is possible.

        Codes cannot be cut where each group draws on all heads, or straddles two unevenly.
        """
        if last.quant_spec and (
            last.quant_spec.permuted or not matrix_shard.group_from(last, len(columns))
        ):
            return self._cut_outputs("heads", last)
        return _Cut("last", matrix_shard.by_inputs(last, columns))

    def _columns_of(self, last: Matrix) -> range | None:
        """This rank's inputs of an MLP's last matrix.

        They are whole groups where that is nearly even. None if there is too little to go round.
        """
        unit = matrix_shard.group_of(last)
        if last.inputs % (unit * self._ranks) and last.inputs < 8 * unit * self._ranks:
            unit = matrix_shard.group_from(last, matrix_shard.GROUP) or unit
        units = -(-last.inputs // unit)
        start, stop = (rank * units // self._ranks * unit for rank in (self._rank, self._rank + 1))
        return range(last.inputs)[start:stop] if units >= self._ranks else None

    def _rewrite(self, step: Step, fused: dict[Value, tuple[int, ...]]) -> Iterator[Step]:
        operation, (first, *rest), results = step
        if operation == "linears":
            yield from self._rewrite_linears(step, fused)
        elif operation == "split" and first in fused:
            yield Step(operation, (first, *fused[first]), results)
        elif operation == "embed":
            yield Step(operation, (self._cuts[first].piece,), results)
            yield Step("sum_parts", results, results)
        elif operation == "embed_positions":
            yield Step(operation, (self._cuts[first].piece, *rest), results)
        elif operation == "experts":
            scores, experts = rest
            yield Step(operation, (first, scores, self._experts_of(experts)), results)
            if self._cuts[experts.members[0].down].kind == "last":
                yield Step("sum_parts", results, results)
        elif operation == "head_linears":
            layers = [Linear(self._planned(layer.matrix).piece, layer.bias) for layer in rest[0]]
            yield Step(operation, (first, layers), results)
        elif operation == "attend":
            yield Step(operation, (first, *rest[:-1], self._attention_of(rest[-1])), results)
        else:
            yield step

    def _attention_of(self, attention: Attention) -> Attention:
        sinks, heads = attention.sinks, attention.heads
        if attention.layer not in self._cut_layers:
            return attention
        return dataclasses.replace(
            attention,
            sinks=None if sinks is None else sinks[self._heads_of(len(sinks), 1)],
            heads=heads and (kv_heads_of_a_rank(heads[0], self._ranks), heads[1]),
        )

    def _experts_of(self, experts: Experts) -> Experts:
        members = [
            Expert(
                gate and self._planned(gate).piece,
                self._planned(up).piece,
                self._planned(down).piece,
            )
            for gate, up, down in experts.members
        ]

        def own_biases(matrices: Sequence[Matrix | None], biases: NDArray[np.float32]) -> Any:
            own = [
                self._layer_of(Linear(matrix, bias), self._cuts[matrix]).bias if matrix else None
                for matrix, bias in zip(matrices, biases, strict=True)
            ]
            return np.zeros_like(biases) if own[0] is None else np.array(own)

        by_part = zip(*experts.members, strict=True)
        biases = experts.biases and ExpertBiases(*map(own_biases, by_part, experts.biases))
        return dataclasses.replace(experts, members=members, biases=biases)

    def _planned(self, matrix: Matrix) -> _Cut:
        """The cut of a matrix whose products cannot be joined. Draft heads have no plan for one."""
        if self._cuts[matrix].kind == "outputs":
            raise OptionError(
                f"The drafter's {matrix.name} cannot be shared among ranks; set "
                "speculative_draft_tensor_parallel_size to 1."
            )
        return self._cuts[matrix]

    def _rewrite_linears(self, step: Step, fused: dict[Value, tuple[int, ...]]) -> Iterator[Step]:
        x, *layers = step.arguments
        cuts = [self._cuts[layer.matrix] for layer in layers]
        if cuts[0].kind == "heads":
            yield Step("join_parts", (x, layers[0].matrix.inputs), (x,))
        yield Step("linears", (x, *map(self._layer_of, layers, cuts)), step.results)
        for layer, cut, result in zip(layers, cuts, step.results, strict=True):
            if cut.kind == "feed":
                fused[result] = cut.widths
            elif cut.kind == "last":
                yield Step("sum_parts", (result,), (result,))
            elif cut.kind != "whole":
                yield Step("join_parts", (result, layer.matrix.outputs), (result,))

    def _layer_of(self, layer: Linear, cut: _Cut) -> Linear:
        if layer.bias is not None and cut.find_rows:
            return Linear(
                cut.piece, matrix_shard.take(layer.bias, cut.find_rows(), cut.piece.outputs)
            )
        is_added_elsewhere = cut.kind == "last" and self._rank > 0
        return Linear(cut.piece, None if is_added_elsewhere else layer.bias)


class _ShardedRun(NamedTuple):
    feed: Feed
    width: int
    find_rows: matrix_shard.RowFinder  # within the feed


def _rows_of(runs: list[_ShardedRun]) -> NDArray[np.integer[Any]]:
    return np.concatenate([run.feed.start + run.find_rows() for run in runs])
