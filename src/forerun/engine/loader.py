"""Builds an engine from its options. Whatever can be refused is refused before the long work."""

import dataclasses
import time
from functools import partial
from typing import Any

from forerun.backends.selection import has_int8_kv, open_backend, report_idle_options
from forerun.cache.manager import CacheManager
from forerun.cache.states import SnapshotRule
from forerun.checkpoints.heads import base_of_heads
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.core.target import TargetModel
from forerun.engine.disk_cache import open_disk_cache
from forerun.engine.engine import Engine
from forerun.engine.generation_defaults import chosen_generation_config
from forerun.engine.input_processor import InputProcessor
from forerun.engine.memory import plan_memory, profile_step, report_limits
from forerun.errors import OptionError
from forerun.models.runner import Runner
from forerun.models.source import ModelSource
from forerun.speculation.acceptance import acceptance_rule
from forerun.speculation.drafter_spec import DrafterResources
from forerun.speculation.drafters.catalog import DrafterSelection
from forerun.speculation.speculator import Speculator
from forerun.utils.log import logger


def open_target(config: EngineConfig) -> TargetModel:
    backend = open_backend(config)
    repository = Repository(config.model, config.revision, config.download_dir)
    if base := base_of_heads(repository):
        return open_target(_with_base(config, base))
    source = ModelSource(repository, config.model_overrides)
    if config.tokenizer or config.tokenizer_revision:
        name = config.tokenizer or config.model
        repository = Repository(
            name, config.tokenizer_revision, config.download_dir, for_tokenizer=True
        )
    precision = source.precision(config.dtype, config.quantization)
    precision = dataclasses.replace(precision, int8_kv=has_int8_kv(config))
    return TargetModel(config, backend, source, precision, Tokenizer(repository))


def _with_base(config: EngineConfig, base: str) -> EngineConfig:
    """The config for heads that were given as the model: they draft for the model they name."""
    if config.speculative_model:
        raise OptionError(
            f"{config.model} holds draft heads, and so cannot be the model for "
            f"{config.speculative_model}; give a whole model first."
        )
    logger.info("%s holds draft heads for %s, which is loaded as the model.", config.model, base)
    heads: dict[str, Any] = {
        "speculative_model": config.model,
        "speculative_model_revision": config.revision,
    }
    return dataclasses.replace(config, model=base, revision=None, **heads)


def load_engine(config: EngineConfig, opened: TargetModel | None = None) -> Engine:
    """Loads the target and the drafters, and builds an engine.

    `opened` is the config's target, if the caller has already had a look at it.
    """
    started = time.perf_counter()
    if config.data_parallel_size > 1:
        raise OptionError("data_parallel_size is an option of `forerun serve` alone; leave it out.")
    target = opened or open_target(config)
    report_idle_options(config, target.backend)
    if config.tensor_parallel_size == 1:
        return _load(target, started)
    from forerun.distributed.backend import sharded, start_ranks

    ranks = start_ranks(target.config, target.source, target.backend)
    try:
        backend = sharded(ranks, target.source)
        return _load(dataclasses.replace(target, backend=backend, ranks=ranks), started)
    except BaseException:
        ranks.close()
        raise


def _load(target: TargetModel, started: float) -> Engine:
    config = target.config
    backend, source, precision = target.backend, target.source, target.precision
    selection = DrafterSelection(target)
    footprint = target.footprint(source, precision)
    first_bytes = 0 if backend.has_own_memory else None
    plan = partial(plan_memory, target, free_bytes=backend.free_memory(), step_bytes=first_bytes)
    plan(selection.footprint)  # refuses what can never fit, before any download
    generation_config = chosen_generation_config(config, source.generation_config)

    selection.prepare()
    model = source.open()
    memory = selection.fit(plan)
    weights = source.load(backend, precision)
    if backend.has_own_memory:
        step_bytes = profile_step(target, model, weights, selection.aux_layers)
        memory = selection.fit(partial(plan, step_bytes=step_bytes))
    report_limits(config, memory, source.outline.max_length)
    inputs = InputProcessor(
        config,
        target.tokenizer,
        generation_config,
        model.vocab_size,
        memory.max_model_len,
        source.has_lm_head,
    )
    spec, size = target.cache_spec, memory.target
    storage = backend.new_cache(spec, config.block_size, precision, size)
    runner = Runner(backend, model, weights, storage, aux_layers=selection.aux_layers)
    snapshots = SnapshotRule(footprint.snapshot_interval, inputs.eos_token_ids)
    cache = CacheManager(
        spec, storage, size, config.block_size, config.enable_prefix_caching, snapshots
    )
    resources = DrafterResources(runner, cache, memory.drafter_blocks, memory.drafter_slots)
    drafter_set = selection.build(resources)
    open_disk_cache(target, cache, selection, drafter_set)
    rule = acceptance_rule(config, backend)

    logger.info(
        "Loaded %s (%s, %.2f GB) in %.1f s. Backend: %s. KV cache: %d tokens%s.",
        source.name,
        target.weight_format,
        footprint.weight_bytes / 1e9,
        time.perf_counter() - started,
        backend.description,
        cache.blocks * config.block_size,
        f", and states for {cache.seats} sequences" if cache.state_groups else "",
    )
    logger.info(
        "Drafters: %s. Acceptance rule: %s.", selection.describe(drafter_set), rule.description
    )
    costs = target.cost_model(footprint)
    speculator = Speculator(config, drafter_set, rule, costs, model.vocab_size)
    return Engine(target, runner, inputs, cache, speculator)
