"""DeepSeek-V3's rule for routing to experts, which GLM and Nemotron share."""

from typing import Any

import numpy as np

from forerun.checkpoints.weight_reader import WeightReader
from forerun.errors import ModelError
from forerun.models.blocks import expert_count
from forerun.models.model import ModelConfig


def sigmoid_routing(config: ModelConfig, weights: WeightReader, router: str) -> dict[str, Any]:
    """The fields of `Experts` for sigmoid weights, and a bias that only sways the choice."""
    config.allow_only("scoring_func", "sigmoid")
    config.allow_only("topk_method", "noaux_tc")
    count, active = expert_count(config), config.size("num_experts_per_tok")
    groups, active_groups = config.size("n_group", 1), config.size("topk_group", 1)
    size = count // groups
    if count % groups or size < 2 or active_groups > groups or active > active_groups * size:
        raise ModelError(
            f"{config.name} cannot choose {active} of {count} experts from {active_groups} of "
            f"{groups} equal groups of two or more; check its n_group and topk_group."
        )
    return {
        "renormalize": config.flag("norm_topk_prob", True),
        "scoring": "sigmoid",
        "selection_bias": weights.vector(f"{router}.e_score_correction_bias", count),
        "groups": groups,
        "active_groups": active_groups,
        "epsilon": 1e-20,
        "scales": np.full(count, config.number("routed_scaling_factor", 1.0), np.float32),
    }
