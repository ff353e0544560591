"""Implements `Ops` in plain PyTorch, on any device. Tensors are float32."""

import torch
from torch import Tensor

from forerun.backends.ops import Activation, Attention, Experts, Linear, Matrix, Norm, Rotary
from forerun.backends.torch import functional
from forerun.backends.torch.batch import Batch
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.weights import TorchWeights, Weight


class PlainOps:
    """Serves one pass. Gradients flow through all but `attend`, which writes to the cache."""

    def __init__(self, weights: TorchWeights, batch: Batch, cache: TorchKvCache | None) -> None:
        self.weights = weights
        self.batch = batch
        self.cache = cache
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}

    def embed(self, table: Matrix) -> Tensor:
        self.batch.check_tokens(table.outputs)
        return self.weights.matrices[table].look_up(self.batch.tokens)

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        self.batch.check_positions(table.outputs - offset)
        return self.weights.matrices[table].look_up(self.batch.positions + offset)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        results: list[Tensor] = []
        for product in self.weights.products(layers):
            result = self.multiply(x, product.weight, product.bias)
            results += self.split(result, *product.widths) if len(layers) > 1 else [result]
        return results

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        result = weight.multiply(x)
        return result if bias is None else result + bias

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        chosen, shares = functional.route(scores, experts)
        total = torch.zeros_like(x, dtype=torch.float32)
        for index in chosen.unique().tolist():
            gate, up, down = (self.weights.matrices[matrix] for matrix in experts.members[index])
            rows, ranks = (chosen == index).nonzero().T
            own = x[rows]
            inner = self.gate(self.multiply(own, gate), self.multiply(own, up), experts.activation)
            total = total.index_add(0, rows, self.multiply(inner, down) * shares[rows, ranks, None])
        return total

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        bias = None if norm.bias is None else self.weights.vector(norm.bias)
        return functional.normalize(x, norm, self.weights.vector(norm.gain), bias)

    def rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        return functional.rotate(x, self.angles(rotary), rotary.head_dim)

    def angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        if rotary not in self._angles:
            positions, frequencies = self.batch.positions, self.weights.vector(rotary.frequencies)
            self._angles[rotary] = functional.rotary_angles(positions, frequencies, rotary.scale)
        return self._angles[rotary]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        assert self.cache is not None
        stores = self.cache.layers[attention.layer]
        table = self.cache.spec.places[attention.layer].table
        own_slots = self.batch.slots(table)
        for store, new in zip(stores, (keys, values), strict=True):
            if store.dtype == torch.float16:
                new = new.clamp(torch.finfo(store.dtype).min, torch.finfo(store.dtype).max)
            store.index_copy_(0, own_slots, new.to(store.dtype).view(-1, *store.shape[1:]))
        results = []
        for rows, slots, visible in self.batch.views(table, attention):
            keys, values = (store.index_select(0, slots).float() for store in stores)
            results.append(functional.attend(queries[rows], keys, values, visible, attention))
        return results[0] if len(results) == 1 else torch.cat(results)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return functional.ACTIVATIONS[activation](x)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return self.activate(gates, activation) * x

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def concatenate(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, -1)

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        return list(x.split_with_sizes(widths, -1))
