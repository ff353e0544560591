"""Hands a model its weights, checking each against the shape that its config implies."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Linear, Matrix, Norm
from forerun.checkpoints.quantized.scheme import FLOAT_TYPES as FLOAT_TYPES
from forerun.checkpoints.quantized.scheme import Parts, Scheme
from forerun.checkpoints.stored import StoredTensor, row_reader
from forerun.errors import ModelError

# A config with absurd counts must not take minutes to size. Both are well above any real model's.
_MOST_MATRICES = 2**17
_MOST_VECTOR_VALUES = 2**26
_LONGEST_SIDE = 2**24  # of a matrix, as the kernels index it
_ROWS_COMPARED = 16384
# Tables that the config implies, and scales for rounding KV and activations to few bits.
_BUFFERS: tuple[str, ...] = (".inv_freq", ".cos_cached", ".sin_cached", "._extra_state")
_BUFFERS += (".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".output_scale")
_BUFFERS += ("input_scale", "input_scale_ub", "input_global_scale", "activation_scale")
_BUFFERS += (".input_zero_point", ".k_zero_point", ".v_zero_point")


class WeightReader:
    """A checkpoint's tensors. Vectors are read at once, and matrices listed for a backend."""

    def __init__(
        self, name: str, tensors: Mapping[str, StoredTensor], scheme: Scheme | None = None
    ) -> None:
        self.matrices: list[Matrix] = []
        self.tables: set[Matrix] = set()  # those of them that `table` gave
        # For those that `split` gave: the whole matrix's name, and their rows in it.
        self.parts: dict[Matrix, tuple[str, NDArray[np.intp]]] = {}
        self.is_bare = False  # it was saved from the model's body, without the causal LM around it
        self.has_lm_head = True
        self._name = name
        self._tensors = dict(tensors)
        self._scheme = scheme
        self._used: set[str] = set()
        self._sensitive: set[str] = set()
        self._table_names: set[str] = set()
        self._renames: list[tuple[str, str]] = []

    def unused(self) -> list[str]:
        """The tensors that nothing has read, apart from those that never change a result."""
        return sorted(
            name for name in set(self._tensors) - self._used if not name.endswith(_BUFFERS)
        )

    def has(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def ignore(self, name: str) -> None:
        """Marks a tensor that checkpoints may hold but that adds nothing, such as a tied copy."""
        self._used.add(name)

    def ignore_under(self, *prefixes: str) -> None:
        self._used.update(name for name in self._tensors if name.startswith(prefixes))

    def mark_sensitive(self, *names: str) -> None:
        """Keeps these matrices, which are yet to be read, at 8 bits or more."""
        self._sensitive.update(names)

    def rename(self, prefix: str, new_prefix: str) -> None:
        """Replaces the prefix in every tensor's name that has it."""
        self._renames.append((prefix, new_prefix))
        self._tensors = {
            new_prefix + name.removeprefix(prefix) if name.startswith(prefix) else name: tensor
            for name, tensor in self._tensors.items()
        }

    def spellings_of(self, name: str) -> list[str]:
        """The name, and those from which `rename` could have made it."""
        names = [name]
        for old, new in reversed(self._renames):
            names += [old + own.removeprefix(new) for own in names if own.startswith(new)]
        return names

    def provide(self, name: str, tensor: StoredTensor) -> None:
        """Adds a tensor that is made from stored ones, such as one expert of a stack."""
        self._tensors[name] = tensor

    def wrap(self, wrapper: str, *parts: str) -> None:
        """Gives a bare model's tensors, which start with `parts`, the prefix of a causal LM's."""
        self.is_bare = any(name.startswith(parts) for name in self._tensors)
        for part in parts:
            self.rename(part, wrapper + part)

    def has_matrix(self, name: str) -> bool:
        """Whether the module is stored, as floats or quantized."""
        return self.has(f"{name}.weight") or self._has_codes(name)

    def is_copy(self, name: str, original: Matrix) -> bool:
        """Whether the module is stored as floats that equal the original's."""
        stored = self._tensors.get(f"{name}.weight")
        if not stored or stored.shape != (original.outputs, original.inputs) or original.quant_spec:
            return False
        if self._has_codes(name):
            return False
        # The first rows alone tell most heads from their embeddings.
        edges = 0, *range(1, original.outputs, _ROWS_COMPARED), original.outputs
        pair = stored, self._tensors[f"{original.name}.weight"]
        return all(
            _are_equal(*(tensor.rows(slice(start, end)).read() for tensor in pair))
            for start, end in pairwise(edges)
        )

    def tensor(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> StoredTensor:
        """A tensor of this shape. A quantized matrix or stack can stand for floats."""
        stored, module = self._tensors.get(name), name.removesuffix(".weight")
        if self._scheme and stored and stored.dtype not in FLOAT_TYPES and types == FLOAT_TYPES:
            scheme = self._scheme
            if len(shape) == 2 and scheme.has_codes(_Module(self, module)):
                return scheme.matrix(_Module(self, module), *shape)
            if len(shape) == 3 and stored.shape[:1] == shape[:1]:
                parts = [_Member(self, name, at) for at in range(shape[0])]
                if scheme.has_codes(parts[0]):
                    return StoredTensor.stack([scheme.matrix(own, *shape[1:]) for own in parts])
        return self._checked(name, stored, shape, types)

    def _checked(
        self, name: str, tensor: StoredTensor | None, shape: tuple[int, ...], types: tuple[str, ...]
    ) -> StoredTensor:
        if tensor is None:
            raise ModelError(
                f"{self._name} lacks the tensor {name} of shape {list(shape)}; check that its "
                "weights and config.json belong together."
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{self._name} holds {name} as {list(tensor.shape)} but its config implies "
                f"{list(shape)}; check that its weights and config.json belong together."
            )
        if tensor.dtype not in types:
            raise ModelError(
                f"{self._name} stores {name} as {tensor.dtype}; use a checkpoint that has it in "
                f"{', '.join(types)}."
            )
        self._used.add(name)
        return tensor

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small tensor of any shape, which stays in float32 whatever the weights' format."""
        return np.array(self.tensor(name, *shape).read(), np.float32)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """A matrix with a row for each token, position or expert: an embedding, an LM head or a
        router. Quantizers leave these as floats unless they say otherwise."""
        self._table_names.add(name)
        self.mark_sensitive(name)
        table = self.matrix(name, rows, width)
        self.tables.add(table)
        return table

    def lookup_table(self, name: str, rows: int, width: int) -> Matrix:
        """A table that is only looked up by token, and so need not be in memory."""
        table = self.table(name, rows, width)
        read_rows = self.unlisted(name, rows, width).read_rows
        read_rows = read_rows or (None if table.quant_spec else row_reader(table.read))
        self.matrices[-1] = replace(table, read_rows=read_rows)
        self.tables ^= {table, self.matrices[-1]}
        return self.matrices[-1]

    def matrix(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Matrix:
        """Lists a matrix. `transposed` is for floats that are stored as [inputs, outputs]."""
        tensor = self.unlisted(name, outputs, inputs, transposed)
        sensitive = name in self._sensitive
        matrix = Matrix(
            name, outputs, inputs, tensor.dtype, tensor.read, sensitive, tensor.quant_spec
        )
        self.matrices.append(matrix)
        return matrix

    def unlisted(
        self, name: str, outputs: int, inputs: int, transposed: bool = False
    ) -> StoredTensor:
        """A matrix, as floats or codes, that no backend is to load as it stands."""
        if max(outputs, inputs) > _LONGEST_SIDE:
            raise ModelError(
                f"{self._name} implies a {name} of {[outputs, inputs]}, too large to be a model's; "
                "check the sizes in its config.json."
            )
        if self._scheme and self._has_codes(name):
            tensor = self._scheme.matrix(_Module(self, name), outputs, inputs)
        elif transposed:
            tensor = self.tensor(f"{name}.weight", inputs, outputs).transposed()
        else:
            tensor = self.tensor(f"{name}.weight", outputs, inputs)
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        bias = self._tensors.get(f"{name}.bias")
        if tensor.quant_spec and bias and not bias.read().any():
            self.ignore(f"{name}.bias")
        return tensor

    def linear(
        self, name: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False
    ) -> Linear:
        matrix = self.matrix(name, outputs, inputs, transposed=transposed)
        return Linear(matrix, self.vector(f"{name}.bias", outputs) if bias else None)

    def linears(self, outputs: Mapping[str, int], inputs: int, bias: bool) -> list[Linear]:
        """Layers over one input, by name. The last guides the rounding of the others: values and
        up projections shrink their weights where inputs are large; queries and keys do not."""
        *names, last_name = outputs
        last = self.linear(last_name, outputs[last_name], inputs, bias)
        layers = []
        for name in names:
            layer = self.linear(name, outputs[name], inputs, bias)
            self.matrices[-1] = replace(layer.matrix, guide=last.matrix)
            layers.append(Linear(self.matrices[-1], layer.bias))
        return [*layers, last]

    def split(
        self, layer: Linear, parts: Mapping[str, NDArray[np.intp]], sensitive: Collection[str] = ()
    ) -> list[Linear]:
        """Lists these sets of a layer's outputs, by name, in its place. Where a stored matrix
        interleaves several projections, that spares every pass the sorting of its results.
        The parts that `sensitive` names are kept at 8 bits or more."""
        whole, layers = layer.matrix, []
        shape = whole.outputs, whole.inputs
        stored = StoredTensor(shape, whole.stored_type, whole.read, whole.quant_spec)
        for name, rows in parts.items():
            part = stored.rows(rows)
            own = replace(whole, name=f"{whole.name}.{name}", outputs=len(rows), read=part.read)
            is_sensitive = whole.sensitive or name in sensitive
            own = replace(own, quant_spec=part.quant_spec, sensitive=is_sensitive)
            self.parts[own] = whole.name, rows
            layers.append(Linear(own, None if layer.bias is None else layer.bias[rows]))
        at = self.matrices.index(whole)
        self.matrices[at : at + 1] = [part.matrix for part in layers]
        return layers

    def rms_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), epsilon)

    def layer_norm(self, name: str, size: int, epsilon: float) -> Norm:
        gain, bias = self.vector(f"{name}.weight", size), self.vector(f"{name}.bias", size)
        return Norm(gain, epsilon, bias, centred=True)

    def _has_codes(self, name: str) -> bool:
        return self._scheme is not None and self._scheme.has_codes(_Module(self, name))


def _are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.dtype == b.dtype:  # numpy compares 16-bit floats slowly
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.astype(np.float32), b.astype(np.float32))


class ShapeReader(WeightReader):
    """A reader that has every tensor asked for, so a model can be sized before its download."""

    def __init__(self, name: str, dtype: str, scheme: Scheme | None = None) -> None:
        super().__init__(name, {}, scheme)
        self._dtype = dtype
        self._vector_values = 0

    def tensor(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> StoredTensor:
        if len(self.matrices) > _MOST_MATRICES or self._vector_values > _MOST_VECTOR_VALUES:
            raise ModelError(
                f"{self._name} is too large to be a model; check the sizes in its config.json."
            )
        zeros = StoredTensor(shape, self._dtype, lambda: np.zeros(shape, np.float32))
        return self._tensors.get(name, zeros)  # one that was provided may be quantized

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        self._vector_values += math.prod(shape)
        return super().vector(name, *shape)

    def _has_codes(self, name: str) -> bool:
        is_table = name in self._table_names or name == "lm_head"
        if not self._scheme or self.has(f"{name}.weight"):
            return False
        return self._scheme.covers(_Module(self, name), by_default=not is_table)


class _Module(Parts):
    """The parts of a module that has tensors of its own."""

    def __init__(self, reader: WeightReader, name: str) -> None:
        self._reader = reader
        self.name = name
        self.spellings = reader.spellings_of(name)

    def stored(self, part: str) -> StoredTensor | None:
        return self._reader._tensors.get(self._full_name(part))

    def tensor(self, part: str, *shape: int, types: tuple[str, ...]) -> StoredTensor:
        return self._reader.tensor(self._full_name(part), *shape, types=types)

    def ignore(self, part: str) -> None:
        self._reader.ignore(self._full_name(part))

    def _full_name(self, part: str) -> str:
        own = f"{self.name}.{part}"
        if part == "weight_scale" and not self._reader.has(own):
            return re.sub(r"\.shard_\d+(?=\.weight_scale$)", "", own)  # one for a table's shards
        return own


class _Member(_Module):
    """The parts of one matrix in a stack of experts, whose scales are stacked likewise."""

    def __init__(self, reader: WeightReader, stack: str, index: int) -> None:
        super().__init__(reader, stack)
        self._index = index

    def stored(self, part: str) -> StoredTensor | None:
        stack = super().stored(part)
        if stack and math.prod(stack.shape) > 1:
            count = self._reader.shape_of(self.name)[0]
            return stack.at(self._index) if stack.shape[0] == count else None
        return stack

    def tensor(self, part: str, *shape: int, types: tuple[str, ...]) -> StoredTensor:
        return self._reader._checked(self._full_name(part), self.stored(part), shape, types)

    def _full_name(self, part: str) -> str:
        """The part weight_scale of a stack `up` is called up_weight_scale or up_scale."""
        long = f"{self.name}_{part}"
        return long if self._reader.has(long) else self.name + part.removeprefix("weight")
