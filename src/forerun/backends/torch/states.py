"""Storage for the states of convolutions and recurrences, and the log of their draft rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.backends.backend import Span
from forerun.backends.cache_spec import NO_BLOCK, ConvState, RecurrentState
from forerun.backends.torch import recurrent
from forerun.backends.torch.transfer import upload

State = ConvState | RecurrentState


class StateStorage(NamedTuple):
    """Layers whose states have one shape. They lie together, so that one kernel replays them."""

    slots: Tensor  # [layers, slots, *state's shape]
    log: Tensor  # [layers, log rows, a convolution's input or a recurrence's update]


class LayerStates(NamedTuple):
    """One layer's place in its group."""

    group: StateStorage
    layer: int

    @property
    def slots(self) -> Tensor:
        return self.group.slots[self.layer]

    @property
    def log(self) -> Tensor:
        return self.group.log[self.layer]

    def read(self, slot: int) -> Tensor:
        return self.slots.new_zeros(self.slots.shape[1:]) if slot == NO_BLOCK else self.slots[slot]


Replayer = Callable[[RecurrentState, StateStorage, int, int, Sequence[int]], None]


def state_bytes(states: Sequence[State]) -> tuple[int, int]:
    """The bytes of one slot, and of one log row."""
    return 4 * sum(math.prod(_shape(s)) for s in states), 4 * sum(map(_log_width, states))


def replay_plainly(
    state: RecurrentState, group: StateStorage, source: int, target: int, log_rows: Sequence[int]
) -> None:
    for layer in range(len(group.slots)):
        own = LayerStates(group, layer)
        matrices = own.read(source)
        for row in log_rows:
            matrices = recurrent.advance(matrices, recurrent.unpack(own.log[row], state), state)
        own.slots[target] = matrices


class StateStore:
    """The state slots and the draft log of all layers, in float32.

    If `overlaid`, a group's layers share one layer's memory, which is enough for a trial pass: a
    real model's slot takes over 100 MB.
    """

    def __init__(
        self,
        states: Sequence[State],
        slot_count: int,
        log_rows: int,
        device: torch.device,
        overlaid: bool = False,
    ) -> None:
        self._slot_count, self._log_rows = slot_count, log_rows
        # A replay must round as the passes do, so a program over this cache sets its own.
        self.replayer: Replayer = replay_plainly
        alike: dict[State, list[State]] = {}
        for state in states:
            alike.setdefault(replace(state, layer=0), []).append(state)
        self.groups: dict[State, StateStorage] = {}
        self.layers: dict[State, LayerStates] = {}
        for kind, members in alike.items():
            layers = 1 if overlaid else len(members)
            group = self.groups[kind] = StateStorage(
                torch.empty(layers, slot_count, *_shape(kind), device=device),
                torch.empty(layers, log_rows, _log_width(kind), device=device),
            )
            self.layers |= {own: LayerStates(group, at % layers) for at, own in enumerate(members)}

    def check(self, span: Span) -> None:
        """Checks a span's slots on the host, since a bad index on a GPU spoils the process."""
        source, saves, log = span.states
        counts, slots = [count for count, _ in saves], [slot for _, slot in saves]
        drafts = len(span.tokens) - max(counts, default=0)
        if [0, *counts] != sorted([0, *counts]) or drafts < 0 or source in slots:
            raise ValueError("a span's saves must ascend within its rows, and spare its source")
        self._check_places(source, slots, () if log == NO_BLOCK else range(log, log + drafts))

    def replay(self, source: int, target: int, log_rows: Sequence[int]) -> None:
        self._check_places(source, [target], log_rows)
        for kind, group in self.groups.items():
            if isinstance(kind, RecurrentState):
                self.replayer(kind, group, source, target, log_rows)
                continue
            rows = upload(torch.tensor(log_rows, dtype=torch.int64), group.log.device)
            before = group.slots[:, source]
            before = torch.zeros_like(before) if source == NO_BLOCK else before
            inputs = torch.cat([before, group.log.index_select(1, rows)], 1)
            group.slots[:, target] = inputs[:, len(rows) :]

    def _check_places(self, source: int, targets: Sequence[int], log_rows: Sequence[int]) -> None:
        if not (
            NO_BLOCK <= source < self._slot_count
            and all(0 <= slot < self._slot_count for slot in targets)
            and all(0 <= row < self._log_rows for row in log_rows)
        ):
            raise ValueError("a state slot or a log row lies outside the cache")


def _shape(state: State) -> tuple[int, ...]:
    if isinstance(state, ConvState):
        return state.rows, state.width  # the oldest row first
    return state.heads, state.key_dim, state.value_dim


def _log_width(state: State) -> int:
    return state.width if isinstance(state, ConvState) else sum(recurrent.update_widths(state))
