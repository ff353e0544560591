"""LoRA adapters on the native backend. Their products run inside those of the base matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.adapter import Adapter
from forerun.backends.backend import Span
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Matrix


def packed_adapter(
    device: _native.Device, weights: PackedWeights, adapter: Adapter
) -> _native.PackedAdapter:
    def pack() -> _native.PackedAdapter:
        stored = next((update.a.dtype.name for update in adapter.products.values()), "float32")
        updates = [
            (weights.matrices[matrix], _bytes_of(a), _bytes_of(b), scale)
            for matrix, (a, b, scale) in adapter.products.items()
        ]
        return _native.PackedAdapter(device, _native.Format[stored], updates)

    return adapter.loaded_for(weights, pack)


def _bytes_of(factor: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(factor).view(np.uint8)


def embedding_updates(table: Matrix, spans: Sequence[Span]) -> NDArray[np.float32]:
    """What the spans' adapters add to their tokens' rows. Adding -0.0 changes no bit."""
    parts = [np.full((len(span.tokens), table.inputs), -0.0, np.float32) for span in spans]
    for part, span in zip(parts, spans, strict=True):
        if update := span.adapter and span.adapter.embeddings.get(table):
            # Term by term, since a matrix product picks its order of summation by the row count.
            shares = update.a[:, list(span.tokens)].astype(np.float32) * np.float32(update.scale)
            for share, direction in zip(shares, update.b.T.astype(np.float32), strict=True):
                part += share[:, None] * direction
    return np.concatenate(parts)
