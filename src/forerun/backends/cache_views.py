"""Views of a cache's memory, and copies between them and plain bytes.

Any thread may copy. On a GPU the copy takes its turn after the passes that are queued.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# A numpy array or a torch tensor, of any type and strides, that shares the cache's memory.
View = Any


class LocalKvCache(Protocol):
    """A `KvCache` that lies wholly in this process, as all do without tensor parallelism."""

    def page(self, pool: int, block: int, /) -> View:
        """One block's KV in a pool, by layer."""

    def slot(self, slot: int, /) -> list[View]:
        """All the states in one slot."""


def copy_out(views: Sequence[View], to: Bytes) -> None:
    """Lays the views end to end."""
    for view, own in _paired(views, to):
        own[...] = view


def copy_in(views: Sequence[View], source: Bytes) -> None:
    """Undoes `copy_out`."""
    for view, own in _paired(views, source):
        view[...] = own


def _paired(views: Sequence[View], memory: Bytes) -> Iterator[tuple[View, View]]:
    """Each view with its part of the memory, in the same kind of array, type and shape."""
    for view in views:
        own: View = memory[: view.nbytes]
        memory = memory[view.nbytes :]
        if _is_on_cpu(view):  # torch would start a team of threads beside the engine's
            view = np.asarray(view)
        else:
            import torch

            own = torch.from_numpy(own)
        yield view, own.view(view.dtype).reshape(view.shape)


def _is_on_cpu(view: View) -> bool:
    return isinstance(view, np.ndarray) or view.is_cpu
