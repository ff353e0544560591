"""Makes the sketch of a packed LM head, or fetches it from the cache on disk."""

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.backend import Span
from forerun.backends.native.machine import allocate
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Matrix
from forerun.backends.sketch import Sketch


def sketch_of(device: _native.Device, weights: PackedWeights, head: Matrix) -> Sketch:
    embed = NativeProgram(device, lambda ops: [ops.embed(head)], weights, None, ())

    def read_rows(rows: list[int]) -> NDArray[np.float32]:
        found: NDArray[np.float32] = embed([Span(rows, 0, ())])[0]
        return found

    sketch = Sketch.over(allocate(sum(Sketch.part_bytes(head))), head)
    sketch.fill(head, read_rows)
    return sketch
