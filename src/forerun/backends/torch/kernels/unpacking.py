"""Expands a tile of packed weights within a kernel. `packing.py` describes their form.

Codes become values two at a time, as the halves of a word, and already lie where a tensor core
wants them. Each weight comes out as its exact value, rounded once to the type that is asked for.

Triton keeps all this in registers only while nothing but loads, constants, arithmetic and changes
of shape lead to a weight. A range or a scalar among them sends each tile through shared memory,
which `benchmarks/compile_kernels.py` would show. Older versions take a field as an argument only
from a named constant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.packing import SMALL_FLOATS
from forerun.backends.torch.weights import Weight

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BOTH = tl.constexpr(0x10001)  # times 16 bits, puts them in both halves of a word
_E2M1_SHIFT, _E2M1_FACTOR = map(tl.constexpr, SMALL_FLOATS["e2m1"])
_E4M3_SHIFT, _E4M3_FACTOR = map(tl.constexpr, SMALL_FLOATS["e4m3"])
_LOOK_UP_LINES, _LOOK_UP_INPUTS = 4, 256


def look_up(weight: Weight, index: Tensor) -> Tensor:
    """`weight.rows(index).floats()`, for packed weights."""
    out = index.new_empty(len(index), weight.inputs, dtype=torch.float32)
    launch(
        _look_up,
        (triton.cdiv(len(index), _LOOK_UP_LINES), triton.cdiv(weight.inputs, _LOOK_UP_INPUTS)),
        *(weight.values, weight.table, index, len(index), out),
        FORMAT=weight.format,
        WIDTH=weight.inputs,
        LINES=_LOOK_UP_LINES,
        INPUTS=_LOOK_UP_INPUTS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    words, table, index, rows, out,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, LINES: tl.constexpr, INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row, step = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64), tl.program_id(1)
    lines = words + tl.load(index + row, row < rows, 0).to(tl.int64) * FORMAT.words
    weights = expand(lines, table, step, FORMAT, INPUTS, False, tl.float32)
    at = step * INPUTS + tl.arange(0, INPUTS)
    inside = (row < rows)[:, None] & (at < WIDTH)[None, :]
    tl.store(out + row[:, None] * WIDTH + at, times_factors(weights, lines, FORMAT), inside)


@triton.jit
def expand(
    lines, table, step,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """[lines, INPUTS] weights from input step * INPUTS on, without their factors.

    `lines` points to the start of each row. Unless WHOLE, the step may reach past its end.
    """
    if FORMAT.values == "integer":
        CODES: tl.constexpr = FORMAT.codes
        weights = _items(lines, step, CODES, INPUTS, WHOLE)
    else:
        weights = _values(lines, table, step, FORMAT, INPUTS, WHOLE)
    if FORMAT.scales is None:
        weights = _centred(weights, FORMAT)
    else:
        SCALES: tl.constexpr = FORMAT.scales
        scales = _header(lines, table, step, SCALES, INPUTS, WHOLE)
        if FORMAT.sub_scales is not None:
            SUB_SCALES: tl.constexpr = FORMAT.sub_scales
            subs = _items(lines, step, SUB_SCALES, INPUTS, WHOLE)
            scales = scales.to(tl.float32) * _less(subs, FORMAT.sub_zero)
        offsets = None
        if FORMAT.offsets is not None:
            OFFSETS: tl.constexpr = FORMAT.offsets
            offsets = _header(lines, table, step, OFFSETS, INPUTS, WHOLE).to(tl.float32)
            if FORMAT.sub_offsets is not None:
                SUB_OFFSETS: tl.constexpr = FORMAT.sub_offsets
                offsets = offsets * _less(_items(lines, step, SUB_OFFSETS, INPUTS, WHOLE), 0)
            offsets = _column(offsets)
        weights = weights.reshape(lines.shape[0], scales.shape[1], INPUTS // 2 // scales.shape[1])
        weights = _scaled(weights, _column(scales), offsets, FORMAT, TYPE)
        weights = weights.reshape(lines.shape[0], INPUTS)
    if weights.dtype != TYPE:
        weights = weights.to(tl.float32).to(TYPE)
    return weights


@triton.jit
def times_factors(x, lines, FORMAT: tl.constexpr):
    """Scales each line's weights, or its sums."""
    if FORMAT is not None:  # noqa: SIM102 (Triton would evaluate both sides of an `and`)
        if FORMAT.factors is not None:
            x *= tl.load(lines + FORMAT.factors.start).to(tl.float32, bitcast=True)[:, None]
    return x


@triton.jit
def _scaled(pairs, scales, offsets, FORMAT: tl.constexpr, TYPE: tl.constexpr):
    """The weights of runs of pairs, which share a scale. An integer needs no conversion, which is
    slow: its bits, read as a float, are the code times that type's least number."""
    IS_INTEGER: tl.constexpr = FORMAT.values == "integer"
    if offsets is None and scales.dtype == tl.float16 and tl.float16 == TYPE:
        weights = _centred(pairs, FORMAT) * scales
    elif offsets is None and scales.dtype == tl.float16 and tl.bfloat16 == TYPE and IS_INTEGER:
        # The least bfloat16 is 2^-133, so these values are 64 times too small. It takes two
        # bfloat16s to hold a float16.
        ones = tl.full(pairs.shape, 1.0, tl.float32)
        values = _fma_in_pairs(pairs, _both(ones * 2.0**127), _both(ones * (-FORMAT.zero / 64)))
        scales = scales.to(tl.float32) * 64
        high = (scales.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        rest = _fma_in_pairs(values, _both(scales - high), tl.zeros_like(pairs))
        weights = _halves(_fma_in_pairs(values, _both(scales), rest), TYPE)
    elif IS_INTEGER and tl.float32 != TYPE and (offsets is None or FORMAT.zero == 0):
        # The least float16 is 2^-24. The zero is a power of two, so its product is exact.
        codes, scales = _halves(pairs, tl.float16).to(tl.float32), scales.to(tl.float32)
        weights = tl.fma(
            codes, scales * 2**24, scales * -FORMAT.zero if offsets is None else offsets
        )
    elif offsets is None:
        weights = _centred(pairs, FORMAT).to(tl.float32) * scales.to(tl.float32)
    else:
        weights = tl.fma(_centred(pairs, FORMAT).to(tl.float32), scales.to(tl.float32), offsets)
    return weights


@triton.jit
def _centred(pairs, FORMAT: tl.constexpr):
    """The exact values in float16, of pairs of integer codes or of what `_values` gave."""
    if FORMAT.values == "integer":  # by way of the low bits of 1024
        values = _halves(pairs | 0x6400 * _BOTH, tl.float16)
        values -= _constant(1024 + FORMAT.zero)
    else:
        values = _halves(pairs, tl.float16)
        if FORMAT.values == "e2m1":
            values *= _constant(_E2M1_FACTOR)
        elif FORMAT.values == "e4m3":
            values *= _constant(_E4M3_FACTOR)
    return values


@triton.jit
def _values(lines, table, step, FORMAT: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr):
    """[lines, INPUTS / 2] words that each hold two float16s, for codes that are not integers."""
    CODES: tl.constexpr = FORMAT.codes
    if FORMAT.values == "table":
        RUN: tl.constexpr = FORMAT.codes.per // 2
        entries = _items(lines, step, CODES, INPUTS, WHOLE)[:, :, None] * RUN
        entries = (entries + tl.arange(0, RUN)[None, None, :]).reshape(lines.shape[0], INPUTS // 2)
        pairs = _fetch(table, entries)
        if FORMAT.signs is not None:
            SIGNS: tl.constexpr = FORMAT.signs
            pairs ^= _items(lines, step, SIGNS, INPUTS, WHOLE) << 15
    elif FORMAT.values == "sign":
        pairs = (_items(lines, step, CODES, INPUTS, WHOLE) ^ _BOTH) << 15 | 0x3C00 * _BOTH
    else:
        SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
        SHIFT: tl.constexpr = _E2M1_SHIFT if FORMAT.values == "e2m1" else _E4M3_SHIFT
        pairs = _items(lines, step, CODES, INPUTS, WHOLE)
        pairs = (pairs & (SIGN - 1) * _BOTH) << SHIFT | (pairs & SIGN * _BOTH) << (16 - FORMAT.bits)
    return pairs


@triton.jit
def _header(lines, table, step, FIELD: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr):
    """A step's scales or offsets, in the type that they are stored in."""
    items = _items(lines, step, FIELD, INPUTS, WHOLE)
    if FIELD.bits == 8:
        floats = _fetch(table, items).to(tl.float32, bitcast=True)
    elif FIELD.bits == 16:
        floats = items.to(tl.int16).to(tl.float16, bitcast=True)
    else:
        floats = items.to(tl.float32, bitcast=True)
    return floats


@triton.jit
def _items(lines, step, FIELD: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr):
    """A step of a field, whose bits lie in up to three parts. Older versions have no recursion."""
    items = _bits(lines, step, FIELD, INPUTS, WHOLE)
    SECOND: tl.constexpr = FIELD.high
    if SECOND is not None:
        items |= _bits(lines, step, SECOND, INPUTS, WHOLE) << FIELD.bits
        THIRD: tl.constexpr = SECOND.high
        if THIRD is not None:
            items |= _bits(lines, step, THIRD, INPUTS, WHOLE) << (FIELD.bits + SECOND.bits)
    return items


@triton.jit
def _bits(lines, step, FIELD: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr):
    if FIELD.per == 1:
        bits = _paired_bits(lines, step, FIELD, INPUTS, WHOLE)
    else:
        bits = _ordered_bits(lines, step, FIELD, INPUTS, WHOLE)
    return bits


@triton.jit
def _paired_bits(lines, step, FIELD: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr):
    """[lines, INPUTS / 2]: a step of a paired field, with an item in each half of a word."""
    UNITS: tl.constexpr = INPUTS // FIELD.unit
    COUNT: tl.constexpr = INPUTS * FIELD.bits // 32
    words = _load(lines + FIELD.start, step * COUNT, COUNT, FIELD.words, WHOLE)
    pairs = _spread(words, 16, FIELD.bits) & ((1 << FIELD.bits) - 1) * _BOTH
    pairs = pairs.reshape(lines.shape[0], UNITS, 4, 2, FIELD.unit // 16).permute(0, 1, 4, 3, 2)
    return pairs.reshape(lines.shape[0], INPUTS // 2)


@triton.jit
def _ordered_bits(lines, step, FIELD: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr):
    """[lines, items]: a step of any other field. One item may serve several steps."""
    BITS: tl.constexpr = (INPUTS + FIELD.per - 1) // FIELD.per * FIELD.bits
    first, start = step * INPUTS // FIELD.per if FIELD.per > INPUTS else step, lines + FIELD.start
    if BITS == 16:
        # Only whole words are loaded ahead. Masks choose the half, since a scalar may not.
        half = first + tl.zeros((1, 1), tl.int32)
        cells, inside = start[:, None] + half // 2, half < 2 * FIELD.words
        low = tl.load(cells, inside & (half % 2 == 0), 0)
        high = tl.load(cells, inside & (half % 2 == 1), 0)
        items = _spread(low & 0xFFFF | high >> 16, 16, FIELD.bits)
    else:
        words = _load(start, first * (BITS // 32), BITS // 32, FIELD.words, WHOLE)
        items = _spread(words, 32, FIELD.bits)
    if FIELD.bits < 16:
        items &= (1 << FIELD.bits) - 1
    return items


@triton.jit
def _load(starts, first, COUNT: tl.constexpr, END: tl.constexpr, WHOLE: tl.constexpr):
    at = (first + tl.arange(0, COUNT))[None, :]
    return tl.load(starts[:, None] + at) if WHOLE else tl.load(starts[:, None] + at, at < END, 0)


@triton.jit
def _spread(words, SIZE: tl.constexpr, BITS: tl.constexpr):
    """Follows each word with its shifts by BITS, 2 * BITS and so on, up to SIZE."""
    for level in tl.static_range(1, 6):
        if SIZE >> level >= BITS:
            words = tl.interleave(words, words >> (SIZE >> level))
    return words


@triton.jit
def _halves(pairs, TYPE: tl.constexpr):
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(TYPE, bitcast=True)


@triton.jit
def _fma_in_pairs(a, b, c):
    """a * b + c for words of two bfloat16s, which `tl.fma` would take one at a time."""
    if _IS_INTERPRETED:
        a, b, c = _halves(a, tl.bfloat16), b + 0 * a, c + 0 * a
        halves = tl.fma(a, _halves(b, tl.bfloat16), _halves(c, tl.bfloat16))
        low, high = halves.to(tl.uint16, bitcast=True).to(tl.int32).reshape(*b.shape, 2).split()
        words = low | high << 16
    else:
        ASM: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
        words = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    return words


@triton.jit
def _both(floats):
    """Words with a float32's upper half, which is a bfloat16, in both of theirs."""
    bits = floats.to(tl.uint32, bitcast=True)
    return (bits & 0xFFFF0000 | bits >> 16).to(tl.int32, bitcast=True)


@triton.jit
def _constant(VALUE: tl.constexpr):
    return tl.full((1,), VALUE, tl.float16)


@triton.jit
def _column(header):
    return header.reshape(header.shape[0], header.shape[1], 1)


@triton.jit
def _less(items, ZERO: tl.constexpr):
    """items - ZERO in float32, by way of the low bits of 2^23."""
    floats = (items | 0x4B000000).to(tl.float32, bitcast=True)
    return floats - 2**23 - ZERO if ZERO % 1 != 0 else floats - (2**23 + ZERO)


@triton.jit
def _fetch(table, index):
    return tl.load(table.to(tl.pointer_type(tl.int32)) + index)
