"""Fits the weights and one KV budget, shared by target and drafter, into memory."""

from typing import cast

from forerun.backends.backend import OwnMemory, Span, Weights
from forerun.backends.sampling import SamplingFilters, SamplingMetadata
from forerun.config.engine import EngineConfig
from forerun.core.target import Footprint, TargetModel
from forerun.engine.budget import MOST_PROMPT_ROWS
from forerun.errors import ModelError, OptionError
from forerun.models.model import Model
from forerun.models.runner import Runner
from forerun.speculation.planning.planner import MOST_ROWS_A_TREE
from forerun.utils.log import logger

# Pages are touched only when used, so this is a ceiling, not a cost.
_DEFAULT_KV_BYTES = 4 << 30
# For Python, the tokenizer and the activations of a step.
_WORKING_BYTES = 300 << 20
# Bounds the bookkeeping for tiny models, whose blocks are tiny too.
_MOST_DEFAULT_BLOCKS = 1 << 16


def plan_memory(
    config: EngineConfig,
    footprints: list[Footprint],
    free_bytes: int,
    model_limit: int,
    is_quantized: bool = False,
    step_bytes: int | None = None,
) -> tuple[int, int]:
    """Returns the number of KV blocks and the longest sequence.

    Once a GPU's `step_bytes` have been measured, the KV takes all that is left.
    """
    length = config.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(
            f"max_model_len is {length:,}, but the model's context is {model_limit:,}; lower it."
        )
    weight_bytes = sum(footprint.weight_bytes for footprint in footprints)
    block_bytes = sum(footprint.block_bytes for footprint in footprints)
    spare_bytes = free_bytes - weight_bytes - _WORKING_BYTES - (step_bytes or 0)
    if spare_bytes < 2 * block_bytes:
        is_final = is_quantized or config.quantization == "int4"
        remedy = "" if is_final else "--quantization int8 or int4, or "
        if config.gpu_memory_utilization:
            remedy = f"a higher --gpu-memory-utilization, or {remedy}"
        raise ModelError(
            f"{config.model} is too large: its weights need {weight_bytes / 1e9:.1f} GB of memory "
            f"and {free_bytes / 1e9:.1f} GB is free; use {remedy}a smaller model."
        )

    if config.num_gpu_blocks_override or config.kv_cache_memory_bytes:
        asked = config.num_gpu_blocks_override or (config.kv_cache_memory_bytes or 0) // block_bytes
        if asked * block_bytes > spare_bytes:
            raise OptionError(
                f"The KV budget of {asked * block_bytes / 1e9:.1f} GB exceeds the "
                f"{spare_bytes / 1e9:.1f} GB of memory left beside the weights; lower it."
            )
        blocks = asked
    elif step_bytes is not None:
        blocks = min(spare_bytes // block_bytes, _MOST_DEFAULT_BLOCKS)
    else:
        blocks = min(_DEFAULT_KV_BYTES // block_bytes, _MOST_DEFAULT_BLOCKS)
        if config.max_model_len:
            blocks = max(blocks, -(-(length + MOST_ROWS_A_TREE) // config.block_size))
        blocks = min(blocks, int(0.8 * spare_bytes) // block_bytes)

    room = blocks * config.block_size
    if room < (config.max_model_len or 2):
        raise OptionError(
            f"The KV cache holds {room:,} tokens, fewer than max_model_len ({length:,}); lower "
            "that, or raise kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    return blocks, min(length, room)


def report_context(config: EngineConfig, length: int, model_limit: int) -> None:
    if length < (config.max_model_len or model_limit):
        logger.info(
            "The context is limited to the %d tokens that the KV budget holds, of the model's %d; "
            "set max_model_len or kv_cache_memory_bytes for more.",
            length,
            model_limit,
        )


def profile_step(
    target: TargetModel, model: Model, weights: Weights, aux_layers: tuple[int, ...]
) -> int:
    """Bytes to keep free on a GPU, from the largest step that the options allow."""
    config, backend = target.config, target.backend
    rows = config.max_num_batched_tokens or MOST_PROMPT_ROWS + config.max_num_seqs
    length = min(rows, model.max_length)
    blocks = -(-length // config.block_size)
    cache = backend.new_cache(model.kv_shape, config.block_size, target.precision, blocks)
    runner = Runner(backend, model, weights, cache, aux_layers=aux_layers)
    spans = [Span([0] * min(length, rows - at), 0, range(blocks)) for at in range(0, rows, length)]

    def step() -> None:
        logits = runner.logits(runner.forward(spans).hidden[: config.max_num_seqs])
        backend.sample_rows(
            logits, lambda _: SamplingMetadata(None, SamplingFilters(1.0, top_p=0.9))
        )

    # As much again for draft rows, drafters and the graphs, which keep memory of their own.
    return 2 * cast(OwnMemory, backend).peak_memory(step)
