"""A drafter that has been checked and sized, but not yet loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field

from forerun.backends.backend import KvCache, Precision
from forerun.backends.cache_spec import CacheSize, CacheSpec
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
    slots: int  # for its states, if it keeps any

    def new_kv(
        self, owner: TargetModel, spec: CacheSpec, precision: Precision
    ) -> tuple[KvCache, LaggingGroup]:
        """Storage on the owner's backend for all that the drafter keeps, with its KV's group. A
        drafter may resume far behind the target, so even its windowed layers keep every token."""
        spec = spec.without_windows()
        storage = self.new_storage(owner, spec, precision)
        return storage, self.cache.add_lagging_group(self.blocks, storage, len(spec.pages))

    def new_storage(self, owner: TargetModel, spec: CacheSpec, precision: Precision) -> KvCache:
        """Storage with the drafter's share of blocks in each pool of a spec without windows."""
        size = CacheSize((self.blocks,) * len(spec.pages), self.slots)
        return owner.backend.new_cache(spec, self.cache.block_size, precision, size)


@dataclass(frozen=True)
class DrafterSpec:
    """What the loader needs to know of a drafter, and how to build it."""

    description: str
    build: Callable[[DrafterResources], AnyDrafter]
    footprint: Footprint = field(default_factory=Footprint)
    # Downloads and checks the drafter's files, before the target's weights are read.
    prepare: Callable[[], object] = lambda: None
    aux_layers: tuple[int, ...] = ()  # of the target, for `BatchDrafter.observe`
