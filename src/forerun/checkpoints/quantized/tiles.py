"""Finds and checks the tensors of a module whose weights are FP8, FP4 or int8."""

import math

from forerun.checkpoints.quantized import scaled
from forerun.checkpoints.quantized.scaled import Tile
from forerun.checkpoints.quantized.scheme import FLOAT_TYPES, Parts
from forerun.checkpoints.settings import Settings
from forerun.checkpoints.stored import StoredTensor
from forerun.errors import ModelError

_FP8 = "float8_e4m3fn"
_SCALE_TYPES = (*FLOAT_TYPES, "uint8")


def tile_of(settings: Settings, key: str, default: Tile) -> Tile:
    """The outputs and inputs of a block that shares a scale."""
    sizes = settings.items(key, int) or default
    if len(sizes) != 2 or min(sizes) < 0 or sizes[1] % 32 or max(sizes) > 2**24:
        raise settings.not_implemented(key, sizes)
    return sizes[0], sizes[1]


def has_fp8(parts: Parts) -> bool:
    weight = parts.stored("weight")
    return weight is not None and weight.dtype.startswith("float8")


def read_fp8(parts: Parts, outputs: int, inputs: int, tile: Tile) -> StoredTensor:
    """`tile` is the config's. Despite its name, weight_scale_inv multiplies the weights too."""
    weight = parts.tensor("weight", outputs, inputs, types=(_FP8,))
    part = "weight_scale_inv" if parts.has("weight_scale_inv") else "weight_scale"
    return scaled.fp8_matrix(weight, *_tiled(parts, part, weight, tile, _SCALE_TYPES))


def read_int8(parts: Parts, outputs: int, inputs: int, tile: Tile, symmetric: bool) -> StoredTensor:
    weight = parts.tensor("weight", outputs, inputs, types=("int8",))
    scale, tile = _tiled(parts, "weight_scale", weight, tile, FLOAT_TYPES)
    zero = None if symmetric else parts.tensor("weight_zero_point", *scale.shape, types=("int8",))
    return scaled.int8_matrix(weight, scale, zero, tile)


def read_nvfp4(
    parts: Parts, outputs: int, inputs: int, codes: str, factor: str, divides: bool
) -> StoredTensor:
    """`codes` and `factor` name the parts that tools call differently."""
    packed, groups = _fp4_pairs(parts, codes, outputs, inputs, scaled.NVFP4_GROUP)
    scale = parts.tensor("weight_scale", outputs, groups, types=(_FP8, "uint8"))
    stored = parts.stored(factor)
    shape = stored.shape if stored and math.prod(stored.shape) == 1 else ()
    return scaled.nvfp4_matrix(packed, scale, parts.floats(factor, *shape), divides)


def read_mxfp4(parts: Parts, outputs: int, inputs: int, codes: str) -> StoredTensor:
    packed, groups = _fp4_pairs(parts, codes, outputs, inputs, scaled.MXFP4_GROUP)
    exponents = parts.tensor("weight_scale", outputs, groups, types=("uint8",))
    return scaled.mxfp4_matrix(packed, exponents)


def _fp4_pairs(
    parts: Parts, part: str, outputs: int, inputs: int, group: int
) -> tuple[StoredTensor, int]:
    if inputs % group:
        raise ModelError(f"{parts.name} has {inputs} inputs, no multiple of its groups' {group}.")
    return parts.tensor(part, outputs, inputs // 2, types=("uint8",)), inputs // group


def _tiled(
    parts: Parts, part: str, weight: StoredTensor, tile: Tile, types: tuple[str, ...]
) -> tuple[StoredTensor, Tile]:
    """A matrix's scales and their tile. Whatever the config says, tools give some matrices one
    scale, or one for each output, and they add or drop axes of length 1."""
    stored = parts.stored(part)
    for height, width in (tile, (0, 0), (1, 0)):
        sides = zip(weight.shape, (height, width), strict=True)
        counts = [-(-side // size) if size else 1 for side, size in sides]
        if stored and [n for n in stored.shape if n != 1] == [n for n in counts if n != 1]:
            return parts.tensor(part, *stored.shape, types=types), (height, width)
    sides = zip(weight.shape, tile, strict=True)
    return parts.tensor(part, *(-(-n // (size or n)) for n, size in sides), types=types), tile
