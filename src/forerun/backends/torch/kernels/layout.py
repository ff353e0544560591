"""The spans of a pass as one array of int32, which reaches the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.torch.batch import Batch, Tree

NEAR = 32  # keys that are gathered for each row alone
TILE_ROWS = 64
TILE_FIELDS = 6


class Layout(NamedTuple):
    """Views of the array, on the host or on the device. Rows beyond the batch's are padding."""

    tile_count: Any
    tokens: Any
    positions: Any
    depths: Any  # attention's positions: see `Batch.depths`
    near: Any  # [rows, NEAR]: the row's slot, then its ancestors'; -1 for none
    tiles: Any  # [rows, TILE_FIELDS]: see `AttentionTile`
    tables: Any  # the spans' block tables, and the slots of long branches

    @classmethod
    def within(cls, array: Any, rows: int) -> "Layout":
        return cls(*(array[start:end] for start, end in pairwise([*_starts(rows), len(array)])))


class AttentionTile(NamedTuple):
    """Consecutive rows of a span that have the same far keys."""

    first_row: int
    rows: int
    table: int  # where the span's blocks start in `tables`
    last_key: int  # the position of the last far key of any row
    fork: int = 2**30  # keys from this position on lie on a branch
    branch: int = 0  # where that branch's slots start in `tables`


def pack(batch: Batch, rows: int, has_cache: bool) -> NDArray[np.int32]:
    """For `rows` rows, which may be more than the batch has."""
    size, used = batch.block_size, len(batch.token_ids)
    tables: list[int] = []
    tiles: list[AttentionTile] = []
    for tree in batch.trees if has_cache else ():
        blocks = tree.span.block_table[: -(-tree.end // size)]
        if len(blocks) * size < tree.end or not 0 <= min(blocks) <= max(blocks) < batch.blocks:
            raise ValueError("a span's block table is too short, or lies outside the cache")
        _add_tiles(batch, tree, blocks, tiles, tables)

    array = np.zeros(_starts(rows)[-1] + len(tables) + 1, np.int32)
    layout = Layout.within(array, rows)
    layout.tokens[:used], layout.positions[:used] = batch.token_ids, batch.position_ids
    layout.depths[:used] = batch.depths
    layout.near[:] = -1
    if tiles:
        layout.tile_count[0] = len(tiles)
        layout.tiles[: len(tiles) * TILE_FIELDS], layout.tables[:-1] = list(chain(*tiles)), tables
        table_starts = np.array([tile.table for tile in tiles for _ in range(tile.rows)])
        indices = _near_indices(batch, layout.depths[:used])
        block, within = np.divmod(np.maximum(indices, 0), size)
        slots = layout.tables[block + table_starts[:, None]] * size + within
        layout.near[: used * NEAR] = np.where(indices < 0, -1, slots).ravel()
    return array


def _add_tiles(
    batch: Batch, tree: Tree, blocks: Sequence[int], tiles: list[AttentionTile], tables: list[int]
) -> None:
    """Rows so deep in a branch that some of their far keys lie on it get tiles of their own."""
    size, table = batch.block_size, len(tables)
    tables += blocks
    row = tiles[-1].first_row + tiles[-1].rows if tiles else 0
    paths = (tree.paths.get(index, ()) for index in range(tree.span.start, tree.end))
    for far_path, run in groupby(paths, lambda path: path[:-NEAR] or None):
        end = row + len(list(run))
        for first in range(row, end, TILE_ROWS):
            positions = batch.depths[first : min(first + TILE_ROWS, end)]
            tile = AttentionTile(first, len(positions), table, max(positions) - NEAR)
            if far_path:
                tile = tile._replace(fork=tile.last_key - len(far_path) + 1, branch=len(tables))
                tables += [blocks[index // size] * size + index % size for index in far_path]
            tiles.append(tile)
        row = end


def _starts(rows: int) -> list[int]:
    rows += -rows % 4  # every part starts on 16 bytes, or a kernel would be compiled for each case
    return list(accumulate([4, rows, rows, rows, rows * NEAR, rows * TILE_FIELDS], initial=0))


def _near_indices(batch: Batch, positions: NDArray[np.int32]) -> NDArray[np.int64]:
    indices = positions[:, None] - np.arange(NEAR)
    first_row = 0
    for tree in batch.trees:
        for index, path in tree.paths.items():
            if index >= tree.span.start:
                nearest = path[: -NEAR - 1 : -1]
                indices[first_row + index - tree.span.start, : len(nearest)] = nearest
        first_row += len(tree.span.tokens)
    return indices
