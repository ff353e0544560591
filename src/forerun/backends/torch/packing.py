"""The one form in which a torch device holds every quantized format.

A matrix is [outputs, words] of int32. Each row holds a few fields, which are arrays of small
unsigned numbers, and

    weight = (value(code) * scale * (sub_scale - sub_zero) + offset * sub_offset) * factor

where a format leaves out what it lacks. This file packs and expands them in plain PyTorch, and
`kernels/unpacking.py` expands them within a kernel.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

WHOLE_ROW = 1 << 30  # as `Field.per`
LONGEST_STEP = 256  # the most inputs that a kernel expands at once

# A small float's bits, shifted by so many into a float16, give its value over this factor. GGML
# doubles E2M1's values, and halves their scales.
SMALL_FLOATS = {"e2m1": (9, 2.0**15), "e4m3": (7, 2.0**8)}

# How a code becomes a value: less `Format.zero`, as -1 or 1, as a small float, or from the table.
Values = Literal["integer", "sign", "e2m1", "e4m3", "table"]


@dataclass(frozen=True)
class Field:
    """Where an array's items lie in a row: their low bits here, and any others in `high`.

    Items lie in order from the low bits up, unless there is one for each input. Those are paired:
    each half of a word holds one of two neighbours, so that one instruction works on both. Within a
    `unit` of inputs, pair 8j + 4b + t lies in the order of (t, b, j). A thread then finds side by
    side, in whole words, just the weights that it gives a tensor core.
    """

    bits: int  # 1, 2, 4, 8, 16 or 32
    per: int  # the inputs that share an item; a power of two
    start: int  # in words
    words: int
    high: "Field | None" = None

    @property
    def unit(self) -> int:
        return _unit_of(self.bits, self.per)


def _unit_of(bits: int, per: int) -> int:
    """The fewest inputs whose items a kernel can load."""
    if per == 1:
        return 256 if bits == 1 else 128
    return 16 * per // bits if bits < 16 else 1


@dataclass(frozen=True)
class Format:
    """The fields of a packed matrix's rows."""

    words: int
    bits: int  # of a code
    least_step: int  # a kernel expands at least so many inputs at once
    codes: Field
    values: Values = "integer"
    zero: float = 0.0
    signs: Field | None = None  # 1 negates an entry of the table
    scales: Field | None = None  # 16- or 32-bit floats, or 8-bit indices into the table
    sub_scales: Field | None = None
    sub_zero: float = 0.0
    offsets: Field | None = None  # 16- or 32-bit floats
    sub_offsets: Field | None = None
    factors: Field | None = None  # one float32
    table: str = ""  # the name of its table, if it has one

    @staticmethod
    def of(inputs: int, shapes: Mapping[str, tuple[int, int]], **settings: Any) -> "Format":
        """Lays out a row. `shapes` gives each field's bits, and the inputs that share an item."""
        fields: dict[str, Any] = {}
        end, least_step = 0, 128
        for name, (bits, per) in shapes.items():
            planes = []
            for width in (width for width in (32, 16, 8, 4, 2, 1) if bits & width):
                # What a kernel loads at once starts on a multiple of its size, up to 16 bytes.
                alignment = min(4, max(1, LONGEST_STEP * width // (32 * per)))
                unit = _unit_of(width, per)
                size = _round_up(inputs, max(unit, per)) // per * width
                start, words = _round_up(end, alignment), _round_up(size, 32 * alignment) // 32
                planes.append((width, per, start, words))
                end, least_step = start + words, max(least_step, unit)
            for plane in reversed(planes):
                fields[name] = Field(*plane, high=fields.get(name))
        return Format(_round_up(end, 4), shapes["codes"][0], least_step, **fields, **settings)


def pack(form: Format, items: Mapping[str, Tensor]) -> Tensor:
    """Rows of words, from each field's items [outputs, any count]. Floats are taken as bits."""
    codes = items["codes"]
    rows = codes.new_zeros(len(codes), 4 * form.words, dtype=torch.uint8)
    for name, own in items.items():
        field = getattr(form, name)
        while field:
            rows[:, 4 * field.start :][:, : 4 * field.words] = _bytes_of(own, field)
            own, field = own >> field.bits if field.high else own, field.high
    return rows.view(torch.int32)


def expand(form: Format, words: Tensor, table: Tensor | None, inputs: int) -> Tensor:
    """The weights [outputs, inputs] in float32."""
    rows = words.view(torch.uint8)

    def items(field: Field) -> Tensor:
        return _items_of(rows, field, -(-inputs // field.per))

    def spread(own: Tensor, per: int) -> Tensor:
        """[outputs, runs, 1], for the runs that the weights are viewed as."""
        return own[:, torch.arange(runs, device=own.device) // (per // run), None].float()

    def header(field: Field, sub: Field | None, sub_zero: float) -> Tensor:
        own = items(field)
        if field.bits == 8:
            assert table is not None
            own = table[own.long()]
        own = spread(own, field.per)
        return own * (spread(items(sub), sub.per) - sub_zero) if sub else own

    weights = _values_of(form, items(form.codes), table)[:, :inputs]
    if form.signs:
        weights = weights.where(items(form.signs) == 0, -weights)
    if form.scales:
        run = min((form.sub_scales or form.scales).per, inputs)
        runs = -(-inputs // run)
        weights = functional.pad(weights, (0, runs * run - inputs)) if inputs % run else weights
        weights = weights.unflatten(1, (runs, run))
        weights *= header(form.scales, form.sub_scales, form.sub_zero)
        if form.offsets:
            weights += header(form.offsets, form.sub_offsets, 0.0)
        weights = weights.flatten(1)[:, :inputs]
    return weights * items(form.factors) if form.factors else weights


def split_bytes(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """The small numbers in bytes [rows, count]: the lowest of each of a run of bytes, then the
    next lowest, and so on, run after run."""
    runs = data.reshape(len(data), -1, run)
    parts = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(parts, 2).flatten(1)


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _values_of(form: Format, codes: Tensor, table: Tensor | None) -> Tensor:
    if form.values == "integer":
        return codes.float().sub_(form.zero)
    if form.values == "sign":
        return codes.float().mul_(2).sub_(1)
    if form.values == "table":
        assert table is not None
        return table[codes.long()].flatten(1).float()
    shift, factor = SMALL_FLOATS[form.values]
    codes, sign = codes.short(), 1 << (form.bits - 1)
    halves = (codes & (sign - 1)) << shift | (codes & sign) << (16 - form.bits)
    return halves.view(torch.float16).float().mul_(factor)


def _bytes_of(items: Tensor, field: Field) -> Tensor:
    count = field.words * 32 // field.bits
    items = functional.pad(items, (0, count - items.shape[1]))  # which may also cut
    if field.bits > 8:
        return items.contiguous().view(torch.uint8)
    items = items & (2**field.bits - 1)
    if field.per > 1:
        return _joined(items.byte().view(len(items), -1, 8 // field.bits), field.bits)
    pairs = items.short().view(torch.int32).view(len(items), -1, 16 // field.bits, 8)
    words = _joined(pairs, field.bits).view(len(items), -1, _words_side_by_side(field), 2, 4)
    return words.transpose(2, 4).flatten(1).view(torch.uint8)


def _joined(items: Tensor, bits: int) -> Tensor:
    """Puts the items along the third dimension side by side, from the low bits up."""
    joined: Tensor = items[:, :, 0]
    for place in range(1, items.shape[2]):
        joined = joined | items[:, :, place] << place * bits
    return joined


def _items_of(rows: Tensor, field: Field, count: int) -> Tensor:
    data = rows[:, 4 * field.start :][:, : 4 * field.words]
    if field.bits > 8:
        return data.view(torch.float16 if field.bits == 16 else torch.float32)[:, :count]
    if field.per == 1:
        words = data.view(torch.int32).unflatten(1, (-1, 4, 2, _words_side_by_side(field)))
        words, mask = words.transpose(2, 4).flatten(1), (2**field.bits - 1) * 0x10001
        shifts = range(0, 16, field.bits)
        pairs = [((words >> shift) & mask).unflatten(1, (-1, 8)) for shift in shifts]
        items = torch.stack(pairs, 2).flatten(1).view(torch.int16)
    else:
        items = (split_bytes(data, field.bits) if field.bits < 8 else data).short()
    items = items[:, :count]
    return items | _items_of(rows, field.high, count) << field.bits if field.high else items


def _words_side_by_side(field: Field) -> int:
    """The words of a paired field's unit that have the same t and b."""
    return field.unit * field.bits // 256
