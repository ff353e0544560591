"""Fits the weights and one KV budget, shared by target and drafter, into memory."""

from forerun.config.engine import EngineConfig
from forerun.errors import ModelError, OptionError
from forerun.log import logger
from forerun.speculation.planner import MOST_ROWS_A_TREE
from forerun.speculation.recipe import Footprint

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
    is_quantised: bool = False,
) -> tuple[int, int]:
    """Returns the number of KV blocks and the longest sequence."""
    length = config.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(
            f"max_model_len is {length:,}, but the model's context is {model_limit:,}; lower it."
        )
    weight_bytes = sum(footprint.weight_bytes for footprint in footprints)
    block_bytes = sum(footprint.block_bytes for footprint in footprints)
    spare_bytes = free_bytes - weight_bytes - _WORKING_BYTES
    if spare_bytes < 2 * block_bytes:
        is_final = is_quantised or config.quantization == "int4"
        remedy = "" if is_final else "--quantization int8 or int4, or "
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
    if room < length:
        logger.info(
            "The context is limited to the %d tokens that the KV budget holds, of the model's %d; "
            "set max_model_len or kv_cache_memory_bytes for more.",
            room,
            length,
        )
    return blocks, min(length, room)
