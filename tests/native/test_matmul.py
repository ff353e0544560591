"""The matrix kernels of every instruction set that runs here, against numpy in float64."""

import ml_dtypes
import numpy as np
import pytest

from forerun import _native
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Linear, Matrix

OUTPUTS, INPUTS, ROWS = 75, 200, 27
FORMATS = ["float32", "float16", "bfloat16", "int8", "int4"]
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(OUTPUTS, INPUTS)).astype(np.float32)
X = RANDOM.normal(size=(ROWS, INPUTS)).astype(np.float32)


def empty_matrix(name, shape=WEIGHTS.shape, permutation=None, **options):
    layout = _native.Layout(_native.Format[name], *shape, **options)
    return _native.Matrix(layout, np.zeros(layout.bytes, np.uint8), permutation)


def packed(device, name, weights=WEIGHTS, **options):
    matrix = empty_matrix(name, weights.shape, **options)
    matrix.pack_floats(device, weights.view(np.uint8), _native.Format.float32)
    return matrix


def multiply(device, matrix, x, exact, bias=None):
    key = Matrix("w", OUTPUTS, INPUTS, "float32", read=None)
    weights = PackedWeights({key: matrix}, exact)

    def function(ops, rows):
        return [ops.linear(rows, Linear(key, bias))]

    return NativeProgram(device, function, weights, None, [x.shape[1]])((), x)[0]


def held_weights(device, matrix, inputs=INPUTS):
    return multiply(device, matrix, np.eye(inputs, dtype=np.float32), exact=True).T


def rounding_bound(name, x, weights):
    """Activations keep 8 bits in bf16. As integers, a step is at most 2/127 of a row's largest."""
    if name.startswith("int"):
        return np.abs(x).max(1, keepdims=True) / 127 * np.linalg.norm(weights, axis=1) * 3
    return 2**-8 * np.abs(x) @ np.abs(weights).T if name == "bfloat16" else 1e-4


@pytest.fixture
def device(isa):
    return _native.Device(isa, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("inputs", [INPUTS, 64])
def test_float_weights_are_held_as_numpy_rounds_them(device, dtype, inputs):
    name, weights = np.dtype(dtype).name, WEIGHTS[:, :inputs].copy()
    rounded = weights.astype(dtype)
    as_stored = empty_matrix(name, weights.shape)
    as_stored.pack_floats(device, rounded.view(np.uint8), _native.Format[name])
    for matrix in (packed(device, name, weights), as_stored):
        assert np.array_equal(held_weights(device, matrix, inputs), rounded.astype(np.float32))


@pytest.mark.parametrize(("name", "levels"), [("int8", 128), ("int4", 8)])
def test_quantizing_is_at_least_as_good_as_plain_rounding(device, name, levels):
    groups = WEIGHTS[:, :192].reshape(-1, 32)
    scales = np.abs(groups).max(1, keepdims=True) / (levels - 1)
    plain_error = np.linalg.norm(np.round(groups / scales) * scales - groups)
    error = np.linalg.norm((held_weights(device, packed(device, name)) - WEIGHTS)[:, :192])
    assert 0.8 * plain_error < error <= 1.01 * plain_error


def test_balancing_saves_the_small_weights_of_large_activations(device):
    sizes = np.where(np.arange(INPUTS) % 16 == 0, 0.1, 1).astype(np.float32)
    weights, x = WEIGHTS * sizes, X / sizes

    def error(balanced):
        matrix = packed(device, "int4", weights, balanced=balanced)
        return np.linalg.norm(multiply(device, matrix, x, exact=False) - x @ weights.T)

    assert error(balanced=True) < 0.5 * error(balanced=False)


def test_a_guide_says_which_inputs_get_finer_weights(device):
    marked = np.arange(INPUTS) % 32 == 0
    sizes = np.where(marked, 0.4, 1).astype(np.float32)

    def error_beside_the_others(guide):
        matrix = empty_matrix("int4", balanced=True)
        matrix.pack_floats(device, WEIGHTS.view(np.uint8), _native.Format.float32, guide)
        errors = held_weights(device, matrix) - WEIGHTS
        return errors[:, marked].std() / errors[:, ~marked].std()

    assert error_beside_the_others(packed(device, "int4", WEIGHTS * sizes, balanced=True)) < 0.6
    assert error_beside_the_others(None) > 0.9


@pytest.mark.parametrize("name", FORMATS)
def test_products_match_numpy(device, name):
    matrix, bias = packed(device, name), RANDOM.normal(size=OUTPUTS).astype(np.float32)
    weights = held_weights(device, matrix).astype(np.float64)
    expected = X @ weights.T + bias
    np.testing.assert_allclose(multiply(device, matrix, X, True, bias), expected, atol=1e-4)
    error = np.abs(multiply(device, matrix, X, False, bias) - expected)
    assert np.all(error <= rounding_bound(name, X, weights))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(isa, device, name, exact):
    matrix = packed(device, name)
    whole = multiply(device, matrix, X, exact)
    for count in range(1, 15):
        other = _native.Device(isa, 1 + count % 3)
        assert np.array_equal(multiply(other, matrix, X[-count:], exact), whole[-count:])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("name", "top"), [("int8", 255), ("int4", 15)])
def test_the_largest_codes_and_activations_do_not_saturate(device, name, top, sign):
    matrix = empty_matrix(name)
    scales = np.ones((OUTPUTS, 7), np.float32)
    matrix.pack_codes(device, np.full(WEIGHTS.shape, top, np.uint8), scales)
    result = multiply(device, matrix, np.full((3, INPUTS), sign, np.float32), exact=False)
    np.testing.assert_allclose(result, sign * INPUTS * (top // 2), rtol=0.01)


@pytest.mark.parametrize("group", [16, 32, 128])
@pytest.mark.parametrize(("name", "centre"), [("int8", 128), ("int4", 8)])
def test_codes_keep_their_own_scales_offsets_and_order(device, name, centre, group):
    codes = RANDOM.integers(2 * centre, size=WEIGHTS.shape, dtype=np.uint8)
    scales, offsets = RANDOM.normal(size=(2, OUTPUTS, -(-INPUTS // group))).astype(np.float32)
    scales /= centre
    order = RANDOM.permutation(INPUTS).astype(np.int32)
    matrix = empty_matrix(name, permutation=order, group=group, wide_scales=True, has_offsets=True)
    matrix.pack_codes(device, codes, scales, offsets)

    groups = np.arange(INPUTS) // group
    weights = scales[:, groups] * (codes.astype(np.float64) - centre) + offsets[:, groups]
    expected = X[:, order] @ weights.T
    np.testing.assert_allclose(multiply(device, matrix, X, exact=True), expected, atol=1e-4)
    error = np.abs(multiply(device, matrix, X, exact=False) - expected)
    assert np.all(error <= rounding_bound(name, X, weights))


def six_bit_matrix(scales, codes):
    matrix = empty_matrix("int6", codes.shape, group=256, wide_scales=True)
    matrix.pack_codes(_native.Device("portable", 1), codes, scales.astype(np.float32))
    return matrix


@pytest.mark.parametrize("inputs", [200, 512, 530])
def test_six_bit_codes_are_held_exactly(isa, device, inputs):
    runs = -(-inputs // 16)
    codes = RANDOM.integers(64, size=(OUTPUTS, inputs), dtype=np.uint8)
    multipliers = RANDOM.integers(-128, 128, size=(OUTPUTS, runs))
    multipliers[:4] = [[0], [-128], [127], [126]]
    multipliers[4:12, :2] = -128, 127
    halves = RANDOM.normal(scale=3e-4, size=(OUTPUTS, 3)).astype(np.float16)  # some are denormal
    scales = halves.astype(np.float64).repeat(16, axis=1)[:, :runs] * multipliers
    weights = scales.repeat(16, axis=1)[:, :inputs] * (codes - 32.0)
    matrix = six_bit_matrix(scales, codes)
    assert np.array_equal(held_weights(device, matrix, inputs), weights.astype(np.float32))

    x = RANDOM.normal(size=(ROWS, inputs)).astype(np.float32)
    whole = multiply(device, matrix, x, exact=False)
    assert np.all(np.abs(whole - x @ weights.T) <= rounding_bound("int6", x, weights))
    for count in range(1, 8):
        alone = multiply(_native.Device(isa, 1), matrix, x[-count:], exact=False)
        assert np.array_equal(alone, whole[-count:])


@pytest.mark.parametrize("pair", [(1, 129), (1, np.pi), (128, -128), (1, np.nan), (1e-9, 0)])
def test_scales_that_six_bits_cannot_hold_are_refused(pair):
    with pytest.raises(ValueError, match="int8 multiples"):
        six_bit_matrix(np.array([[*pair, 1]]), np.zeros((1, 48), np.uint8))
