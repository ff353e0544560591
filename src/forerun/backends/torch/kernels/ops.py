"""Implements `Ops` with the kernels. A graph can hold all that do not make the host wait."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from forerun.backends.ops import (
    Activation,
    Attention,
    ClampedSwiglu,
    Convolution,
    Experts,
    Indexer,
    Linear,
    Matrix,
    NgramTable,
    Norm,
    Recurrence,
    Rotary,
)
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.kernels import attention as paged
from forerun.backends.torch.kernels import convolution as conv
from forerun.backends.torch.kernels import matmul, routing, rowwise, sparse_attention, unpacking
from forerun.backends.torch.kernels.layout import Layout
from forerun.backends.torch.kernels.recurrence import recur
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.recurrent import Inputs
from forerun.backends.torch.states import LayerStates
from forerun.backends.torch.weights import Stack, TorchWeights, Weight


@dataclass
class ProgramFacts:
    """What a program's operations have shown of it. The host checks each batch against the sizes
    of the tables that it reads."""

    tokens: int = 2**31
    positions: int = 2**31
    waits: bool = False  # the host reads from the device during a pass
    causal: bool = True  # no row sees a later one


class KernelOps(PlainOps):
    """`Ops` on the Triton kernels, for one pass.

    What feeds a product is rounded to the weights' 16-bit type. All else is float32.
    """

    def __init__(
        self,
        weights: TorchWeights,
        layout: Layout,
        cache: TorchKvCache | None,
        facts: ProgramFacts,
        tile_rows: int,
    ) -> None:
        super().__init__(weights, Batch((), cache, weights.device), cache)
        self._layout = layout
        self._facts = facts
        self._tile_rows = tile_rows
        self._narrow = weights.input_type

    @property
    def tokens(self) -> Tensor:
        tokens: Tensor = self._layout.tokens
        return tokens

    @property
    def positions(self) -> Tensor:
        positions: Tensor = self._layout.positions
        return positions

    def embed(self, table: Matrix) -> Tensor:
        self._facts.tokens = min(self._facts.tokens, table.outputs)
        return self._look_up(table, self.tokens)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        self._facts.positions = min(self._facts.positions, table.outputs - offset)
        return self._look_up(table, self.positions + offset)

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        self._facts.waits = True
        return super().embed_ngrams(table)

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if weight.balance is not None:  # one kernel, where PyTorch would take two
            x = rowwise.combine(weight.balance.expand(len(x), -1), x, "identity", self._narrow)
        else:
            x = self._input_for(weight.prepare(x), weight)
        return matmul.multiply(x, weight, bias, self._tile_rows)

    def head_linears(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        stacked, rows, heads = self.weights.stacked_layers(tuple(layers)), len(x), len(layers)
        if stacked is None:
            return super().head_linears(x, layers)
        parts = x.reshape(rows, heads, -1).transpose(0, 1).contiguous().flatten(0, 1)
        owners = torch.arange(heads * rows, device=x.device) // rows
        bounds = torch.arange(0, heads * rows + 1, rows, device=x.device)
        products = self._multiply_stacked(parts, *stacked, owners, bounds)
        return products.view(heads, rows, -1).transpose(0, 1).contiguous().flatten(1)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        vectors = map(self.weights.optional, (experts.selection_bias, experts.scales))
        chosen, shares = routing.route(scores, experts, *vectors)
        # A pair is a row with one of its experts. Sorted, each expert's pairs lie together.
        owners, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(owners, torch.arange(len(experts.members) + 1, device=x.device))

        matrices = list(zip(*experts.members, strict=True))  # the gates, the ups and the downs

        def multiply(pairs: Tensor, part: int) -> Tensor:
            biases = self.weights.vector(experts.biases[part]) if experts.biases else None
            stack = self.weights.stack(matrices[part])
            return self._multiply_stacked(pairs, stack, biases, owners, bounds)

        pairs = x.index_select(0, order // experts.active)
        gates = multiply(pairs, 0) if experts.members[0].gate else None
        answers = multiply(self.activate_expert(gates, multiply(pairs, 1), experts), 2)
        answers = torch.empty_like(answers).index_copy_(0, order, answers)
        weighted = (answers.view(*chosen.shape, -1) * shares[..., None]).unbind(1)
        return sum(weighted[1:], weighted[0])  # torch's own sum picks its order by the shape

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        bias = self.weights.optional(norm.bias)
        return rowwise.normalize(x, norm, self.weights.vector(norm.gain), bias, self._narrow)

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        frequencies = self.weights.vector(rotary.frequencies)
        return rowwise.rotate(x, self.positions, frequencies, rotary)

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, attention: Attention
    ) -> Tensor:
        self._facts.causal &= attention.causal
        stores, layout = self._store_kv(attention.layer, keys, values)
        size, sinks = self.batch.block_size, self.weights.optional(attention.sinks)
        return paged.attend(queries, stores, layout, size, attention, sinks, self._narrow)

    def attend_sparsely(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        index_queries: Tensor,
        index_keys: Tensor,
        attention: Attention,
        indexer: Indexer,
    ) -> Tensor:
        size, sinks = self.batch.block_size, self.weights.optional(attention.sinks)
        (store, _), layout = self._store_kv(indexer.layer, index_keys, None)
        chosen = sparse_attention.choose_groups(
            index_queries, store, layout, size, indexer, attention.first_position, self._longest
        )
        stores, layout = self._store_kv(attention.layer, keys, values)
        return sparse_attention.attend(
            queries, stores, chosen, layout, size, attention, indexer, sinks, self._narrow
        )

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        assert self.cache is not None
        weights, bias = (
            self.weights.vector(convolution.weights),
            self.weights.optional(convolution.bias),
        )
        held = self.cache.states.layers[convolution.state]
        return conv.convolve(x, weights, bias, convolution.activation, held, self._layout)

    def walk(
        self,
        inputs: Inputs,
        rates: Tensor,
        step_bias: Tensor,
        recurrence: Recurrence,
        held: LayerStates,
    ) -> Tensor:
        return recur(inputs, rates, step_bias, recurrence, held, self._layout)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.combine(x, None, activation, torch.float32)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.combine(gates, x, activation, self._narrow)

    def clamped_swiglu(self, gates: Tensor, x: Tensor, form: ClampedSwiglu) -> Tensor:
        return rowwise.clamped_swiglu(gates, x, form, self._narrow)

    def dots(self, a: Tensor, b: Tensor, runs: int) -> Tensor:
        return rowwise.dots(a, b, runs)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return rowwise.combine(a, b, None, torch.float32)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() * factor

    @cached_property
    def _longest(self) -> int:
        """The most tokens that a row can see."""
        self._facts.waits = True
        return int(self._layout.depths.max()) + 1

    def _look_up(self, table: Matrix, index: Tensor) -> Tensor:
        weight = self.weights.matrices[table]
        if weight.format is None:
            return weight.look_up(index)
        return weight.as_loaded(unpacking.look_up(weight, index))

    def _store_kv(
        self, layer: int, keys: Tensor | None, values: Tensor | None
    ) -> tuple[tuple[Tensor, Tensor], Layout]:
        """Stores whichever are given. Returns all the layer's KV, and the layout of its table."""
        assert self.cache is not None
        stores = self.cache.layers[layer]
        layout = self._layout.for_table(self.cache.spec.places[layer].table)
        if keys is not None:
            paged.store(keys, values, stores, layout)
        return stores, layout

    def _multiply_stacked(
        self, x: Tensor, stack: Stack, biases: Tensor | None, owners: Tensor, bounds: Tensor
    ) -> Tensor:
        """Multiplies each row by one matrix of a stack.

        Row i goes to matrix owners[i], whose rows are those between its two `bounds`.
        """
        weight, permutations, balances = stack
        if permutations is not None:
            x = x.gather(1, permutations[owners])
        if balances is not None:
            x = x * balances[owners]
        x = self._input_for(x, weight)
        return matmul.multiply_by_expert(x, weight, biases, bounds, self._tile_rows)

    def _input_for(self, x: Tensor, weight: Weight) -> Tensor:
        return x.to(self._narrow if weight.format else weight.values.dtype)
