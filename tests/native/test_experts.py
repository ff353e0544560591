"""Mixtures of experts, and layers over parts of a row, against numpy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from forerun.backends.backend import Precision
from forerun.backends.native.backend import NativeBackend
from forerun.backends.ops import ClampedSwiglu, Expert, ExpertBiases, Experts, Linear, Matrix
from forerun.backends.pass_counts import last_pass_of

WIDTH, INNER, COUNT, ROWS = 270, 37, 12, 14
RANDOM = np.random.default_rng(0)
EXACT = Precision(exact=True)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def matrix(outputs, inputs):
    weights = floats(outputs, inputs) / np.float32(inputs**0.5)
    return Matrix("matrix", outputs, inputs, "float32", lambda: weights)


MEMBERS = [
    Expert(matrix(INNER, WIDTH), matrix(INNER, WIDTH), matrix(WIDTH, INNER)) for _ in range(COUNT)
]
BIASES = ExpertBiases(floats(COUNT, INNER), floats(COUNT, INNER), floats(COUNT, WIDTH))
PLAIN = Experts(MEMBERS, 3, False, "silu")
KINDS = {
    "plain": PLAIN,
    "scaled": replace(PLAIN, renormalize=True, scales=floats(COUNT)),
    "clamped": Experts(MEMBERS, 2, True, ClampedSwiglu(1.0, 1.702), BIASES),
    "ungated": Experts([own._replace(gate=None) for own in MEMBERS], 2, True, "relu_squared"),
    "biased": replace(
        PLAIN, scoring="sigmoid", selection_bias=floats(COUNT), renormalize=True, epsilon=0.1
    ),
    "grouped": replace(
        PLAIN, scoring="sigmoid", selection_bias=floats(COUNT) - 2, groups=4, active_groups=2
    ),
    "grouped softmax": replace(PLAIN, groups=3, active_groups=1),
}
X, SCORES = floats(ROWS, WIDTH), floats(ROWS, COUNT)


def compiled(function, matrices, widths, precision=EXACT, threads=2):
    backend = NativeBackend(threads)
    weights = backend.load(matrices, precision, lambda _: None)
    program = backend.compile(lambda *given: [function(*given)], weights, None, widths)
    return lambda *inputs: program([], *inputs)[0]


def mixture(experts, **options):
    matrices = [own for member in experts.members for own in member if own]
    return compiled(lambda ops, *x: ops.experts(*x, experts), matrices, [WIDTH, COUNT], **options)


def answer(experts, at, x):
    def product(part, x):
        return experts.members[at][part].read() @ x + (
            experts.biases[part][at] if experts.biases else 0
        )

    up = product(1, x)
    if experts.activation == "relu_squared":
        return product(2, up.clip(0) ** 2)
    gate = product(0, x)
    if experts.activation == "silu":
        return product(2, gate * expit(gate) * up)
    limit, slope = experts.activation
    gate = np.minimum(gate, limit)
    return product(2, gate * expit(slope * gate) * (up.clip(-limit, limit) + 1))


def mixed(experts, x, scores):
    weights = expit(scores) if experts.scoring == "sigmoid" else softmax(scores)
    merits = weights + (0 if experts.selection_bias is None else experts.selection_bias)
    groups = merits.reshape(experts.groups, -1)
    groups[np.argsort(-np.sort(groups)[:, -2:].sum(1))[experts.active_groups :]] = -np.inf
    chosen = np.argsort(-groups.ravel())[: experts.active]
    if experts.renormalize:
        weights /= weights[chosen].sum() + experts.epsilon
    weights *= 1 if experts.scales is None else experts.scales
    return sum(weights[at] * answer(experts, at, x) for at in chosen)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_match_numpy(isa, kind):
    rows = zip(X.astype(np.float64), SCORES.astype(np.float64), strict=True)
    expected = [mixed(KINDS[kind], *row) for row in rows]
    np.testing.assert_allclose(mixture(KINDS[kind])(X, SCORES), expected, atol=2e-5)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_rows_experts_give_the_same_bits_in_any_batch(isa, quantization):
    """Twenty copies of the rows need several waves. In int4 each matrix has its own balance."""
    precision = Precision(quantization=quantization)
    alone, together = (mixture(KINDS["clamped"], precision=precision, threads=n) for n in (3, 1))
    singly = np.vstack([alone(X[[row]], SCORES[[row]]) for row in range(ROWS)])
    copies = together(np.tile(X, (20, 1)), np.tile(SCORES, (20, 1)))
    assert np.array_equal(copies, np.tile(singly, (20, 1)))
    exact = mixture(KINDS["clamped"])(X, SCORES)
    assert np.linalg.norm(singly - exact) < 0.15 * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", ["plain", "grouped"])
def test_a_broken_rows_scores_spoil_no_other_row(kind):
    run, scores = mixture(KINDS[kind]), SCORES.copy()
    scores[:3] = [[np.nan], [-np.inf], [np.inf]]
    assert np.array_equal(run(X, scores)[3:], run(X, SCORES)[3:])


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        (replace(PLAIN, groups=5), "must divide"),
        (replace(PLAIN, groups=6), "too many experts"),
        (replace(PLAIN, scales=floats(3)), "one scale"),
        (replace(KINDS["ungated"], activation=ClampedSwiglu(1, 1)), "needs a gate"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(experts, message):
    with pytest.raises(ValueError, match=message):
        mixture(experts)


@pytest.mark.parametrize("outputs", [[32] * 6, [5, 64, 33, 1, 70, 9]])
def test_each_part_of_a_row_meets_its_own_layer(isa, outputs):
    layers = [Linear(matrix(size, 45), floats(size) if size > 9 else None) for size in outputs]
    matrices = [layer.matrix for layer in layers]
    run = compiled(lambda ops, x: ops.head_linears(x, layers), matrices, [WIDTH])
    expected = [
        part @ layer.matrix.read().T + (0 if layer.bias is None else layer.bias)
        for part, layer in zip(np.hsplit(X.astype(np.float64), 6), layers, strict=True)
    ]
    result = run(X)
    np.testing.assert_allclose(result, np.hstack(expected), atol=1e-5)
    assert np.array_equal(run(X[3:4]), result[3:4])


@pytest.mark.parametrize("rows", [1, 3, ROWS])
def test_a_pass_counts_the_experts_that_it_reads(rows):
    backend, matrices = NativeBackend(2), [own for member in MEMBERS for own in member]
    weights = backend.load(matrices, EXACT, lambda _: None)
    program = backend.compile(
        lambda ops, *x: [ops.experts(*x, PLAIN), ops.experts(*x, PLAIN)],
        weights,
        None,
        [WIDTH, COUNT],
    )
    program([], X[:rows], SCORES[:rows])
    chosen = len(np.unique(np.argsort(-SCORES[:rows])[:, : PLAIN.active]))
    counts = last_pass_of(program)
    assert counts.experts == 2 * chosen
    assert counts.weight_bytes == 2 * chosen * backend.weight_bytes(MEMBERS[0], EXACT)
