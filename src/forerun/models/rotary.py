"""Rotary frequencies from a config. They never depend on the length of the text."""

import math

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Rotary
from forerun.errors import ModelError
from forerun.models.model import ModelConfig


def rotary_from(config: ModelConfig, head_dim: int) -> Rotary:
    # transformers 5 writes rope_parameters; earlier versions wrote rope_theta and rope_scaling.
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies: NDArray[np.float32] = np.reciprocal(np.float32(theta) ** exponents)

    kind = rope.values.get("rope_type") or rope.values.get("type") or "default"
    if kind == "linear":
        frequencies = frequencies / rope.number("factor")
    elif kind == "llama3":
        frequencies = _stretch_long_waves(frequencies, rope)
    elif kind != "default":
        raise ModelError(
            f"{config.name} uses the rotary scaling {kind!r}; only linear and llama3 are supported."
        )
    return Rotary(head_dim, frequencies.astype(np.float32))


def _stretch_long_waves(frequencies: NDArray[np.float32], rope: ModelConfig) -> NDArray[np.float32]:
    """Waves that turn seldom in the original context slow down; those that turn often stay."""
    turns = frequencies * rope.size("original_max_position_embeddings") / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / rope.number("factor")), np.float32)
