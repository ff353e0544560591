"""A drafter that has been checked and sized, but not yet loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field

from forerun.cache.validity import ValidSlots
from forerun.core.target import Footprint
from forerun.models.runner import Runner
from forerun.speculation.drafter import BatchDrafter


@dataclass(frozen=True)
class DrafterResources:
    """What a recipe builds with, once the target is loaded and the KV budget is known."""

    runner: Runner
    blocks: int
    new_valid_slots: Callable[[], ValidSlots]


@dataclass(frozen=True)
class DrafterSpec:
    description: str
    build: Callable[[DrafterResources], BatchDrafter]
    footprint: Footprint = field(default_factory=Footprint)
    # Downloads and checks the drafter's files, before the target's weights are read.
    prepare: Callable[[], object] = lambda: None
    aux_layers: tuple[int, ...] = ()  # of the target, for `BatchDrafter.observe`
