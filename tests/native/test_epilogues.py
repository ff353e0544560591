"""Steps that run inside the job before them give the bits of steps that run a row at a time."""

import numpy as np
import pytest

from forerun.backends.backend import Precision, Span, StateSlots
from forerun.backends.cache_spec import CacheSize, CacheSpec, PagedKv, RecurrentState
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import Attention, Convolution, Linear, Matrix, Norm, Recurrence, Rotary

# More rows than an epilogue takes. The widths make several groups of columns and a short last one,
# and a head's size divides no power of two.
ROWS, WIDTH, INNER, HEADS, DIM = 70, 530, 1060, 11, 96
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def linear(outputs, inputs):
    weights = floats(outputs, inputs) / np.float32(inputs**0.5)
    return Linear(Matrix("matrix", outputs, inputs, "float32", lambda: weights), floats(outputs))


X = floats(ROWS, WIDTH)
NORM, ROTARY = Norm(floats(DIM), 1e-6), Rotary(DIM, floats(DIM // 4))
CONVOLUTION = Convolution(0, floats(4, HEADS * DIM), None, "silu")
RECURRENCE = Recurrence(
    RecurrentState(0, HEADS, HEADS, DIM, DIM, True), -(floats(HEADS) ** 2), X[0, :HEADS]
)
MLP = linear(INNER, WIDTH), linear(INNER, WIDTH), linear(WIDTH, INNER)
QKV, OUT = linear(3 * HEADS * DIM, WIDTH), linear(WIDTH, HEADS * DIM)
MIXER = linear(HEADS * DIM, WIDTH), linear(HEADS, WIDTH)


def gated_mlp(ops, x):
    return ops.linear(ops.gate(*ops.linears(x, *MLP[:2]), "silu"), MLP[2])


def attention(ops, x, layer=0):
    queries, keys, values = ops.split(ops.linear(x, QKV), *[HEADS * DIM] * 3)
    queries, keys = (ops.rotate(ops.norm(part, NORM), ROTARY) for part in (queries, keys))
    mixed = ops.attend(queries, keys, values, Attention(layer, 0.1))
    return ops.linear(ops.gate(values, mixed, "sigmoid"), OUT)


def recurrence(ops, x):
    wide, steps = ops.linears(x, *MIXER)
    near = ops.convolve(wide, CONVOLUTION)
    far = ops.recur(near, near, wide, steps, steps, RECURRENCE)
    return ops.linear(ops.scale(ops.add(ops.norm(far, NORM), near), 0.5), OUT)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_row_has_the_same_bits_in_a_long_pass_and_in_short_ones(quantization):
    def forward(ops, x):
        # The first rotation makes the angles, so only the second can be an epilogue.
        for block in (attention, gated_mlp, recurrence):
            x = ops.add(x, block(ops, x))
        return [attention(ops, x, layer=1)]

    backend, precision = NativeBackend(3), Precision(quantization=quantization)
    weights = backend.load([own.matrix for own in (*MLP, QKV, OUT, *MIXER)], precision, id)
    pages = PagedKv(0, HEADS, DIM), PagedKv(1, HEADS, DIM)
    spec = CacheSpec(pages, (CONVOLUTION.state, RECURRENCE.state))
    cache = backend.new_cache(spec, 16, precision, CacheSize((5,), 2))
    program = backend.compile(forward, weights, cache, [WIDTH])

    def run(start, rows, source, target):
        states = StateSlots(source, [(rows, target)])
        return program([Span([0] * rows, start, [range(5)], states=states)], X[start:][:rows])[0]

    whole, barriers = run(0, ROWS, -1, 0), program.last_pass.barriers
    assert np.isfinite(whole).all()
    start = 0
    for turn, rows in enumerate([1, 3, 8, 13, 45]):
        part = run(start, rows, 1 - turn % 2 if turn else -1, turn % 2)
        assert np.array_equal(part, whole[start:][:rows])
        start += rows
    # Those of a rotation, three gates, the convolution, the head norm and three residual sums.
    assert program.last_pass.barriers == barriers - 9
