"""The GGML block types that backends multiply. Their sizes, tables and values are the gguf
package's, which is imported only for a model that has blocks."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

TYPES: tuple[str, ...] = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0")
TYPES += ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS")
# Several weights of these types are one entry of a table, the type's grid.
GRID_TYPES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
TYPES += GRID_TYPES


@cache
def sizes_of(block_type: str) -> tuple[int, int]:
    """The weights and the bytes of one block."""
    if block_type == "Q2_0":  # newer than the package
        return 64, 18
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[block_type]]


@cache
def grid_of(block_type: str) -> NDArray[np.int8] | None:
    """The type's table as [entries, 4 or 8], if it has one."""
    if block_type not in GRID_TYPES:
        return None
    import gguf

    kind = getattr(gguf.quants, block_type)
    kind.init_grid()
    return np.ascontiguousarray(kind.grid.reshape(kind.grid_shape), np.int8)


def dequantize(blocks: NDArray[np.uint8], block_type: str) -> NDArray[np.float32]:
    """The values [rows, weights] of blocks [rows, bytes]."""
    import gguf

    blocks = np.ascontiguousarray(blocks)
    if block_type not in ("Q1_0", "Q2_0"):
        return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[block_type]))
    # The package lacks these two: a float16, then fields from each byte's low bits up.
    levels = np.array([-1, 1] if block_type == "Q1_0" else [-1, 0, 1, 2], np.float32)
    each = blocks.reshape(-1, sizes_of(block_type)[1])
    scales = each[:, :2].view(np.float16).astype(np.float32)
    codes = each[:, 2:, None] >> np.arange(0, 8, len(levels) // 2) & len(levels) - 1
    return np.asarray(levels[codes] * scales[..., None]).reshape(len(blocks), -1)
