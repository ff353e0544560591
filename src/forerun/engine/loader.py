"""Builds an engine from its options. Whatever can be refused is refused before the long work."""

import dataclasses
import time
from functools import partial
from typing import Any

from forerun.backends.choice import open_backend
from forerun.checkpoints.heads import base_of_heads
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.engine.blocks import BlockPool
from forerun.engine.engine import Engine
from forerun.engine.intake import Intake
from forerun.engine.memory import plan_memory, profile_step, report_context
from forerun.engine.scheduler import Scheduler
from forerun.errors import OptionError
from forerun.log import logger
from forerun.models.runner import Runner
from forerun.models.source import ModelSource
from forerun.speculation.acceptance import acceptance_rule
from forerun.speculation.drafters.catalog import Selection
from forerun.speculation.recipe import Footprint, Target, Workshop
from forerun.speculation.speculator import Speculator


def open_target(config: EngineConfig) -> Target:
    backend = open_backend(config)
    repository = Repository(config.model, config.revision, config.download_dir)
    if base := base_of_heads(repository):
        return open_target(_with_base(config, base))
    overrides = {"rope_scaling": config.rope_scaling, "max_model_len": config.max_model_len}
    source = ModelSource(repository, {key: value for key, value in overrides.items() if value})
    if config.tokenizer:
        repository = Repository(config.tokenizer, None, config.download_dir)
    precision = source.precision(config.dtype, config.quantization)
    precision = dataclasses.replace(precision, int8_kv=config.kv_cache_dtype == "int8")
    return Target(config, backend, source, precision, Tokenizer(repository))


def _with_base(config: EngineConfig, base: str) -> EngineConfig:
    """Heads were given as the model, so they become the drafter of the model that they name."""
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


def load_engine(config: EngineConfig, opened: Target | None = None) -> Engine:
    """`opened` is the config's target, if the caller has already had a look at it."""
    started = time.perf_counter()
    if config.data_parallel_size > 1:
        raise OptionError("data_parallel_size is an option of `forerun serve` alone; leave it out.")
    target = opened or open_target(config)
    if config.tensor_parallel_size == 1:
        if config.distributed_executor_backend:
            logger.info("Accepted, with nothing to do for one rank: distributed_executor_backend.")
        return _load(target, started)
    from forerun.distributed.backend import sharded, start_ranks

    ranks = start_ranks(target.config, target.source, target.backend)
    try:
        backend = sharded(ranks, target.source)
        return _load(dataclasses.replace(target, backend=backend, ranks=ranks), started)
    except BaseException:
        ranks.close()
        raise


def _load(target: Target, started: float) -> Engine:
    config = target.config
    backend, source, precision = target.backend, target.source, target.precision
    selection = Selection(target)
    footprint = target.footprint(source, precision)
    drafter_footprint = selection.named.footprint if selection.named else Footprint()
    plan = partial(
        plan_memory,
        config,
        [footprint, drafter_footprint],
        backend.free_memory(),
        source.outline.max_length,
        source.is_quantised,
    )
    # On a GPU this first plan only refuses what can never fit.
    blocks, max_model_len = plan(step_bytes=0 if backend.has_own_memory else None)
    generation_config = source.generation_config

    if selection.named:
        selection.named.prepare()
    model = source.open()
    taps = selection.named.tapped_layers if selection.named else ()
    weights = source.load(backend, precision)
    if backend.has_own_memory:
        blocks, max_model_len = plan(step_bytes=profile_step(target, model, weights, taps))
    report_context(config, max_model_len, source.outline.max_length)
    cache = backend.new_cache(model.kv_shape, config.block_size, precision, blocks)
    runner = Runner(backend, model, weights, cache, tapped_layers=taps)
    pool = BlockPool(blocks, config.block_size)
    lineup = selection.build(Workshop(runner, blocks, pool.new_ledger))
    rule = acceptance_rule(config, backend)

    logger.info(
        "Loaded %s (%s, %.2f GB) in %.1f s. Backend: %s. KV cache: %d tokens.",
        source.name,
        target.weight_format,
        footprint.weight_bytes / 1e9,
        time.perf_counter() - started,
        backend.description,
        blocks * config.block_size,
    )
    logger.info("Drafters: %s. Acceptance rule: %s.", selection.describe(lineup), rule.description)
    return Engine(
        target,
        runner,
        Intake(config, target.tokenizer, generation_config, model.vocab_size, max_model_len),
        Scheduler(pool, config.max_num_seqs, config.enable_prefix_caching),
        Speculator(config, lineup, rule, target.cost_model(footprint), model.vocab_size),
    )
