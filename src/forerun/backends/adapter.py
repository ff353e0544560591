"""A LoRA adapter as the backends take it: low-rank updates of some of a model's matrices.

A `Span` names its adapter, so one program serves every adapter, and any mixture of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from forerun.backends.ops import Matrix

LARGEST_RANK = 1024

_Loaded = TypeVar("_Loaded")


class LowRank(NamedTuple):
    """Adds scale * b @ a to a matrix. For an embedding, the inputs are the tokens."""

    a: NDArray[Any]  # [rank, inputs]
    b: NDArray[Any]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's updates. A matrix that is both embedding and LM head may have one of each."""

    digest: str  # of its contents
    products: Mapping[Matrix, LowRank]
    embeddings: Mapping[Matrix, LowRank]
    # By the id of a backend's weights. The entry holds those, so that the id is never used again.
    _loaded: dict[int, tuple[object, Any]] = field(default_factory=dict, repr=False)

    def loaded_for(self, weights: object, load: Callable[[], _Loaded]) -> _Loaded:
        """A backend's own form of the adapter, which is made once and lasts as long as this."""
        if id(weights) not in self._loaded:
            self._loaded[id(weights)] = weights, load()
        loaded: _Loaded = self._loaded[id(weights)][1]
        return loaded
