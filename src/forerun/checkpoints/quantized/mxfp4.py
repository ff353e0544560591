"""MXFP4, as gpt-oss stores its experts: 32 four-bit floats share a power of two.

Twice such a float is a whole number of at most 12, so 8-bit codes hold the weights exactly.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from forerun.backends.quantized_weight import CodeSpec, QuantizedWeight, QuantSpec
from forerun.checkpoints.quantized.scheme import Parts
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError

_GROUP = 32
_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_CODES = (128 + np.concatenate([_DOUBLED, -_DOUBLED])).astype(np.uint8)  # the top bit is the sign
# By byte: the codes of its low and of its high nibble.
_PAIRS = np.stack([np.tile(_CODES, 16), np.repeat(_CODES, 16)], axis=1).view(np.uint16).ravel()


class Mxfp4:
    """Implements `Scheme`. Only stacks of experts are stored so, and `mxfp4_stack` reads those."""

    method = "mxfp4"
    marker = "blocks"

    def __init__(self, settings: Settings) -> None:
        settings.ignore("modules_to_not_convert", "dequantize")  # the tensors show both

    def covers(self, module: str, by_default: bool) -> bool:
        return False

    def quant_spec(self, parts: Parts, outputs: int, inputs: int) -> QuantSpec:
        raise ModelError(f"{parts.name} is in MXFP4, which is read only for gpt-oss's experts.")


def codes_of(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Unpacks [..., bytes] to 8-bit codes [..., 2 * bytes], each byte's low nibble first."""
    return np.take(_PAIRS, packed).view(np.uint8)


def scales_of(exponents: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Half of 2^(exponent - 127), since the codes are doubled."""
    return np.asarray(np.ldexp(np.float32(1), exponents.astype(np.int32) - 128), np.float32)


def mxfp4_stack(
    weights: WeightReader, name: str, count: int, outputs: int, inputs: int
) -> Callable[[int, slice], StoredTensor]:
    """Finds a stack of matrices. The result gives some rows of one of them, by its index."""
    if inputs % _GROUP:
        raise ModelError(f"{name} has {inputs} inputs, no multiple of MXFP4's {_GROUP}; check it.")
    shape = count, outputs, inputs // _GROUP
    blocks = weights.tensor(f"{name}_blocks", *shape, _GROUP // 2, types=("uint8",))
    exponents = weights.tensor(f"{name}_scales", *shape, types=("uint8",))

    def member(index: int, rows: slice) -> StoredTensor:
        def read() -> QuantizedWeight:
            codes = codes_of(blocks.read()[index, rows]).reshape(-1, inputs)
            return QuantizedWeight(codes, scales_of(exponents.read()[index, rows]))

        spec = CodeSpec(8, _GROUP, read, wide_scales=True)
        return StoredTensor((len(range(outputs)[rows]), inputs), "float32", spec.read_floats, spec)

    return member
