"""Takes GGML's blocks apart into the fields of `packing.py`, on their device and without rounding.

A few fields are widened to a power of two, or gain their parity bit, so a matrix takes up to 8%
more than in its file. The tables are the gguf package's.
"""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends import ggml_blocks
from forerun.backends.torch.packing import split_bytes

# By field: [blocks, items].
Items = dict[str, Tensor]


class BlockFormat(NamedTuple):
    """How one block type maps to fields."""

    sizes: tuple[int, ...]  # the bytes of the block's parts
    split: Callable[..., Items]  # takes those parts, each [blocks, bytes]
    shapes: Mapping[str, tuple[int, int]]  # see `Format.of`
    settings: Mapping[str, Any]


BLOCK_FORMATS: dict[str, BlockFormat] = {}
# A grid's sub-scale s stands for (s + 0.5) times this, which its table takes in.
_GRID_FACTORS = {"IQ3_S": 2, "IQ3_XXS": 0.5, "IQ2_S": 0.25, "IQ2_XS": 0.25, "IQ2_XXS": 0.25}
_GRID_FACTORS["IQ1_S"] = 2
_SETTINGS = ("values", "zero", "sub_zero", "table")


def items_of(blocks: Tensor, block_type: str) -> Items:
    """The fields' items [outputs, any count] of blocks [outputs, bytes]."""
    sizes, split, *_ = BLOCK_FORMATS[block_type]
    items = split(*blocks.reshape(-1, sum(sizes)).split_with_sizes(sizes, 1))
    return {name: own.reshape(len(blocks), -1) for name, own in items.items()}


def is_finite(items: Items, block_type: str) -> bool:
    if block_type == "MXFP4":  # the last exponent stands for NaN
        return bool((items["scales"] < 255).all())
    return all(own.isfinite().all() for own in items.values() if own.is_floating_point())


@cache
def table_on(device: torch.device, name: str) -> Tensor | None:
    """A format's table: float16 [codes, values of each], or float32 [bytes] of scales."""
    return torch.from_numpy(_table(name)).to(device) if name else None


def _table(name: str) -> NDArray[Any]:
    from gguf import quants

    every_byte = np.arange(256, dtype=np.uint8)
    if name == "MXFP4":
        return np.asarray(quants.MXFP4.e8m0_to_fp32_half(every_byte), np.float32)
    if name == "NVFP4":
        return np.asarray(quants.NVFP4.ue4m3_to_fp32(every_byte), np.float32)
    entries: Any = ggml_blocks.grid_of(name)
    if name == "IQ4_NL":  # a byte stands for two weights
        entries = np.array(quants.IQ4_NL.kvalues)[np.stack([every_byte & 15, every_byte >> 4], 1)]
    elif name == "TQ1_0":
        entries = np.array(list(product((-1, 0, 1), repeat=8)))
    elif name == "IQ1_S":  # the top bit is the sign of the shift
        entries = np.concatenate([entries + quants.IQ1_S.delta, entries - quants.IQ1_S.delta])
    return np.asarray(entries * _GRID_FACTORS.get(name, 1), np.float16)


def _block(name: str, *sizes: int, **given: Any) -> Callable[[Callable[..., Items]], Any]:
    """Registers a type's `split`. The scales are a float16 for each block, unless given."""

    def register(split: Callable[..., Items]) -> Callable[..., Items]:
        settings = {key: value for key, value in given.items() if key in _SETTINGS}
        shapes = {"codes": given["codes"]}  # they come first in a row
        shapes |= {key: value for key, value in given.items() if key not in _SETTINGS}
        shapes.setdefault("scales", (16, 256))
        BLOCK_FORMATS[name] = BlockFormat(sizes, split, shapes, settings)
        return split

    return register


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _shorts(data: Tensor) -> Tensor:
    return data[:, ::2].int() | data[:, 1::2].int() << 8


def _pairs(nibbles: Tensor) -> Tensor:
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return split_bytes(low, 4, 16) | split_bytes(high, 1) << 4


def _k_header(d: Tensor, dmin: Tensor, packed: Tensor) -> Items:
    """Q4_K's and Q5_K's eight 6-bit scales and minima. The last four of each have their low bits
    in the last four bytes, and their high bits above the first four's."""
    scales, minima, low = packed.chunk(3, 1)
    return {
        "scales": _halves(d),
        "offsets": -_halves(dmin),
        "sub_scales": torch.cat([scales & 63, low & 15 | (scales >> 6) << 4], 1),
        "sub_offsets": torch.cat([minima & 63, low >> 4 | (minima >> 6) << 4], 1),
    }


def _with_parity(sevens: Tensor) -> Tensor:
    """A sign for each weight, from seven for each eight. The last makes their number even."""
    bits: Tensor = split_bytes((sevens & 127).byte(), 1).unflatten(1, (-1, 8))
    bits[..., 7] = bits.sum(-1) & 1
    return bits.flatten(1)


def _signs_and_scales(data: Tensor) -> Items:
    """From words that each hold four times seven signs, and then a 4-bit scale."""
    words = data.contiguous().view(torch.int32)
    sevens = torch.stack([words >> shift for shift in (0, 7, 14, 21)], -1).flatten(1)
    return {"signs": _with_parity(sevens), "sub_scales": words >> 28}


_BY_32 = {"scales": (16, 32)}
_K_HEADER = {"sub_scales": (8, 32), "sub_offsets": (8, 32), "offsets": (16, 256)}
_SIGNED_GRID = {"values": "table", "signs": (1, 1), "sub_zero": -0.5}
_IQ1 = {"values": "table", "table": "IQ1_S", "codes": (12, 8), "sub_zero": -0.5}


@_block("Q8_0", 2, 32, codes=(8, 1), zero=128, **_BY_32)
def _q8_0(d: Tensor, codes: Tensor) -> Items:
    return {"codes": codes ^ 128, "scales": _halves(d)}


@_block("Q4_0", 2, 16, codes=(4, 1), zero=8, **_BY_32)
def _q4_0(d: Tensor, codes: Tensor) -> Items:
    return {"codes": split_bytes(codes, 4, 16), "scales": _halves(d)}


@_block("Q4_1", 2, 2, 16, codes=(4, 1), offsets=(16, 32), **_BY_32)
def _q4_1(d: Tensor, m: Tensor, codes: Tensor) -> Items:
    return {"codes": split_bytes(codes, 4, 16), "scales": _halves(d), "offsets": _halves(m)}


@_block("Q5_0", 2, 4, 16, codes=(5, 1), zero=16, **_BY_32)
def _q5_0(d: Tensor, high: Tensor, low: Tensor) -> Items:
    return {"codes": _five_bits(high, low), "scales": _halves(d)}


@_block("Q5_1", 2, 2, 4, 16, codes=(5, 1), offsets=(16, 32), **_BY_32)
def _q5_1(d: Tensor, m: Tensor, high: Tensor, low: Tensor) -> Items:
    return {"codes": _five_bits(high, low), "scales": _halves(d), "offsets": _halves(m)}


@_block("Q2_0", 2, 16, codes=(2, 1), zero=1, scales=(16, 64))
def _q2_0(d: Tensor, codes: Tensor) -> Items:
    return {"codes": split_bytes(codes, 2), "scales": _halves(d)}


@_block("Q1_0", 2, 16, codes=(1, 1), values="sign", scales=(16, 128))
def _q1_0(d: Tensor, codes: Tensor) -> Items:
    return {"codes": split_bytes(codes, 1), "scales": _halves(d)}


@_block(
    "Q2_K", 16, 64, 2, 2, codes=(2, 1), sub_scales=(4, 16), sub_offsets=(4, 16), offsets=(16, 256)
)
def _q2_k(both: Tensor, codes: Tensor, d: Tensor, dmin: Tensor) -> Items:
    header = {"scales": _halves(d), "offsets": -_halves(dmin)}
    return header | {
        "codes": split_bytes(codes, 2, 32),
        "sub_scales": both,
        "sub_offsets": both >> 4,
    }


@_block("Q3_K", 32, 64, 8, 4, 2, codes=(3, 1), zero=4, sub_scales=(8, 16), sub_zero=32)
def _q3_k(high: Tensor, low: Tensor, scales_low: Tensor, scales_high: Tensor, d: Tensor) -> Items:
    return {
        "codes": split_bytes(low, 2, 32) | split_bytes(high, 1, 32) << 2,
        "sub_scales": split_bytes(scales_low, 4, 8) | split_bytes(scales_high, 2, 4) << 4,
        "scales": _halves(d),
    }


@_block("Q4_K", 2, 2, 12, 128, codes=(4, 1), **_K_HEADER)
def _q4_k(d: Tensor, dmin: Tensor, packed: Tensor, codes: Tensor) -> Items:
    return _k_header(d, dmin, packed) | {"codes": split_bytes(codes, 4, 32)}


@_block("Q5_K", 2, 2, 12, 32, 128, codes=(5, 1), **_K_HEADER)
def _q5_k(d: Tensor, dmin: Tensor, packed: Tensor, high: Tensor, low: Tensor) -> Items:
    codes = split_bytes(low, 4, 32) | split_bytes(high, 1, 32) << 4
    return _k_header(d, dmin, packed) | {"codes": codes}


@_block("Q6_K", 128, 64, 16, 2, codes=(6, 1), zero=32, sub_scales=(8, 16), sub_zero=128)
def _q6_k(low: Tensor, high: Tensor, scales: Tensor, d: Tensor) -> Items:
    codes = split_bytes(low, 4, 64) | split_bytes(high, 2, 32) << 4
    return {"codes": codes, "sub_scales": scales ^ 128, "scales": _halves(d)}


@_block("TQ2_0", 64, 2, codes=(2, 1), zero=1)
def _tq2_0(codes: Tensor, d: Tensor) -> Items:
    return {"codes": split_bytes(codes, 2, 32), "scales": _halves(d)}


@_block("TQ1_0", 32, 16, 4, 2, codes=(13, 8), values="table", table="TQ1_0")
def _tq1_0(first: Tensor, second: Tensor, last: Tensor, d: Tensor) -> Items:
    """A byte holds digits in base 3, as a fraction. Eight of them fit in 13 bits."""
    parts = (first, 5), (second, 5), (last, 4)
    fractions = torch.cat([data * 3**place for data, count in parts for place in range(count)], 1)
    digits = (fractions.short() * 3 >> 8).unflatten(1, (-1, 8))
    codes = torch.stack([digits[..., place] * 3 ** (7 - place) for place in range(8)]).sum(0)
    return {"codes": codes, "scales": _halves(d)}


@_block("MXFP4", 1, 16, codes=(4, 1), values="e2m1", scales=(8, 32), table="MXFP4")
def _mxfp4(scales: Tensor, codes: Tensor) -> Items:
    return {"codes": split_bytes(codes, 4, 16), "scales": scales}


@_block("NVFP4", 4, 32, codes=(4, 1), values="e2m1", scales=(8, 16), table="NVFP4")
def _nvfp4(scales: Tensor, codes: Tensor) -> Items:
    return {"codes": split_bytes(codes, 4, 8), "scales": scales}


@_block("IQ4_NL", 2, 16, codes=(8, 2), values="table", table="IQ4_NL", **_BY_32)
def _iq4_nl(d: Tensor, codes: Tensor) -> Items:
    return {"codes": _pairs(split_bytes(codes, 4, 16)), "scales": _halves(d)}


@_block(
    "IQ4_XS",
    2,
    2,
    4,
    128,
    codes=(8, 2),
    values="table",
    table="IQ4_NL",
    sub_scales=(8, 32),
    sub_zero=32,
)
def _iq4_xs(d: Tensor, scales_high: Tensor, scales_low: Tensor, codes: Tensor) -> Items:
    scales = split_bytes(scales_low, 4) | split_bytes(scales_high, 2) << 4
    return {"codes": _pairs(split_bytes(codes, 4, 16)), "sub_scales": scales, "scales": _halves(d)}


@_block("IQ3_S", 2, 64, 8, 32, 4, codes=(9, 4), table="IQ3_S", sub_scales=(4, 32), **_SIGNED_GRID)
def _iq3_s(d: Tensor, low: Tensor, high: Tensor, signs: Tensor, scales: Tensor) -> Items:
    header = {"sub_scales": split_bytes(scales, 4), "scales": _halves(d)}
    return header | {
        "codes": low | split_bytes(high, 1).short() << 8,
        "signs": split_bytes(signs, 1),
    }


@_block("IQ3_XXS", 2, 64, 32, codes=(8, 4), table="IQ3_XXS", sub_scales=(4, 32), **_SIGNED_GRID)
def _iq3_xxs(d: Tensor, codes: Tensor, words: Tensor) -> Items:
    return _signs_and_scales(words) | {"codes": codes, "scales": _halves(d)}


@_block("IQ2_S", 2, 32, 32, 8, 8, codes=(10, 8), table="IQ2_S", sub_scales=(4, 16), **_SIGNED_GRID)
def _iq2_s(d: Tensor, low: Tensor, signs: Tensor, high: Tensor, scales: Tensor) -> Items:
    header = {"sub_scales": split_bytes(scales, 4), "scales": _halves(d)}
    return header | {
        "codes": low | split_bytes(high, 2).short() << 8,
        "signs": split_bytes(signs, 1),
    }


@_block("IQ2_XS", 2, 64, 8, codes=(9, 8), table="IQ2_XS", sub_scales=(4, 16), **_SIGNED_GRID)
def _iq2_xs(d: Tensor, both: Tensor, scales: Tensor) -> Items:
    header = {"sub_scales": split_bytes(scales, 4), "scales": _halves(d)}
    return header | {"codes": _shorts(both), "signs": _with_parity(_shorts(both) >> 9)}


@_block("IQ2_XXS", 2, 64, codes=(8, 8), table="IQ2_XXS", sub_scales=(4, 32), **_SIGNED_GRID)
def _iq2_xxs(d: Tensor, both: Tensor) -> Items:
    codes, words = (part.flatten(1) for part in both.unflatten(1, (-1, 2, 4)).unbind(2))
    return _signs_and_scales(words) | {"codes": codes, "scales": _halves(d)}


@_block("IQ1_S", 2, 32, 16, sub_scales=(4, 32), **_IQ1)
def _iq1_s(d: Tensor, low: Tensor, rest: Tensor) -> Items:
    """For each 32 weights: four times 3 high bits, a 3-bit scale, and the sign of the shift."""
    rest = _shorts(rest)
    high = torch.stack([rest >> shift & 7 | (rest >> 15) << 3 for shift in (0, 3, 6, 9)], -1)
    return {"codes": low | high.flatten(1) << 8, "sub_scales": rest >> 12 & 7, "scales": _halves(d)}


@_block("IQ1_M", 32, 16, 8, sub_scales=(4, 16), **_IQ1)
def _iq1_m(low: Tensor, high: Tensor, rest: Tensor) -> Items:
    """Each of the last four shorts holds four 3-bit scales, and four bits of the float16."""
    d = _halves(_pairs(rest[:, 1::2] >> 4))
    scales = torch.stack([_shorts(rest) >> shift & 7 for shift in (0, 3, 6, 9)], -1)
    return {"codes": low | split_bytes(high, 4).short() << 8, "sub_scales": scales, "scales": d}
