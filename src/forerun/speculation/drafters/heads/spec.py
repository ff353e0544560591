"""Checks and sizes draft heads, and picks their drafter by the way in which they work."""

from typing import Any

from forerun.backends.backend import Precision
from forerun.backends.cache_spec import CacheSpec
from forerun.backends.sketch import LEAST_OUTPUTS, Sketch
from forerun.cache.hidden_states import HiddenStateStore
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.target import Footprint, TargetModel
from forerun.errors import OptionError
from forerun.models.heads.catalog import read_heads
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.network import Heads
from forerun.speculation.drafter import AnyDrafter
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.heads.base import HeadsDrafter
from forerun.speculation.drafters.heads.parallel import ParallelDrafter
from forerun.speculation.drafters.heads.staged import StagedDrafter
from forerun.speculation.drafters.heads.with_kv import KvHeadsDrafter
from forerun.utils.log import logger


def heads_spec(target: TargetModel, checkpoint: HeadsCheckpoint) -> DrafterSpec:
    target = target.for_drafter()
    config, backend = target.config, target.backend
    name = checkpoint.repository.name
    outline, weights = read_heads(checkpoint, target.source.outline, target.tokenizer)
    check_length(target, name, outline)
    precision = heads_precision(target, checkpoint, backend.drafter_quantization)
    # What the heads borrow is packed again, in their own format: an LM head is most of their cost.
    weight_bytes = backend.weight_bytes(weights.matrices + weights.borrowed, precision)
    footprint = Footprint(weight_bytes + sketch_bytes(outline))
    state_bytes = 0
    state_shape = outline.states_read, target.source.outline.hidden_size
    if outline.kv_shape:
        kv_bytes = backend.block_bytes(outline.kv_shape, config.block_size, precision)
        footprint = Footprint(footprint.weight_bytes, kv_bytes)
        state_bytes = HiddenStateStore.block_bytes(config.block_size, *state_shape)

    def build(resources: DrafterResources) -> AnyDrafter:
        base = resources.runner.model
        network, weights = read_heads(checkpoint, base, target.tokenizer)
        loaded = backend.load(weights.matrices + weights.borrowed, precision, lambda matrix: None)
        drafter: HeadsDrafter[Any]
        if network.kv_shape:
            kv = resources.new_kv(target, CacheSpec.uniform(network.kv_shape), precision)
            store = HiddenStateStore(backend, resources.cache, resources.blocks, *state_shape)
            costs = target.cost_model(footprint)
            drafter = KvHeadsDrafter(backend, network, loaded, base, costs, kv, store)
        else:
            kind = StagedDrafter if network.reads_tokens else ParallelDrafter
            drafter = kind(backend, network, loaded, base)
        drafter.checkpoint = checkpoint
        return drafter

    return DrafterSpec(
        describe(name, outline, weights, precision),
        build,
        Footprint(footprint.weight_bytes, footprint.block_bytes + state_bytes),
        prepare=lambda: warn_of_other_base(target, checkpoint),
        aux_layers=outline.aux_layers,
    )


def check_length(target: TargetModel, name: str, outline: Heads) -> None:
    config = target.config
    if outline.depth and (config.num_speculative_tokens or 0) > outline.depth:
        raise OptionError(
            f"num_speculative_tokens is {config.num_speculative_tokens}, but {name} holds "
            f"{outline.description}; unset it, or set it to at most {outline.depth}."
        )


def heads_precision(target: TargetModel, checkpoint: HeadsCheckpoint, usual: str) -> Precision:
    """The format for the heads' float weights: the one that the options give, or else `usual`."""
    quantization = target.config.speculative_model_quantization
    if quantization is None or (quantization == "gguf" and checkpoint.repository.gguf):
        quantization = usual
    if quantization not in ("int8", "int4", "none"):
        raise OptionError(
            f"The heads in {checkpoint.repository.name} are stored as floats, not {quantization}; "
            "set speculative_model_quantization to int8, int4 or none."
        )
    if quantization == "none":
        return Precision(target.precision.float_type, None, target.precision.exact)
    return Precision(quantization=quantization)


def sketch_bytes(network: Heads) -> int:
    """The most that `DraftHead` holds beside the network's LM heads."""
    large = (head for head in network.lm_heads if head.outputs >= LEAST_OUTPUTS)
    return sum(sum(Sketch.part_bytes(head)) for head in large)


def describe(name: str, network: Heads, weights: HeadsReader, precision: Precision) -> str:
    is_coded = any(matrix.quant_spec for matrix in weights.matrices)
    held = "quantized as stored" if is_coded else precision.quantization or "unquantized"
    return f"{name} ({network.description}, {held})"


def warn_of_other_base(target: TargetModel, checkpoint: HeadsCheckpoint) -> None:
    source = target.source
    if base := checkpoint.base_if_other_than(source.repository, lambda: source.fingerprint):
        logger.warning(
            "The heads in %s were made for %s, and the model is %s. Heads seldom suit other "
            "weights; `forerun doctor` measures whether these do.",
            checkpoint.repository.name,
            base,
            source.name,
        )
