"""The spans of a pass, as tensors for the plain path."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.ops import Attention
from forerun.backends.torch import functional
from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.pending import pending_in
from forerun.backends.torch.transfer import upload
from forerun.backends.torch.walk import Walk


class Tree:
    """A span's indices. Those before `trunk` each follow the one before; the rest are branches."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.end = span.start + len(span.tokens)
        self.trunk = self.end - len(span.parents)
        if not span.tokens or span.start < 0 or self.trunk < 1:
            raise ValueError("a span needs at least one row, and fewer parents than indices")
        # For each branch: the branches on the way to it, and itself.
        self.paths: dict[int, list[int]] = {}
        self._positions: dict[int, int] = {}
        for index, parent in enumerate(span.parents, self.trunk):
            if not 0 <= parent < index:
                raise ValueError("a row's parent must come before it")
            if index == self.trunk == parent + 1:
                self.trunk += 1
            else:
                self.paths[index] = [*self.paths.get(parent, ()), index]
                self._positions[index] = self._positions.get(parent, parent) + 1

    def positions(self, start: int) -> list[int]:
        """The position of each index from `start` on."""
        if not self.paths:
            return list(range(start, self.end))
        branches = range(max(start, self.trunk), self.end)
        return [*range(start, self.trunk), *map(self._positions.__getitem__, branches)]

    def ancestry(self) -> NDArray[np.bool_]:
        """The tree attention mask [rows, indices]: each row's ancestors and itself."""
        start = self.span.start
        visible = np.arange(self.end) <= np.arange(start, self.end)[:, None]
        for index, path in self.paths.items():
            if index >= start:
                visible[index - start, self._positions[path[0]] :] = False
                visible[index - start, path] = True
        return visible


class View(NamedTuple):
    """What one span's rows attend to."""

    rows: slice
    slots: Tensor  # of the keys
    visible: Tensor | None  # [rows, keys]; None for all


class Batch:
    """A pass's tokens, positions, KV slots and attention masks, each made on first use."""

    def __init__(
        self, spans: Sequence[Span], cache: TorchKvCache | None, device: torch.device
    ) -> None:
        self.trees = list(map(Tree, spans))
        self.block_size, self.pages = (cache.block_size, cache.pages) if cache else (1, ())
        self.tables = cache.spec.tables if cache else ()
        self.walks: list[Walk] = []
        if cache and cache.spec.states:
            for span in spans:
                cache.states.check(span)
                self.walks.append(Walk(span, self.walks[-1].rows.stop if self.walks else 0))
        self.pending = pending_in(spans)
        self._device = device
        self._slots: dict[int, Tensor] = {}
        self._views: dict[tuple[int, ...], list[View]] = {}

    @cached_property
    def token_ids(self) -> list[int]:
        return [token for tree in self.trees for token in tree.span.tokens]

    @cached_property
    def depths(self) -> list[int]:
        """The positions that attention goes by, which count no skipped tokens."""
        return [depth for tree in self.trees for depth in tree.positions(tree.span.start)]

    @cached_property
    def position_ids(self) -> list[int]:
        if not any(tree.span.skipped for tree in self.trees):
            return self.depths
        return [
            position + tree.span.skipped
            for tree in self.trees
            for position in tree.positions(tree.span.start)
        ]

    @cached_property
    def tokens(self) -> Tensor:
        return upload(np.array(self.token_ids), self._device)

    @cached_property
    def positions(self) -> Tensor:
        return upload(np.array(self.position_ids), self._device)

    def slots(self, table: int) -> Tensor:
        """Where each row's KV goes, in the layers that use this block table."""
        if table not in self._slots:
            slots = [self._slots_of(tree, table, tree.span.start) for tree in self.trees]
            self._slots[table] = upload(np.concatenate(slots), self._device)
        return self._slots[table]

    def check_tokens(self, limit: int) -> None:
        """Checks the ids on the host, since a bad index on a GPU would spoil the process."""
        if not 0 <= min(self.token_ids) <= max(self.token_ids) < limit:
            raise ValueError("a token id lies outside the vocabulary")

    def check_positions(self, limit: int) -> None:
        if max(self.position_ids) >= limit:
            raise ValueError("a position lies beyond the model's context")

    def views(self, table: int, attention: Attention) -> list[View]:
        window = attention.window, attention.window_from_start
        reach = table, *window, attention.first_position, attention.causal
        if reach not in self._views:
            views = self._views[reach] = list[View]()
            for tree in self.trees:
                first_row = views[-1].rows.stop if views else 0
                views.append(self._view(tree, table, first_row, attention))
        return self._views[reach]

    def _view(self, tree: Tree, table: int, first_row: int, attention: Attention) -> View:
        span = tree.span
        positions = tree.positions(span.start)
        first = max(
            attention.first_position, attention.window and min(positions) - attention.window + 1
        )
        first = min(first, span.start)
        slots = upload(self._slots_of(tree, table, first), self._device)
        rows = slice(first_row, first_row + len(positions))
        if len(positions) == 1 and not tree.paths and span.start >= attention.first_position:
            return View(rows, slots, None)
        keys = torch.tensor(tree.positions(first))
        anchors = positions[:1] * len(positions) if attention.window_from_start else positions
        visible = functional.within_reach(torch.tensor(anchors), keys, attention)
        if attention.causal:
            visible &= torch.from_numpy(tree.ancestry()[:, first:])
        return View(rows, slots, upload(visible, self._device))

    def _slots_of(self, tree: Tree, table: int, start: int) -> NDArray[np.int64]:
        blocks, within = np.divmod(np.arange(start, tree.end), self.block_size)
        ids = np.array(tree.span.block_tables[table])[blocks]
        if ids.min() < 0:
            raise ValueError("a block id lies outside the KV cache")
        slots: NDArray[np.int64] = ids * self.block_size + within
        return slots
