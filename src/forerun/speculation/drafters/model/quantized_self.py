"""[self]: the target in int4 drafts for the target, reading the target's KV."""

import dataclasses

from forerun.core.target import Footprint, TargetModel
from forerun.errors import OptionError
from forerun.models.runner import Runner
from forerun.speculation.drafter_spec import DrafterResources, DrafterSpec
from forerun.speculation.drafters.model.base import SelfDrafter


def quantized_self(target: TargetModel) -> DrafterSpec:
    quantization = target.config.speculative_model_quantization or "int4"
    if quantization == "none":
        raise OptionError("[self] drafts with quantized weights; choose int4 or int8 for them.")
    # A quantized checkpoint is not quantized again, so by default it drafts as it is.
    precision = target.precision
    if target.config.speculative_model_quantization or not target.source.is_quantized:
        own = target.source.precision("auto", quantization).quantization
        precision = dataclasses.replace(precision, quantization=own, exact=False)
    # Where the target is already in this format, a second copy would only take memory.
    shares_weights = precision == target.precision
    footprint = target.footprint(target.source, precision)

    def build(resources: DrafterResources) -> SelfDrafter:
        runner = resources.runner
        if not shares_weights:
            weights = target.source.load(target.backend, precision)
            runner = Runner(target.backend, runner.model, weights, runner.cache)
        costs = target.cost_model(footprint)
        return SelfDrafter("self", runner, costs, resources.cache)

    weight_bytes = 0 if shares_weights else footprint.weight_bytes
    return DrafterSpec(
        f"the target in {target.source.format_name(precision)}", build, Footprint(weight_bytes)
    )
