"""Hands a model its weights, checking each against the shape that its config implies."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Linear, Matrix, Norm
from forerun.checkpoints.tensors import StoredTensor
from forerun.errors import ModelError

FLOAT_TYPES = ("float32", "bfloat16", "float16")


class WeightReader:
    """Vectors are read at once. Matrices are only listed, for a backend to load."""

    def __init__(self, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.matrices: list[Matrix] = []
        self._name = name
        self._tensors = tensors
        self._used: set[str] = set()

    def unused(self) -> list[str]:
        return sorted(set(self._tensors) - self._used)

    def ignore(self, name: str) -> None:
        """Marks a tensor that checkpoints may hold but that adds nothing, such as a tied copy."""
        self._used.add(name)

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._tensors.get(name)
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
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelError(
                f"{self._name} stores {name} as {tensor.dtype}; use a checkpoint in "
                f"{', '.join(FLOAT_TYPES)}."
            )
        self._used.add(name)
        return tensor

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return np.array(self.tensor(name, size).read(), np.float32)

    def matrix(self, name: str, outputs: int, inputs: int, sensitive: bool = False) -> Matrix:
        tensor = self.tensor(f"{name}.weight", outputs, inputs)
        self.matrices.append(Matrix(name, outputs, inputs, tensor.dtype, tensor.read, sensitive))
        return self.matrices[-1]

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        matrix = self.matrix(name, outputs, inputs)
        return Linear(matrix, self.vector(f"{name}.bias", outputs) if bias else None)

    def rms_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), epsilon)


class ShapeReader(WeightReader):
    """Has every tensor that is asked for, so that a model can be sized before its download."""

    def __init__(self, name: str, dtype: str) -> None:
        super().__init__(name, {})
        self._dtype = dtype

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        return StoredTensor(shape, self._dtype, lambda: np.zeros(shape, np.float32))
