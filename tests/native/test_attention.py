"""Paged tree attention against dense numpy attention along each row's own path."""

from dataclasses import replace

import numpy as np
import pytest

from forerun.backends.backend import Precision, Span
from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape, PagedKv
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
    def __init__(self, kv="float32", block_size=16, threads=2, window=0, softcap=0.0, **block):
        backend = NativeBackend(threads)
        precision = Precision(exact=kv == "float32", int8_kv=kv == "int8")
        blocks = LENGTH // block_size + 1
        self.table = np.random.default_rng(1).permutation(blocks).tolist()
        self.cache = backend.new_cache(
            CacheSpec.uniform(KvShape(2, KV_HEADS, DIM)),
            block_size,
            precision,
            CacheSize((blocks,)),
        )
        attention = Attention(1, DIM**-0.5, window, softcap, **block)
        self.program = backend.compile(
            lambda ops, *inputs: [ops.attend(*inputs, attention)],
            backend.load([], precision, print),
            self.cache,
            [array.shape[1] for array in (Q, K, V)],
        )

    def run(self, rows, start, parents=()):
        rows = list(rows)
        span = Span([0] * len(rows), start, [self.table], parents)
        return self.program([span], Q[rows], K[rows], V[rows])[0]


def path_to(index):
    return (
        list(range(index + 1)) if index < CONTEXT else [*path_to(PARENTS[index - CONTEXT]), index]
    )


def as_cached(rows, kv):
    heads = rows.reshape(-1, KV_HEADS, DIM)
    if kv != "int8":
        return heads.astype(kv)
    largest = np.abs(heads).max(2, keepdims=True)
    return np.round(heads * (127 / largest)) * (largest / 127)


def dense(index, kv, window, softcap, path=None):
    path = path or path_to(index)[-window:]
    keys, values = (
        as_cached(array[path], kv).repeat(HEADS // KV_HEADS, axis=1) for array in (K, V)
    )
    query = Q[index].reshape(HEADS, DIM).astype(np.float64)
    scores = np.einsum("hd,khd->hk", query, keys) / DIM**0.5
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


@pytest.mark.parametrize(
    ("kv", "block_size", "window", "softcap"),
    [
        ("float32", 16, 0, 0),
        ("float16", 32, 0, 0),
        ("float16", 5, 40, 0),
        ("float32", 24, 3, 2.0),
        ("int8", 24, 0, 0),
    ],
)
def test_matches_dense_attention(isa, kv, block_size, window, softcap):
    result = Layer(kv, block_size, 2, window, softcap).run(range(LENGTH), 0, PARENTS)
    expected = [dense(index, kv, window, softcap) for index in range(LENGTH)]
    np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("window", [0, 3, 40])
@pytest.mark.parametrize(("causal", "from_start"), [(False, False), (False, True), (True, True)])
def test_rows_of_a_block_see_each_other(window, causal, from_start):
    layer = Layer(window=window, causal=causal, window_from_start=from_start)
    layer.run(range(CONTEXT), 0)
    for index, result in enumerate(layer.run(range(CONTEXT, LENGTH), CONTEXT), CONTEXT):
        first = (CONTEXT if from_start else index) + 1 - window if window else 0
        seen = list(range(first, index + 1 if causal else LENGTH))
        np.testing.assert_allclose(result, dense(index, "float32", 0, 0, seen), atol=2e-5)
    with pytest.raises(ValueError, match="a chain"):
        layer.run(range(CONTEXT, LENGTH), CONTEXT, PARENTS)


@pytest.mark.parametrize(
    ("kv", "window"), [("float16", 0), ("float16", 4), ("float16", 40), ("int8", 0)]
)
def test_a_row_in_a_tree_has_the_bits_of_plain_decoding(isa, kv, window):
    tree = Layer(kv, window=window).run(range(LENGTH), 0, PARENTS)
    layer = Layer(kv, block_size=7, threads=3, window=window)
    for start in range(0, CONTEXT, 50):
        assert np.array_equal(layer.run(range(start, start + 50), start), tree[start : start + 50])
    for index in range(CONTEXT, LENGTH):
        for position, row in list(enumerate(path_to(index)))[CONTEXT:]:
            assert np.array_equal(layer.run([row], position)[0], tree[row])


@pytest.mark.parametrize("kv", ["float32", "float16", "int8"])
def test_a_tree_can_grow_pass_by_pass_and_then_become_a_chain(kv):
    whole, layer = Layer(kv).run(range(LENGTH), 0, PARENTS), Layer(kv)
    layer.run(range(CONTEXT), 0)
    for index in range(CONTEXT, LENGTH - 1):
        result = layer.run([index], index, PARENTS[: index - CONTEXT + 1])
        assert np.array_equal(result[0], whole[index])

    *accepted, last = path_to(LENGTH - 1)[CONTEXT:]
    layer.cache.gather(0, layer.table, accepted, CONTEXT)
    assert np.array_equal(layer.run([last], CONTEXT + len(accepted))[0], whole[last])


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([0], 16, [[0]]), "too short"),
        (Span([0], 0, [[999]]), "outside the KV cache"),
        (Span([0], 16, [[-1, 0]]), "outside the KV cache"),
        (Span([0], 0, []), "too few block tables"),
        (Span([0], -1, [[0]]), "out of range"),
        (Span([0], 0, [[0]], skipped=-1), "out of range"),
        (Span([0], 3, [[0]], [3]), "parent must come before"),
        (Span([0], 0, [[0]], [0]), "more parents"),
        (Span([0, 0], 0, [[0]]), "a span for every row"),
    ],
)
def test_a_bad_span_is_an_error_not_a_crash(span, message):
    with pytest.raises(ValueError, match=message):
        Layer().program([span], Q[:1], K[:1], V[:1])


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 256), (70, 1, 36), (2, 1, 576)])
def test_sinks_shared_keys_and_a_second_pool(isa, heads, kv_heads, dim):
    rows, backend, precision = 9, NativeBackend(2), Precision(exact=True)
    random = np.random.default_rng(2)
    widths = [heads * dim, heads * dim, kv_heads * dim, kv_heads * dim]
    inputs = [random.normal(size=(rows, width)).astype(np.float32) for width in widths]
    sinks = random.normal(size=heads).astype(np.float32)
    sinks[0] = 200  # outweighs every key, and overflows a plain exp
    spec = CacheSpec((PagedKv(0, 1, 8), PagedKv(1, kv_heads, dim)))
    own = Attention(1, dim**-0.5, heads=(kv_heads, dim))

    def forward(ops, first, second, keys, values):
        yield ops.attend(first, keys, values, own)
        small = ops.split(first, 8)[0]
        ops.attend(small, small, small, Attention(0, 1.0))
        yield ops.attend(second, None, None, replace(own, sinks=sinks))

    cache = backend.new_cache(spec, 4, precision, CacheSize((3, 4)))
    program = backend.compile(forward, backend.load([], precision, print), cache, widths)
    results = program([Span([0] * rows, 0, [[0, 1, 2], [3, 0, 2]])], *inputs)

    first, second, keys, values = (x.reshape(rows, -1, dim).astype(np.float64) for x in inputs)
    keys, values = (x.repeat(heads // kv_heads, axis=1) for x in (keys, values))
    for result, queries, sink in zip(results, (first, second), (-np.inf, sinks), strict=True):
        weights = np.exp(np.einsum("qhd,khd->qkh", queries, keys) / dim**0.5)
        weights *= np.tri(rows)[:, :, None]
        weights /= weights.sum(1, keepdims=True) + np.exp(np.float64(sink))
        expected = np.einsum("qkh,khd->qhd", weights, values).reshape(rows, -1)
        np.testing.assert_allclose(result, expected, atol=2e-5)
