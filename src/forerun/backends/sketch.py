"""A sketch of an LM head, from which a drafter estimates every token's logit.

A row of the head is the mean row, plus a part along a few principal axes, plus a rest of which
only the signs are kept. An estimate reads those signs for the inputs that are largest, which is a
twentieth of the bytes of an int8 head. The best estimates are then replaced by true products.

It is made from the weights alone, so it favours no language and holds nothing of any request.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.graph import Function, Graph, trace
from forerun.backends.ops import Linear, Matrix

# Raise this when the same head would give other bytes.
SKETCH_VERSION = 2
BLOCK, AXES, PANEL = 4096, 16, 16  # as in csrc/kernels/kernels.h
# A smaller head is cheaper to multiply than to estimate.
LEAST_OUTPUTS, _LEAST_INPUTS = 16_384, 128
# With these, SmolLM2's heads lose about 1% of their best tokens.
_READ_SHARE, _LEAST_READ, _MOST_READ = 0.3, 320, 2048
_LEAST_EXACT_OUTPUTS, _EXACT_WEIGHTS = 96, 72 << 10
# The kernel weighs its inputs by few powers of two, which the smallest would fall far below.
_MOST_READ_SHARE = 0.6
_SAMPLE_ROWS = 2048
_POWER_STEPS = 4

Floats = NDArray[np.float32]
ReadRows = Callable[[list[int]], Floats]


class Sketch(NamedTuple):
    """Flat arrays, whose outputs are padded to whole blocks.

    row = mean + (coordinates * axis scales) @ axes + signs * input scales * output scale
    """

    signs: NDArray[np.uint32]  # [blocks, inputs, 128]: bit b of word w is output 128 * b + w
    coordinates: NDArray[np.int8]  # [panels, axes, 16 outputs]
    scales: Floats  # of each output, then of each axis
    vectors: Floats  # [axes + 2, inputs]: the axes, the mean and the input scales

    @staticmethod
    def part_bytes(head: Matrix) -> list[int]:
        padded = -(-head.outputs // BLOCK) * BLOCK
        return [
            padded // 8 * head.inputs,
            padded * AXES,
            4 * (padded + AXES),
            4 * (AXES + 2) * head.inputs,
        ]

    @classmethod
    def over(cls, memory: NDArray[np.uint8], head: Matrix) -> "Sketch":
        signs, coordinates, scales, vectors = np.split(memory, np.cumsum(cls.part_bytes(head))[:-1])
        return cls(signs.view("u4"), coordinates.view("i1"), scales.view("f4"), vectors.view("f4"))

    def fill(self, head: Matrix, read_rows: ReadRows) -> None:
        sample = sample_of(head, read_rows)
        mean = sample.mean(0)
        sample -= mean
        axes = np.random.default_rng(0).standard_normal((head.inputs, AXES), np.float32)
        for _ in range(_POWER_STEPS):
            axes = np.linalg.qr(sample.T @ (sample @ axes))[0]
        input_scales = np.abs(sample - sample @ axes @ axes.T).mean(0)
        self.vectors[:] = np.vstack([axes.T, mean, input_scales]).ravel()

        along = np.zeros((len(self.scales) - AXES, AXES), np.float32)
        signs = self.signs.reshape(-1, head.inputs, BLOCK // 32)
        weights = 1 / ((input_scales + 0.01 * input_scales.mean() + 1e-20) * head.inputs)
        # One bit of a block's words at a time, so that the rows stay in the processor's cache.
        for block, own in enumerate(signs):
            words = np.zeros(own.T.shape, np.uint32)
            starts = range(block * BLOCK, min(head.outputs, (block + 1) * BLOCK), len(words))
            for bit, start in enumerate(starts):
                end = min(start + len(words), head.outputs)
                rest = read_rows(list(range(start, end))) - mean
                along[start:end] = rest @ axes
                rest -= along[start:end] @ axes.T
                words[: end - start] |= (~rest.view(np.uint32) >> 31) << np.uint32(bit)
                self.scales[start:end] = np.abs(rest, out=rest) @ weights
            own[:] = words.T
        self.scales[-AXES:] = np.maximum(np.abs(along).max(0), 1e-20) / 127
        codes = np.rint(along / self.scales[-AXES:]).reshape(-1, PANEL, AXES)
        self.coordinates[:] = codes.swapaxes(1, 2).ravel()


def sample_of(head: Matrix, read_rows: ReadRows) -> Floats:
    """Rows from all over the vocabulary, and more of the first, which are the commonest tokens."""
    places = np.linspace(0, 1, _SAMPLE_ROWS, endpoint=False) ** 2
    return np.array(read_rows((places * head.outputs).astype(int).tolist()))


def read_inputs(head: Matrix) -> int:
    """How many inputs' signs an estimate reads."""
    wanted = min(max(int(_READ_SHARE * head.inputs), _LEAST_READ), _MOST_READ)
    return min(wanted, int(_MOST_READ_SHARE * head.inputs)) // 8 * 8


def exact_outputs(head: Matrix) -> int:
    """How many estimates are replaced. Short rows give rougher ones, and cost less."""
    return max(_LEAST_EXACT_OUTPUTS, _EXACT_WEIGHTS // head.inputs)


class HeadGraph(NamedTuple):
    """A traced function of one input, whose last linear layer is an LM head."""

    graph: Graph
    place: int  # of the head's step

    @classmethod
    def of(cls, function: Function) -> "HeadGraph | None":
        """None unless the head is large enough to gain from a sketch."""
        graph = trace(function, 1)
        places = [at for at, step in enumerate(graph.steps) if step.operation == "linears"]
        if not places or len(graph.steps[places[-1]].results) > 1:
            return None
        found = cls(graph, places[-1])
        head = found.layer.matrix
        return found if head.outputs >= LEAST_OUTPUTS and head.inputs >= _LEAST_INPUTS else None

    @property
    def layer(self) -> Linear:
        layer: Linear = self.graph.steps[self.place].arguments[1]
        return layer

    def function(self, *sketch: Any) -> Function:
        """The function, with ops.sketched_linear(x, layer, *sketch) in place of the head."""
        steps = self.graph.steps.copy()
        step = steps[self.place]
        steps[self.place] = step._replace(
            operation="sketched_linear", arguments=(*step.arguments, *sketch)
        )
        graph = Graph(steps, self.graph.outputs)
        return lambda ops, x: graph.run(None, ops, x)
