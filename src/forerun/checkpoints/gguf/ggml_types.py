"""A GGUF file's tensors as floats, or as blocks that backends take as they are."""

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from forerun.backends import ggml_blocks
from forerun.backends.quantized_weight import BlockSpec, BlockWeight
from forerun.checkpoints.gguf.header import GgufTensor
from forerun.checkpoints.stored import StoredTensor, row_reader
from forerun.errors import ModelError

_FLOAT_TYPES: dict[Type, type] = {
    Type.F32: np.float32,
    Type.F16: np.float16,
    Type.BF16: ml_dtypes.bfloat16,
}


def is_float(kind: Type) -> bool:
    return kind in _FLOAT_TYPES


def keeps_values(kind: Type) -> bool:
    from forerun.backends import widening

    return is_float(kind) or widening.keeps_values(kind.name)


def stored_tensor(tensor: GgufTensor, row_order: NDArray[np.intp] | None = None) -> StoredTensor:
    """The tensor, yet to be read. `row_order` rearranges its rows, or a vector's elements."""
    rows, block_type = slice(None) if row_order is None else row_order, tensor.type.name
    if tensor.type in _FLOAT_TYPES:
        dtype = np.dtype(_FLOAT_TYPES[tensor.type])
        return StoredTensor(tensor.shape, dtype.name, lambda: tensor.read_bytes().view(dtype)[rows])
    if block_type not in ggml_blocks.TYPES:
        known = ", ".join([*(kind.name for kind in _FLOAT_TYPES), *ggml_blocks.TYPES])
        raise ModelError(
            f"{tensor.path} has tensors of type {block_type}, which is not supported; use one of "
            f"{known}."
        )

    def read_blocks() -> BlockWeight:
        return BlockWeight(np.atleast_2d(tensor.read_bytes())[rows].reshape(-1, tensor.row_bytes))

    def read_rows(ids: list[int]) -> NDArray[np.float32]:
        return ggml_blocks.dequantize(blocks_of(ids), block_type)

    spec = BlockSpec(block_type, tensor.shape[-1], read_blocks)
    blocks_of = row_reader(tensor.read_bytes)
    return StoredTensor(
        tensor.shape,
        "float32",
        lambda: spec.read_floats().reshape(tensor.shape),
        spec,
        read_rows if row_order is None else None,
    )
