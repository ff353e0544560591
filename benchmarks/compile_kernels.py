"""Compiles the Triton kernels for a GPU that need not be there, in the sizes of real models.

Nothing runs. It prints what each kernel asks of the GPU, and fails if one does not fit. With
--formats it reads the matrix product's compiled code instead, for each tile. That fails if a
format's tiles group their inputs in different ways, or if int4 or int8 is expanded too slowly.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.backends import ggml_blocks
from forerun.backends.backend import Precision, Span
from forerun.backends.cache_spec import CacheSize, CacheSpec, PagedKv, RecurrentState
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
    Norm,
    Recurrence,
    Rotary,
)
from forerun.backends.quantized_weight import BlockSpec, CodeSpec
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.kernels import gumbel_max, launch, matmul
from forerun.backends.torch.kernels.program import KernelProgram
from forerun.backends.torch.weights import Weight, format_of

# By compute capability, the most that one block may have.
SHARED_BYTES = {
    80: 163 << 10,
    86: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    120: 99 << 10,
}
FORMATS = ("float", "int4", "int8", "fp8", *(name.lower() for name in ggml_blocks.TYPES))
# An H100 has time for about so many instructions for each int4 weight that it can read.
MOST_INSTRUCTIONS = 6
INPUTS = 4096
PRODUCTS = ((1, 4096), (64, 16384), (256, 4096))  # rows and outputs, for each tile
HEADS = [(64, 8, 64), (24, 4, 256), (8, 1, 512), (20, 1, 576)]  # queries, KV, and their size
RECURRENT = [RecurrentState(0, 48, 16, 128, 128, True), RecurrentState(1, 64, 8, 128, 64, False)]


def ones(*shape):
    return np.ones(shape, np.float32)


def one_block():
    return np.zeros((1, 210), np.uint8), None, None


def build(precision):
    """A program with every operation, and its cache."""
    matrices = [Matrix("", 256, 256, "bfloat16", lambda: ones(256, 256)) for _ in range(64)]
    table = Matrix("", 1, 256, "bfloat16", None, quant_spec=BlockSpec("Q6_K", 256, one_block))
    members = [Expert(one, one, one) for one in matrices]
    biases = ExpertBiases(ones(64, 256), ones(64, 256), ones(64, 256))
    grouped = {"selection_bias": ones(64), "groups": 8, "active_groups": 4, "scales": ones(64)}
    mixtures = [
        Experts(members, 4, True, ClampedSwiglu(7.0, 1.702), biases),
        Experts(members, 8, True, "silu", scoring="sigmoid", **grouped),
    ]
    convolution = Convolution(0, ones(4, 10240), ones(10240), "silu")

    def function(ops):
        def rows(width):
            return torch.zeros(4, width)

        for layer, (heads, kv_heads, dim) in enumerate(HEADS):
            attention = Attention(layer, 1.0, sinks=ones(heads) if dim == 64 else None)
            ops.attend(rows(heads * dim), rows(kv_heads * dim), rows(kv_heads * dim), attention)
        sparse = Attention(1, 1.0), Indexer(len(HEADS), 128, 4, 512)
        ops.attend_sparsely(rows(6144), rows(1024), rows(1024), rows(512), rows(128), *sparse)
        ops.attend(
            rows(4096), None, None, Attention(0, 1.0, 64, causal=False, window_from_start=True)
        )
        ops.dots(rows(8192), rows(8192), 4)
        for state in RECURRENT:
            keys, steps = rows(state.key_heads * state.key_dim), rows(state.heads)
            values, betas = rows(state.heads * state.value_dim), steps if state.delta_rule else None
            recurrence = Recurrence(state, ones(state.heads), ones(state.heads))
            ops.recur(keys, keys, values, steps, betas, recurrence)
        for mixture in mixtures:
            ops.experts(rows(256), rows(64), mixture)
        ops.convolve(rows(10240), convolution)
        ops.norm(rows(4096), Norm(ones(4096), 1e-6, group=512))
        ops.rotate(rows(4096), Rotary(256, ones(32)))
        ops.gate(rows(1), rows(2048), "sigmoid")
        ops.activate(rows(2048), "relu_squared")
        gumbel_max.gumbel_max(rows(151936), (), 4)
        return [ops.embed(table), ops.linear(rows(256), Linear(matrices[0]))]

    backend = TorchBackend("cpu")
    kv = tuple(PagedKv(layer, *shape[1:]) for layer, shape in enumerate(HEADS))
    kv += (PagedKv(len(HEADS), 1, 128, has_values=False),)
    spec = CacheSpec(kv, (convolution.state, *RECURRENT))
    cache = backend.new_cache(spec, 16, precision, CacheSize((1,) * len(kv), 2, 4))
    return KernelProgram(
        function, backend.load([*matrices, table], precision, id), cache, ()
    ), cache


def dump(kernel, *options):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [tools.cuobjdump.path, *options, file.name]
        environment = os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
        return subprocess.run(
            command, capture_output=True, text=True, check=True, env=environment
        ).stdout


def usage_of(kernel):
    """Registers a thread, and the bytes that it spills."""
    return re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()


def inner_loop_of(kernel):
    """The machine instructions of the shortest loop that uses the tensor cores."""
    code = [
        (int(at, 16), op) for at, op in re.findall(r"/\*(\w{4,})\*/ +(.*);", dump(kernel, "-sass"))
    ]
    loops = [
        [op for at, op in code if int(jump[1], 16) <= at <= end]
        for end, last in code
        if (jump := re.search(r"BRA.*0x(\w+)", last))
    ]
    return min((loop for loop in loops if any("MMA" in op for op in loop)), key=len)


def grouping_of(kernel):
    """The tensor cores' instruction, and how many neighbouring inputs a thread gives it."""
    instructions = set(re.findall(r"wgmma|mma\.sync|tcgen05\.mma", kernel.asm["ptx"]))
    widths = set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))
    return " ".join(sorted(instructions) + sorted(widths))


def weight_of(name, outputs, dtype):
    """A matrix in the format, whose memory is never touched."""
    spec = None
    if name == "fp8":
        spec = CodeSpec(8, 128, None, wide_scales=True, is_fp8=True)
    elif name.upper() in ggml_blocks.TYPES:
        spec = BlockSpec(name.upper(), INPUTS, None)
    matrix = Matrix(name, outputs, INPUTS, "bfloat16", None, quant_spec=spec)
    form = format_of(matrix, Precision(quantization=name if name.startswith("int") else None))
    if form is None:
        return Weight(torch.empty(outputs, INPUTS, dtype=dtype), INPUTS)
    return Weight(torch.empty(outputs, form.words, dtype=torch.int32), INPUTS, form)


def check_products(kernels, options):
    """Prints each product's inner loop, and returns the faults."""
    dtype, faults = getattr(torch, options.dtype), []
    print(
        f"{'format':<9}{'rows':>5}{'grouping':>13}{'instructions a weight':>23}{'shared bytes':>14}"
    )
    for name in options.formats or FORMATS:
        groupings = set()
        for rows, outputs in PRODUCTS:
            weight, known = weight_of(name, outputs, dtype), len(kernels)
            matmul.multiply(torch.empty(rows, INPUTS, dtype=dtype), weight, None)
            kernel, tile = kernels[known], matmul.tile_for(rows, weight, dtype)
            groupings.add(grouping := grouping_of(kernel))
            cost = len(inner_loop_of(kernel)) * 32 * tile.warps / (tile.outputs * tile.inputs)
            print(f"{name:<9}{rows:>5}{grouping:>13}{cost:>23.1f}{kernel.metadata.shared:>14}")
            if name.startswith("int") and options.capability == 90 and cost > MOST_INSTRUCTIONS:
                faults.append(f"{name} takes {cost:.1f} instructions a weight at {rows} rows.")
        if len(groupings) > 1:
            faults.append(f"The tiles of {name} differ, so a row's bits may depend on the count.")
    return faults


def check_operations(kernels, options):
    """Prints what each kernel asks of the GPU, and returns the faults."""
    program, cache = build(Precision(options.dtype, exact=options.dtype == "float32"))
    program([Span([0] * 4, 0, [[0]] * len(cache.spec.tables))])
    known = {kernel.hash: kernel for kernel in kernels}
    print(f"{'kernel':<22}{'shared bytes':>14}{'registers':>11}{'spilt bytes':>13}")
    for kernel in known.values():
        registers, spilt = usage_of(kernel)
        print(f"{kernel.name:<22}{kernel.metadata.shared:>14}{registers:>11}{spilt:>13}")
    cache.replay(0, 1, [0, 1])
    if any(kernel.hash not in known for kernel in kernels):
        return ["A replay compiled a kernel of its own, so its bits may differ from a pass's."]
    return []


def compile_for(capability):
    """Makes each launch only compile its kernel, which joins the returned list."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.capability_of = matmul.capability_of = lambda device: capability
    run, kernels = triton.JITFunction.run, []

    def compile_only(self, *arguments, warmup, **constants):
        kernels.append(run(self, *arguments, warmup=True, **constants))

    triton.JITFunction.run = compile_only
    return kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, help="all, if none is named")
    options = parser.parse_args()
    if options.formats is not None and options.dtype == "float32":
        parser.error("float32 uses no tensor cores; give --formats a 16-bit --dtype")

    kernels = compile_for(options.capability)
    faults = (check_operations if options.formats is None else check_products)(kernels, options)
    faults += [
        f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, which is too many."
        for kernel in kernels
        if kernel.metadata.shared > SHARED_BYTES[options.capability]
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
