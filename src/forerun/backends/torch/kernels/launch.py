"""Launches a kernel so that it starts while the one before it still runs.

A decoding pass is hundreds of kernels of a few microseconds, so the gaps between them count.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

# Triton's own wrappers for these instructions do not compile in its early versions.
_HAS_WRAPPERS = tl.constexpr(not triton.__version__.startswith(("3.4.", "3.5.")))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launches a Triton kernel, with programmatic dependent launch where the GPU has it.

    The kernel takes a tensor first and the constant EARLY, and must await its inputs.
    """
    device = arguments[0].device
    # Triton launches on the calling thread's device, and the engine's loop has its own thread.
    if device.type == "cuda" and torch.cuda.current_device() != device.index:
        torch.cuda.set_device(device)
    # Whether the compiler fuses a multiply and an add could vary with a tile's shape.
    constants["enable_fp_fusion"] = False
    if capability_of(device) >= 90:  # programmatic dependent launch came with Hopper
        kernel[grid](*arguments, **constants, EARLY=True, launch_pdl=True)
    else:
        kernel[grid](*arguments, **constants, EARLY=False)


@cache
def capability_of(device: torch.device) -> int:
    """An NVIDIA GPU's compute capability, such as 90, or else 0."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Lets the next kernel start at once, and waits for the previous. For short kernels."""
    release_next(EARLY)
    await_previous(EARLY)


@triton.jit
def await_previous(EARLY: tl.constexpr):
    """Waits for the previous kernel.

    Before this a kernel may write nothing, and read only weights.
    """
    if EARLY and _HAS_WRAPPERS:
        cuda.gdc_wait()
    elif EARLY:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def release_next(EARLY: tl.constexpr):
    if EARLY and _HAS_WRAPPERS:
        cuda.gdc_launch_dependents()
    elif EARLY:
        ASM: tl.constexpr = "griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, False, 1)
