"""The matrix kernels of every instruction set that runs here, against numpy in float64."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from forerun import _native
from forerun.backends import ggml_blocks
from forerun.backends.backend import Span
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.weights import PackedWeights
from forerun.backends.ops import Linear, Matrix
from support.backends import ISAS

OUTPUTS, INPUTS, ROWS = 75, 200, 27
FORMATS = ["float32", "float16", "bfloat16", "int8", "int4", "int4_k"]
SOME_ROWS = [0, 1, 7, 8, 15, 16, 31, 50, 74]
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


def embedded(device, matrix, inputs, rows=range(OUTPUTS)):
    key = Matrix("w", OUTPUTS, inputs, "float32", read=None)
    weights = PackedWeights({key: matrix}, False)
    program = NativeProgram(device, lambda ops: [ops.embed(key)], weights, None, [])
    return program([Span(list(rows), 0, [])])[0]


def rounding_bound(name, x, weights):
    """Activations keep 8 bits in bf16. As integers, a step is at most 2/127 of a row's largest."""
    if name.startswith("int"):
        return np.abs(x).max(1, keepdims=True) / 127 * np.linalg.norm(weights, axis=1) * 3
    return 2**-8 * np.abs(x) @ np.abs(weights).T if name == "bfloat16" else 1e-4


@pytest.fixture(params=ISAS)
def isa(request):
    return request.param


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
    for count in (*range(1, 14), 16, 17):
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


@pytest.mark.parametrize("group", [32, 128, 224])
def test_fp8_keeps_every_value(device, group):
    codes = RANDOM.choice(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), WEIGHTS.shape).astype(
        np.uint8
    )
    scales = RANDOM.uniform(1e-3, 1e-2, (OUTPUTS, -(-INPUTS // group))).astype(np.float32)
    matrix = empty_matrix("fp8", group=group, wide_scales=True)
    matrix.pack_codes(device, codes, scales)
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    weights = values * scales[:, np.arange(INPUTS) // group]
    identity = np.eye(INPUTS, dtype=np.float32)
    for exact in (True, False):
        assert np.array_equal(multiply(device, matrix, identity, exact).T, weights)
    assert np.array_equal(embedded(device, matrix, INPUTS), weights)
    whole = multiply(device, matrix, X, exact=False)
    assert np.all(np.abs(whole - X @ weights.T) <= rounding_bound("bfloat16", X, weights))
    for count in range(1, 8):
        assert np.array_equal(multiply(device, matrix, X[-count:], False), whole[-count:])


def test_integer_multipliers_lose_next_to_nothing(device):
    weights = WEIGHTS * RANDOM.uniform(0.2, 1, 7).astype(np.float32).repeat(32)[:INPUTS]
    errors = [
        np.linalg.norm(held_weights(device, packed(device, name, weights)) - weights)
        for name in ("int4", "int4_k")
    ]
    assert errors[1] < 1.01 * errors[0]


@cache
def random_blocks(block_type, inputs, least=1e-2, most=1e2):
    """Random bytes, of which those blocks are kept whose largest value lies within bounds."""
    size, block_bytes = ggml_blocks.sizes_of(block_type)
    count = OUTPUTS * -(-inputs // size)
    blocks = RANDOM.integers(256, size=(40 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(ggml_blocks.dequantize(blocks, block_type)).max(1)
    kept = blocks[(largest >= least) & (largest <= most)]
    return np.resize(kept, (OUTPUTS, count // OUTPUTS * block_bytes))


def block_matrix(device, block_type, blocks, inputs, factors=None):
    matrix = empty_matrix(block_type.lower(), (OUTPUTS, inputs), factors=factors is not None)
    matrix.pack_blocks(device, blocks, factors, ggml_blocks.grid_of(block_type))
    return matrix


# Two chunks, and a last block and a last step that are short.
BLOCK_INPUTS = 512 + 256 + 48


@pytest.mark.parametrize("block_type", ggml_blocks.TYPES)
def test_blocks_keep_the_values_of_the_gguf_package(device, block_type):
    blocks = random_blocks(block_type, BLOCK_INPUTS, least=0, most=1e30)
    weights = ggml_blocks.dequantize(blocks, block_type)[:, :BLOCK_INPUTS]
    matrix = block_matrix(device, block_type, blocks, BLOCK_INPUTS)
    assert np.array_equal(
        embedded(device, matrix, BLOCK_INPUTS, rows=SOME_ROWS), weights[SOME_ROWS]
    )
    columns = [0, 255, 256, 600, BLOCK_INPUTS - 1]
    picks = np.eye(BLOCK_INPUTS, dtype=np.float32)[columns]
    assert np.array_equal(multiply(device, matrix, picks, exact=True).T, weights[:, columns])


@pytest.mark.parametrize("block_type", ggml_blocks.TYPES)
def test_blocks_multiply_whole_numbers_without_rounding_them(isa, device, block_type):
    """Every run has a 127 beside a 0, and no pair adds up to more, so no activation is rounded."""
    blocks = random_blocks(block_type, BLOCK_INPUTS)
    factors, bias = RANDOM.normal(size=(2, OUTPUTS)).astype(np.float32)
    weights = ggml_blocks.dequantize(blocks, block_type)[:, :BLOCK_INPUTS] * factors[:, None]
    x = RANDOM.integers(-63, 64, (8, BLOCK_INPUTS)).astype(np.float32)
    x[:, ::16], x[:, 1::16] = 127, 0
    x *= 2.0 ** np.arange(8, dtype=np.float32)[:, None]
    matrix = block_matrix(device, block_type, blocks, BLOCK_INPUTS, factors)
    whole = multiply(device, matrix, x, False, bias)
    error = np.abs(whole - (x.astype(np.float64) @ weights.T + bias))
    assert np.all(error <= 1e-5 * np.abs(x) @ np.abs(weights).T)
    for count in (1, 2, 3, 5, 6):
        alone = multiply(_native.Device(isa, 1), matrix, x[-count:], False, bias)
        assert np.array_equal(alone, whole[-count:])


@pytest.mark.parametrize("block_type", ggml_blocks.TYPES)
def test_extreme_blocks_and_activations_do_not_overflow(device, block_type):
    """Each output's bytes are all alike, which gives the largest and the smallest codes."""
    size, block_bytes = ggml_blocks.sizes_of(block_type)
    fills = np.resize(np.array([0x00, 0xFF, 0x77, 0x80, 0x7F], np.uint8), OUTPUTS)
    blocks = np.tile(fills[:, None, None], (1, 256 // size, block_bytes))
    scales_at = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64, "IQ1_M": 54}
    start = scales_at.get(block_type, 0)
    has_offset = block_type in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
    blocks[:, :, start : start + (4 if has_offset else 2)] = 0x70 if block_type == "MXFP4" else 0x2C
    blocks = blocks.reshape(OUTPUTS, -1)
    weights = ggml_blocks.dequantize(blocks, block_type).astype(np.float64)
    x = np.array([[1], [-1]], np.float32).repeat(256, axis=1)
    result = multiply(device, block_matrix(device, block_type, blocks, 256), x, exact=False)
    assert np.all(np.abs(result - x @ weights.T) <= 0.01 * np.abs(weights).sum(1) + 1e-2)


@pytest.mark.parametrize("name", [*FORMATS, "Q3_K", "Q5_0", "Q6_K", "IQ3_S"])
def test_one_stream_and_several_give_the_same_bits(device, name):
    blocks = random_blocks(name, INPUTS) if name.isupper() else None
    results = []
    for one_stream in (False, True):
        if blocks is None:
            matrix = packed(device, name, one_stream=one_stream)
        else:
            matrix = empty_matrix(name.lower(), one_stream=one_stream)
            matrix.pack_blocks(device, blocks, grid=ggml_blocks.grid_of(name))
        results.append(multiply(device, matrix, X, exact=False))
    assert np.array_equal(*results)


def test_read_only_memory_is_not_packed():
    layout = _native.Layout(_native.Format.int8, *WEIGHTS.shape)
    matrix = _native.Matrix(layout, np.frombuffer(bytes(layout.bytes), np.uint8))
    with pytest.raises(ValueError, match="read-only"):
        matrix.pack_floats(
            _native.Device("portable", 1), WEIGHTS.view(np.uint8), _native.Format.float32
        )


@pytest.mark.parametrize("block_type", ggml_blocks.TYPES)
def test_blocks_take_little_more_memory_than_in_their_file(block_type):
    size, block_bytes = ggml_blocks.sizes_of(block_type)
    layout = _native.Layout(_native.Format[block_type.lower()], 2048, 2048)
    assert layout.bytes <= 1.065 * 2048 * 2048 / size * block_bytes


@pytest.mark.parametrize("block_type", ["Q4_0", "Q4_K", "IQ1_M", "MXFP4"])
def test_scales_that_are_not_finite_are_refused(block_type):
    blocks = random_blocks(block_type, 256).copy()
    blocks[-1] = 0xFF
    with pytest.raises(ValueError, match="not finite"):
        block_matrix(_native.Device("portable", 2), block_type, blocks, 256)
