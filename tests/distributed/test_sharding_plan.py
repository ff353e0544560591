"""Plans and shards, with a thread for each rank, so that no process need start."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from forerun.backends.backend import Precision, Span
from forerun.backends.cache_spec import CacheSize, KvShape, RecurrentState
from forerun.backends.graph import trace
from forerun.backends.ops import (
    Attention,
    ClampedSwiglu,
    Convolution,
    Expert,
    ExpertBiases,
    Experts,
    Linear,
    Matrix,
    NgramTable,
    Norm,
    Recurrence,
)
from forerun.backends.torch.backend import TorchBackend
from forerun.distributed.backend import ShardedBackend
from forerun.distributed.rank import Rank
from forerun.distributed.sharding_plan import ShardingPlan, plan_for
from forerun.errors import OptionError
from forerun.models.cache_needs import cache_spec_of

EXACT = Precision(exact=True)
WIDTH = 16
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


class Meeting:
    """The collectives of one thread. `parts` and `barrier` are shared by all."""

    def __init__(self, rank, parts, barrier):
        self._rank, self._parts, self._barrier = rank, parts, barrier

    def _all(self, part):
        self._parts[self._rank] = part
        self._barrier.wait()
        parts = list(self._parts)
        self._barrier.wait()
        return parts

    def sum_parts(self, part):
        return sum(self._all(part))

    def join_parts(self, part, width, for_first=False):
        each = -(-width // len(self._parts))
        joined = torch.cat([one[:, :each] for one in self._all(part)], 1)[:, :width]
        self.joined_for_first = for_first
        return joined * (not for_first or self._rank == 0)

    def from_first_rank(self, rows):
        return self._all(rows)[0]


class ThreadedRanks:
    """Stands in for `Ranks`."""

    def __init__(self, count):
        self.count, self._keys = count, iter(range(1, 99))
        self.all = [Rank(SimpleNamespace(mark=lambda is_busy: None, steps=0)) for _ in range(count)]
        self.first = self.all[0]
        shared = [None] * count, threading.Barrier(count, timeout=20)
        for place, rank in enumerate(self.all):
            rank.backend, rank.communicator = TorchBackend("cpu"), Meeting(place, *shared)

    def new_key(self, owner):
        return next(self._keys)

    def ask(self, order, arguments, **own):
        with ThreadPoolExecutor(self.count) as threads:
            return list(
                threads.map(lambda rank, given: rank.obey(order, given), self.all, arguments)
            )

    def tell(self, order, *arguments, **own):
        return self.ask(order, [arguments] * self.count)[0]


class Toy:
    """A model of one layer, body(toy, ops, x), whose weights are made as it first names them."""

    max_length, kv_shape = 64, KvShape(1, 2, 4)

    def __init__(self, body):
        self.matrices = []
        self.layer = functools.cache(self._layer)
        self.layers = [lambda ops, x: ops.add(x, body(self, ops, x))]

    def _layer(self, name, outputs, inputs=WIDTH, copy=0):
        values = noise(outputs, inputs) * inputs**-0.5
        self.matrices.append(Matrix(name, outputs, inputs, "float32", lambda: values))
        return Linear(self.matrices[-1], noise(outputs))

    def embed(self, ops):
        return ops.embed(self.layer("table", 21).matrix)

    def finish(self, ops, x):
        return x

    def logits(self, ops, x):
        return ops.linear(x, self.layer("table", 21))

    def __call__(self, ops):
        return [self.logits(ops, self.layers[0](ops, self.embed(ops)))]


def attention(toy, ops, x, name="", heads=(2, 4), layer=0, shared=False, gates=0, **options):
    width, kv_width = 4 * heads[1], heads[0] * heads[1]
    queries = ops.scale_by_position(ops.linear(x, toy.layer(f"{name}q", width)), 0.5, 2)
    kv = [None if shared else ops.linear(x, toy.layer(name + part, kv_width)) for part in "kv"]
    mixed = ops.attend(queries, *kv, Attention(layer, 0.5, heads=heads, **options))
    if gates:
        mixed = ops.gate(ops.linear(x, toy.layer(f"{name}gates", gates)), mixed, "sigmoid")
    return ops.linear(mixed, toy.layer(f"{name}o", WIDTH, width))


def keys_as_values(toy, ops, x):
    queries, keys = ops.linears(x, toy.layer("wide q", 32), toy.layer("wide k", 16))
    mixed = ops.attend(queries, keys, keys, Attention(1, 0.5, heads=(2, 8)))
    return attention(toy, ops, ops.linear(mixed, toy.layer("wide o", WIDTH, 32)))


def experts(toy, ops, x, gated=True, name=lambda index: index):
    def matrix(part, index, *shape):
        return toy.layer(f"{part} {name(index)}", *shape, copy=index).matrix

    members = [
        Expert(
            matrix("gate", at, 128) if gated else None,
            matrix("up", at, 128),
            matrix("down", at, WIDTH, 128),
        )
        for at in range(3)
    ]
    mixture = Experts(
        members, 2, True, ClampedSwiglu(1.0, 1.7) if gated else "relu_squared", BIASES
    )
    return ops.experts(x, ops.linear(x, toy.layer("router", 3)), mixture)


def recurrent(toy, ops, x):
    mixed, steps = ops.linears(x, toy.layer("in", 24), toy.layer("steps", 2))
    parts = ops.split(ops.convolve(mixed, CONVOLUTION), 4, 4, 16)
    return ops.linear(ops.recur(*parts, steps, steps, RECURRENCE), toy.layer("out", WIDTH))


def latent(toy, ops, x):
    heads = [toy.layer(f"head {at}", 4, 8) for at in range(2)]
    picked = ops.select(ops.linear(x, toy.layer("down", 20)), COLUMNS)
    return ops.norm(ops.concatenate(*[ops.head_linears(picked, heads)] * 2), NORM)


def mlp(toy, ops, x, gates=128, left_over=0):
    widths = gates, 128, *[left_over][:left_over]
    parts = ops.split(ops.linear(x, toy.layer("in", sum(widths))), *widths)
    result = ops.linear(ops.gate(*parts[:2], "silu"), toy.layer("out", WIDTH, 128))
    return ops.add(result, parts[2]) if left_over else result


SINKS, COLUMNS, NORM = noise(4), np.arange(19, 3, -1, dtype=np.int32), Norm(noise(16), 0.1, group=4)
BIASES = ExpertBiases(noise(3, 128), noise(3, 128), noise(3, WIDTH))
NGRAMS = NgramTable(0, 3, WIDTH, lambda ids: noise(len(ids), WIDTH))
CONVOLUTION = Convolution(0, noise(3, 24))
RECURRENCE = Recurrence(RecurrentState(0, 2, 1, 4, 8, True), -np.abs(noise(2)), noise(2))

# Each body, with the blocks that the plan should find in it.
BODIES = {
    "sinks": (functools.partial(attention, sinks=SINKS), 1),
    "gated attention": (functools.partial(attention, gates=16), 1),
    "a gate for each head": (functools.partial(attention, gates=4, sinks=SINKS), 1),
    "a gate for two heads": (functools.partial(attention, gates=2, sinks=SINKS), 0),
    "shared kv": (
        lambda toy, ops, x: attention(toy, ops, attention(toy, ops, x), "b", shared=True),
        2,
    ),
    "shared kv with a reader that stays whole": (
        lambda toy, ops, x: attention(toy, ops, attention(toy, ops, x), "b", shared=True, gates=2),
        0,
    ),
    "two head sizes": (
        lambda toy, ops, x: attention(toy, ops, attention(toy, ops, x), "b", (1, 8), 1),
        2,
    ),
    "pools that would merge": (
        lambda toy, ops, x: attention(toy, ops, attention(toy, ops, x), "b", (1, 4), 1),
        0,
    ),
    "keys as values in one pool": (keys_as_values, 1),
    "biased experts": (experts, 3),
    "experts without gates": (functools.partial(experts, gated=False), 3),
    "experts of one name": (functools.partial(experts, name=lambda index: 0), 0),
    "recurrent": (recurrent, 0),
    "latent": (latent, 0),
    "fused mlp": (mlp, 1),
    "fewer gates": (functools.partial(mlp, gates=2), 0),
    "a fused matrix that also feeds something else": (functools.partial(mlp, left_over=WIDTH), 0),
}


def logits_on(backend, toy):
    spec = cache_spec_of(toy)
    weights = backend.load(toy.matrices, EXACT, id)
    cache = backend.new_cache(spec, 8, EXACT, CacheSize((1,) * len(spec.pages)))
    span = Span([3, 20, 0, 11, 7], 0, [[0]] * len(spec.tables))
    return backend.compile(toy, weights, cache)([span])[0]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", BODIES)
def test_shards_give_the_logits_of_the_whole(name, count):
    body, blocks = BODIES[name]
    toy = Toy(body)
    plan = plan_for("toy", toy, count)
    assert len(plan.blocks) == blocks
    ranks = ThreadedRanks(count)
    found = logits_on(ShardedBackend(ranks, plan), toy)
    assert ranks.first.communicator.joined_for_first
    np.testing.assert_allclose(found, logits_on(TorchBackend("cpu"), toy), atol=1e-4)


@pytest.mark.parametrize(
    ("body", "count", "words"),
    [
        (attention, 3, "toy has 4 attention heads and 2 KV heads"),
        (lambda toy, ops, x: ops.embed_ngrams(NGRAMS), 2, "toy uses the operation embed_ngrams"),
        (lambda toy, ops, x: ops.embed(toy.layer("other", 9).matrix), 2, "toy has token tables"),
    ],
)
def test_what_cannot_be_shared_is_refused_by_name(body, count, words):
    with pytest.raises(OptionError, match=words):
        plan_for("toy", Toy(body), count)


def test_draft_heads_with_experts_are_not_split():
    toy = Toy(experts)
    trace(toy, 0)
    with pytest.raises(OptionError, match="speculative_draft_tensor_parallel_size"):
        logits_on(ShardedBackend(ThreadedRanks(2), ShardingPlan()), toy)
