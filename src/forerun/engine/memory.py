"""Fits the weights and one KV budget, shared by target and drafter, into memory."""

from bisect import bisect
from dataclasses import dataclass
from typing import NamedTuple, cast

from forerun.backends.backend import OwnMemory, Span, Weights
from forerun.backends.cache_spec import CacheSpec
from forerun.backends.sampling import SamplingFilters, SamplingMetadata
from forerun.cache.groups import blocks_held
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


class MemoryPlan(NamedTuple):
    """How the KV budget is divided, and the longest sequence that it holds."""

    target_pages: int
    drafter_blocks: int  # in each of the drafter's groups
    max_model_len: int


@dataclass(frozen=True)
class _KvCosts:
    """The bytes that sequences take, in the target's tables and the drafter's."""

    table_windows: tuple[int, ...]
    page_bytes: int
    drafter_bytes: int  # a block, in all its groups
    block_size: int

    @property
    def block_bytes(self) -> int:
        """Of a block in every table."""
        return len(self.table_windows) * self.page_bytes + self.drafter_bytes

    def least_plan(self, tokens: int) -> MemoryPlan:
        pages = sum(blocks_held(window, tokens, self.block_size) for window in self.table_windows)
        return MemoryPlan(pages, -(-tokens // self.block_size), tokens)

    def bytes_for(self, tokens: int) -> int:
        pages, drafter_blocks, _ = self.least_plan(tokens)
        return pages * self.page_bytes + drafter_blocks * self.drafter_bytes

    def divide(self, budget: int, most_tokens: int) -> MemoryPlan:
        """First makes room for the longest sequence that fits. The rest is divided as short
        sequences use it, which is alike in every table."""
        tokens = bisect(range(1, most_tokens + 1), budget, key=self.bytes_for)
        pages, drafter_blocks, _ = self.least_plan(tokens)
        spare = (budget - self.bytes_for(tokens)) // self.block_bytes
        return MemoryPlan(pages + spare * len(self.table_windows), drafter_blocks + spare, tokens)


def plan_memory(
    target: TargetModel, drafter: Footprint, free_bytes: int, step_bytes: int | None = None
) -> MemoryPlan:
    """Once a GPU's `step_bytes` have been measured, the KV takes all that is left."""
    config, model_limit = target.config, target.source.outline.max_length
    length = config.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(
            f"max_model_len is {length:,}, but the model's context is {model_limit:,}; lower it."
        )
    spec = target.cache_spec
    page_bytes = target.backend.block_bytes(spec.page, config.block_size, target.precision)
    costs = _KvCosts(spec.table_windows, page_bytes, drafter.block_bytes, config.block_size)
    weight_bytes = target.weight_bytes + drafter.weight_bytes
    spare_bytes = free_bytes - weight_bytes - _WORKING_BYTES - (step_bytes or 0)
    if spare_bytes < 2 * costs.block_bytes:
        raise _too_large(target, weight_bytes, free_bytes)

    most_by_default = _MOST_DEFAULT_BLOCKS * costs.block_bytes
    asked = (config.num_gpu_blocks_override or 0) * costs.block_bytes
    if budget := asked or config.kv_cache_memory_bytes:
        if budget > spare_bytes:
            raise OptionError(
                f"The KV budget of {budget / 1e9:.1f} GB exceeds the "
                f"{spare_bytes / 1e9:.1f} GB of memory left beside the weights; lower it."
            )
    elif step_bytes is not None:
        budget = min(spare_bytes, most_by_default)
    else:
        budget = min(_DEFAULT_KV_BYTES, most_by_default)
        if config.max_model_len:
            budget = max(budget, costs.bytes_for(length + MOST_ROWS_A_TREE))
        budget = min(budget, int(0.8 * spare_bytes))

    plan = costs.divide(budget, length)
    if plan.max_model_len < (config.max_model_len or min(2, length)):
        raise OptionError(
            f"The KV cache holds {plan.max_model_len:,} tokens, fewer than max_model_len "
            f"({length:,}); lower that, or raise kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    return plan


def _too_large(target: TargetModel, weight_bytes: int, free_bytes: int) -> ModelError:
    config = target.config
    is_final = target.source.is_quantized or config.quantization == "int4"
    remedy = "" if is_final else "--quantization int8 or int4, or "
    if config.gpu_memory_utilization:
        remedy = f"a higher --gpu-memory-utilization, or {remedy}"
    return ModelError(
        f"{config.model} is too large: its weights need {weight_bytes / 1e9:.1f} GB of memory "
        f"and {free_bytes / 1e9:.1f} GB is free; use {remedy}a smaller model."
    )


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
    spec = CacheSpec(model.kv_shape)
    cache = backend.new_cache(spec, config.block_size, target.precision, blocks)
    runner = Runner(backend, model, weights, cache, aux_layers=aux_layers)
    tables = [range(blocks)]
    spans = [Span([0] * min(length, rows - at), 0, tables) for at in range(0, rows, length)]

    def step() -> None:
        logits = runner.logits(runner.forward(spans).hidden[: config.max_num_seqs])
        metadata = SamplingMetadata(None, SamplingFilters(1.0, top_p=0.9))
        backend.sample_rows(logits, lambda _: metadata)

    # As much again for draft rows, drafters and the graphs, which keep memory of their own.
    return 2 * cast(OwnMemory, backend).peak_memory(step)
