"""Matrices on a torch device, as floats or packed."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun.backends.backend import Precision
from forerun.backends.ops import Linear, Matrix
from forerun.backends.quantized_weight import BlockSpec, CodeSpec, QuantizedWeight
from forerun.backends.torch import ggml_formats, packing, quantizer
from forerun.backends.torch.packing import WHOLE_ROW, Format

# Bounds the memory that quantizing or expanding a matrix takes on the way.
_WEIGHTS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Weight:
    """One matrix [outputs, inputs] on a device."""

    values: Tensor  # floats, or the words of `format`
    inputs: int
    format: Format | None = None
    permutation: Tensor | None = None  # column i multiplies input permutation[i]
    balance: Tensor | None = None  # column i multiplies input i times balance[i]

    @property
    def table(self) -> Tensor | None:
        return ggml_formats.table_on(self.values.device, self.format.table) if self.format else None

    def rows(self, index: slice | Tensor) -> "Weight":
        return replace(self, values=self.values[index])

    def floats(self) -> Tensor:
        """In float32, with the columns as they are stored."""
        if self.format is None:
            return self.values.float()
        return packing.expand(self.format, self.values, self.table, self.inputs)

    def look_up(self, index: Tensor) -> Tensor:
        """Rows of the matrix that was loaded, in float32."""
        return self.as_loaded(self.rows(index).floats())

    def as_loaded(self, rows: Tensor) -> Tensor:
        """Stored rows, without their balance and with their columns in the inputs' order."""
        if self.balance is not None:
            rows = rows * self.balance
        return rows if self.permutation is None else rows[:, self.permutation.argsort()]

    def prepare(self, x: Tensor) -> Tensor:
        """The inputs as the stored columns expect them."""
        if self.permutation is not None:
            x = x.index_select(1, self.permutation)
        return x if self.balance is None else x * self.balance

    def multiply(self, x: Tensor, packed_type: torch.dtype = torch.float32) -> Tensor:
        """x @ weight.T as float32. Packed weights are expanded, and multiplied in `packed_type`."""
        if self.format is None:
            return functional.linear(x.to(self.values.dtype), self.values).float()
        x = self.prepare(x).to(packed_type)
        parts = (self.rows(part).floats() for part in _slices(len(self.values), self.inputs))
        return torch.cat([functional.linear(x, part.to(x.dtype)) for part in parts], -1).float()

    def is_like(self, other: "Weight") -> bool:
        """Whether the two can be rows of one matrix."""
        return (
            self.kind == other.kind
            and _same(self.permutation, other.permutation)
            and _same(self.balance, other.balance)
        )

    def above(self, others: Sequence["Weight"]) -> "Weight":
        return replace(self, values=torch.cat([each.values for each in (self, *others)]))

    @property
    def kind(self) -> tuple[object, ...]:
        tensors = self.values, self.permutation, self.balance
        return self.format, *(None if t is None else t.dtype for t in tensors)


@dataclass(frozen=True)
class Product:
    """Layers over one input, as one matrix."""

    weight: Weight
    bias: Tensor | None
    widths: list[int]


class Stack(NamedTuple):
    """Matrices of one shape and format, one below another. Each prepares its input its own way."""

    weight: Weight
    permutations: Tensor | None  # [matrices, inputs]
    balances: Tensor | None


class TorchWeights:
    """A model's matrices and vectors on a device, fused or stacked on first use.

    With `float16_only`, for a GPU whose tensor cores take nothing else, that stands in for
    bfloat16, and packed weights are multiplied in it.
    """

    def __init__(
        self, device: torch.device, precision: Precision, float16_only: bool = False
    ) -> None:
        self.device = device
        self.precision = precision
        self._float16_only = float16_only and not precision.exact
        self.plain_type = torch.float16 if self._float16_only else torch.float32
        self.matrices: dict[Matrix, Weight] = {}
        # By the array's id. The entry holds the array, so that the id is never used again.
        self._vectors: dict[int, tuple[NDArray[Any], Tensor]] = {}
        self._products: dict[tuple[Linear, ...], list[Product]] = {}
        self._stacks: dict[tuple[Matrix, ...], Stack] = {}
        self._stacked_layers: dict[tuple[Linear, ...], tuple[Stack, Tensor | None] | None] = {}

    @cached_property
    def input_type(self) -> torch.dtype:
        """What a GPU multiplies in: the weights' own type, or a 16-bit one for packed ones."""
        types = {weight.values.dtype for weight in self.matrices.values()}
        if self.precision.exact or types == {torch.float32}:
            return torch.float32
        return torch.float16 if torch.float16 in types else torch.bfloat16

    def add(self, matrix: Matrix) -> None:
        """Reads the matrix, whose `read` may give any view, such as a slice of a larger one."""
        weight = _read(matrix, self.precision, self.device, self.matrices)
        if self._float16_only and weight.values.dtype == torch.bfloat16:
            weight = replace(weight, values=_as_float16(weight.values))
        self.matrices[matrix] = weight

    def vector(self, array: NDArray[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        if id(array) not in self._vectors:
            self._vectors[id(array)] = array, to_tensor(array, self.device).to(dtype)
        return self._vectors[id(array)][1]

    def optional(self, array: NDArray[np.float32] | None) -> Tensor | None:
        return None if array is None else self.vector(array)

    def products(self, layers: tuple[Linear, ...]) -> list[Product]:
        """One product for all the layers if their formats allow it, or else one for each."""
        if layers not in self._products:
            first, *others = (self.matrices[layer.matrix] for layer in layers)
            groups = [layers] if all(map(first.is_like, others)) else [(one,) for one in layers]
            self._products[layers] = list(map(self._join, groups))
            if others and self.device.type == "cpu":
                _return_freed_memory()
        return self._products[layers]

    def stack(self, matrices: tuple[Matrix, ...]) -> Stack:
        if matrices not in self._stacks:
            members = [self.matrices[matrix] for matrix in matrices]
            if len({member.kind for member in members}) > 1:
                raise ValueError("the experts of a layer are stored in different formats")
            orders = [w.permutation.long() for w in members if w.permutation is not None]
            balances = [w.balance for w in members if w.balance is not None]
            extras = (torch.stack(parts) if parts else None for parts in (orders, balances))
            self._stacks[matrices] = Stack(self._gather(matrices), *extras)
        return self._stacks[matrices]

    def stacked_layers(self, layers: tuple[Linear, ...]) -> tuple[Stack, Tensor | None] | None:
        """The layers' matrices and biases as a stack, if they are of one shape and format."""
        if layers not in self._stacked_layers:
            matrices = tuple(layer.matrix for layer in layers)
            is_even = len({(one.outputs, self.matrices[one].kind) for one in matrices}) == 1
            stacked = (self.stack(matrices), self._joined_bias(layers)) if is_even else None
            self._stacked_layers[layers] = stacked
        return self._stacked_layers[layers]

    def _gather(self, matrices: Sequence[Matrix]) -> Weight:
        """Moves the matrices into one, of which each is then a view."""
        first, *others = (self.matrices[matrix] for matrix in matrices)
        if not others:
            return first
        whole, start = first.above(others), 0
        for matrix in matrices:
            own, part = self.matrices[matrix], whole.rows(slice(start, start + matrix.outputs))
            self.matrices[matrix] = replace(part, permutation=own.permutation, balance=own.balance)
            start += matrix.outputs
        return whole

    def _join(self, layers: tuple[Linear, ...]) -> Product:
        weight = self._gather([layer.matrix for layer in layers])
        widths = [layer.matrix.outputs for layer in layers]
        return Product(weight, self._joined_bias(layers), widths)

    def _joined_bias(self, layers: Sequence[Linear]) -> Tensor | None:
        if all(layer.bias is None for layer in layers):
            return None
        biases = [
            np.zeros(layer.matrix.outputs, np.float32) if layer.bias is None else layer.bias
            for layer in layers
        ]
        return to_tensor(np.concatenate(biases), self.device)


def weight_bytes(matrix: Matrix, precision: Precision) -> int:
    if form := format_of(matrix, precision):
        return matrix.outputs * form.words * 4
    return matrix.outputs * matrix.inputs * _float_type(matrix, precision).itemsize


def to_tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    """A contiguous copy."""
    # torch takes neither numpy's bfloat16 nor memory that cannot be written.
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of under 32 MiB, such as the matrices that were just joined."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _float_type(matrix: Matrix, precision: Precision) -> torch.dtype:
    name = "float32" if precision.exact else precision.format_of(matrix)
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _as_float16(floats: Tensor) -> Tensor:
    limits = torch.finfo(torch.float16)
    return floats.float().clamp_(limits.min, limits.max).half()


def format_of(matrix: Matrix, precision: Precision) -> Format | None:
    """How the matrix is packed, unless it is held as floats."""
    spec, inputs = matrix.quant_spec, matrix.inputs
    if isinstance(spec, BlockSpec):
        _, _, shapes, settings = ggml_formats.BLOCK_FORMATS[spec.block_type]
        factors = {"factors": (32, WHOLE_ROW)} if spec.has_factors else {}
        return Format.of(inputs, {**shapes, **factors}, **settings)
    if spec is None:
        if not (name := precision.format_of(matrix)).startswith("int"):
            return None
        bits = int(name.removeprefix("int"))
        shapes = {"codes": (bits, 1), "scales": (16, quantizer.GROUP)}
        return Format.of(inputs, shapes, zero=2 ** (bits - 1))

    # A group that is no power of two repeats its scale.
    per = WHOLE_ROW if spec.group >= inputs else spec.group & -spec.group
    header = {"scales": (32 if spec.wide_scales else 16, per)}
    if spec.has_offsets:
        header["offsets"] = 32, per
    elif per == WHOLE_ROW:  # it is cheaper to scale the sum
        header = {"factors": (32, per)}
    settings = {"values": "e4m3"} if spec.is_fp8 else {"zero": 2 ** (spec.bits - 1)}
    return Format.of(inputs, {"codes": (spec.bits, 1), **header}, **settings)


def _read(
    matrix: Matrix, precision: Precision, device: torch.device, earlier: Mapping[Matrix, Weight]
) -> Weight:
    spec, form = matrix.quant_spec, format_of(matrix, precision)
    if form is None:
        floats, dtype = to_tensor(matrix.read(), device), _float_type(matrix, precision)
        is_narrowed = dtype == torch.float16 != floats.dtype
        return Weight(_as_float16(floats) if is_narrowed else floats.to(dtype), matrix.inputs)

    order = balance = None
    if isinstance(spec, BlockSpec):
        blocks, factors, order = spec.read_blocks()
        items_of = partial(_block_items, matrix.name, spec, blocks, factors, device)
    elif spec:
        stored = spec.read()
        order, items_of = stored.permutation, partial(_code_items, spec, form, stored, device)
    else:
        floats = to_tensor(matrix.read(), device)
        if precision.quantization == "int4":  # an int8 matrix among them may be another's guide
            guide = earlier.get(matrix.guide) if matrix.guide else None
            balance = guide.balance if guide else None
            balance = quantizer.balance_of(floats) if balance is None else balance
        items_of = partial(_quantized_items, floats, balance, form.bits)

    words = torch.empty(matrix.outputs, form.words, dtype=torch.int32, device=device)
    for rows in _slices(matrix.outputs, matrix.inputs):
        words[rows] = packing.pack(form, items_of(rows))
    permutation = None if order is None else to_tensor(order, device)
    return Weight(words, matrix.inputs, form, permutation, balance)


def _block_items(
    name: str,
    spec: BlockSpec,
    blocks: NDArray[np.uint8],
    factors: NDArray[np.float32] | None,
    device: torch.device,
    rows: slice,
) -> dict[str, Tensor]:
    items = ggml_formats.items_of(to_tensor(blocks[rows], device), spec.block_type)
    if not ggml_formats.is_finite(items, spec.block_type):
        raise spec.damaged(f"in {name}, a scale is not finite")
    return items if factors is None else items | {"factors": to_tensor(factors[rows, None], device)}


def _code_items(
    spec: CodeSpec, form: Format, stored: QuantizedWeight, device: torch.device, rows: slice
) -> dict[str, Tensor]:
    def header(values: NDArray[np.float32], field: packing.Field) -> Tensor:
        groups = np.arange(0, stored.codes.shape[1], field.per) // spec.group
        floats = to_tensor(values[rows][:, groups], device)
        return floats.half() if field.bits == 16 else floats.float()

    fields = {"scales": stored.scales, "factors": stored.scales, "offsets": stored.offsets}
    return {"codes": to_tensor(stored.codes[rows], device)} | {
        name: header(values, field)
        for name, values in fields.items()
        if values is not None and (field := getattr(form, name))
    }


def _quantized_items(
    floats: Tensor, balance: Tensor | None, bits: int, rows: slice
) -> dict[str, Tensor]:
    part = floats[rows].float()
    codes, scales = quantizer.quantize(part if balance is None else part / balance, bits)
    return {"codes": codes, "scales": scales}


def _slices(outputs: int, inputs: int) -> list[slice]:
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    return [slice(start, start + step) for start in range(0, outputs, step)]


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))
