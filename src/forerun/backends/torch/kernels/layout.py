"""The spans of a pass as one array of int32, which reaches the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.torch.batch import Batch, Tree
from forerun.backends.torch.kernels.walks import (
    LINEAGE_FIELDS,
    WALK_FIELDS,
    pack_lineages,
    pack_walk,
)

NEAR = 32  # keys that are gathered for each row alone
TILE_ROWS = 64
TILE_FIELDS = 6
COUNTS = 4  # the room for `Layout.counts`, which the tokens follow


class Layout(NamedTuple):
    """Named views of a pass's metadata array, on the host or on the device.

    Rows beyond the batch's are padding.
    """

    counts: Any  # of the tiles, and of the walks
    tokens: Any
    positions: Any
    depths: Any  # attention's positions: see `Batch.depths`
    span_firsts: Any  # the first row of each row's span
    span_lasts: Any  # and its last
    row_tiles: Any  # the tile that each row lies in
    near: Any  # [table, rows * NEAR]: each row's slot, then its ancestors'; negative for none
    tiles: Any  # [table, rows * TILE_FIELDS]: see `AttentionTile`
    lineages: Any  # [rows * LINEAGE_FIELDS], for a model with states
    walks: Any  # [rows * WALK_FIELDS], likewise; one is used for each span
    tables: Any  # the spans' block tables, the slots of long branches, and the walks' moves

    @classmethod
    def within(cls, array: Any, rows: int, table_count: int) -> "Layout":
        borders = [*_starts(rows, table_count), len(array)]
        flat = cls(*(array[start:end] for start, end in pairwise(borders)))
        if not table_count:
            return flat
        by_table = (part.reshape(table_count, -1) for part in (flat.near, flat.tiles))
        return flat._replace(near=next(by_table), tiles=next(by_table))

    def for_table(self, table: int) -> "Layout":
        """With the `near` and `tiles` of one block table alone, as a kernel reads them."""
        return self._replace(near=self.near[table], tiles=self.tiles[table])


class AttentionTile(NamedTuple):
    """Consecutive rows of a span that have the same far keys."""

    first_row: int
    rows: int
    table: int  # where the span's blocks start in `tables`
    last_key: int  # the position of the last far key of any row
    fork: int = 2**30  # keys from this position on lie on a branch
    branch: int = 0  # where that branch's slots start in `tables`


def pack(batch: Batch, rows: int) -> NDArray[np.int32]:
    """The batch's array for `rows` rows, which may be more than it has."""
    size, used = batch.block_size, len(batch.token_ids)
    tables: list[int] = []
    tiles_by_table: list[list[AttentionTile]] = [[] for _ in batch.tables]
    for table, tiles in enumerate(tiles_by_table):
        for tree in batch.trees:
            _add_tiles(batch, tree, _checked_blocks(batch, tree, table), tiles, tables)
    walks = [n for w in batch.walks for n in pack_walk(w.rows.start, w.source, w.moves, tables)]
    lineages = [n for walk in batch.walks for n in pack_lineages(walk)]

    array = np.zeros(_starts(rows, len(tiles_by_table))[-1] + len(tables) + 1, np.int32)
    layout = Layout.within(array, rows, len(tiles_by_table))
    layout.tokens[:used], layout.positions[:used] = batch.token_ids, batch.position_ids
    layout.depths[:used] = batch.depths
    layout.near[:] = layout.lineages[:] = -1
    layout.span_firsts[:] = layout.span_lasts[:] = np.arange(len(layout.span_lasts))
    layout.lineages[: len(lineages)], layout.walks[: len(walks)] = lineages, walks
    layout.counts[1], layout.tables[:-1] = len(batch.walks), tables
    if not any(tiles_by_table):
        return array
    layout.counts[0] = len(tiles_by_table[0])
    lengths = np.array([len(tree.span.tokens) for tree in batch.trees])
    ends = lengths.cumsum()
    layout.span_firsts[:used] = (ends - lengths).repeat(lengths)
    layout.span_lasts[:used] = (ends - 1).repeat(lengths)
    layout.row_tiles[:used] = [at for at, t in enumerate(tiles_by_table[0]) for _ in range(t.rows)]
    indices = _near_indices(batch, layout.depths[:used])
    block, within = np.divmod(np.maximum(indices, 0), size)
    for table, tiles in enumerate(tiles_by_table):
        layout.tiles[table, : len(tiles) * TILE_FIELDS] = list(chain(*tiles))
        table_starts = np.array([tile.table for tile in tiles for _ in range(tile.rows)])
        slots = layout.tables[block + table_starts[:, None]] * size + within
        layout.near[table, : used * NEAR] = np.where(indices < 0, -1, slots).ravel()
    return array


def _checked_blocks(batch: Batch, tree: Tree, table: int) -> Sequence[int]:
    """The span's blocks. On a GPU a bad one would spoil the process, so the host looks first."""
    size, (pool, window) = batch.block_size, batch.tables[table]
    blocks = tree.span.block_tables[table][: -(-tree.end // size)]
    first = max(0, min(tree.positions(tree.span.start)) - window + 1) if window else 0
    read = blocks[first // size :]
    if len(blocks) * size < tree.end or not 0 <= min(read) <= max(read) < batch.pages[pool]:
        raise ValueError("a span's block table is too short, or lies outside the cache")
    return blocks


def _add_tiles(
    batch: Batch, tree: Tree, blocks: Sequence[int], tiles: list[AttentionTile], tables: list[int]
) -> None:
    """Appends a span's attention tiles and its block table.

    Rows so deep in a branch that some of their far keys lie on it get tiles of their own.
    """
    size, table = batch.block_size, len(tables)
    tables += blocks
    row = tiles[-1].first_row + tiles[-1].rows if tiles else 0
    if not tree.paths and (count := len(tree.span.tokens)) <= TILE_ROWS:  # as in most of a batch
        tiles.append(AttentionTile(row, count, table, tree.end - 1 - NEAR))
        return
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


def _starts(rows: int, table_count: int) -> list[int]:
    rows += -rows % 4  # every part starts on 16 bytes, or a kernel would be compiled for each case
    pairs = table_count * rows
    attention, states = (
        (pairs * NEAR, pairs * TILE_FIELDS),
        (rows * LINEAGE_FIELDS, rows * WALK_FIELDS),
    )
    return list(accumulate([COUNTS, *[rows] * 6, *attention, *states], initial=0))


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
