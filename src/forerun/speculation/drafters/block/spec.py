"""Checks and sizes block drafters."""

import copy
from dataclasses import replace

from forerun.cache.hidden_states import HiddenStateStore
from forerun.checkpoints.checkpoint import identity_of
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.core.target import Footprint, TargetModel
from forerun.errors import ModelError
from forerun.models.cache_needs import cache_spec_of
from forerun.models.heads.dflash import read_dflash
from forerun.models.source import ModelSource
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.block.dflash import DFlashCache, DFlashDrafter
from forerun.speculation.drafters.block.pard import PardDrafter
from forerun.speculation.drafters.heads.own_spec import precision_like_targets
from forerun.speculation.drafters.heads.spec import (
    check_length,
    describe,
    sketch_bytes,
    warn_of_other_base,
)
from forerun.speculation.drafters.model.draft_model import draft_model
from forerun.speculation.drafters.model.small_model import SmallModelDrafter


def dflash_spec(target: TargetModel, checkpoint: HeadsCheckpoint) -> DrafterSpec:
    """The spec of a DFlash, DFlash2 or DSpark drafter."""
    target = target.for_drafter()
    config, backend, name = target.config, target.backend, checkpoint.repository.name
    base = target.source.outline
    outline, weights = read_dflash(checkpoint, base, target.tokenizer, check_keys=True)
    check_length(target, name, outline)
    precision = precision_like_targets(target, checkpoint)
    kv_bytes = backend.block_bytes(outline.kv_shape, config.block_size, precision)
    weight_bytes = backend.weight_bytes(weights.matrices, precision) + sketch_bytes(outline)
    footprint = Footprint(weight_bytes, kv_bytes)
    state_shape = len(outline.aux_layers), base.hidden_size
    state_bytes = HiddenStateStore.block_bytes(config.block_size, *state_shape)

    def build(resources: DrafterResources) -> DFlashDrafter:
        network, weights = read_dflash(checkpoint, resources.runner.model, target.tokenizer)
        loaded = backend.load(weights.matrices, precision, lambda _: None, identity_of(checkpoint))
        # DFlash2's convolutions name a state, and never keep one.
        one_slot = replace(resources, slots=len(network.cache_spec.states))
        storage, kv = one_slot.new_kv(target, network.cache_spec, precision)
        states = HiddenStateStore(backend, resources.cache, resources.blocks, *state_shape)
        costs = target.cost_model(footprint), target.cost_model(footprint)
        cache = DFlashCache(storage, kv, states)
        return DFlashDrafter(backend, checkpoint, network, loaded, resources, cache, costs)

    return DrafterSpec(
        describe(name, outline, weights, precision),
        build,
        replace(footprint, block_bytes=kv_bytes + state_bytes),
        prepare=lambda: warn_of_other_base(target, checkpoint),
        aux_layers=outline.aux_layers,
    )


def is_pard(repository: Repository) -> bool:
    return "pard_token" in repository.json("config.json")


def pard_spec(target: TargetModel, repository: Repository) -> DrafterSpec:
    """The spec of a draft model that has a `pard_token`."""
    spec, model = draft_model(target, repository), ModelSource(repository).outline
    settings = Settings(repository.name, repository.json("config.json"))
    mask_token = settings.size("pard_token", low=0, high=model.vocab_size - 1)
    if cache_spec_of(model).states:
        raise ModelError(
            f"{repository.name} is a PARD model with recurrent layers, whose states would keep its "
            "masks; set parallel_drafting to false, and it drafts one token at a time."
        )

    def build(resources: DrafterResources) -> PardDrafter:
        own = spec.build(resources)
        assert isinstance(own, SmallModelDrafter)
        vocab_size = resources.runner.model.vocab_size
        return PardDrafter(own, mask_token, copy.deepcopy(own.costs), vocab_size)

    return replace(spec, description=f"{spec.description} as PARD", build=build)
