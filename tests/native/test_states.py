"""Convolutions and recurrences against numpy along each row's own path, and their bits."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.special import expit

from forerun import ForerunError
from forerun.backends.backend import Precision, Span, StateSlots
from forerun.backends.cache_spec import NO_BLOCK, CacheSize, CacheSpec, ConvState, RecurrentState
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import Convolution, Recurrence

CONTEXT = 37  # more than one of the convolution's tasks
PARENTS = [36, 37, 36, 38, 39, 39, 40, 37, 43, 45, 46, 41, 47, 36]
LENGTH = CONTEXT + len(PARENTS)
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def recurrence(state, **options):
    return Recurrence(state, -np.exp(floats(state.heads) - 2), floats(state.heads), **options)


LAYERS = [
    Convolution(0, floats(4, 1030), floats(1030), "silu"),
    recurrence(RecurrentState(0, 4, 2, 19, 70, delta_rule=True)),
    Convolution(1, floats(10, 5)),
    recurrence(RecurrentState(1, 6, 2, 16, 32, delta_rule=True, tiled=True)),
    recurrence(RecurrentState(2, 3, 1, 7, 9, False), skip=floats(3), step_limits=(0.2, 1.5)),
    Convolution(3, floats(1, 33)),
]


def widths_of(layer):
    own = layer.state
    if isinstance(layer, Convolution):
        return [own.width]
    keys = own.key_heads * own.key_dim
    return [keys, keys, own.heads * own.value_dim, *[own.heads] * (1 + own.delta_rule)]


INPUTS = {layer: [floats(LENGTH, width) for width in widths_of(layer)] for layer in LAYERS}


class Model:
    """Runs every layer on its own inputs, and joins the results."""

    def __init__(self, threads=2, inputs=INPUTS):
        backend = NativeBackend(threads)
        spec = CacheSpec((), tuple(layer.state for layer in inputs))
        self.cache = backend.new_cache(spec, 16, Precision(), CacheSize((), 8, 40))
        self.inputs = [array for arrays in inputs.values() for array in arrays]

        def forward(ops, *tensors):
            remaining = iter(tensors)
            for layer, arrays in inputs.items():
                own = [next(remaining) for _ in arrays]
                if isinstance(layer, Convolution):
                    yield ops.convolve(*own, layer)
                else:
                    yield ops.recur(*[*own, None][:5], layer)

        weights = backend.load([], Precision(), print)
        widths = [array.shape[1] for array in self.inputs]
        self.program = backend.compile(forward, weights, self.cache, widths)

    def run_spans(self, spans, rows):
        return np.hstack(self.program(spans, *(array[rows] for array in self.inputs)))

    def run(self, rows, start, parents=(), **slots):
        span = Span([0] * len(rows), start, [], parents, states=StateSlots(**slots))
        return self.run_spans([span], list(rows))

    def whole(self):
        return self.run(range(LENGTH), 0, PARENTS)


def path_to(row):
    return list(range(row + 1)) if row < CONTEXT else [*path_to(PARENTS[row - CONTEXT]), row]


def convolved(layer, x):
    taps = len(layer.weights)
    total = (np.pad(x, [(taps, 0), (0, 0)])[-taps:] * layer.weights).sum(0)
    total += 0 if layer.bias is None else layer.bias
    return total * expit(total) if layer.activation == "silu" else total


def recurred(layer, queries, keys, values, steps, betas=None):
    own = layer.state
    heads = np.arange(own.heads)
    key_head = heads % own.key_heads if own.tiled else heads // (own.heads // own.key_heads)
    state = np.zeros((own.heads, own.key_dim, own.value_dim))
    for at in range(len(keys)):
        q, k = (array[at].reshape(own.key_heads, -1)[key_head] for array in (queries, keys))
        v = values[at].reshape(own.heads, -1)
        step = np.logaddexp(0, steps[at] + layer.step_bias).clip(*layer.step_limits)
        state *= np.exp(layer.rates * step)[:, None, None]
        change = step[:, None] * v
        if own.delta_rule:
            q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
            q /= own.key_dim**0.5
            change = expit(betas[at])[:, None] * (v - np.einsum("hkv,hk->hv", state, k))
        state += k[:, :, None] * change[:, None]
    skip = 0 if layer.skip is None else layer.skip[:, None]
    return (np.einsum("hkv,hk->hv", state, q) + skip * v).ravel()


@cache
def expected(row):
    return np.hstack(
        [
            (convolved if isinstance(layer, Convolution) else recurred)(
                layer, *(array[path_to(row)].astype(np.float64) for array in arrays)
            )
            for layer, arrays in INPUTS.items()
        ]
    )


def test_matches_numpy_along_each_path(isa):
    wanted = [expected(row) for row in range(LENGTH)]
    np.testing.assert_allclose(Model().whole(), wanted, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("chunk", [1, 2, 33])
def test_chunks_and_threads_change_no_bit(isa, chunk):
    whole, model = Model(1).whole(), Model(3)
    path, source = path_to(49), NO_BLOCK
    for turn, start in enumerate(range(0, len(path), chunk)):
        rows = path[start : start + chunk]
        result = model.run(rows, start, source=source, saves=[(len(rows), turn % 2)])
        assert np.array_equal(result, whole[rows])
        source = turn % 2


@pytest.mark.parametrize("certain", [0, 1, 3])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replayed_path_leaves_the_states_of_plain_decoding(isa, certain, in_place):
    whole, model, start = Model(1).whole(), Model(), CONTEXT - certain
    model.run(range(start), 0, saves=[(start, 0)])
    for last in range(CONTEXT, LENGTH):
        saves = [(certain, 1)]
        tree = model.run(range(start, LENGTH), start, PARENTS, source=0, saves=saves, log=5)
        assert np.array_equal(tree, whole[start:])
        accepted, target = path_to(last)[CONTEXT:-1], 1 if in_place else 2
        model.cache.replay(1, target, [5 + row - CONTEXT for row in accepted])
        assert np.array_equal(
            model.run([last], CONTEXT + len(accepted), source=target)[0], whole[last]
        )


def test_a_replay_can_start_from_zeros():
    model = Model()
    whole = model.run(range(13), 0, log=0)
    for count in (12, 2, 0):
        model.cache.replay(NO_BLOCK, 3, range(count))
        assert np.array_equal(model.run([count], count, source=3)[0], whole[count])


def test_one_pass_saves_at_several_rows_and_leaves_its_source_alone(isa):
    whole, model = Model().whole(), Model()
    model.run(range(2), 0, saves=[(2, 0)])
    saves = [(0, 1), (1, 2), (32, 3), (32, 4), (33, 5)]
    model.run(range(2, CONTEXT), 2, source=0, saves=saves)
    for count, slot in [(0, 0), *saves]:
        assert np.array_equal(model.run([2 + count], 2 + count, source=slot)[0], whole[2 + count])


def test_spans_in_one_batch_do_not_meet(isa):
    whole, model = Model().whole(), Model()
    model.run(range(CONTEXT), 0, saves=[(9, 0), (CONTEXT, 1)])
    spans = [
        Span([0] * 4, 9, [], states=StateSlots(0, [(1, 2)], 0)),
        Span([0] * len(PARENTS), CONTEXT, [], PARENTS, states=StateSlots(1, [], 3)),
        Span([0] * 5, 0, [], states=StateSlots(saves=[(5, 3)])),
    ]
    rows = [*range(9, 13), *range(CONTEXT, LENGTH), *range(5)]
    assert np.array_equal(model.run_spans(spans, rows), whole[rows])
    model.cache.replay(2, 2, [0, 1, 2])
    model.cache.replay(1, 1, [3, 4])
    for row, slot in [(13, 2), (40, 1), (5, 3)]:
        assert np.array_equal(model.run([row], 50, source=slot)[0], whole[row])


def test_a_state_decays_to_zero_without_passing_through_denormals(isa):
    state = RecurrentState(0, 1, 1, 1, 1, delta_rule=False)
    layer = Recurrence(state, np.float32([-3]), np.float32([0]), step_limits=(1, 1))
    ones, pulse = np.ones((40, 1), np.float32), np.eye(40, 1, dtype=np.float32)
    result = Model(1, {layer: [ones, ones, pulse, ones]}).run(range(40), 0).ravel()
    np.testing.assert_allclose(result[:30], np.exp(-3.0 * np.arange(30)), rtol=1e-5)
    assert not result[30:].any()
    assert np.float32(1e-37) / np.float32(100) > 0  # the calling thread has its denormals back


def span(parents=(), **slots):
    return Span([0] * 3, 5, [], parents, states=StateSlots(**slots))


@pytest.mark.parametrize("layer", LAYERS[:2], ids=["convolution", "recurrence"])
@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([span(source=8)], "slot lies outside"),
        ([span(saves=[(1, -1)])], "slot lies outside"),
        ([span(saves=[(4, 0)])], "within their span"),
        ([span(saves=[(2, 0), (1, 1)])], "must ascend"),
        ([span(log=38)], "log row lies outside"),
        ([span([4, 4, 6], saves=[(2, 0)])], "must be a chain"),
        ([span([4, 3, 6])], "only one parent outside"),
        ([span(source=1, saves=[(3, 1)])], "that it starts from"),
        ([span(source=1), span(saves=[(3, 1)])], "that it starts from"),
        ([span(saves=[(1, 1)]), span(saves=[(3, 1)])], "one slot twice"),
        ([span(log=0), span(log=2)], "share a log row"),
    ],
)
def test_bad_slots_are_an_error(layer, spans, message):
    with pytest.raises(ValueError, match=message):
        Model(1, {layer: INPUTS[layer]}).run_spans(spans, list(range(3 * len(spans))))


@pytest.mark.parametrize("arguments", [(8, 0, []), (0, -1, []), (0, 1, [40]), (0, 1, [-1])])
def test_a_bad_replay_is_an_error(arguments):
    with pytest.raises(ValueError, match="lies outside the cache"):
        Model(1).cache.replay(*arguments)


def test_a_log_row_is_far_smaller_than_a_slot():
    state = RecurrentState(0, 16, 16, 128, 128, delta_rule=True)
    slot, row = NativeBackend(1).state_bytes(CacheSpec((), (ConvState(0, 6144, 3), state)))
    assert slot == 4 * (16 * 128 * 128 + 3 * 6144)
    assert row < slot / 25
    with pytest.raises(ForerunError, match="1 to 1024"):
        NativeBackend(1).state_bytes(CacheSpec((), (replace(state, key_dim=2048),)))
