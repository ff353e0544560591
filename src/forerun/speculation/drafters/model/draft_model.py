"""A second, smaller model of the same vocabulary."""

from dataclasses import replace

from forerun.backends.backend import Precision, Weights
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.checkpoints.tokenizer_files import has_tokenizer
from forerun.core.target import Footprint, TargetModel
from forerun.errors import ModelError
from forerun.models.cache_needs import cache_spec_of
from forerun.models.model import Model
from forerun.models.runner import Runner
from forerun.models.source import ModelSource
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.draft_head import DraftHead
from forerun.speculation.drafters.model.hybrid_model import HybridModelDrafter
from forerun.speculation.drafters.model.small_model import SmallModelDrafter
from forerun.utils.log import logger

_CACHED_BYTES = 64 << 20
_LARGE_SHARE = 0.1  # of the target's bytes


def draft_model(target: TargetModel, repository: Repository) -> DrafterSpec:
    config = target.config
    quantization = config.speculative_model_quantization
    is_target = repository.same_as(target.source.repository)
    if is_target and quantization in (None, target.precision.quantization or "none"):
        return _target_itself(target)

    source = ModelSource(repository)
    target = target.for_drafter(source)
    backend = target.backend
    if not is_target:
        check_same_tokens(target, source)
    quantization = quantization or (
        "none" if source.is_quantized else _usual_quantization(target, source)
    )
    # The answer never depends on the drafter's precision, so a quantized one takes the fast path.
    dtype = config.dtype if quantization == "none" and not source.is_quantized else "auto"
    precision = source.precision(dtype, quantization)
    footprint = target.footprint(source, precision)

    def build(resources: DrafterResources) -> SmallModelDrafter:
        model, weights = source.open(), source.load(backend, precision)
        drafter = _drafter(target, resources, model, weights, precision, footprint)
        drafter.head = DraftHead(backend, weights, model.logits, model.hidden_size)
        return drafter

    description = f"{source.name} ({source.format_name(precision)})"
    return DrafterSpec(description, build, footprint, prepare=source.open)


def _usual_quantization(target: TargetModel, source: ModelSource) -> str:
    """On a CPU, int4 loses 3 in 100 first guesses and a quarter of a pass's time. That pays where
    the drafter is large beside the model, and too large for the processor's caches."""
    backend = target.backend
    if backend.drafter_quantization != "int8" or backend.has_own_memory:
        return backend.drafter_quantization
    size = source.weight_bytes(backend, source.precision("auto", "int8"))
    return "int4" if size > max(_CACHED_BYTES, _LARGE_SHARE * target.weight_bytes) else "int8"


def _target_itself(target: TargetModel) -> DrafterSpec:
    """The spec of the target as its own draft model.

    It shares the weights but keeps its own KV, as any draft model does. Every draft must be
    accepted, which makes this the test of a drafter's bookkeeping.
    """
    footprint = target.footprint(target.source, target.precision)

    def build(resources: DrafterResources) -> SmallModelDrafter:
        model, weights = resources.runner.model, resources.runner.weights
        return _drafter(target, resources, model, weights, target.precision, footprint)

    return DrafterSpec("the target itself", build, replace(footprint, weight_bytes=0))


def _drafter(
    owner: TargetModel,
    resources: DrafterResources,
    model: Model,
    weights: Weights,
    precision: Precision,
    footprint: Footprint,
) -> SmallModelDrafter:
    spec = cache_spec_of(model)
    storage, kv = resources.new_kv(owner, spec, precision)
    runner = Runner(owner.backend, model, weights, storage)
    costs, vocab_size = owner.cost_model(footprint), resources.runner.model.vocab_size
    if not spec.states:
        return SmallModelDrafter(runner, costs, kv, vocab_size)
    interval = footprint.snapshot_interval
    states = resources.cache.add_lagging_states(resources.slots, storage, interval, kv)
    return HybridModelDrafter(runner, costs, kv, vocab_size, states)


def check_same_tokens(target: TargetModel, drafter: ModelSource) -> None:
    """Refuses a draft model whose vocabulary differs from the target's.

    Either side may have extra ids at the end, but no id may mean two things.
    """
    if not has_tokenizer(drafter.repository):
        sizes = drafter.outline.vocab_size, target.source.outline.vocab_size
        if sizes[0] != sizes[1]:
            raise ModelError(
                f"The drafter {drafter.name} has no tokenizer, and {sizes[0]} token ids to the "
                f"model's {sizes[1]}; use a drafter of the same family."
            )
        logger.warning("The drafter %s has no tokenizer to check its tokens by.", drafter.name)
        return
    theirs = {index: token for token, index in Tokenizer(drafter.repository).vocabulary.items()}
    ours = target.tokenizer.vocabulary
    clashes = [(index, token) for token, index in ours.items() if theirs.get(index, token) != token]
    if clashes:
        index, token = min(clashes)
        raise ModelError(
            f"The drafter {drafter.name} has a different vocabulary: token {index} is "
            f"{theirs[index]!r} there and {token!r} in {target.source.name}; use a drafter of the "
            "same family, or [ngram] or [self]."
        )
