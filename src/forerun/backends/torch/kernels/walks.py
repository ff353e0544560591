"""How the spans' walks lie in a `Layout`: the host's writing of them, and the kernels' reading."""

from collections.abc import Iterable
from itertools import chain

import triton
import triton.language as tl

from forerun.backends.cache_spec import NO_BLOCK
from forerun.backends.torch.walk import Action, Move, Walk

RUN, SAVE, KEEP = (tl.constexpr(int(action)) for action in (Action.RUN, Action.SAVE, Action.KEEP))
LINEAGE_FIELDS, WALK_FIELDS = 3, 4


def pack_lineages(walk: Walk) -> Iterable[int]:
    """For each row: its parent in the batch, its span's source and its log row; -1 for none."""
    for row, parent in zip(walk.rows, walk.parents, strict=True):
        is_logged = walk.log != NO_BLOCK and row in walk.drafts
        yield -1 if parent < 0 else walk.rows.start + parent
        yield walk.source
        yield walk.log + row - walk.drafts.start if is_logged else -1


def pack_walk(first_row: int, source: int, moves: list[Move], tables: list[int]) -> list[int]:
    """The fields that `read_walk` gives. The moves are added to `tables`."""
    start = len(tables)
    tables += chain(*moves)
    return [first_row, source, start, len(moves)]


@triton.jit
def read_lineage(lineages, row):
    own = lineages + row * 3
    return tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64), tl.load(own + 2).to(tl.int64)


@triton.jit
def read_walk(walks, span):
    """A span's first row, its source slot, where its moves start, and their count."""
    own = walks + span * 4
    return tl.load(own), tl.load(own + 1).to(tl.int64), tl.load(own + 2), tl.load(own + 3)


@triton.jit
def read_move(moves, move):
    own = moves + move * 3
    return tl.load(own), tl.load(own + 1).to(tl.int64), tl.load(own + 2).to(tl.int64)
