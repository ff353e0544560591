"""Fits the weights and one budget for the cache, shared by target and drafter, into memory."""

from functools import reduce
from typing import NamedTuple, cast

from forerun.backends.backend import OwnMemory, PagesWeights, Span, StateSlots, Weights
from forerun.backends.graph import trace
from forerun.backends.ops import Experts, Ops, Tensor
from forerun.backends.sampling import SamplingFilters, SamplingMetadata
from forerun.cache.scratch import ScratchSequence
from forerun.cache.states import SLOTS_A_SEQUENCE, SNAPSHOTS_A_TURN
from forerun.config.engine import EngineConfig
from forerun.core.target import Footprint, TargetModel
from forerun.engine.budget import MOST_PROMPT_ROWS
from forerun.engine.cache_sizing import CacheSizer, MemoryPlan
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
# A usual SSD's, by which the cost of paging is put in seconds.
_DISK_BYTES_A_SECOND = 2e9


def plan_memory(
    target: TargetModel, drafter: Footprint, free_bytes: int, step_bytes: int | None = None
) -> MemoryPlan:
    """Chooses the cache's budget, and divides it.

    Once a GPU's `step_bytes` have been measured, the cache takes all that is left.
    """
    config, model_limit = target.config, target.source.outline.max_length
    length = config.max_model_len or model_limit
    if length > model_limit:
        raise OptionError(
            f"max_model_len is {length:,}, but the model's context is {model_limit:,}; lower it."
        )
    sizer = CacheSizer(target, drafter, length)
    weight_bytes = target.weight_bytes + drafter.weight_bytes
    room = free_bytes - _WORKING_BYTES - (step_bytes or 0)
    spare_bytes, least = room - weight_bytes, sizer.bytes_for(0) + 2 * sizer.block_bytes
    experts = None
    if spare_bytes < least:
        experts = _experts_to_page(target, weight_bytes, room - least, free_bytes)
        spare_bytes += experts.all - experts.active

    most_by_default = _MOST_DEFAULT_BLOCKS * sizer.block_bytes
    blocks = config.num_gpu_blocks_override
    if (
        budget := sizer.bytes_of(sizer.with_blocks(blocks))
        if blocks
        else config.kv_cache_memory_bytes
    ):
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
            # The longest sequence's pages are no use to another pool, which needs its own share.
            others = budget // 2 if sizer.has_unlike_pools else 0
            budget = max(budget, sizer.bytes_for(length + MOST_ROWS_A_TREE) + others)
        # Memory that the cache leaves holds paged experts.
        share = 0.25 if experts and not config.max_model_len else 0.8
        budget = min(budget, max(int(share * spare_bytes), least))

    plan = sizer.with_blocks(blocks) if blocks else sizer.divide(budget)
    if plan.max_model_len < (config.max_model_len or min(2, length)):
        states = sizer.bytes_for(0)
        beside = f" beside {states / 1e6:,.1f} MB of recurrent states" if states else ""
        raise OptionError(
            f"The KV cache holds {plan.max_model_len:,} tokens{beside}, fewer than max_model_len "
            f"({length:,}); lower that, or raise kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    if experts:
        plan = plan._replace(paging=_paging_cost(experts, spare_bytes + experts.active))
    return plan


class _ExpertBytes(NamedTuple):
    all: int
    active: int  # those that one token reads


def _experts_to_page(
    target: TargetModel, weight_bytes: int, room: int, free_bytes: int
) -> _ExpertBytes:
    """Refuses weights that exceed `room`, unless routed experts can wait on the disk. Every token
    reads all the other weights, so those must fit."""
    backend, config = target.backend, target.config
    is_final = target.source.is_quantized or config.quantization == "int4"
    remedy = "" if is_final else "--quantization int8 or int4, or "
    if config.gpu_memory_utilization:
        remedy = f"a higher --gpu-memory-utilization, or {remedy}"
    total = active = 0
    if isinstance(backend, PagesWeights):
        for layer in _routed_experts(target.source.outline):
            matrices = [matrix for member in layer.members for matrix in member if matrix]
            size = backend.weight_bytes(matrices, target.precision)
            total, active = total + size, active + size * layer.active // len(layer.members)
        if total and weight_bytes - total + active <= room:
            obstacle = backend.paging_obstacle(target.weight_bytes)
            if obstacle is None:
                return _ExpertBytes(total, active)
            remedy = f"{obstacle}, so that its experts can stay on the disk, or {remedy}"
    raise ModelError(
        f"{config.model} is too large: its weights need {weight_bytes / 1e9:.1f} GB of memory "
        f"and {free_bytes / 1e9:.1f} GB is free; use {remedy}a smaller model."
    )


def _routed_experts(model: Model) -> list[Experts]:
    def body(ops: Ops) -> list[Tensor]:
        return [reduce(lambda x, layer: layer(ops, x), model.layers, model.embed(ops))]

    return [step.arguments[-1] for step in trace(body, 0).steps if step.operation == "experts"]


def _paging_cost(experts: _ExpertBytes, room: int) -> str:
    missed = experts.active * (1 - room / experts.all)
    return (
        f"Only {room / 1e9:.1f} GB of its {experts.all / 1e9:.1f} GB of experts fit in memory, and "
        "the others are read from the disk as they are needed. If all are used evenly, that is "
        f"{missed / 1e6:,.0f} MB for each generated token, or {missed / _DISK_BYTES_A_SECOND:.2f} "
        f"s at {_DISK_BYTES_A_SECOND / 1e9:.0f} GB/s, and each chunk of a prompt may read them all."
    )


def report_limits(config: EngineConfig, plan: MemoryPlan, model_limit: int) -> None:
    if plan.paging:
        logger.warning("%s is larger than the free memory. %s", config.model, plan.paging)
    length, slots = plan.max_model_len, plan.target.state_slots
    if config.enable_prefix_caching and 0 < slots < SLOTS_A_SEQUENCE + SNAPSHOTS_A_TURN:
        logger.warning(
            "The KV budget has room for only %d recurrent states, so a conversation may be "
            "computed again at each turn; raise kv_cache_memory_bytes, or lower max_model_len.",
            slots,
        )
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
    counts = [min(length, rows - at) for at in range(0, rows, length)]
    spec = target.cache_spec.without_windows()
    size = ScratchSequence.size_for(spec, config.block_size, length)
    size = size._replace(state_slots=len(counts) if spec.states else 0)
    cache = backend.new_cache(spec, config.block_size, target.precision, size)
    runner = Runner(backend, model, weights, cache, aux_layers=aux_layers)
    tables = list(map(range, size.pages))
    spans = [
        Span([0] * count, 0, tables, states=StateSlots(saves=[(count, slot)]))
        for slot, count in enumerate(counts)
    ]

    def step() -> None:
        logits = runner.logits(runner.forward(spans).hidden[: config.max_num_seqs])
        metadata = SamplingMetadata(None, SamplingFilters(1.0, top_p=0.9))
        backend.sample_rows(logits, lambda _: metadata)

    # As much again for draft rows, drafters and the graphs, which keep memory of their own.
    return 2 * cast(OwnMemory, backend).peak_memory(step)
