"""Compiles the Triton kernels for a GPU that need not be there, in the sizes of real models.

Nothing runs. It prints what each kernel asks of the GPU, and fails if one does not fit.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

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
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.kernels import launch
from forerun.backends.torch.kernels.program import KernelProgram

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # the most that one block may have
HEADS = [(64, 8, 64), (24, 4, 256), (8, 1, 512), (20, 1, 576)]  # queries, KV, and their size
RECURRENT = [RecurrentState(0, 48, 16, 128, 128, True), RecurrentState(1, 64, 8, 128, 64, False)]


def ones(*shape):
    return np.ones(shape, np.float32)


def build(precision):
    """A program with every operation, and its cache."""
    matrices = [Matrix("", 256, 256, "bfloat16", lambda: ones(256, 256)) for _ in range(64)]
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
        return [ops.linear(rows(256), Linear(matrices[0]))]

    backend = TorchBackend("cpu")
    kv = tuple(PagedKv(layer, *shape[1:]) for layer, shape in enumerate(HEADS))
    kv += (PagedKv(len(HEADS), 1, 128, has_values=False),)
    spec = CacheSpec(kv, (convolution.state, *RECURRENT))
    cache = backend.new_cache(spec, 16, precision, CacheSize((1,) * len(kv), 2, 4))
    return KernelProgram(function, backend.load(matrices, precision, id), cache, ()), cache


def usage_of(kernel):
    """Registers a thread, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.search(r"REG:(\d+) STACK:(\d+)", report).groups()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", options.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.starts_early = lambda device: options.capability >= 90
    run, kernels = triton.JITFunction.run, {}

    def compile_only(self, *arguments, warmup, **constants):
        kernel = run(self, *arguments, warmup=True, **constants)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    program, cache = build(Precision(options.dtype, exact=options.dtype == "float32"))
    program([Span([0] * 4, 0, [[0]] * len(cache.spec.tables))])
    count = len(kernels)
    cache.replay(0, 1, [0, 1])
    if len(kernels) > count:
        sys.exit("A replay compiled a kernel of its own, so its bits may differ from a pass's.")

    print(f"{'kernel':<22}{'shared bytes':>14}{'registers':>11}{'spilt bytes':>13}")
    for kernel in kernels.values():
        registers, spilt = usage_of(kernel)
        print(f"{kernel.name:<22}{kernel.metadata.shared:>14}{registers:>11}{spilt:>13}")
    if (
        max(kernel.metadata.shared for kernel in kernels.values())
        > SHARED_BYTES[options.capability]
    ):
        sys.exit("A kernel needs more shared memory than this GPU has.")


if __name__ == "__main__":
    main()
