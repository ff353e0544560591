"""[layerskip]: the target with some layers left out, reading the target's KV."""

from itertools import pairwise

import numpy as np

from forerun.backends.sampling import PLAIN_GREEDY
from forerun.cache.scratch import ScratchSequence
from forerun.core.target import TargetModel
from forerun.errors import OptionError
from forerun.models.cache_needs import shared_kv_layers
from forerun.models.model import Model
from forerun.models.runner import Runner
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.model.base import SelfDrafter
from forerun.utils.log import logger

_CALIBRATION_TEXT = (
    "A lighthouse has one job: to tell ships where the rocks are. Each one flashes in its own "
    "pattern, so a sailor who counts the seconds between flashes can look it up and know exactly "
    "where the ship is. Here is how to do that in Python:\n\n"
    "def find_light(lights, seconds):\n    for light in lights:\n"
    "        if light.period == seconds:"
)
_CALIBRATION_TOKENS = 96
_SHARES_TO_SKIP = (0.125, 0.25, 0.375, 0.5)


def layer_skip(target: TargetModel) -> DrafterSpec:
    if not _skippable(target.source.outline):
        raise OptionError("[layerskip] needs a model of at least 3 layers; use another drafter.")
    if target.config.speculative_model_quantization not in (None, "none"):
        raise OptionError("[layerskip] uses the target's own weights; set quantization instead.")

    def build(resources: DrafterResources) -> SelfDrafter:
        full = resources.runner
        skipped = _calibrate(target, full)
        runner = Runner(target.backend, full.model, full.weights, full.cache, skipped)
        costs = target.cost_model(target.footprint(target.source, target.precision))
        drafter = SelfDrafter("layerskip", runner, costs, resources.cache)
        drafter.advice = "Few models tolerate skipped layers; try [self] or a draft model"
        return drafter

    return DrafterSpec("the target with layers skipped", build)


def _skippable(model: Model) -> list[int]:
    """The inner layers, but for those whose KV others need."""
    return sorted(set(range(1, len(model.layers) - 1)) - shared_kv_layers(model))


def _calibrate(target: TargetModel, full: Runner) -> list[int]:
    """Ranks the inner layers by how little they turn the residual stream, and skips the number
    of them at which agreement with the whole model most exceeds the share of its cost."""
    backend, model, block_size = target.backend, full.model, target.config.block_size
    tokens = target.tokenizer.encode(_CALIBRATION_TEXT)
    tokens = [token for token in tokens if token < model.vocab_size] or [0]
    tokens = tokens[: min(_CALIBRATION_TOKENS, model.max_length)]
    spec = target.cache_spec
    size = ScratchSequence.size_for(spec, block_size, len(tokens))
    cache = backend.new_cache(spec, block_size, target.precision, size)
    span = ScratchSequence(spec, cache, size, block_size, len(tokens)).extend(tokens)
    layers = len(model.layers)

    def run(skipped: list[int], aux_layers: range) -> tuple[np.ndarray, list[np.ndarray]]:
        runner = Runner(backend, model, full.weights, cache, skipped, aux_layers)
        states = runner.forward([span])
        picks = [backend.sample(row, PLAIN_GREEDY)[0][0] for row in runner.logits(states.hidden)]
        return np.array(picks), [np.asarray(aux) for aux in states.aux_hidden_states]

    wanted, streams = run([], range(1, layers))
    directions = [stream / np.linalg.norm(stream, axis=1, keepdims=True) for stream in streams]
    likeness = [float(np.sum(before * after)) for before, after in pairwise(directions)]
    ranked = sorted(_skippable(model), key=lambda layer: -likeness[layer - 1])

    agreements = {}
    for count in {min(len(ranked), max(1, round(share * layers))) for share in _SHARES_TO_SKIP}:
        agreements[count] = float(np.mean(run(ranked[:count], range(0))[0] == wanted))
    # With one draft a step: (1 + agreement) tokens for the target's pass and the drafter's.
    speedups = {count: (1 + rate) / (2 - count / layers) for count, rate in agreements.items()}
    count = max(speedups, key=speedups.__getitem__)
    logger.info(
        "Skipping %d of %d layers keeps %.0f%% of the model's picks, for %s.",
        count,
        layers,
        100 * agreements[count],
        f"about {speedups[count]:.2f}x" if speedups[count] > 1 else "no gain in speed",
    )
    return ranked[:count]
