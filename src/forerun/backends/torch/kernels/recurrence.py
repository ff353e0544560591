"""Gated DeltaNet and Mamba-2, token by token.

A first kernel turns each row into its update, and logs the drafts' updates. In the second, a
program holds a strip of one head's matrix in registers while a walk's updates go by. A replay is
that same compiled kernel walking the log, so it cannot round differently.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.cache_spec import RecurrentState
from forerun.backends.ops import Recurrence
from forerun.backends.torch.kernels.launch import await_inputs, launch
from forerun.backends.torch.kernels.layout import Layout
from forerun.backends.torch.kernels.walks import (
    KEEP,
    RUN,
    SAVE,
    pack_walk,
    read_lineage,
    read_move,
    read_walk,
)
from forerun.backends.torch.recurrent import UNIT_EPSILON, Inputs
from forerun.backends.torch.states import LayerStates, StateStorage
from forerun.backends.torch.transfer import upload
from forerun.backends.torch.walk import Action, Move

# One warp holds a strip, and its copy at a fork, in 64 registers a thread.
_STRIP_CELLS = 1024
# A real model has hundreds of strips, so a few spans at a time fill a GPU.
_SPANS_AT_ONCE = 8


def recur(
    inputs: Inputs,
    rates: Tensor,
    step_bias: Tensor,
    recurrence: Recurrence,
    held: LayerStates,
    layout: Layout,
) -> Tensor:
    """Runs the recurrence, without its skip term. Rows of padding get zeros."""
    state, rows = recurrence.state, len(inputs[0])
    queries = rates.new_empty(rows, state.key_heads * state.key_dim)
    updates = rates.new_empty(rows, held.log.shape[1])
    out = rates.new_empty(rows, state.heads * state.value_dim)
    strided = (part for x in inputs for part in (x, 0 if x is None else x.stride(0)))
    launch(
        _prepare,
        (rows, state.heads),
        *(*strided, rates, step_bias, *map(float, recurrence.step_limits)),
        *(queries, updates, out, held.log, layout.lineages),
        **_sizes(state),
        VALUES=triton.next_power_of_2(state.value_dim),
        EPSILON=UNIT_EPSILON,
        num_warps=1,
    )
    plan, layers = (layout.counts, layout.walks, layout.tables), range(held.layer, held.layer + 1)
    _launch_walks(state, held.group.slots, layers, updates[None], plan, rows, (queries, out))
    return out


def replay(
    state: RecurrentState, group: StateStorage, source: int, target: int, log_rows: Sequence[int]
) -> None:
    """Implements `Replayer`, in one launch for all the group's layers."""
    moves = [*(Move(Action.RUN, row, row + 1) for row in log_rows), Move(Action.SAVE, target)]
    tables: list[int] = []
    walk = pack_walk(0, source, moves, tables)
    array = upload(torch.tensor([0, 1, 0, 0, *walk, *tables], dtype=torch.int32), group.log.device)
    plan = array[:4], array[4:8], array[8:]
    _launch_walks(state, group.slots, range(len(group.slots)), group.log, plan, 1, None)


def _launch_walks(
    state: RecurrentState,
    slots: Tensor,
    layers: range,
    updates: Tensor,
    plan: tuple[Tensor, Tensor, Tensor],
    most_spans: int,
    answers: tuple[Tensor, Tensor] | None,
) -> None:
    """Launches the kernel that walks the updates.

    `updates` is [layers, rows, width], and `answers` holds the queries and the results. Triton
    compiles anew for other types or alignments, so every tensor here starts on 16 bytes.
    """
    sizes = _sizes(state)
    strip = min(triton.next_power_of_2(state.value_dim), max(1, _STRIP_CELLS // sizes["KEYS"]))
    strips = state.heads * triton.cdiv(state.value_dim, strip)
    launch(
        _walk,
        (strips, min(most_spans, _SPANS_AT_ONCE), len(layers)),
        *(slots, slots.shape[1], layers.start, updates, updates.shape[1], *plan),
        *(*(answers or (updates, updates)), int(answers is not None)),
        **sizes,
        TILED=state.tiled,
        STRIP=strip,
        num_warps=1,
    )


def _sizes(state: RecurrentState) -> dict[str, int]:
    return {
        "HEADS": state.heads,
        "KEY_HEADS": state.key_heads,
        "KEY_DIM": state.key_dim,
        "VALUE_DIM": state.value_dim,
        "KEYS": triton.next_power_of_2(state.key_dim),
        "DELTA_RULE": state.delta_rule,
    }


@triton.jit
def _prepare(
    queries, query_stride, keys, key_stride, values, value_stride, steps, step_stride,
    betas, beta_stride, rates, step_bias, least_step, most_step,
    ready_queries, updates, out, log, lineages,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, DELTA_RULE: tl.constexpr, VALUES: tl.constexpr, EPSILON: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Packs each row's `Update`."""
    await_inputs(EARLY)
    VALUES_AT: tl.constexpr = KEY_HEADS * KEY_DIM
    DECAYS_AT: tl.constexpr = VALUES_AT + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = DECAYS_AT + 2 * HEADS
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    _, _, log_row = read_lineage(lineages, row)
    places = updates + row * WIDTH, log + log_row * WIDTH, log_row >= 0

    if head < KEY_HEADS:
        lane, is_lane = head * KEY_DIM + tl.arange(0, KEYS), tl.arange(0, KEYS) < KEY_DIM
        query = tl.load(queries + row * query_stride + lane, is_lane, 0).to(tl.float32)
        key = tl.load(keys + row * key_stride + lane, is_lane, 0).to(tl.float32)
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query) + EPSILON) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + EPSILON)
        tl.store(ready_queries + row * VALUES_AT + lane, query, is_lane)
        _put(places, lane, key, is_lane)

    column, is_column = head * VALUE_DIM + tl.arange(0, VALUES), tl.arange(0, VALUES) < VALUE_DIM
    value = tl.load(values + row * value_stride + column, is_column, 0).to(tl.float32)
    _put(places, VALUES_AT + column, value, is_column)
    tl.store(out + row * HEADS * VALUE_DIM + column, 0.0, is_column)

    step = tl.load(steps + row * step_stride + head).to(tl.float32) + tl.load(step_bias + head)
    step = tl.minimum(tl.maximum(_softplus(step), least_step), most_step)
    strength = step
    if DELTA_RULE:
        strength = tl.sigmoid(tl.load(betas + row * beta_stride + head).to(tl.float32))
    _put(places, DECAYS_AT + head, tl.exp(tl.load(rates + head) * step), None)
    _put(places, DECAYS_AT + HEADS + head, strength, None)


@triton.jit
def _put(places, at, values, inside):
    update, logged, is_logged = places
    tl.store(update + at, values, inside)
    if is_logged:
        tl.store(logged + at, values, inside)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # where 1 + small rounds
    return tl.maximum(x, 0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["slot_count", "first_layer", "rows", "answers"])
def _walk(
    slots, slot_count, first_layer, updates, rows, counts, walks, moves, queries, out, answers,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, DELTA_RULE: tl.constexpr, TILED: tl.constexpr, STRIP: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Takes one strip of a state through each span's moves.

    A strip is STRIP columns of a head's matrix. No column depends on another.
    """
    await_inputs(EARLY)
    VALUES_AT: tl.constexpr = KEY_HEADS * KEY_DIM
    DECAYS_AT: tl.constexpr = VALUES_AT + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = DECAYS_AT + 2 * HEADS
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    head, layer = tl.program_id(0) % HEADS, tl.program_id(2).to(tl.int64)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    lane, column = tl.arange(0, KEYS), tl.program_id(0) // HEADS * STRIP + tl.arange(0, STRIP)
    is_lane, is_column = lane < KEY_DIM, column < VALUE_DIM
    inside = is_lane[:, None] & is_column[None, :]
    cells = slots + (first_layer + layer) * slot_count * SLOT
    cells += ((head * KEY_DIM + lane) * VALUE_DIM)[:, None] + column[None, :]
    key_at, value_at = key_head * KEY_DIM + lane, head * VALUE_DIM + column

    for span in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        _, source, moves_at, move_count = read_walk(walks, span)
        strip = tl.zeros((KEYS, STRIP), tl.float32)
        if source >= 0:
            strip = tl.load(cells + source * SLOT, inside, 0)
        kept = strip
        for move in range(move_count):
            action, first, end = read_move(moves + moves_at, move)
            if action == RUN:
                for row in range(first, end):
                    update = updates + (layer * rows + row) * WIDTH
                    key = tl.load(update + key_at, is_lane, 0)[:, None]
                    value = tl.load(update + VALUES_AT + value_at, is_column, 0)
                    strip *= tl.load(update + DECAYS_AT + head)
                    if DELTA_RULE:
                        value -= tl.sum(strip * key, 0)
                    strip += key * (value * tl.load(update + DECAYS_AT + HEADS + head))[None, :]
                    if answers != 0:
                        query = tl.load(queries + row * VALUES_AT + key_at, is_lane, 0)[:, None]
                        result = tl.sum(strip * query, 0)
                        tl.store(out + row * HEADS * VALUE_DIM + value_at, result, is_column)
            elif action == SAVE:
                tl.store(cells + first * SLOT, strip, inside)
            elif action == KEEP:
                kept = strip
            else:
                strip = kept
