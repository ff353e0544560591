"""Every quantized format on the torch backend, against the gguf package and numpy."""

import dataclasses

import numpy as np
import pytest
import torch

from forerun.backends import ggml_blocks
from forerun.backends.backend import Precision, Span
from forerun.backends.ops import Expert, Experts, Linear, Matrix
from forerun.backends.quantized_weight import BlockSpec, BlockWeight, CodeSpec, QuantizedWeight
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.program import PlainProgram
from support.backends import HAS_GPU

pytestmark = pytest.mark.gpu


def blocks_of(block_type, outputs, inputs, seed=0, has_factors=False):
    """Random bytes, so that every bit counts, but only blocks whose weights are of a usual size."""
    random, (size, block_bytes) = np.random.default_rng(seed), ggml_blocks.sizes_of(block_type)
    pool = random.integers(0, 256, (4000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(ggml_blocks.dequantize(pool, block_type)).max(1)
    pool = pool[(peaks > 0.02) & (peaks < 200)]
    blocks = random.choice(pool, (outputs, -(-inputs // size))).reshape(outputs, -1)
    factors = 2.0 ** random.integers(-3, 3, outputs, np.int8).astype(np.float32)
    stored = BlockWeight(blocks, factors if has_factors else None)
    return BlockSpec(block_type, inputs, lambda: stored, has_factors)


def codes_of(bits, group, outputs, inputs, **options):
    random, shape = np.random.default_rng(0), (outputs, -(-inputs // group))
    codes = random.integers(0, 2**bits, (outputs, inputs), np.uint8)
    scales = random.uniform(-1, 1, shape).astype(np.float32)
    if options.get("is_fp8"):
        codes[codes & 127 == 127] = 0
    if group >= inputs:  # so that it makes no difference that the sum is scaled, not the weight
        scales = 2 ** (8 * scales).round()
    elif not options.get("wide_scales"):
        scales = scales.astype(np.float16).astype(np.float32)
    offsets = scales * random.integers(-8, 8, shape, np.int8) if "has_offsets" in options else None
    return CodeSpec(bits, group, lambda: QuantizedWeight(codes, scales, offsets), **options)


FP8 = {"is_fp8": True, "wide_scales": True}
FORMATS = {name: lambda *shape, name=name: blocks_of(name, *shape) for name in ggml_blocks.TYPES}
FORMATS |= {
    "NVFP4 with factors": lambda *shape: blocks_of("NVFP4", *shape, has_factors=True),
    "GPTQ": lambda *shape: codes_of(4, 128, *shape),
    "AWQ": lambda *shape: codes_of(4, 96, *shape, has_offsets=True),
    "W8A16": lambda *shape: codes_of(8, 16, *shape, wide_scales=True),
    "W8A8": lambda *shape: codes_of(8, 8192, *shape, wide_scales=True),
    "FP8 by channel": lambda *shape: codes_of(8, 8192, *shape, **FP8),
    "FP8 by block": lambda *shape: codes_of(8, 128, *shape, **FP8),
}
each_format = pytest.mark.parametrize("name", FORMATS)


def matrix_of(name, outputs, inputs):
    spec = FORMATS[name](outputs, inputs)
    return Matrix(name, outputs, inputs, "float32", spec.read_floats, quant_spec=spec)


def loaded(matrices, device="auto", exact=False):
    return TorchBackend(device).load(matrices, Precision(exact=exact), id)


@each_format
@pytest.mark.parametrize("inputs", [768, 80])
def test_plain_pytorch_has_the_files_values(name, inputs):
    matrix = matrix_of(name, 9, inputs)
    weight, expected = loaded([matrix], "cpu").matrices[matrix], torch.tensor(matrix.read())
    assert torch.equal(weight.look_up(torch.tensor([8, 0, 3])), expected[[8, 0, 3]])
    assert torch.equal(weight.multiply(torch.eye(inputs)), expected.T)


@each_format
def test_a_format_keeps_its_width(name):
    matrix = matrix_of(name, 2, 4096)
    spec, backend = matrix.quant_spec, TorchBackend("cpu")
    held = backend.load([matrix], Precision(), id).matrices[matrix].values.nbytes
    assert held == backend.weight_bytes([matrix], Precision())
    if isinstance(spec, BlockSpec):
        assert held <= 1.08 * 2 * spec.row_bytes
    elif name.startswith(("FP8", "W8A8")):
        assert held <= 1.04 * 2 * 4096


@each_format
def test_the_kernels_have_the_files_values(kernels, name):
    """A look-up gives them exactly, and a product rounds each to its 16-bit type."""
    from forerun.backends.torch.kernels import matmul, unpacking

    matrix = matrix_of(name, 3, 400)
    weight, expected = loaded([matrix]).matrices[matrix], torch.tensor(matrix.read())
    device = weight.values.device
    assert torch.equal(unpacking.look_up(weight, torch.arange(3, device=device)).cpu(), expected)
    for dtype, rows in [(torch.float16, 16), (torch.bfloat16, 400 if HAS_GPU else 32)]:
        columns = torch.randperm(400, generator=torch.Generator().manual_seed(0))[:rows]
        result = matmul.multiply(torch.eye(400)[columns].to(device, dtype), weight, None).T.cpu()
        exact = expected[:, columns]
        if dtype == torch.bfloat16 and name == "Q8_0":  # it can round a near tie the other way
            assert ((result - exact).abs() <= 1.02 * 2**-8 * exact.abs()).all()
        else:
            assert torch.equal(result, exact.to(dtype).float())


@pytest.mark.parametrize("name", FORMATS if HAS_GPU else ["Q4_K", "W8A8"])
def test_segments_sum_alike_together_and_apart(kernels, monkeypatch, name):
    from forerun.backends.torch.kernels import matmul

    matrix = matrix_of(name, 70 if HAS_GPU else 3, 2304)
    weight = loaded([matrix]).matrices[matrix]
    x = torch.randn(300 if HAS_GPU else 2, 2304).to(weight.values.device, torch.bfloat16)
    bias = torch.randn(matrix.outputs, device=x.device)
    whole = matmul.multiply(x, weight, bias)
    expected = x.cpu().float() @ torch.tensor(matrix.read()).T + bias.cpu()
    assert (whole.cpu() - expected).norm() < 5e-3 * expected.norm()
    for rows in (1, 16, 17, 100) if HAS_GPU else ():
        assert torch.equal(matmul.multiply(x[:rows], weight, bias), whole[:rows])
    monkeypatch.setattr(matmul, "_MOST_SPLIT_OUTPUTS", 0)
    assert torch.equal(matmul.multiply(x[:2], weight, bias), whole[:2])


def test_a_program_with_a_table_experts_and_layers_of_mixed_formats(kernels):
    def member(block_type, seed, outputs=16, inputs=256):
        spec = blocks_of(block_type, outputs, inputs, seed, has_factors=True)
        return Matrix("", outputs, inputs, "float32", spec.read_floats, quant_spec=spec)

    table, router, other = member("Q6_K", 0, 64), member("IQ2_XS", 1, 2), member("Q3_K", 2)
    members = [Expert(None, member("MXFP4", 3 + n, 32), member("IQ4_NL", n, 4, 32)) for n in (0, 1)]
    matrices = [table, router, other, *(matrix for each in members for matrix in each[1:])]
    experts, layers = Experts(members, 2, True, "identity"), [Linear(router), Linear(other)]

    def function(ops):
        x = ops.embed(table)
        scores, more = ops.linears(x, *layers)
        return [more, ops.experts(x, ops.scale(scores, 1e-5), experts)]

    # The oracle has the same matrices as floats.
    weights, floats = loaded(matrices, exact=True), loaded([], exact=True)
    for matrix in matrices:
        floats.add(plain := dataclasses.replace(matrix, quant_spec=None))
        floats.matrices[matrix] = floats.matrices[plain]
    spans = [Span([5, 0, 63], 0, [])]
    results = TorchBackend().compile(function, weights)(spans)
    for result, expected in zip(results, PlainProgram(function, floats, None)(spans), strict=True):
        assert (result - expected).norm() < 1e-5 * expected.norm()
