"""The torch backend's operations, plain and by the kernels, against float64 loops in numpy."""

import numpy as np
import pytest
import torch

from forerun.backends.backend import Precision, Span, StateSlots
from forerun.backends.cache_spec import NO_BLOCK, CacheSize, CacheSpec, PagedKv, RecurrentState
from forerun.backends.ops import (
    Attention,
    ClampedSwiglu,
    Convolution,
    Expert,
    ExpertBiases,
    Experts,
    Indexer,
    Linear,
    Matrix,
    NgramTable,
    Norm,
    Recurrence,
)
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.program import PlainProgram
from forerun.backends.torch.states import replay_plainly
from forerun.backends.torch.walk import Action

pytestmark = pytest.mark.gpu

EXACT = Precision(exact=True)
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def matrix(outputs, inputs):
    values = noise(outputs, inputs) * inputs**-0.5
    return Matrix("floats", outputs, inputs, "float32", lambda: values)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=2e-5)


class Built:
    """One function as a program, with a cache full of NaN. It skips the start-up checks."""

    def __init__(self, path, function, widths, matrices=(), spec=None):
        backend = TorchBackend()
        weights = backend.load(matrices, EXACT, id)
        size = spec and CacheSize((8,) * len(spec.pages), state_slots=6, log_rows=16)
        self.cache = spec and backend.new_cache(spec, 16, EXACT, size)
        for tensor in self.storage():
            tensor.fill_(np.nan)
        arguments = (lambda *given: [function(*given)]), weights, self.cache
        if path == "plain":
            self.program = PlainProgram(*arguments)
        else:
            from forerun.backends.torch.kernels.program import KernelProgram

            self.program = KernelProgram(*arguments, widths)

    def __call__(self, spans, *inputs):
        return self.program(spans, *inputs)[0].cpu().numpy()

    def storage(self):
        groups = self.cache.states.groups.values() if self.cache else ()
        return [*(self.cache.pools if self.cache else ()), *(t for group in groups for t in group)]

    def slot(self, slot):
        return torch.cat([g.slots[:, slot].flatten() for g in self.cache.states.groups.values()])


@pytest.fixture(params=["plain", "kernels"])
def path(request):
    if request.param == "kernels":
        request.getfixturevalue("kernels")
    return request.param


def grouped_norm(x, gain):
    runs = x.reshape(len(x), -1, 3)
    runs = runs / np.sqrt((runs**2).mean(-1, keepdims=True) + 0.1)
    return runs.reshape(x.shape) * np.tile(gain, 2)


GAIN, COLUMNS = noise(6), np.array([11, 0, 0, 7], np.int32)
HEADS = [Linear(matrix(5, 4), noise(5)), Linear(matrix(5, 4)), Linear(matrix(5, 4), noise(5))]
ROWWISE = {
    "sigmoid": (lambda ops, x: ops.activate(x, "sigmoid"), sigmoid),
    "relu squared": (lambda ops, x: ops.activate(x, "relu_squared"), lambda x: x.clip(0) ** 2),
    "fewer gates": (
        lambda ops, x: ops.gate(*ops.split(x, 3, 9), "identity"),
        lambda x: x[:, :3].repeat(3, 1) * x[:, 3:],
    ),
    "dots": (
        lambda ops, x: ops.dots(*ops.split(x, 6, 6), 2),
        lambda x: (x[:, :6] * x[:, 6:]).reshape(3, 2, 3).sum(-1),
    ),
    "signed sqrt": (lambda ops, x: ops.signed_sqrt(x), lambda x: np.sign(x) * np.abs(x) ** 0.5),
    "select": (lambda ops, x: ops.select(x, COLUMNS), lambda x: x[:, COLUMNS]),
    "grouped norm": (
        lambda ops, x: ops.norm(x, Norm(GAIN, 0.1, group=3)),
        lambda x: grouped_norm(x, GAIN),
    ),
    "scale by position": (
        lambda ops, x: ops.scale_by_position(x, 0.3, 4),
        lambda x: x * (1 + 0.3 * np.log([[2], [3], [3]])),
    ),
    "head linears": (
        lambda ops, x: ops.head_linears(x, HEADS),
        lambda x: np.hstack(
            [
                part @ head.matrix.read().T + (0 if head.bias is None else head.bias)
                for part, head in zip(np.hsplit(x, 3), HEADS, strict=True)
            ]
        ),
    ),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_an_operation_on_each_row(path, name):
    (function, oracle), x = ROWWISE[name], noise(3, 12)
    built = Built(path, function, [12], [head.matrix for head in HEADS])
    assert_close(built([Span([0] * 3, 7, [])], x), oracle(x.astype(float)))


def mixture(x, scores, experts):
    is_softmax = experts.scoring == "softmax"
    weights = np.exp(scores) / np.exp(scores).sum() if is_softmax else sigmoid(scores)
    merits = weights + (0 if experts.selection_bias is None else experts.selection_bias)
    runs = np.split(np.arange(len(scores)), experts.groups)
    runs.sort(key=lambda run: -sum(sorted(merits[run])[-2:]))
    allowed = np.concatenate(runs[: experts.active_groups])
    chosen = sorted(allowed, key=lambda index: -merits[index])[: experts.active]
    divisor = weights[chosen].sum() + experts.epsilon if experts.renormalize else 1
    total = 0
    for index in chosen:
        gate, up, down = experts.members[index]
        biases = [part[index] for part in experts.biases] if experts.biases else [0, 0, 0]
        inner = up.read() @ x + biases[1]
        if gate is None:
            inner = inner.clip(0) ** 2
        elif experts.activation == "silu":
            inner *= (gates := gate.read() @ x + biases[0]) * sigmoid(gates)
        else:
            limit, slope = experts.activation
            gates = np.minimum(gate.read() @ x + biases[0], limit)
            inner = gates * sigmoid(slope * gates) * (inner.clip(-limit, limit) + 1)
        scale = 1 if experts.scales is None else experts.scales[index]
        total += (down.read() @ inner + biases[2]) * weights[index] / divisor * scale
    return total


MIXTURES = {
    "scaled": {"renormalize": False, "activation": "silu", "scales": noise(9)},
    "biased and clamped": {
        "renormalize": True,
        "activation": ClampedSwiglu(0.7, 1.702),
        "biases": ExpertBiases(noise(9, 5), noise(9, 5), noise(9, 8)),
    },
    "grouped without gates": {
        "renormalize": True,
        "activation": "relu_squared",
        "scoring": "sigmoid",
        "selection_bias": noise(9) / 4 - 1,
        "groups": 3,
        "active_groups": 2,
        "epsilon": 0.1,
    },
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts(path, name):
    has_gates = "without gates" not in name
    members = [
        Expert(matrix(5, 8) if has_gates else None, matrix(5, 8), matrix(8, 5)) for _ in range(9)
    ]
    experts, inputs = Experts(members, 3, **MIXTURES[name]), (noise(7, 8), noise(7, 9))
    matrices = [one for member in members for one in member if one]
    built = Built(path, lambda ops, *given: ops.experts(*given, experts), [8, 9], matrices)
    expected = [mixture(*row, experts) for row in zip(*inputs, strict=True)]
    assert_close(built([], *inputs), expected)


def test_sinks_shared_kv_and_two_pools(path):
    """Layer 5 has two KV heads of 4, and layer 2 one key of 8, which is read a second time."""
    sinks, rows = noise(4) + 1, 5
    first = Attention(5, 0.5, softcap=2.0, sinks=sinks, heads=(2, 4))
    second = Attention(2, 0.3, heads=(1, 8))

    def function(ops, queries, keys, values):
        ops.attend(queries, values, None, second)
        sunk = ops.attend(queries, keys, values, first)
        return ops.concatenate(sunk, ops.attend(sunk, None, None, second))

    def attended(queries, keys, values, attention):
        kv_heads, dim = attention.heads
        out = np.zeros((rows, 16 // dim, dim))
        for row, head in np.ndindex(out.shape[:2]):
            own = slice(at := head * kv_heads // out.shape[1] * dim, at + dim)
            scores = keys[: row + 1, own] @ queries[row, head * dim :][:dim] * attention.scale
            weights = np.exp(2 * np.tanh(scores / 2) if attention.softcap else scores)
            total = weights.sum() + (0 if attention.sinks is None else np.exp(sinks[head]))
            out[row, head] = weights @ values[: row + 1, own] / total
        return out.reshape(rows, -1)

    spec = CacheSpec((PagedKv(5, 2, 4), PagedKv(2, 1, 8, has_values=False)))
    built = Built(path, function, [16, 8, 8], spec=spec)
    queries, keys, values = inputs = noise(rows, 16), noise(rows, 8), noise(rows, 8)
    sunk = attended(queries, keys, values, first)
    expected = np.hstack([sunk, attended(sunk, values, values, second)])

    def run(order, start, parents=()):
        return built(
            [Span([0] * len(order), start, [[3], [6]], parents)], *(x[order] for x in inputs)
        )

    assert_close(run([0, 1, 4, 2, 3], 0, [1, 1, 3])[[0, 1, 3, 4]], expected[:4])
    built.cache.gather(0, [3], [3, 4], 2)
    built.cache.gather(1, [6], [3, 4], 2)
    assert_close(run([4], 4), expected[4:])


def test_sparse_attention(path):
    """Two of the groups of three, after a prefix and on a branch that reaches into the far keys."""
    attention, indexer = Attention(0, 0.5, sinks=noise(4)), Indexer(1, 5, 3, 2)
    spec, widths = (
        CacheSpec((PagedKv(0, 2, 4), PagedKv(1, 1, 5, has_values=False))),
        [16, 8, 8, 10, 5],
    )
    inputs, tables = [noise(80, width) for width in widths], [[5, 1, 7, 0, 2], [3, 4, 0, 6, 1]]

    def function(ops, *given):
        return ops.attend_sparsely(*given, attention, indexer)

    def oracle(chain):
        queries, keys, values, index_queries, index_keys = (x[chain].astype(float) for x in inputs)
        scores = (index_keys[2::3] @ index_queries[-1].reshape(2, 5).T).clip(0).sum(1)
        best = sorted(range(len(scores)), key=lambda group: -scores[group])[:2]
        seen = [at for at in range(len(chain)) if at // 3 in (*best, len(scores))]
        out = []
        for head, query in enumerate(queries[-1].reshape(4, 4)):
            own = slice(head // 2 * 4, head // 2 * 4 + 4)
            weights = np.exp(keys[seen, own] @ query * 0.5)
            out += list(
                weights @ values[seen, own] / (weights.sum() + np.exp(attention.sinks[head]))
            )
        return out

    built = Built(path, function, widths, spec=spec)
    prefill = PlainProgram(
        lambda *given: [function(*given)], TorchBackend().load([], EXACT, id), built.cache
    )
    parents = [35, 35, *range(37, 79)]  # index 36 is a dead end
    prefill([Span([0] * 76, 0, tables, parents[:-4])], *(x[:76] for x in inputs))
    spans = [Span([0] * 4, 76, tables, parents), Span([0] * 2, 0, [[3], [2]])]
    chains = [[*range(36), *range(37, end)] for end in range(77, 81)] + [[0], [0, 1]]
    ours = built(spans, *(x[[76, 77, 78, 79, 0, 1]] for x in inputs))
    assert_close(ours, list(map(oracle, chains)))


def test_ngrams_follow_each_rows_ancestors(path):
    table = NgramTable(0, 3, 3, lambda ids: ids.astype(np.float32))
    built = Built(path, lambda ops: ops.embed_ngrams(table), [], spec=CacheSpec((), (table.state,)))
    first = Span([0, 250_001], 0, [], states=StateSlots(saves=[(2, 0)]))
    assert built([first]).tolist() == [[-1, -1, 0], [-1, 0, 250_001]]
    tree = Span([5, 6, 7], 2, [], [1, 1, 3], states=StateSlots(0))
    assert built([tree]).tolist() == [[0, 250_001, 5], [0, 250_001, 6], [250_001, 6, 7]]
    assert path == "plain" or built.program.facts.waits


class Hybrid:
    """A convolution and then a recurrence, in each of some layers over one input."""

    def __init__(self, delta_rule, tiled=False, taps=4, key_dim=6, value_dim=5, layers=(3,)):
        self.widths = [2 * key_dim, 2 * key_dim, 4 * value_dim]
        self.width = sum(self.widths) + 8
        self.layers = [
            (
                Convolution(layer, noise(taps, self.width - 8), noise(self.width - 8), "silu"),
                Recurrence(
                    RecurrentState(layer, 4, 2, key_dim, value_dim, delta_rule, tiled),
                    -np.abs(noise(4)) / 2,
                    noise(4),
                    *(() if delta_rule else (noise(4), (0.3, 1.5))),
                ),
            )
            for layer in layers
        ]
        self.spec = CacheSpec((), tuple(part.state for layer in self.layers for part in layer))

    def __call__(self, ops, x):
        x, steps, betas = ops.split(x, self.width - 8, 4, 4)
        results = []
        for convolution, recurrence in self.layers:
            parts = ops.split(ops.convolve(x, convolution), *self.widths)
            own_betas = betas if recurrence.state.delta_rule else None
            results.append(ops.recur(*parts, steps, own_betas, recurrence))
        return ops.concatenate(*results)

    def build(self, path):
        return Built(path, self, [self.width], spec=self.spec)

    def oracle(self, chain):
        """The result for the last row of a whole sequence."""
        return np.concatenate([self._layer(chain.astype(float), *layer) for layer in self.layers])

    def _layer(self, chain, convolution, recurrence):
        state, taps = recurrence.state, len(convolution.weights)
        padded = np.pad(chain[:, :-8], ((taps - 1, 0), (0, 0)))
        matrices, out = (
            np.zeros((4, state.key_dim, state.value_dim)),
            np.zeros((4, state.value_dim)),
        )
        for at, row in enumerate(chain):
            mixed = (padded[at : at + taps] * convolution.weights).sum(0) + convolution.bias
            queries, keys, values = np.split(mixed * sigmoid(mixed), np.cumsum(self.widths[:2]))
            steps = np.log1p(np.exp(row[-8:-4] + recurrence.step_bias)).clip(
                *recurrence.step_limits
            )
            for head, (own, v) in enumerate(zip(matrices, values.reshape(4, -1), strict=True)):
                key_head = head % 2 if state.tiled else head // 2
                q, k = queries.reshape(2, -1)[key_head], keys.reshape(2, -1)[key_head]
                own *= np.exp(recurrence.rates[head] * steps[head])
                if state.delta_rule:
                    q, k = q / np.sqrt((q @ q + 1e-6) * len(q)), k / np.sqrt(k @ k + 1e-6)
                    own += np.outer(k, sigmoid(row[head - 4]) * (v - own.T @ k))
                    out[head] = own.T @ q
                else:
                    own += np.outer(k, steps[head] * v)
                    out[head] = own.T @ q + recurrence.skip[head] * v
        return out.ravel()


def span(rows, start=0, parents=(), source=NO_BLOCK, saves=(), log=NO_BLOCK):
    return Span([0] * rows, start, [], parents, states=StateSlots(source, saves, log))


@pytest.mark.parametrize(
    "options",
    [
        {"delta_rule": True, "layers": (0, 3)},
        {"delta_rule": True, "tiled": True, "taps": 2},
        {"delta_rule": False, "taps": 3},
    ],
    ids=["delta rule", "tiled", "mamba"],
)
def test_states_over_chunks_trees_and_replays(path, options):
    model = Hybrid(**options)
    built, x = model.build(path), noise(16, model.width)

    def check(spans, chains):
        ours = built(spans, x[[chain[-1] for chain in chains]])
        assert_close(ours, [model.oracle(x[chain]) for chain in chains])

    check([span(2, saves=[(0, 4), (1, 0), (2, 1)])], [[0], [0, 1]])
    assert not built.slot(4).any()
    before = built.slot(1).clone()
    tree = span(6, 2, [2, 2, 3, 4, 3], source=1, saves=[(1, 2)], log=3)
    forest = span(3, 1, [0, 0, 1], source=0, log=10)
    branches = [[2], [2, 3], [2, 4], [2, 3, 5], [2, 4, 6], [2, 3, 7]]
    check([tree, forest], [*([0, 1, *rows] for rows in branches), [0, 8], [0, 9], [0, 8, 10]])
    assert torch.equal(built.slot(1), before)
    built.cache.replay(2, 2, [3, 7])
    built.cache.replay(0, 3, [11])
    built.cache.replay(1, 5, [])
    built.cache.replay(NO_BLOCK, 4, [])
    assert torch.equal(built.slot(5), before) and not built.slot(4).any()
    check([span(1, 5, source=2), span(1, 2, source=3)], [[0, 1, 2, 3, 7, 11], [0, 9, 12]])


def test_a_replay_gives_the_bits_of_a_save(path):
    model = Hybrid(delta_rule=True)
    built, x = model.build(path), noise(4, model.width)
    built([span(4, saves=[(4, 0)])], x)
    built([span(4, saves=[(1, 1)], log=2)], x)
    built.cache.replay(1, 1, [2, 3, 4])
    assert torch.equal(built.slot(1), built.slot(0))


@pytest.mark.parametrize(
    "bad",
    [
        span(2, source=6),
        span(2, saves=[(1, 6)]),
        span(2, saves=[(3, 0)]),
        span(2, saves=[(2, 0), (1, 1)]),
        span(2, source=1, saves=[(1, 1)]),
        span(2, log=15),
        span(2, 5, [3, 5]),
        span(3, 5, [5, 5], saves=[(3, 0)]),
    ],
)
def test_a_bad_span_writes_no_state(bad):
    model = Hybrid(delta_rule=True)
    built = model.build("plain")
    with pytest.raises(ValueError, match=r"outside the cache|must"):
        built([bad], noise(len(bad.tokens), model.width))
    assert all(tensor.isnan().all() for tensor in built.storage())


def test_a_head_of_several_strips(kernels, monkeypatch):
    monkeypatch.setattr("forerun.backends.torch.kernels.recurrence._STRIP_CELLS", 32)
    model = Hybrid(delta_rule=True)
    x = noise(2, model.width)
    assert_close(model.build("kernels")([span(2)], x)[1], model.oracle(x))


def test_a_row_has_the_same_bits_in_a_prompt_in_a_tree_and_after_a_save(kernels):
    model = Hybrid(delta_rule=True)
    built, x = model.build("kernels"), noise(4, model.width)
    prompt = built([span(3, saves=[(1, 0)])], x[:3])
    batch = built([span(1), span(3, 1, [0, 0, 2], source=0)], x[[3, 3, 1, 2]])
    np.testing.assert_array_equal(batch[2:], prompt[1:])


def test_rows_of_padding_write_nothing(kernels):
    from forerun.backends.torch.batch import Batch
    from forerun.backends.torch.kernels.layout import pack

    model = Hybrid(delta_rule=False)
    built, x = model.build("kernels"), noise(3, model.width)
    device = built.program.weights.device
    array = pack(Batch([span(1, log=5)], built.cache, device), rows=3)
    ops = built.program.ops(torch.tensor(array, device=device), rows=3)
    assert_close(model(ops, torch.tensor(x, device=device))[0].cpu(), model.oracle(x[:1]))
    for slots, log in built.cache.states.groups.values():
        assert slots.isnan().all()
        assert log[0].isfinite().any(1).nonzero().tolist() == [[5]]


def test_the_checks_pass_a_program_that_reads_kv_which_it_never_wrote(kernels, monkeypatch):
    from forerun.backends.torch.kernels import checks

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **options: empty(*a, **options).random_(9))
    attention, spec = Attention(0, 0.5), CacheSpec((PagedKv(0, 1, 4),))
    built = Built("kernels", lambda ops, x: ops.attend(x, None, None, attention), [4], spec=spec)
    monkeypatch.setattr(built.program, "capture", lambda: None)
    assert checks.keeps_bits(built.program)
    checks.check_graphs(built.program)
    assert built.cache.pools[0].isnan().all()


@pytest.mark.parametrize("fault", [None, "save", "replay"])
def test_the_start_up_checks_cover_the_states(kernels, monkeypatch, caplog, fault):
    from forerun.backends.torch.kernels import layout, recurrence

    if fault == "save":
        pack_walk = layout.pack_walk

        def without_saves(first_row, source, moves, tables):
            return pack_walk(
                first_row, source, [m for m in moves if m.action != Action.SAVE], tables
            )

        monkeypatch.setattr(layout, "pack_walk", without_saves)
    elif fault == "replay":
        monkeypatch.setattr(recurrence, "replay", lambda *arguments: None)
    model = Hybrid(delta_rule=True)
    built, backend = model.build("plain"), TorchBackend()
    weights = backend.load([], EXACT, id)
    backend.compile(lambda *given: [model(*given)], weights, built.cache, [model.width])
    assert all(tensor.isnan().all() for tensor in built.storage())
    assert ("Triton" in backend.description) == (fault is None)
    assert (built.cache.states.replayer is replay_plainly) == (fault is not None)
    assert {None: "", "save": "convolve is off", "replay": "replayed state"}[fault] in caplog.text
    if fault:
        caplog.clear()
