"""How a model's layers are laid out in pages of KV, and which block table each layer reads."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

# A block table's entry for a block that has been freed, since it lies behind the window.
NO_BLOCK = -1

# Pages are made as large as they can be while at most this share of their layers is padding.
_MOST_PADDING = 0.08


@dataclass(frozen=True)
class KvShape:
    """The keys and values that a token leaves in a run of layers."""

    layers: int
    heads: int
    head_dim: int


class LayerPlace(NamedTuple):
    """Where one layer of a model keeps its KV."""

    table: int  # among a span's block tables
    layer: int  # within that table's pages


@dataclass(frozen=True)
class CacheSpec:
    """A model's KV cache: the shape of its layers, and the window that each of them keeps.

    Layers with the same window form a group. So that all groups can draw on one pool, every page
    holds the same number of layers, and a group with more than that has several block tables.
    Twenty windowed layers and four global ones make six tables, with four layers a page.
    """

    shape: KvShape
    windows: tuple[int, ...] = ()  # by layer, in tokens; 0, or none at all, keeps every token

    @cached_property
    def page(self) -> KvShape:
        """What one block id holds for each of its tokens."""
        counts = Counter(self._windows)
        most = self.shape.layers * _MOST_PADDING

        def fits(size: int) -> bool:
            # Padding beside layers that keep every token would grow with the context.
            return not counts[0] % size and sum(-n % size for n in counts.values()) <= most

        layers = next(filter(fits, range(max(counts.values()), 0, -1)))
        return replace(self.shape, layers=layers)

    @cached_property
    def table_windows(self) -> tuple[int, ...]:
        """The window of each block table, ascending, so that a group's tables lie together."""
        counts = sorted(Counter(self._windows).items())
        return tuple(window for window, n in counts for _ in range(0, n, self.page.layers))

    @cached_property
    def places(self) -> tuple[LayerPlace, ...]:
        """By the model's layer."""
        placed: Counter[int] = Counter()
        places = []
        for window in self._windows:
            table, layer = divmod(placed[window], self.page.layers)
            places.append(LayerPlace(self.table_windows.index(window) + table, layer))
            placed[window] += 1
        return tuple(places)

    @property
    def _windows(self) -> tuple[int, ...]:
        return self.windows or (0,) * self.shape.layers
