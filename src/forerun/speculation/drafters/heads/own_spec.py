"""Checks and sizes the drafters that are made with a model: MTP layers and Gemma 4's assistant.
Both use the embedding that the target has loaded, and MTP its LM head too."""

from dataclasses import replace

from forerun.backends.backend import Precision, Weights
from forerun.backends.cache_spec import CacheSpec, KvShape
from forerun.backends.graph import trace
from forerun.cache.hidden_states import UnreadStates
from forerun.checkpoints.checkpoint import identity_of
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.target import Footprint, TargetModel
from forerun.errors import OptionError
from forerun.models.architectures.llama import Llama
from forerun.models.cache_needs import cache_spec_of_steps
from forerun.models.heads.assistant import Assistant
from forerun.models.heads.catalog import read_heads
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.mtp import AnyMtp, Mtp
from forerun.speculation.drafter import AnyDrafter
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.heads.assistant import AssistantDrafter
from forerun.speculation.drafters.heads.mtp import MtpDrafter
from forerun.speculation.drafters.heads.spec import (
    describe,
    heads_precision,
    sketch_bytes,
    warn_of_other_base,
)
from forerun.utils.log import logger

# A model whose layers take fewer bits a weight than this has its MTP layer held in int4.
_FEW_BITS = 6
_MATRICES_SAMPLED = 64


def mtp_spec(target: TargetModel, checkpoint: HeadsCheckpoint) -> DrafterSpec:
    if target.ranks:  # one layer is too little to split, and the LM head is split already
        if target.config.speculative_draft_tensor_parallel_size > 1:
            logger.info("The MTP layer runs on the first rank alone.")
        target = replace(target, backend=target.ranks.first.backend)
    backend, block_size = target.backend, target.config.block_size
    outline, weights = read_heads(checkpoint, target.source.outline, target.tokenizer)
    assert isinstance(outline, Mtp)
    precision = precision_like_targets(target, checkpoint)
    spec = _cache_spec(outline, target)
    kv_bytes = sum(backend.block_bytes(page, block_size, precision) for page in spec.pages)
    weight_bytes = backend.weight_bytes(weights.matrices, precision) + sketch_bytes(outline)
    footprint = Footprint(weight_bytes, kv_bytes)

    def build(resources: DrafterResources) -> AnyDrafter:
        network, weights = read_heads(checkpoint, resources.runner.model, target.tokenizer)
        assert isinstance(network, Mtp)
        kv = resources.new_storage(target, spec, precision), len(spec.pages)
        drafter = MtpDrafter(
            backend,
            network,
            _load(target, checkpoint, weights, precision),
            resources.runner,
            target.cost_model(footprint),
            *kv,
            UnreadStates(backend, resources.cache, resources.blocks, network.width, *kv),
        )
        drafter.checkpoint = checkpoint
        return drafter

    is_own = checkpoint.has_backbone and checkpoint.repository.same_as(target.source.repository)
    return DrafterSpec(
        describe("mtp" if is_own else checkpoint.repository.name, outline, weights, precision),
        build,
        replace(footprint, block_bytes=kv_bytes + UnreadStates.block_bytes(outline.width)),
        prepare=lambda: warn_of_other_base(target, checkpoint),
        aux_layers=outline.aux_layers,
    )


def assistant_spec(target: TargetModel, checkpoint: HeadsCheckpoint) -> DrafterSpec:
    backend, base, name = target.backend, target.source.outline, checkpoint.repository.name
    outline, weights = read_heads(checkpoint, base, target.tokenizer)
    if target.ranks:
        raise OptionError(
            f"{name} reads the model's KV, which tensor parallelism shares among ranks; use "
            "another drafter, or one rank."
        )
    precision = _precision(target, checkpoint, "int8")
    footprint = Footprint(backend.weight_bytes(weights.matrices, precision) + sketch_bytes(outline))

    def build(resources: DrafterResources) -> AnyDrafter:
        network, weights = read_heads(checkpoint, resources.runner.model, target.tokenizer)
        assert isinstance(network, Assistant)
        # One of its layers reads the KV of the whole text.
        read = KvShape(1, base.kv_shape.heads, base.kv_shape.head_dim)
        kv_bytes = backend.block_bytes(read, target.config.block_size, target.precision)
        drafter = AssistantDrafter(
            network,
            _load(target, checkpoint, weights, precision),
            resources.runner,
            resources.cache,
            target.cost_model(replace(footprint, block_bytes=kv_bytes)),
        )
        drafter.checkpoint = checkpoint
        return drafter

    return DrafterSpec(describe(name, outline, weights, precision), build, footprint)


def precision_like_targets(target: TargetModel, checkpoint: HeadsCheckpoint) -> Precision:
    """The format for whole decoder layers, which beside a small format would cost too much."""
    return _precision(target, checkpoint, "int4" if _has_few_bits(target) else "int8")


def _precision(target: TargetModel, checkpoint: HeadsCheckpoint, usual: str) -> Precision:
    """The format for float weights. A model that runs exactly has an exact drafter."""
    stays = target.precision.exact or target.backend.drafter_quantization == "none"
    return heads_precision(target, checkpoint, "none" if stays else usual)


def _has_few_bits(target: TargetModel) -> bool:
    if not target.source.is_quantized:
        return target.precision.quantization == "int4"
    base = target.source.outline
    if not isinstance(base, Llama):
        return False
    layers = [matrix for matrix in base.weights.matrices if matrix not in base.weights.tables]
    sample = layers[len(layers) // 2 :][:_MATRICES_SAMPLED]
    weights = sum(matrix.outputs * matrix.inputs for matrix in sample)
    return 8 * target.backend.weight_bytes(sample, target.precision) < _FEW_BITS * weights


def _cache_spec(network: AnyMtp, target: TargetModel) -> CacheSpec:
    steps = trace(lambda ops, x: [network.step(ops, x)], 1).steps
    base = target.source.outline
    return cache_spec_of_steps(steps, base.kv_shape, base.max_length).without_windows()


def _load(
    target: TargetModel, checkpoint: HeadsCheckpoint, weights: HeadsReader, precision: Precision
) -> Weights:
    origin = identity_of(checkpoint) if checkpoint.files else None
    return target.backend.load(weights.matrices, precision, lambda matrix: None, origin)
