"""The order in which a recurrence takes a span's rows, so that it never holds a state for each."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from forerun.backends.backend import Span


class Action(IntEnum):
    """What one `Move` does to the state."""

    RUN = 0  # advances the state over a range of rows
    SAVE = 1  # writes it to a slot
    KEEP = 2  # copies it aside, at the tree's first fork
    RESTORE = 3  # goes back to that copy


class Move(NamedTuple):
    """One step of a walk."""

    action: Action
    first: int = 0  # RUN: the first row. SAVE: the slot.
    end: int = 0  # the row after the last one that has run


class Walk:
    """The moves that take a state through a span's rows, which are numbered as in the batch.

    Each branch runs anew from the tree's first fork.
    """

    def __init__(self, span: Span, first_row: int) -> None:
        count = len(span.tokens)
        self.rows = range(first_row, first_row + count)
        self.source, saves, self.log = span.states
        certain = saves[-1][0] if saves else 0
        self.drafts = self.rows[certain:]
        given = [parent - span.start for parent in span.parents[-count:]]
        # Within the span; -1 for the token before it.
        self.parents = [*range(-1, count - len(given) - 1), *given]
        if min(self.parents) < -1 or self.parents[:certain] != list(range(-1, certain - 1)):
            raise ValueError(
                "with recurrent layers, a span's saved rows must be a chain, and its parents must "
                "lie within it or just before it"
            )
        self.moves: list[Move] = []
        self._plan(saves)

    def _plan(self, saves: Sequence[tuple[int, int]]) -> None:
        parents, first_row = self.parents, self.rows.start
        chain = next((row for row, parent in enumerate(parents) if parent != row - 1), len(parents))
        shared = min(parents[chain:], default=chain - 1) + 1  # the rows that all branches have
        stops = [(count, Move(Action.SAVE, slot, first_row + count)) for count, slot in saves]
        if chain < len(parents):
            stops.append((shared, Move(Action.KEEP)))
        done = 0
        for count, move in sorted(stops):
            self._run(done, count)
            self.moves.append(move)
            done = count
        self._run(done, chain)

        for leaf in sorted(set(range(chain, len(parents))).difference(parents)):
            path = [leaf]
            while parents[path[-1]] >= shared:
                path.append(parents[path[-1]])
            self.moves.append(Move(Action.RESTORE))
            for row in reversed(path):
                self._run(row, row + 1)

    def _run(self, first: int, end: int) -> None:
        if first < end:
            first, end = self.rows.start + first, self.rows.start + end
            if self.moves and self.moves[-1].action == Action.RUN and self.moves[-1].end == first:
                first = self.moves.pop().first
            self.moves.append(Move(Action.RUN, first, end))
