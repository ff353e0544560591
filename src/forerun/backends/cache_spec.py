"""What a model's layers keep between passes, and how that is laid out in pages and slots."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

# A block table's entry for a block that has been freed, and a span's for a slot that it lacks.
NO_BLOCK = -1

# Pages are made as large as they can be while at most this share of their layers is padding.
_MOST_PADDING = 0.08


@dataclass(frozen=True)
class KvShape:
    """The keys and values that a token leaves in a run of layers."""

    layers: int
    heads: int
    head_dim: int
    has_values: bool = True  # or else the pages hold keys alone


@dataclass(frozen=True)
class PagedKv:
    """One layer's keys and values, for each token within its window."""

    layer: int  # `Attention.layer`
    heads: int
    head_dim: int
    window: int = 0  # in tokens; 0 keeps every one
    has_values: bool = True

    @property
    def slot(self) -> tuple[int, int, bool]:
        """What layers that share a pool have in common."""
        return self.heads, self.head_dim, self.has_values


@dataclass(frozen=True)
class ConvState:
    """The last rows of one convolution's input. They are zeros before a sequence's start."""

    layer: int
    width: int
    rows: int  # the convolution's taps, less one


@dataclass(frozen=True)
class RecurrentState:
    """One layer's fp32 matrices [heads, key_dim, value_dim], zeros at a sequence's start."""

    layer: int
    heads: int
    key_heads: int  # of the queries and keys; it divides `heads`
    key_dim: int
    value_dim: int
    delta_rule: bool  # Gated DeltaNet's update, or else Mamba-2's; see `Recurrence`
    # Head j reads key head j % key_heads, as in GGUF files, and not j // (heads / key_heads).
    tiled: bool = False


class TableSpec(NamedTuple):
    """One of a span's block tables."""

    pool: int  # whose pages its ids name
    window: int


class LayerPlace(NamedTuple):
    """Where one layer of a model keeps its KV."""

    pool: int
    table: int  # among a span's block tables
    layer: int  # within that table's pages


class CacheSize(NamedTuple):
    """How much storage a `CacheSpec` is given."""

    pages: tuple[int, ...]  # by pool
    state_slots: int = 0  # each holds one sequence's states, of all layers, after some token
    log_rows: int = 0  # each holds what it takes to replay one draft row in all layers


@dataclass(frozen=True)
class CacheSpec:
    """All that a model keeps for a sequence.

    Layers whose heads have one shape draw on one pool of pages, and those among them with one
    window form a group. Every page of a pool holds the same number of layers, so a group with more
    than that has several block tables: twenty windowed layers and four global ones make six.
    """

    kv: tuple[PagedKv, ...]
    states: tuple[ConvState | RecurrentState, ...] = ()

    @classmethod
    def uniform(cls, shape: KvShape) -> "CacheSpec":
        """One table for layers that all attend, and keep every token."""
        return cls(tuple(PagedKv(at, shape.heads, shape.head_dim) for at in range(shape.layers)))

    def without_windows(self) -> "CacheSpec":
        """The same layers, keeping every token."""
        return replace(self, kv=tuple(replace(layer, window=0) for layer in self.kv))

    @cached_property
    def pages(self) -> tuple[KvShape, ...]:
        """For each pool, the KV that one block id holds for each of its tokens."""
        pools = self._pools.items()
        return tuple(KvShape(_layers_a_page(windows), *heads) for heads, windows in pools)

    @cached_property
    def tables(self) -> tuple[TableSpec, ...]:
        """A span's block tables. Those of a group lie together."""
        return tuple(
            TableSpec(pool, window)
            for pool, windows in enumerate(self._pools.values())
            for window, count in sorted(windows.items())
            for _ in range(0, count, self.pages[pool].layers)
        )

    @cached_property
    def places(self) -> dict[int, LayerPlace]:
        """Where each layer keeps its KV, by `Attention.layer`."""
        pools, placed, places = list(self._pools), Counter[TableSpec](), {}
        for own in self.kv:
            group = TableSpec(pools.index(own.slot), own.window)
            table, layer = divmod(placed[group], self.pages[group.pool].layers)
            places[own.layer] = LayerPlace(group.pool, self.tables.index(group) + table, layer)
            placed[group] += 1
        return places

    @cached_property
    def _pools(self) -> dict[tuple[int, int, bool], Counter[int]]:
        """How many layers have each window, by `PagedKv.slot`."""
        pools: dict[tuple[int, int, bool], Counter[int]] = {}
        for own in self.kv:
            pools.setdefault(own.slot, Counter())[own.window] += 1
        return pools


def _layers_a_page(windows: Counter[int]) -> int:
    def fits(size: int) -> bool:
        padding = sum(-count % size for count in windows.values())
        # Padding beside layers that keep every token would grow with the context.
        return not windows[0] % size and padding <= windows.total() * _MOST_PADDING

    return next(filter(fits, range(max(windows.values()), 0, -1)))
