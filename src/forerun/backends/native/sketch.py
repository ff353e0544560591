"""Makes the sketch of a packed LM head, or fetches it from the cache on disk."""

from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.backend import Span
from forerun.backends.native.machine import allocate
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.weight_cache import Bytes, WeightCache
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Matrix
from forerun.backends.sketch import SKETCH_VERSION, Sketch

_KEY_STRIDE = 509


def sketch_of(device: _native.Device, weights: PackedWeights, head: Matrix) -> Sketch:
    embed = NativeProgram(device, lambda ops: [ops.embed(head)], weights, None, ())

    def read_rows(rows: list[int]) -> NDArray[np.float32]:
        found: NDArray[np.float32] = embed([Span(rows, 0, ())])[0]
        return found

    def fill(memory: Bytes) -> Iterator[Bytes]:
        Sketch.over(memory, head).fill(head, read_rows)
        yield memory

    # Two heads that agree on so many rows are one. If not, guesses would suffer, and no token.
    key = xxhash.xxh3_128(f"sketch {SKETCH_VERSION} {head.outputs} {head.inputs}".encode())
    key.update(read_rows(list(range(0, head.outputs, _KEY_STRIDE))).tobytes())
    size = sum(Sketch.part_bytes(head))
    entry = WeightCache().entry(key.hexdigest(), size, fill)
    memory = allocate(size)  # in huge pages, since an estimate's reads lie far apart
    if entry:
        memory[:] = entry.memory
    else:
        next(fill(memory))
    return Sketch.over(memory, head)
