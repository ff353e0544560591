"""Matrices on a torch device, as floats or as integer codes."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun.backends.backend import Precision
from forerun.backends.ops import Linear, Matrix
from forerun.backends.torch import quantizer

# Bounds the memory that quantizing or expanding a matrix takes on the way.
_WEIGHTS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Weight:
    """One matrix [outputs, inputs] on a device.

    With `bits`, see `QuantizedWeight` for the formula; two 4-bit codes share a byte, the earlier
    one in its low half, and rows are padded to whole groups.
    """

    values: Tensor  # floats, or bytes of codes
    inputs: int
    bits: int = 0
    group: int = 0
    scales: Tensor | None = None  # [outputs, groups]
    offsets: Tensor | None = None  # [outputs, groups]
    permutation: Tensor | None = None  # column i multiplies input permutation[i]
    balance: Tensor | None = None  # column i multiplies input i times balance[i]

    def rows(self, index: slice | Tensor) -> "Weight":
        return self._with(lambda name: getattr(self, name)[index])

    def floats(self) -> Tensor:
        """In float32, with the columns as they are stored."""
        if self.scales is None:
            return self.values.float()
        codes = self.values
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        groups = codes.reshape(len(codes), -1, self.group).float().sub_(2 ** (self.bits - 1))
        groups *= self.scales[..., None]
        if self.offsets is not None:
            groups += self.offsets[..., None]
        return groups.flatten(1)[:, : self.inputs]

    def look_up(self, index: Tensor) -> Tensor:
        """Rows of the matrix that was loaded, in float32."""
        rows = self.rows(index).floats()
        if self.balance is not None:
            rows = rows * self.balance
        return rows if self.permutation is None else rows[:, self.permutation.argsort()]

    def prepare(self, x: Tensor) -> Tensor:
        """The inputs as the stored columns expect them."""
        if self.permutation is not None:
            x = x.index_select(1, self.permutation)
        return x if self.balance is None else x * self.balance

    def multiply(self, x: Tensor) -> Tensor:
        """x @ weight.T, in float32."""
        if not self.bits:
            return functional.linear(x.to(self.values.dtype), self.values).float()
        x = self.prepare(x).float()
        parts = _slices(len(self.values), self.inputs)
        return torch.cat([functional.linear(x, self.rows(part).floats()) for part in parts], -1)

    def is_like(self, other: "Weight") -> bool:
        """Whether the two can be rows of one matrix."""
        return (
            self.kind == other.kind
            and _same(self.permutation, other.permutation)
            and _same(self.balance, other.balance)
        )

    def above(self, others: Sequence["Weight"]) -> "Weight":
        return self._with(lambda name: torch.cat([getattr(w, name) for w in (self, *others)]))

    @property
    def kind(self) -> tuple[object, ...]:
        tensors = self.values, self.scales, self.offsets, self.permutation, self.balance
        return self.bits, self.group, *(None if t is None else t.dtype for t in tensors)

    def _with(self, new: Callable[[str], Any]) -> "Weight":
        """Replaces each tensor that has a row for each output."""
        names = [
            name for name in ("values", "scales", "offsets") if getattr(self, name) is not None
        ]
        return replace(self, **{name: new(name) for name in names})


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
    """A model's matrices and vectors on a device, fused or stacked on first use."""

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device = device
        self.precision = precision
        self.matrices: dict[Matrix, Weight] = {}
        # By the array's id. The entry holds the array, so that the id is never used again.
        self._vectors: dict[int, tuple[NDArray[Any], Tensor]] = {}
        self._products: dict[tuple[Linear, ...], list[Product]] = {}
        self._stacks: dict[tuple[Matrix, ...], Stack] = {}
        self._stacked_layers: dict[tuple[Linear, ...], tuple[Stack, Tensor | None] | None] = {}

    @cached_property
    def input_type(self) -> torch.dtype:
        """What a GPU multiplies in: the weights' own type, or a 16-bit one for codes."""
        types = {weight.values.dtype for weight in self.matrices.values()}
        if self.precision.exact or types == {torch.float32}:
            return torch.float32
        return torch.float16 if torch.float16 in types else torch.bfloat16

    def add(self, matrix: Matrix) -> None:
        """Reads the matrix, whose `read` may give any view, such as a slice of a larger one."""
        self.matrices[matrix] = _read(matrix, self.precision, self.device, self.matrices)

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
    name = precision.format_of(matrix)
    if not name.startswith("int"):
        return matrix.outputs * matrix.inputs * _float_type(matrix, precision).itemsize
    group, header = quantizer.GROUP, 2
    if quant_spec := matrix.quant_spec:
        group, header = (
            quant_spec.group,
            (4 if quant_spec.wide_scales else 2) + 4 * quant_spec.has_offsets,
        )
    groups = -(-matrix.inputs // group)
    return matrix.outputs * groups * (group * int(name.removeprefix("int")) // 8 + header)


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


def _read(
    matrix: Matrix, precision: Precision, device: torch.device, earlier: Mapping[Matrix, Weight]
) -> Weight:
    if quant_spec := matrix.quant_spec:
        codes, scales, offsets, permutation = (
            None if part is None else to_tensor(part, device) for part in quant_spec.read()
        )
        assert codes is not None and scales is not None
        packed = _pack(codes, quant_spec.bits, quant_spec.group)
        scales = scales if quant_spec.wide_scales else scales.half()
        return Weight(
            packed, matrix.inputs, quant_spec.bits, quant_spec.group, scales, offsets, permutation
        )

    floats, name = to_tensor(matrix.read(), device), precision.format_of(matrix)
    if not name.startswith("int"):
        dtype = _float_type(matrix, precision)
        if dtype == torch.float16 != floats.dtype:
            floats = floats.float().clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return Weight(floats.to(dtype), matrix.inputs)

    bits, balance = int(name.removeprefix("int")), None
    if precision.quantization == "int4":  # an int8 matrix among them may be another's guide
        guide = earlier.get(matrix.guide) if matrix.guide else None
        balance = guide.balance if guide else None
        balance = quantizer.balance_of(floats) if balance is None else balance
    parts = []
    for rows in _slices(*floats.shape):
        part = floats[rows].float()
        codes, scales = quantizer.quantize(part if balance is None else part / balance, bits)
        packed = _pack(codes, bits, quantizer.GROUP)
        parts.append(Weight(packed, matrix.inputs, bits, quantizer.GROUP, scales, balance=balance))
    return parts[0].above(parts[1:])


def _pack(codes: Tensor, bits: int, group: int) -> Tensor:
    codes = functional.pad(codes, (0, -codes.shape[1] % group))
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


def _slices(outputs: int, inputs: int) -> list[slice]:
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    return [slice(start, start + step) for start in range(0, outputs, step)]


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))
