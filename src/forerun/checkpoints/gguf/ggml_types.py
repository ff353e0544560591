"""A GGUF file's tensors as floats, or in the quantized forms that backends take."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends import ggml_blocks
from forerun.backends.quantized_weight import BlockSpec, BlockWeight
from forerun.checkpoints.gguf.header import GgmlType, GgufTensor
from forerun.checkpoints.quantized.scaled import fp8_matrix
from forerun.checkpoints.stored import StoredTensor, damaged, numpy_type
from forerun.errors import ModelError

FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FP8 = "F8_E4M3"


def is_float(kind: GgmlType) -> bool:
    return kind.name in FLOAT_NAMES


def stored_tensor(tensor: GgufTensor, row_order: NDArray[np.intp] | None = None) -> StoredTensor:
    """The tensor, yet to be read. `row_order` rearranges its rows, or a vector's elements."""
    kind = tensor.type.name
    if kind in FLOAT_NAMES:
        stored = _elements(tensor, FLOAT_NAMES[kind])
    elif kind == _FP8 and len(tensor.shape) == 2:
        one = StoredTensor((1,), "float32", lambda: np.ones(1, np.float32))
        scale = stored_tensor(tensor.scale) if tensor.scale else one
        stored = fp8_matrix(_elements(tensor, "float8_e4m3fn"), scale)
    elif kind in ggml_blocks.TYPES:
        stored = _blocks(tensor)
    else:
        raise ModelError(
            f"{tensor.path} has tensors of type {kind}, which is not supported; use one of "
            f"{', '.join([*FLOAT_NAMES, *ggml_blocks.TYPES])}."
        )
    if row_order is None:
        return stored
    if len(tensor.shape) == 2:
        return stored.rows(row_order)
    return StoredTensor(stored.shape, stored.dtype, lambda: stored.read()[row_order])


def _elements(tensor: GgufTensor, dtype: str) -> StoredTensor:
    def read_rows(rows: list[int]) -> NDArray[Any]:
        return tensor.read_rows(rows).view(numpy_type(dtype))

    return StoredTensor(
        tensor.shape,
        dtype,
        lambda: tensor.read_bytes().view(numpy_type(dtype)),
        read_rows=read_rows if len(tensor.shape) == 2 else None,
        path=tensor.path,
    )


def _blocks(tensor: GgufTensor) -> StoredTensor:
    def with_factors(blocks: NDArray[np.uint8]) -> BlockWeight:
        if tensor.scale is None:
            return BlockWeight(blocks)
        scales = stored_tensor(tensor.scale).read()
        if not np.isfinite(scales).all():
            raise damaged(tensor.path, "a tensor's scale is not finite")
        return BlockWeight(blocks, np.repeat(scales, len(blocks) // len(scales)))

    def read_rows(rows: list[int]) -> NDArray[np.float32]:
        return replace(spec, read_blocks=lambda: with_factors(tensor.read_rows(rows))).read_floats()

    spec = BlockSpec(
        tensor.type.name,
        tensor.shape[-1],
        lambda: with_factors(tensor.read_bytes().reshape(-1, tensor.row_bytes)),
        has_factors=tensor.scale is not None,
        damaged=lambda reason: damaged(tensor.path, reason),
    )
    return StoredTensor(
        tensor.shape,
        "float32",
        lambda: spec.read_floats().reshape(tensor.shape),
        spec,
        read_rows if len(tensor.shape) == 2 else None,
    )
