"""MXFP4, as gpt-oss stores its experts: 32 four-bit floats share a power of two."""

from collections.abc import Callable

from forerun.checkpoints.quantized.scaled import MXFP4_GROUP, mxfp4_matrix
from forerun.checkpoints.quantized.scheme import Parts
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError


class Mxfp4:
    """Implements `Scheme`. Only stacks of experts are stored so, and `mxfp4_stack` reads those."""

    method = "mxfp4"

    def __init__(self, settings: Settings) -> None:
        settings.ignore("modules_to_not_convert", "dequantize")  # the tensors show both

    def covers(self, parts: Parts, by_default: bool) -> bool:
        return False

    def has_codes(self, parts: Parts) -> bool:
        return parts.has("blocks")

    def matrix(self, parts: Parts, outputs: int, inputs: int) -> StoredTensor:
        raise ModelError(f"{parts.name} is in MXFP4, which is read only for gpt-oss's experts.")


def mxfp4_stack(
    weights: WeightReader, name: str, count: int, outputs: int, inputs: int
) -> Callable[[int, slice], StoredTensor]:
    """Finds a stack of matrices. The result gives some rows of one of them, by its index."""
    if inputs % MXFP4_GROUP:
        raise ModelError(
            f"{name} has {inputs} inputs, no multiple of MXFP4's {MXFP4_GROUP}; check it."
        )
    shape = count, outputs, inputs // MXFP4_GROUP
    blocks = weights.tensor(f"{name}_blocks", *shape, MXFP4_GROUP // 2, types=("uint8",))
    exponents = weights.tensor(f"{name}_scales", *shape, types=("uint8",))
    return lambda index, rows: mxfp4_matrix(
        blocks.at(index).rows(rows), exponents.at(index).rows(rows)
    )
