"""Operations on single rows against numpy."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

from forerun.backends.backend import Precision, Span
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import Norm

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(scale=3, size=(5, 222)).astype(np.float32)
WIDE = X.astype(np.float64)
ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "relu": lambda x: x.clip(0),
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu_squared": lambda x: x.clip(0) ** 2,
    "identity": lambda x: x,
}


def run(function, spans=()):
    backend = NativeBackend(1)
    weights = backend.load([], Precision(), print)
    program = backend.compile(lambda ops, x: [function(ops, x)], weights, None, [X.shape[1]])
    return program(spans, X)[0]


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(isa, name):
    assert_close(run(lambda ops, x: ops.activate(x, name)), ACTIVATIONS[name](WIDE))


@pytest.mark.parametrize("gates", [1, 6, 222])
def test_each_gate_serves_an_equal_run(isa, gates):
    result = run(lambda ops, x: ops.gate(ops.split(x, gates)[0], x, "sigmoid"))
    assert_close(result, expit(WIDE[:, :gates]).repeat(222 // gates, axis=1) * WIDE)


@pytest.mark.parametrize(("size", "group"), [(222, 0), (222, 37), (111, 37)])
def test_a_norm_in_groups(isa, size, group):
    gain, bias = RANDOM.normal(size=(2, size)).astype(np.float32)
    runs = WIDE.reshape(-1, group or size)
    normal = (runs / np.sqrt((runs**2).mean(1, keepdims=True) + 0.1)).reshape(-1, size)
    result = run(lambda ops, x: ops.norm(x, Norm(gain, 0.1, bias, group=group)))
    assert_close(result, (normal * gain + bias).reshape(X.shape))


@pytest.mark.parametrize("columns", [[221, 0, 0, 7, 8], [*range(100, 222), *range(3, 50)]])
def test_select(columns):
    assert np.array_equal(run(lambda ops, x: ops.select(x, np.int32(columns))), X[:, columns])


def test_the_parts_of_a_split_outlive_other_uses_of_the_whole():
    def function(ops, x):
        first, second, third = ops.split(ops.scale(x, 2), 64, 70, 88)
        inner = ops.split(second, 32, 38)[1]
        negated = ops.scale(ops.scale(x, 3), -1)  # would take the whole's memory if it were free
        return ops.split(ops.concatenate(third, inner, first, negated), 200)[0]

    expected = np.hstack([2 * X[:, 134:], 2 * X[:, 96:134], 2 * X[:, :64], -3 * X[:, :10]])
    assert np.array_equal(run(function), expected)


def test_scaling_follows_the_position_in_the_tree():
    span = Span([0] * 5, 6, [], [5, 6, 7, 6, 9], skipped=8)
    factors = 1 + 0.3 * np.log(1 + np.array([14, 15, 16, 15, 16]) // 8)
    result = run(lambda ops, x: ops.scale_by_position(x, 0.3, 8), [span])
    assert_close(result, WIDE * factors[:, None])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ops, x: ops.select(x, np.int32([222])), "outside its value"),
        (lambda ops, x: ops.gate(ops.split(x, 5)[0], x, "silu"), "must divide"),
        (lambda ops, x: ops.norm(x, Norm(X[0], 0.1, group=5)), "must divide"),
        (lambda ops, x: ops.scale_by_position(x, 0.1, 0), "at least one"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        run(function)
