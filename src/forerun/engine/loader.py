"""Builds an engine from its options. Whatever can be refused is refused before the long work."""

import dataclasses
import time
from functools import partial
from typing import Any

from forerun.backends.selection import open_backend
from forerun.cache.block_pool import BlockPool
from forerun.checkpoints.heads import base_of_heads
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.config.engine import EngineConfig
from forerun.core.target import Footprint, TargetModel
from forerun.engine.engine import Engine
from forerun.engine.input_processor import InputProcessor
from forerun.engine.memory import plan_memory, profile_step, report_context
from forerun.engine.scheduler import Scheduler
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
    overrides = {"rope_scaling": config.rope_scaling, "max_model_len": config.max_model_len}
    source = ModelSource(repository, {key: value for key, value in overrides.items() if value})
    if config.tokenizer:
        repository = Repository(config.tokenizer, None, config.download_dir)
    precision = source.precision(config.dtype, config.quantization)
    precision = dataclasses.replace(precision, int8_kv=config.kv_cache_dtype == "int8")
    return TargetModel(config, backend, source, precision, Tokenizer(repository))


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


def load_engine(config: EngineConfig, opened: TargetModel | None = None) -> Engine:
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


def _load(target: TargetModel, started: float) -> Engine:
    config = target.config
    backend, source, precision = target.backend, target.source, target.precision
    selection = DrafterSelection(target)
    footprint = target.footprint(source, precision)
    drafter_footprint = selection.named.footprint if selection.named else Footprint()
    plan = partial(
        plan_memory,
        config,
        [footprint, drafter_footprint],
        backend.free_memory(),
        source.outline.max_length,
        source.is_quantized,
    )
    # On a GPU this first plan only refuses what can never fit.
    blocks, max_model_len = plan(step_bytes=0 if backend.has_own_memory else None)
    generation_config = source.generation_config

    if selection.named:
        selection.named.prepare()
    model = source.open()
    aux_layers = selection.named.aux_layers if selection.named else ()
    weights = source.load(backend, precision)
    if backend.has_own_memory:
        blocks, max_model_len = plan(step_bytes=profile_step(target, model, weights, aux_layers))
    report_context(config, max_model_len, source.outline.max_length)
    cache = backend.new_cache(model.kv_shape, config.block_size, precision, blocks)
    runner = Runner(backend, model, weights, cache, aux_layers=aux_layers)
    pool = BlockPool(blocks, config.block_size)
    drafter_set = selection.build(DrafterResources(runner, blocks, pool.new_valid_slots))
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
    logger.info(
        "Drafters: %s. Acceptance rule: %s.", selection.describe(drafter_set), rule.description
    )
    return Engine(
        target,
        runner,
        InputProcessor(
            config, target.tokenizer, generation_config, model.vocab_size, max_model_len
        ),
        Scheduler(pool, config.max_num_seqs, config.enable_prefix_caching),
        Speculator(config, drafter_set, rule, target.cost_model(footprint), model.vocab_size),
    )
