"""Attention whose keys are its values, and attention to chosen groups, on chains and trees."""

import numpy as np
import pytest

from forerun.backends.backend import Precision, Span, StateSlots
from forerun.backends.cache_spec import CacheSize, CacheSpec, KvShape, PagedKv
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import Attention, Indexer, NgramTable

HEADS, KV_HEADS, DIM, INDEX_DIM = 6, 2, 40, 10
CONTEXT = 762  # so that the tree crosses from the third 256-position segment into the fourth
PARENTS = [CONTEXT + parent for parent in (-1, 0, -1, 1, 2, 2, 3, 0, 6, 8, 9, 4, 10, 12)]
LENGTH = CONTEXT + len(PARENTS)
WIDTHS = HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM, 2 * INDEX_DIM, INDEX_DIM
RANDOM = np.random.default_rng(0)
INPUTS = [RANDOM.normal(size=(LENGTH, width)).astype(np.float32) for width in WIDTHS]
ATTENTION = Attention(0, DIM**-0.5)


def build(function, spec, size, widths=(), kv="float32", block_size=16, threads=2):
    backend = NativeBackend(threads)
    precision = Precision(exact=kv == "float32", int8_kv=kv == "int8")
    cache = backend.new_cache(spec, block_size, precision, size)
    return cache, backend.compile(function, backend.load([], precision, print), cache, widths)


class Layer:
    def __init__(self, function, *layers, block_size=16, **options):
        blocks, spec = LENGTH // block_size + 1, CacheSpec(layers)
        self.tables = [RANDOM.permutation(blocks).tolist() for _ in spec.tables]
        size = CacheSize((blocks,) * len(spec.pages))
        self.cache, self.program = build(
            lambda *given: [function(*given)], spec, size, WIDTHS, block_size=block_size, **options
        )

    def run(self, rows, start, parents=()):
        span = Span([0] * len(rows), start, self.tables, parents)
        return self.program([span], *(x[list(rows)] for x in INPUTS))[0]


def latent(**options):
    pages = PagedKv(0, KV_HEADS, DIM, has_values=False)
    return Layer(lambda ops, q, k, *_: ops.attend(q, k, None, ATTENTION), pages, **options)


def sparse(group=4, groups=5, first_position=0, **options):
    attention = Attention(0, DIM**-0.5, first_position=first_position)
    indexer = Indexer(1, INDEX_DIM, group, groups)
    pages = PagedKv(0, KV_HEADS, DIM), PagedKv(1, 1, INDEX_DIM, has_values=False)
    return Layer(lambda ops, *x: ops.attend_sparsely(*x, attention, indexer), *pages, **options)


def path_to(index):
    if index < CONTEXT:
        return list(range(index + 1))
    return [*path_to(PARENTS[index - CONTEXT]), index]


@pytest.mark.parametrize("block_size", [5, 16, 24])
@pytest.mark.parametrize("kv", ["float32", "float16", "int8"])
def test_keys_alone_give_the_bits_of_keys_stored_twice(isa, kv, block_size):
    pages = PagedKv(0, KV_HEADS, DIM)
    twice = Layer(lambda ops, q, k, *_: ops.attend(q, k, k, ATTENTION), pages, kv=kv)
    once = latent(kv=kv, block_size=block_size)
    assert np.array_equal(*(layer.run(range(LENGTH), 0, PARENTS) for layer in (once, twice)))


def test_keys_alone_take_half_the_memory():
    shapes = KvShape(3, 1, 576, has_values=False), KvShape(3, 1, 576)
    sizes = [NativeBackend(1).block_bytes(shape, 16, Precision()) for shape in shapes]
    assert sizes == [3 * 576 * 16 * 2, 3 * 576 * 16 * 4]


def attend_to_chosen(index, group, groups):
    queries, keys, values, index_queries, index_keys = (x[path_to(index)] for x in INPUTS)
    scores = (index_keys[group - 1 :: group] @ index_queries[-1].reshape(2, -1).T).clip(0).sum(1)
    chosen = [*np.argsort(-scores, kind="stable")[:groups], len(scores)]
    seen = np.isin(np.arange(len(keys)) // group, chosen)
    keys, values = (
        x[seen].reshape(-1, KV_HEADS, DIM).repeat(HEADS // KV_HEADS, axis=1) for x in (keys, values)
    )
    weights = np.exp(np.einsum("hd,khd->hk", queries[-1].reshape(HEADS, DIM), keys) / DIM**0.5)
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


# Few groups leave whole segments hidden, and many reach into the ties at a score of zero.
@pytest.mark.parametrize(("group", "groups", "block_size"), [(4, 2, 16), (3, 150, 5), (1, 40, 32)])
def test_sparse_attention_sees_the_best_groups_and_the_unfinished(group, groups, block_size):
    result = sparse(group, groups, block_size=block_size).run(range(LENGTH), 0, PARENTS)
    expected = [attend_to_chosen(index, group, groups) for index in range(LENGTH)]
    np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("first", [1, 6])
def test_groups_are_counted_from_the_first_position(first):
    result = sparse(4, 9, first).run(range(300), first)
    expected = [attend_to_chosen(index, 4, 9) for index in range(300)]
    np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("kv", ["float16", "int8"])
@pytest.mark.parametrize("make", [latent, sparse])
def test_a_row_has_the_same_bits_in_a_tree_in_decoding_and_after_acceptance(isa, make, kv):
    accepting, plain = make(kv=kv), make(kv=kv, block_size=7, threads=3)
    tree = accepting.run(range(LENGTH), 0, PARENTS)
    for start in range(0, CONTEXT, 127):
        assert np.array_equal(plain.run(range(start, start + 127), start), tree[start:][:127])
    for index in range(CONTEXT, LENGTH):
        for position, row in list(enumerate(path_to(index)))[CONTEXT:]:
            assert np.array_equal(plain.run([row], position)[0], tree[row])

    *accepted, last = path_to(LENGTH - 1)[CONTEXT:]
    for pool, table in enumerate(accepting.tables):
        accepting.cache.gather(pool, table, accepted, CONTEXT)
    assert np.array_equal(accepting.run([last], CONTEXT + len(accepted))[0], tree[last])


def test_ngrams_follow_each_rows_ancestors():
    table = NgramTable(0, 3, 3, lambda ids: ids.astype(np.float32))
    spec, size = CacheSpec((), (table.state,)), CacheSize((), 2, 3)
    cache, program = build(lambda ops: [ops.scale(ops.embed_ngrams(table), 1)], spec, size)
    first = Span([0, 250_001], 0, [], states=StateSlots(saves=[(2, 0)]))
    assert program([first])[0].tolist() == [[-1, -1, 0], [-1, 0, 250_001]]
    tree = Span([5, 6, 7], 2, [], [1, 1, 3], states=StateSlots(0, log=0))
    assert program([tree])[0].tolist() == [[0, 250_001, 5], [0, 250_001, 6], [250_001, 6, 7]]
    cache.replay(0, 1, [1, 2])
    assert program([Span([8], 4, [], states=StateSlots(1))])[0].tolist() == [[6, 7, 8]]


def test_dots_and_signed_square_roots():
    def function(ops, a, b):
        return [ops.dots(a, b, 4), ops.signed_sqrt(a)]

    _, program = build(function, CacheSpec(()), CacheSize(()), WIDTHS[1:3])
    a, b = INPUTS[1][:3].copy(), INPUTS[2][:3]
    a[0, :3] = 0, 1e-9, -1e-9
    dots, roots = program([], a, b)
    np.testing.assert_allclose(dots, (a * b).reshape(3, 4, -1).sum(2), atol=1e-5)
    np.testing.assert_allclose(roots, np.sign(a) * np.sqrt(np.abs(a).clip(1e-6)), rtol=1e-6)
