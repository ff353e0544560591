"""LoRA adapters on the torch backend, as a layer over its plain operations or its kernels."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.backends.adapter import Adapter, LowRank
from forerun.backends.backend import Span
from forerun.backends.ops import Experts, Linear, Matrix
from forerun.backends.torch.ops import PlainOps
from forerun.backends.torch.transfer import device_index
from forerun.backends.torch.weights import Weight, to_tensor


class _Factors(NamedTuple):
    """A `LowRank` on the device, in float32, with its scale in b."""

    a: Weight
    b: Weight

    @classmethod
    def of(cls, update: LowRank, device: torch.device) -> "_Factors":
        a, b = (to_tensor(factor, device).float() for factor in (update.a, update.b))
        return cls(Weight(a, a.shape[1]), Weight(b * update.scale, b.shape[1]))


class _DeviceAdapter:
    """An `Adapter` on the device."""

    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        self.products, self.embeddings = (
            {matrix: _Factors.of(update, device) for matrix, update in updates.items()}
            for updates in (adapter.products, adapter.embeddings)
        )


def with_adapters(ops: PlainOps, spans: Sequence[Span]) -> Any:
    """The operations of a pass over these spans."""
    return AdaptedOps(ops, spans) if any(span.adapter for span in spans) else ops


class AdaptedOps:
    """`Ops` that add each row's adapter to the results of others."""

    def __init__(self, ops: PlainOps, spans: Sequence[Span]) -> None:
        self._ops = ops
        rows: dict[Adapter, list[int]] = defaultdict(list)
        for row, adapter in enumerate(span.adapter for span in spans for _ in span.tokens):
            if adapter:
                rows[adapter].append(row)
        weights, device = ops.weights, ops.weights.device
        self._adapters = [
            (
                own.loaded_for(weights, partial(_DeviceAdapter, own, device)),
                device_index(at, device),
            )
            for own, at in rows.items()
        ]

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ops, operation)

    def embed(self, table: Matrix) -> Tensor:
        result = self._ops.embed(table)
        for adapter, rows in self._adapters:
            if factors := adapter.embeddings.get(table):
                shares = factors.a.values.T[self._ops.tokens[rows]].contiguous()
                result[rows] += self._ops.multiply(shares, factors.b)
        return result

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        results = self._ops.linears(x, *layers)
        for layer, result in zip(layers, results, strict=True):
            self._update(x, layer.matrix, result)
        return results

    def head_linears(self, x: Tensor, layers: Sequence[Linear]) -> Tensor:
        result = self._ops.head_linears(x, layers)
        parts = result.split_with_sizes([layer.matrix.outputs for layer in layers], -1)
        for own, layer, part in zip(x.chunk(len(layers), -1), layers, parts, strict=True):
            self._update(own, layer.matrix, part)
        return result

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        """Rows whose adapter changes these experts go through them again, one expert at a time."""
        result = self._ops.experts(x, scores, experts)
        for adapter, rows in self._adapters:
            if any(matrix in adapter.products for expert in experts.members for matrix in expert):
                updated = partial(self._updated, adapter)
                result[rows] = self._ops.each_expert(x[rows], scores[rows], experts, updated)
        return result

    def _update(self, x: Tensor, matrix: Matrix, result: Tensor) -> None:
        for adapter, rows in self._adapters:
            if matrix in adapter.products:
                result[rows] = self._updated(adapter, x[rows], matrix, result[rows])

    def _updated(self, adapter: _DeviceAdapter, x: Tensor, matrix: Matrix, base: Tensor) -> Tensor:
        if not (factors := adapter.products.get(matrix)):
            return base
        return base + self._ops.multiply(self._ops.multiply(x, factors.a), factors.b)
