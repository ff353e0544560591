"""Checks and sizes Medusa, EAGLE and MLP heads, and picks their drafter."""

from collections.abc import Callable

from forerun.backends.backend import Precision
from forerun.checkpoints.heads import HeadsCheckpoint
from forerun.core.target import Footprint, TargetModel
from forerun.errors import ModelError, OptionError
from forerun.models.heads.eagle import Eagle, Eagle3
from forerun.models.heads.heads_reader import HeadsReader
from forerun.models.heads.medusa import Medusa
from forerun.models.heads.mlp_speculator import MlpSpeculator
from forerun.models.heads.network import Heads
from forerun.models.model import Model, ModelConfig
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.heads.base import HeadsDrafter
from forerun.speculation.drafters.heads.eagle import EagleDrafter, parts_read
from forerun.speculation.drafters.heads.hidden_state_store import HiddenStateStore
from forerun.speculation.drafters.heads.medusa import MedusaDrafter
from forerun.speculation.drafters.heads.mlp_speculator import MlpDrafter
from forerun.utils.log import logger

_NETWORKS: dict[str, Callable[[ModelConfig, HeadsReader], Heads]] = {
    "medusa": Medusa,
    "eagle": Eagle,
    "eagle3": Eagle3,
    "mlp_speculator": MlpSpeculator,
}


def read_heads(
    checkpoint: HeadsCheckpoint, target: TargetModel, base: Model
) -> tuple[Heads, HeadsReader]:
    """Checks every tensor, and reads no matrix."""
    name = checkpoint.repository.name
    if not checkpoint.config and checkpoint.method != "medusa":
        raise ModelError(
            f"{name} holds {checkpoint.method} heads but no config.json, whose settings their "
            "tensors do not show; put it back."
        )
    weights = HeadsReader(name, checkpoint.tensors, base, len(target.tokenizer.vocabulary))
    network = _NETWORKS[checkpoint.method](ModelConfig(name, checkpoint.config), weights)
    weights.check_all_used(network.description)
    return network, weights


def heads_spec(target: TargetModel, checkpoint: HeadsCheckpoint) -> DrafterSpec:
    target = target.for_drafter()
    config, backend = target.config, target.backend
    name = checkpoint.repository.name
    outline, weights = read_heads(checkpoint, target, target.source.outline)
    if outline.depth and (config.num_speculative_tokens or 0) > outline.depth:
        raise OptionError(
            f"num_speculative_tokens is {config.num_speculative_tokens}, but {name} holds "
            f"{outline.description}; unset it, or set it to at most {outline.depth}."
        )

    quantization = config.speculative_model_quantization or backend.drafter_quantization
    if quantization not in ("int8", "int4", "none"):
        raise OptionError(
            f"The heads in {name} are stored as floats, not {quantization}; set "
            "speculative_model_quantization to int8, int4 or none."
        )
    if quantization == "none":
        precision = Precision(target.precision.float_type, None, target.precision.exact)
    else:
        precision = Precision(quantization=quantization)
    # What the heads borrow is packed again, in their own format: an LM head is most of their cost.
    footprint = Footprint(backend.weight_bytes(weights.matrices + weights.borrowed, precision))
    state_bytes = 0
    if isinstance(outline, Eagle):
        kv_bytes = backend.block_bytes(outline.kv_shape, config.block_size, precision)
        footprint = Footprint(footprint.weight_bytes, kv_bytes)
        store_shape = config.block_size, parts_read(outline), target.source.outline.hidden_size
        state_bytes = HiddenStateStore.block_bytes(*store_shape)

    def check_base() -> None:
        source = target.source
        if base := checkpoint.base_if_other_than(source.repository, lambda: source.fingerprint):
            logger.warning(
                "The heads in %s were made for %s, and the model is %s. Heads seldom suit other "
                "weights; `forerun doctor` measures whether these do.",
                name,
                base,
                source.name,
            )

    def build(resources: DrafterResources) -> HeadsDrafter:
        base = resources.runner.model
        network, weights = read_heads(checkpoint, target, base)
        loaded = backend.load(weights.matrices + weights.borrowed, precision, lambda matrix: None)
        if isinstance(network, Medusa):
            return MedusaDrafter(backend, network, loaded, base)
        if isinstance(network, MlpSpeculator):
            return MlpDrafter(backend, network, loaded, base)
        assert isinstance(network, Eagle)
        cache = backend.new_cache(network.kv_shape, config.block_size, precision, resources.blocks)
        store = HiddenStateStore(backend, resources.blocks, *store_shape)
        costs = target.cost_model(footprint)
        return EagleDrafter(backend, network, loaded, cache, costs, store, resources)

    return DrafterSpec(
        f"{name} ({outline.description}, {precision.quantization or 'unquantized'})",
        build,
        Footprint(footprint.weight_bytes, footprint.block_bytes + state_bytes),
        prepare=check_base,
        aux_layers=outline.aux_layers,
    )
