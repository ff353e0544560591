"""Hands draft heads their weights, strictly: every tensor is used, and none has a default."""

import re
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Linear, Matrix
from forerun.checkpoints.quantized.scheme import Scheme
from forerun.checkpoints.stored import StoredTensor
from forerun.checkpoints.weight_reader import FLOAT_TYPES, WeightReader
from forerun.errors import ModelError
from forerun.models.model import Model

# Vocabularies of one family differ by padding and a few added tokens: by no more than this.
_PADDING = 128
_PADDING_SHARE = 1 / 64


class HeadsReader(WeightReader):
    """The tensors of heads for the target `base`, whose ids from `known_tokens` up are padding."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, StoredTensor],
        base: Model,
        known_tokens: int,
        scheme: Scheme | None = None,
    ) -> None:
        super().__init__(name, tensors, scheme)
        self.name = name
        self.base = base
        self.borrowed: list[Matrix] = []  # of the target
        self.vectors: dict[str, NDArray[np.float32]] = {}  # by name, for training to update
        # By the name of a matrix that is read in parts: each part's name, and its rows there.
        self.splits: dict[str, dict[str, NDArray[np.intp]]] = {}
        self._known_tokens = min(known_tokens, base.vocab_size)

    def matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self._tensors if (match := re.fullmatch(pattern, name))]

    def count(self, pattern: str) -> int:
        """One more than the highest number that the pattern's group finds in any name."""
        return 1 + max((int(match[1]) for match in self.matches(pattern)), default=-1)

    def prefix(self, *choices: str) -> str:
        """The first of these that any name starts with, or nothing."""
        found = (choice for choice in choices if self.matches(re.escape(choice) + ".*"))
        return next(found, "")

    def tensor(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> StoredTensor:
        stored = self._tensors.get(name)
        if stored and stored.shape != shape:
            raise self.misfit(name, list(shape))
        return super().tensor(name, *shape, types=types)

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        self.vectors[name] = super().vector(name, *shape)
        return self.vectors[name]

    def split(
        self, layer: Linear, parts: Mapping[str, NDArray[np.intp]], sensitive: Collection[str] = ()
    ) -> list[Linear]:
        layers = super().split(layer, parts, sensitive)
        names = (own.matrix.name for own in layers)
        self.splits[layer.matrix.name] = dict(zip(names, parts.values(), strict=True))
        return layers

    def misfit(self, name: str, wanted: object) -> ModelError:
        return ModelError(
            f"{self.name} holds {name} as {list(self._tensors[name].shape)}, but {wanted} is "
            f"needed beside this model (hidden size {self.base.hidden_size}, "
            f"{self.base.vocab_size} tokens); use heads that were made for it."
        )

    def token_table(self, name: str, width: int) -> Matrix:
        """A matrix with a row for each of the target's tokens, give or take padding."""
        stored, rows = self._tensors.get(f"{name}.weight"), self.base.vocab_size
        if stored and stored.shape[1:] == (width,):
            slack = int(rows * _PADDING_SHARE)
            if self._known_tokens - slack <= stored.shape[0] <= rows + max(slack, _PADDING):
                rows = stored.shape[0]
        return self.table(name, rows, width)

    def projection(self, name: str, width: int, token_map: NDArray[np.int64] | None) -> Linear:
        """An LM head, with a logit for each entry of the map or, without one, for each token."""
        key = f"{name}.weight"
        stored = self._tensors.get(key)
        rows = stored.shape[0] if stored and stored.shape[1:] == (width,) else None
        if token_map is None:
            if rows and rows < self._known_tokens - int(self.base.vocab_size * _PADDING_SHARE):
                raise VocabularyMapError(
                    f"{self.name} holds {key} as {[rows, width]} where this model needs "
                    f"{[self.base.vocab_size, width]}, and has no vocabulary map (token_map or "
                    "d2t); restore that tensor, or use heads that were made for this model."
                )
            return Linear(self.token_table(name, width))
        if stored and rows and rows > max(len(token_map), token_map.max()):
            whole = stored.read
            shape = len(token_map), width
            self._tensors[key] = StoredTensor(shape, stored.dtype, lambda: whole()[token_map])
        return Linear(self.table(name, len(token_map), width))

    def token_map(self) -> NDArray[np.int64] | None:
        """The target's id for each draft logit. `token_map` holds ids, and `d2t` offsets."""
        name = next((name for name in ("token_map", "d2t") if self.has(name)), None)
        if name is None:
            return None
        ids = self._integers(name)
        if name == "d2t":
            ids = ids + np.arange(len(ids))
        size = self.base.vocab_size
        if ids.min() < 0 or ids.max() >= size + _PADDING:
            raise self._bad_map(name, f"leads outside the model's {size} tokens")
        if len(np.unique(ids)) < len(ids):
            raise self._bad_map(name, "leads to some tokens twice")
        if self.has("t2d") and not np.array_equal(self._integers("t2d").nonzero()[0], np.sort(ids)):
            raise self._bad_map(name, "leads to other tokens than t2d marks")
        return ids

    def borrow(self, matrix: Matrix) -> Matrix:
        if matrix not in self.borrowed:
            self.borrowed.append(matrix)
        return matrix

    def borrow_head(self) -> Linear:
        self.borrow(self.base.head.matrix)
        return self.base.head

    def check_all_used(self, description: str) -> None:
        if unused := self.unused():
            listed = ", ".join(f"{name} {list(self._tensors[name].shape)}" for name in unused[:5])
            more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
            raise ModelError(
                f"{self.name} was read as {description}, which leaves no use for {listed}{more}; "
                "check that its weights and config.json belong together."
            )

    def _integers(self, name: str) -> NDArray[np.int64]:
        stored = self._tensors[name]
        if len(stored.shape) != 1 or not stored.shape[0] or "float" in stored.dtype:
            raise self._bad_map(name, f"is {stored.dtype} {list(stored.shape)}, no list of ids")
        self.ignore(name)
        return np.array(stored.read(), np.int64)

    def _bad_map(self, name: str, fault: str) -> ModelError:
        return VocabularyMapError(
            f"In {self.name} the vocabulary map {name} {fault}; token_map must hold the model's "
            "ids, and d2t each id less its own index."
        )


class VocabularyMapError(ModelError):
    """Heads with a reduced vocabulary lack their map, or it cannot be right."""
