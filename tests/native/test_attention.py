"""Paged tree attention against dense numpy attention along each row's own path."""

import numpy as np
import pytest

from forerun.backends.backend import KvShape, Precision, Span
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import Attention

HEADS, KV_HEADS, DIM = 6, 2, 24
CONTEXT = 250  # so that the tree crosses from one 256-position segment into the next
PARENTS = [249, 250, 249, 251, 252, 252, 253, 250, 256, 258, 259, 254, 260]
LENGTH = CONTEXT + len(PARENTS)
RANDOM = np.random.default_rng(0)
Q, K, V = (
    RANDOM.normal(size=(LENGTH, heads * DIM)).astype(np.float32)
    for heads in (HEADS, KV_HEADS, KV_HEADS)
)


class Layer:
    def __init__(self, exact=True, block_size=16, threads=2, window=0, softcap=0.0):
        backend, precision = NativeBackend(threads), Precision(exact=exact)
        blocks = LENGTH // block_size + 1
        self.table = np.random.default_rng(1).permutation(blocks).tolist()
        self.cache = backend.new_cache(KvShape(2, KV_HEADS, DIM), block_size, precision, blocks)
        attention = Attention(1, DIM**-0.5, window, softcap)
        self.program = backend.compile(
            lambda ops, *inputs: [ops.attend(*inputs, attention)],
            backend.load([], precision, print),
            self.cache,
            [array.shape[1] for array in (Q, K, V)],
        )

    def run(self, rows, start, parents=()):
        rows = list(rows)
        span = Span([0] * len(rows), start, self.table, parents)
        return self.program([span], Q[rows], K[rows], V[rows])[0]


def path_to(index):
    return (
        list(range(index + 1)) if index < CONTEXT else [*path_to(PARENTS[index - CONTEXT]), index]
    )


def dense(index, key_type, window, softcap):
    path = path_to(index)[-window:]
    keys, values = (
        array[path].astype(key_type).reshape(-1, KV_HEADS, DIM).repeat(HEADS // KV_HEADS, axis=1)
        for array in (K, V)
    )
    query = Q[index].reshape(HEADS, DIM).astype(np.float64)
    scores = np.einsum("hd,khd->hk", query, keys) / DIM**0.5
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


@pytest.mark.parametrize(
    ("exact", "block_size", "window", "softcap"),
    [(True, 16, 0, 0), (False, 32, 0, 0), (False, 5, 40, 0), (True, 24, 3, 2.0)],
)
def test_matches_dense_attention(isa, exact, block_size, window, softcap):
    result = Layer(exact, block_size, 2, window, softcap).run(range(LENGTH), 0, PARENTS)
    key_type = np.float32 if exact else np.float16
    expected = [dense(index, key_type, window, softcap) for index in range(LENGTH)]
    np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("window", [0, 4, 40])
def test_a_row_in_a_tree_has_the_bits_of_plain_decoding(isa, window):
    tree = Layer(exact=False, window=window).run(range(LENGTH), 0, PARENTS)
    layer = Layer(exact=False, block_size=7, threads=3, window=window)
    for start in range(0, CONTEXT, 50):
        assert np.array_equal(layer.run(range(start, start + 50), start), tree[start : start + 50])
    for index in range(CONTEXT, LENGTH):
        for position, row in list(enumerate(path_to(index)))[CONTEXT:]:
            assert np.array_equal(layer.run([row], position)[0], tree[row])


def test_a_tree_can_grow_pass_by_pass_and_then_become_a_chain():
    whole, layer = Layer().run(range(LENGTH), 0, PARENTS), Layer()
    layer.run(range(CONTEXT), 0)
    for index in range(CONTEXT, LENGTH - 1):
        result = layer.run([index], index, PARENTS[: index - CONTEXT + 1])
        assert np.array_equal(result[0], whole[index])

    *accepted, last = path_to(LENGTH - 1)[CONTEXT:]
    layer.cache.gather(layer.table, accepted, CONTEXT)
    assert np.array_equal(layer.run([last], CONTEXT + len(accepted))[0], whole[last])


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([0], 16, [0]), "too short"),
        (Span([0], 0, [999]), "outside the KV cache"),
        (Span([0], -1, [0]), "out of range"),
        (Span([0], 3, [0], [3]), "parent must come before"),
        (Span([0], 0, [0], [0]), "more parents"),
        (Span([0, 0], 0, [0]), "a span for every row"),
    ],
)
def test_a_bad_span_is_an_error_not_a_crash(span, message):
    with pytest.raises(ValueError, match=message):
        Layer().program([span], Q[:1], K[:1], V[:1])
