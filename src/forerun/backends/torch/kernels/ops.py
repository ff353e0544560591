"""Implements `Ops` with the kernels. Nothing here waits for the device, so a graph can hold it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.backends.ops import Activation, Attention, Experts, Matrix, Norm, Rotary
from forerun.backends.torch import functional
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.kernels import attention as paged
from forerun.backends.torch.kernels import matmul, rowwise
from forerun.backends.torch.kernels.layout import Layout
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.weights import TorchWeights, Weight


@dataclass
class TableSizes:
    """The sizes of the tables that a program reads. The host checks each batch against them."""

    tokens: int = 2**31
    positions: int = 2**31


class KernelOps(PlainOps):
    """What feeds a product is rounded to the weights' 16-bit type. All else is float32."""

    def __init__(
        self, weights: TorchWeights, layout: Layout, cache: TorchKvCache | None, limits: TableSizes
    ) -> None:
        super().__init__(weights, Batch((), cache, weights.device), cache)
        self._layout = layout
        self._limits = limits
        self._narrow = weights.input_type

    def embed(self, table: Matrix) -> Tensor:
        self._limits.tokens = min(self._limits.tokens, table.outputs)
        return self.weights.matrices[table].look_up(self._layout.tokens)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        self._limits.positions = min(self._limits.positions, table.outputs - offset)
        return self.weights.matrices[table].look_up(self._layout.positions + offset)

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return matmul.multiply(self._input_for(weight.prepare(x), weight), weight, bias)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        chosen, shares = functional.route(scores, experts, None, None)
        # A pair is a row with one of its experts. Sorted, each expert's pairs lie together.
        owners, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(owners, torch.arange(len(experts.members) + 1, device=x.device))

        def multiply(pairs: Tensor, matrices: Sequence[Matrix]) -> Tensor:
            weight, permutations, balances = self.weights.stack(tuple(matrices))
            if permutations is not None:
                pairs = pairs.gather(1, permutations[owners])
            if balances is not None:
                pairs = pairs * balances[owners]
            return matmul.multiply_by_expert(self._input_for(pairs, weight), weight, bounds)

        gates, ups, downs = zip(*experts.members, strict=True)
        pairs = x.index_select(0, order // experts.active)
        inner = self.activate_expert(multiply(pairs, gates), multiply(pairs, ups), experts)
        answers = multiply(inner, downs)
        answers = torch.empty_like(answers).index_copy_(0, order, answers)
        weighted = (answers.view(*chosen.shape, -1) * shares[..., None]).unbind(1)
        return sum(weighted[1:], weighted[0])  # torch's own sum picks its order by the shape

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        bias = None if norm.bias is None else self.weights.vector(norm.bias)
        return rowwise.normalize(x, norm, self.weights.vector(norm.gain), bias, self._narrow)

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        frequencies = self.weights.vector(rotary.frequencies)
        return rowwise.rotate(x, self._layout.positions, frequencies, rotary)

    def attend(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, attention: Attention
    ) -> Tensor:
        assert self.cache is not None
        assert keys is not None and values is not None
        new, stores = (queries, keys, values), self.cache.layers[attention.layer]
        layout = self._layout.for_table(self.cache.spec.places[attention.layer].table)
        return paged.attend(new, stores, layout, self.cache.block_size, attention, self._narrow)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.combine(x, None, activation, torch.float32)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.combine(gates, x, activation, self._narrow)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return rowwise.combine(a, b, None, torch.float32)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() * factor

    def _input_for(self, x: Tensor, weight: Weight) -> Tensor:
        return x.to(self._narrow if weight.bits else weight.values.dtype)
