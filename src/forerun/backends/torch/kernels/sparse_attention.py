"""Attention to the groups of tokens that an `Indexer` chooses.

Each row scores its own groups, and then goes through the chosen tokens in the order of their
positions. No sum involves another row, so a token's bits are the same in any pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.ops import Attention, Indexer
from forerun.backends.torch.kernels.attention import LOG2_E, NO_PEAK, scores_of
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.kernels.layout import NEAR, TILE_FIELDS, Layout

_KEYS = 32


def choose_groups(
    queries: Tensor,
    store: Tensor,
    layout: Layout,
    block_size: int,
    indexer: Indexer,
    first_position: int,
    longest: int,
) -> Tensor:
    """[rows, groups]: each row's best, ascending, and then any that it does not have. No row has
    more than `longest` tokens."""
    rows, most = len(queries), max(1, longest // indexer.group)
    scores = queries.new_empty(rows, most, dtype=torch.float32)
    launch(
        _score_groups,
        (rows, triton.cdiv(most, _KEYS)),
        *(queries, queries.stride(0), store, scores, most, first_position, *_ancestry(layout)),
        HEADS=queries.shape[1] // indexer.head_dim,
        **_constants(indexer.head_dim, block_size, indexer),
    )
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : indexer.groups]
    return best.sort(1).values.contiguous()


def attend(
    queries: Tensor,
    stores: tuple[Tensor, Tensor],
    chosen: Tensor,
    layout: Layout,
    block_size: int,
    attention: Attention,
    indexer: Indexer,
    sinks: Tensor | None,
    to: torch.dtype,
) -> Tensor:
    _, kv_heads, dim = stores[0].shape
    out, sharing = queries.new_empty(queries.shape, dtype=to), queries.shape[1] // dim // kv_heads
    launch(
        _attend_chosen,
        (len(queries), kv_heads),
        *(queries, queries.stride(0), *stores, sinks, out, chosen, chosen.shape[1]),
        *(attention.first_position, *_ancestry(layout)),
        SCALE=attention.scale,
        SOFTCAP=attention.softcap,
        SHARING=sharing,
        HEADS=max(16, triton.next_power_of_2(sharing)),
        **_constants(dim, block_size, indexer),
        num_stages=1,
    )
    return out


def _ancestry(layout: Layout) -> tuple[Tensor, ...]:
    return layout.depths, layout.near, layout.row_tiles, layout.tiles, layout.tables


def _constants(dim: int, block_size: int, indexer: Indexer) -> dict[str, int]:
    return {
        "DIM": dim,
        "LANES": max(16, triton.next_power_of_2(dim)),
        "GROUP": indexer.group,
        "KEYS": _KEYS,
        "BLOCK_SIZE": block_size,
        "NEAR": NEAR,
        "TILE_FIELDS": TILE_FIELDS,
    }


@triton.jit
def _slots(
    position, wanted, depth, near, tile, tables, BLOCK_SIZE: tl.constexpr, NEAR: tl.constexpr
):
    """Of one row's ancestors at these positions. Negative where unwanted, and for padding."""
    is_far = wanted & (position <= depth - NEAR)
    table, fork, branch = tl.load(tile + 2), tl.load(tile + 4), tl.load(tile + 5)
    entry = tl.where(position < fork, table + position // BLOCK_SIZE, branch + position - fork)
    entry = tl.load(tables + entry, is_far, 0).to(tl.int64)
    far = tl.where(position < fork, entry * BLOCK_SIZE + position % BLOCK_SIZE, entry)
    close = tl.load(near + depth - position, wanted & (position > depth - NEAR), -1)
    return tl.where(is_far, far, close)


@triton.jit(do_not_specialize=["most", "first_position"])
def _score_groups(
    queries, stride, keys, scores, most, first_position, depths, near, row_tiles, tiles, tables,
    HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, GROUP: tl.constexpr,
    KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr, NEAR: tl.constexpr, TILE_FIELDS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """A group that the row does not have whole gets -1."""
    await_inputs(EARLY)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    group = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    depth, tile = tl.load(depths + row), tiles + tl.load(row_tiles + row) * TILE_FIELDS
    last = first_position + group * GROUP + GROUP - 1
    slot = _slots(last, last <= depth, depth, near + row * NEAR, tile, tables, BLOCK_SIZE, NEAR)
    held = (slot >= 0)[:, None] & (lane < DIM)[None, :]
    key_rows = tl.load(keys + slot[:, None] * DIM + lane, held, 0).to(tl.float32)
    total = tl.zeros((KEYS,), tl.float32)
    for head in range(HEADS):
        query = tl.load(queries + row * stride + head * DIM + lane, lane < DIM, 0).to(tl.float32)
        total += tl.maximum(tl.sum(key_rows * query, 1), 0)
    tl.store(scores + row * most + group, tl.where(slot >= 0, total, -1), group < most)


@triton.jit(do_not_specialize=["most", "first_position"])
def _attend_chosen(
    queries, stride, keys, values, sinks, out, chosen, most, first_position,
    depths, near, row_tiles, tiles, tables,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, SHARING: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, LANES: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, NEAR: tl.constexpr, TILE_FIELDS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One row's SHARING query heads, which share a KV head."""
    await_inputs(EARLY)
    row, kv_head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    lane, is_head = tl.arange(0, LANES), tl.arange(0, HEADS) < SHARING
    head = kv_head * SHARING + tl.arange(0, HEADS)
    columns, inside = head[:, None] * DIM + lane, is_head[:, None] & (lane < DIM)[None, :]
    query = tl.load(queries + row * stride + columns, inside, 0).to(keys.dtype.element_ty)
    depth, tile = tl.load(depths + row), tiles + tl.load(row_tiles + row) * TILE_FIELDS
    seen = tl.maximum(depth + 1 - first_position, 0)
    whole = seen // GROUP
    taken = tl.minimum(whole, most)
    count = taken * GROUP + seen % GROUP

    peak, total = tl.full((HEADS,), NO_PEAK, tl.float32), tl.zeros((HEADS,), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head, is_head, 0) * LOG2_E, total + 1
    mixed = tl.zeros((HEADS, LANES), tl.float32)
    for start in range(0, count, KEYS):
        token = start + tl.arange(0, KEYS)
        is_chosen = token // GROUP < taken
        group = tl.load(chosen + row * most + token // GROUP, is_chosen, 0)
        position = first_position + tl.where(is_chosen, group, whole) * GROUP + token % GROUP
        wanted = (token < count) & (position <= depth)
        slot = _slots(position, wanted, depth, near + row * NEAR, tile, tables, BLOCK_SIZE, NEAR)
        cells = ((slot * kv_heads + kv_head) * DIM)[:, None] + lane
        held = (slot >= 0)[:, None] & (lane < DIM)[None, :]
        products = tl.dot(query, tl.load(keys + cells, held, 0).T, input_precision="ieee")
        scores = tl.where((slot >= 0)[None, :], scores_of(products, SCALE, SOFTCAP), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
        value_rows = tl.load(values + cells, held, 0)
        weights = weights.to(value_rows.dtype)
        mixed = tl.dot(weights, value_rows, mixed * fade[:, None], input_precision="ieee")
    result = mixed / tl.maximum(total, 1e-30)[:, None]
    tl.store(out + row * kv_heads * SHARING * DIM + columns, result, inside)
