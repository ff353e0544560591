"""A drafter that has been checked and sized, but not yet loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field

from forerun.backends.backend import KvCache, Precision
from forerun.backends.cache_spec import CacheSpec, KvShape
from forerun.cache.manager import CacheManager
from forerun.cache.validity import LaggingGroup
from forerun.core.target import Footprint, TargetModel
from forerun.models.runner import Runner
from forerun.speculation.drafter import AnyDrafter


@dataclass(frozen=True)
class DrafterResources:
    """What a drafter is built with, once the target is loaded and the KV budget is divided."""

    runner: Runner  # the target's
    cache: CacheManager
    blocks: int  # for each group that the drafter adds

    def new_kv(
        self, owner: TargetModel, shape: KvShape, precision: Precision
    ) -> tuple[KvCache, LaggingGroup]:
        """Storage on the owner's backend for the drafter's own KV, with its group. A drafter may
        resume far behind the target, so even its windowed layers keep every token."""
        size = self.cache.block_size
        storage = owner.backend.new_cache(CacheSpec(shape), size, precision, self.blocks)
        return storage, self.cache.add_lagging_group(self.blocks, storage)


@dataclass(frozen=True)
class DrafterSpec:
    """What the loader needs to know of a drafter, and how to build it."""

    description: str
    build: Callable[[DrafterResources], AnyDrafter]
    footprint: Footprint = field(default_factory=Footprint)
    # Downloads and checks the drafter's files, before the target's weights are read.
    prepare: Callable[[], object] = lambda: None
    aux_layers: tuple[int, ...] = ()  # of the target, for `BatchDrafter.observe`
