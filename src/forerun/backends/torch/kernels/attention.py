"""Paged attention over chains and trees.

A row's keys fall in two parts, by position alone. The last NEAR, which as a rule hold all its
branch of the tree, are gathered for that row. Rows that have the same far ones read them together,
in fixed runs that are dealt in turn to a fixed number of splits. So a token's sums are the same in
a prompt, in a tree and alone. A row that is not causal takes the keys of its span's last row.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.ops import Attention
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.kernels.layout import NEAR, TILE_FIELDS, TILE_ROWS, Layout
from forerun.backends.torch.kernels.rowwise import tanh

_STORE_BLOCK = 512
# A wider head would overflow shared memory, so its far keys are taken in parts of this many lanes.
_MOST_LANES = 256
LOG2_E = tl.constexpr(1.4426950408889634)
# Stands in for the peak of no scores. It is finite, so that peaks can be subtracted.
NO_PEAK = tl.constexpr(-1e30)


def store(
    keys: Tensor, values: Tensor | None, stores: tuple[Tensor, Tensor], layout: Layout
) -> None:
    """Writes each row's key, and its value if it has one, to the layer's `stores`."""
    width, value_stride = keys.shape[1], 0 if values is None else values.stride(0)
    launch(
        _store,
        (len(keys), triton.cdiv(width, _STORE_BLOCK)),
        *(keys, keys.stride(0), values, value_stride, *stores, layout.near, width),
        NEAR=NEAR,
        BLOCK=_STORE_BLOCK,
    )


def attend(
    queries: Tensor,
    stores: tuple[Tensor, Tensor],
    layout: Layout,
    block_size: int,
    attention: Attention,
    sinks: Tensor | None,
    to: torch.dtype,
) -> Tensor:
    """Runs paged attention.

    `stores` holds the layer's keys and values, those of this pass included.
    """
    rows, (_, kv_heads, dim) = len(queries), stores[0].shape
    heads = queries.shape[1] // dim
    splits = 8 if kv_heads >= 16 else 16  # enough programs for one row to fill a large GPU
    lanes = max(16, triton.next_power_of_2(dim))
    # By row, head and split: the weighted values, and the peak and total of the weights.
    sums = queries.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    norms = queries.new_empty(rows, heads, splits, 2, dtype=torch.float32)
    shared = queries, queries.stride(0), *stores, layout.depths, sums, norms
    shared_constants = {
        "SCALE": attention.scale,
        "SOFTCAP": attention.softcap,
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "SPLITS": splits,
        "KEYS": 64 if lanes * stores[0].itemsize <= 256 else 32,
        "NEAR": NEAR,
    }
    parts = triton.cdiv(dim, _MOST_LANES)
    anchors = layout.span_firsts if attention.window_from_start else None
    horizons = None if attention.causal else layout.span_lasts
    reach = attention.window or 2**30, attention.first_position, anchors, horizons
    launch(
        _attend_far,
        (splits, kv_heads * parts, math.ceil(rows / 16)),
        *(*shared, *reach, layout.counts, layout.tiles, layout.tables),
        **shared_constants,
        LANES=min(lanes, _MOST_LANES),
        PARTS=parts,
        BLOCK_SIZE=block_size,
        TILE_ROWS=TILE_ROWS,
        TILE_FIELDS=TILE_FIELDS,
        PAIRS=64 if stores[0].itemsize == 2 else 16,
        num_stages=2 if parts == 1 else 1,
        num_warps=4 if lanes < _MOST_LANES else 8,
    )
    out = queries.new_empty(queries.shape, dtype=to)
    launch(
        _attend_near,
        (rows, heads),
        *(*shared, *reach, layout.near, sinks, out),
        **shared_constants,
        LANES=lanes,
        num_warps=max(4, lanes // 64),
    )
    return out


@triton.jit
def _store(
    keys, key_stride, values, value_stride, key_store, value_store, near, width,
    NEAR: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(near + row * NEAR).to(tl.int64)
    if slot >= 0:
        _copy(keys + row * key_stride + at, key_store + slot * width + at, at < width)
        if values is not None:
            _copy(values + row * value_stride + at, value_store + slot * width + at, at < width)


@triton.jit
def _copy(source, target, inside):
    values = tl.load(source, inside, 0).to(tl.float32)
    if target.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504, 65504)
    tl.store(target, values, inside)


@triton.jit
def scores_of(products, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    """In base 2."""
    scores = products * SCALE
    if SOFTCAP > 0:
        scores = tanh(scores * (1 / SOFTCAP)) * SOFTCAP
    return scores * LOG2_E


@triton.jit
def _stand_in(others, row):
    """The row that `others` names for this one, or without them the row itself."""
    if others is not None:
        row = tl.load(others + row).to(tl.int64)
    return row


@triton.jit
def _lowest(positions, anchor, window, first_position):
    """The first position within the window of the row `anchor`."""
    return tl.maximum(tl.load(positions + anchor) - window + 1, first_position)


@triton.jit(do_not_specialize=["window", "first_position"])
def _attend_far(
    queries, stride, keys, values, positions, sums, norms, window, first_position,
    anchors, horizons, tile_count, tiles, tables,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, LANES: tl.constexpr, SPLITS: tl.constexpr, KEYS: tl.constexpr,
    NEAR: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE_ROWS: tl.constexpr, PAIRS: tl.constexpr,
    TILE_FIELDS: tl.constexpr, PARTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Attends to the far keys, with one partial softmax for each split.

    A task is PAIRS of a tile's pairs of a row and a head, which share one KV head. Of a wide head,
    each program works out the whole scores and mixes one part of the values.
    """
    await_inputs(EARLY)
    split, kv_head = tl.program_id(0), tl.program_id(1) // PARTS
    lane = tl.program_id(1) % PARTS * LANES + tl.arange(0, LANES)
    count = tl.load(tile_count)
    for task in range(tl.program_id(2), count * (TILE_ROWS * GROUP // PAIRS), tl.num_programs(2)):
        tile = tiles + task % count * TILE_FIELDS
        first_row, rows, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        last_key, fork, branch = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
        first_pair = task // count * PAIRS
        if (first_pair < rows * GROUP) & (split * KEYS <= last_key):
            pair = first_pair + tl.arange(0, PAIRS)
            is_pair = pair < rows * GROUP
            row = (first_row + tl.minimum(pair // GROUP, rows - 1)).to(tl.int64)
            head = kv_head * GROUP + pair % GROUP
            inside = is_pair[:, None] & (lane < DIM)[None, :]
            query_rows = queries + (row * stride + head * DIM)[:, None]
            if PARTS == 1:
                query = tl.load(query_rows + lane, inside, 0).to(keys.dtype.element_ty)
            position = tl.load(positions + _stand_in(horizons, row))
            lowest = _lowest(positions, _stand_in(anchors, row), window, first_position)

            peak = tl.full((PAIRS,), NO_PEAK, tl.float32)
            total = tl.zeros((PAIRS,), tl.float32)
            mixed = tl.zeros((PAIRS, LANES), tl.float32)
            first_key = tl.min(lowest)  # blocks before it may have been freed
            skipped = first_key // (SPLITS * KEYS) * SPLITS
            for start in range((skipped + split) * KEYS, last_key + 1, SPLITS * KEYS):
                key = start + tl.arange(0, KEYS)
                is_key = (key >= first_key) & (key <= last_key)
                entry = tl.where(key < fork, table + key // BLOCK_SIZE, branch + key - fork)
                entry = tl.load(tables + entry, is_key, 0).to(tl.int64)
                slot = tl.where(key < fork, entry * BLOCK_SIZE + key % BLOCK_SIZE, entry)
                cells = ((slot * KV_HEADS + kv_head) * DIM)[:, None]
                held = is_key[:, None] & (lane < DIM)[None, :]
                if PARTS == 1:
                    key_rows = tl.load(keys + cells + lane, held, 0)
                    products = tl.dot(query, key_rows.T, input_precision="ieee")
                else:
                    products = _products_in_parts(query_rows, keys + cells, is_key, DIM, LANES)
                value_rows = tl.load(values + cells + lane, held, 0)

                visible = (key >= lowest[:, None]) & (key <= position[:, None] - NEAR)
                scores = tl.where(visible, scores_of(products, SCALE, SOFTCAP), -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
                peak, total = higher, total * fade + tl.sum(weights, 1)
                weights = weights.to(value_rows.dtype)
                mixed = tl.dot(weights, value_rows, mixed * fade[:, None], input_precision="ieee")

            part = (row * KV_HEADS * GROUP + head) * SPLITS + split
            tl.store(sums + part[:, None] * DIM + lane, mixed, inside)
            if tl.program_id(1) % PARTS == 0:
                tl.store(norms + part * 2, peak, is_pair)
                tl.store(norms + part * 2 + 1, total, is_pair)


@triton.jit
def _products_in_parts(queries, keys, is_key, DIM: tl.constexpr, LANES: tl.constexpr):
    """The query-key products [pairs, keys], from a column of pointers to each."""
    products = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, DIM, LANES):
        lane = first + tl.arange(0, LANES)[None, :]
        query = tl.load(queries + lane, lane < DIM, 0).to(keys.dtype.element_ty)
        key_rows = tl.load(keys + lane, is_key[:, None] & (lane < DIM), 0)
        products = tl.dot(query, key_rows.T, products, input_precision="ieee")
    return products


@triton.jit(do_not_specialize=["window", "first_position"])
def _attend_near(
    queries, stride, keys, values, positions, sums, norms, window, first_position,
    anchors, horizons, near, sinks, out,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, LANES: tl.constexpr, SPLITS: tl.constexpr, KEYS: tl.constexpr,
    NEAR: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Attends to one row's near keys, and merges in the splits of the far ones."""
    await_inputs(EARLY)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lane, back, split = tl.arange(0, LANES), tl.arange(0, NEAR), tl.arange(0, SPLITS)
    horizon = _stand_in(horizons, row)
    position = tl.load(positions + horizon)
    lowest = _lowest(positions, _stand_in(anchors, row), window, first_position)
    slot = tl.load(near + horizon * NEAR + back).to(tl.int64)
    query = tl.load(queries + row * stride + head * DIM + lane, lane < DIM, 0).to(tl.float32)

    visible = (slot >= 0) & (position - back >= lowest)
    cells = ((slot * KV_HEADS + head // GROUP) * DIM)[:, None] + lane
    held = visible[:, None] & (lane < DIM)[None, :]
    key_rows, value_rows = tl.load(keys + cells, held, 0), tl.load(values + cells, held, 0)

    pair = row * KV_HEADS * GROUP + head
    part, ran = pair * SPLITS + split, split * KEYS <= position - NEAR
    far_peaks = tl.load(norms + part * 2, ran, NO_PEAK)
    far_totals = tl.load(norms + part * 2 + 1, ran, 0)
    far_sums = tl.load(sums + part[:, None] * DIM + lane, ran[:, None] & (lane < DIM)[None, :], 0)

    products = tl.sum(key_rows.to(tl.float32) * query, 1)
    scores = tl.where(visible, scores_of(products, SCALE, SOFTCAP), -float("inf"))
    peak = tl.maximum(tl.max(scores), tl.max(far_peaks))
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        peak = tl.maximum(peak, sink)
    weights, fades = tl.exp2(scores - peak), tl.exp2(far_peaks - peak)
    total = tl.sum(weights) + tl.sum(fades * far_totals)
    if sinks is not None:
        total += tl.exp2(sink - peak)
    mixed = tl.sum(weights[:, None] * value_rows.to(tl.float32), 0)
    mixed += tl.sum(fades[:, None] * far_sums, 0)
    tl.store(out + pair * DIM + lane, mixed / tl.maximum(total, 1e-30), lane < DIM)
