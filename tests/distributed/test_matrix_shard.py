"""Cuts of matrices in GGML's blocks and in FP8."""

import gguf
import numpy as np
import pytest

from forerun.backends.ops import Matrix
from forerun.backends.quantized_weight import BlockSpec, BlockWeight, CodeSpec, QuantizedWeight
from forerun.distributed.matrix_shard import by_inputs, by_outputs, group_from

RANDOM = np.random.default_rng(0)


def matrix_of(spec, inputs):
    return Matrix("a", 10, inputs, "float32", spec.read_floats, quant_spec=spec)


def blocks(name, inputs):
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    data = RANDOM.integers(0, 64, (10, -(-inputs // size) * block_bytes), np.uint8)
    weight = BlockWeight(data, RANDOM.random(10, np.float32))
    return matrix_of(BlockSpec(name, inputs, lambda: weight, has_factors=True), inputs)


def fp8(inputs):
    codes = RANDOM.integers(0, 127, (10, inputs), np.uint8)
    weight = QuantizedWeight(codes, RANDOM.random((10, inputs // 128), np.float32))
    return matrix_of(CodeSpec(8, 128, lambda: weight, True, is_fp8=True), inputs)


@pytest.mark.parametrize(
    ("matrix", "border", "no_border"),
    [(blocks("Q3_K", 768), 256, 128), (blocks("NVFP4", 208), 128, 32), (fp8(256), 96, 16)],
    ids=["Q3_K", "NVFP4 with a short last block", "FP8"],
)
def test_a_shard_keeps_the_format_and_the_values(matrix, border, no_border):
    whole = matrix.read()
    assert group_from(matrix, no_border) is None
    shards = [by_inputs(matrix, range(*ends)) for ends in [(0, border), (border, matrix.inputs)]]
    np.testing.assert_array_equal(np.hstack([shard.read() for shard in shards]), whole)
    shards.append(by_outputs(matrix, lambda: np.array([7, 2]), 3))
    np.testing.assert_array_equal(shards[-1].read(), [whole[7], whole[2], 0 * whole[0]])
    assert {shard.quant_spec.format for shard in shards} == {matrix.quant_spec.format}
