"""Rotary frequencies from a config. They never depend on the length of the text."""

import math

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import Rotary
from forerun.errors import ModelError
from forerun.models.model import ModelConfig

_Floats = NDArray[np.float32]
_ORIGINAL = "original_max_position_embeddings"
_LAYER_TYPES = ("full_attention", "sliding_attention")

_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL}
# Each kind of scaling, with the further keys that it reads.
_KINDS: dict[str, set[str]] = {
    "default": set(),
    "linear": set(),
    # This one starts only beyond max_position_embeddings, where our context ends.
    "dynamic": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {
        *("attention_factor", "mscale", "mscale_all_dim"),
        *("beta_fast", "beta_slow", "truncate"),
    },
    "longrope": {"short_factor", "long_factor", "attention_factor"},
    # The pairs span the whole head, and partial_rotary_factor says how many of them turn.
    "proportional": set(),
}
# transformers reads none of these, and neither does a kind of scaling read another's keys.
_IGNORED_KEYS = {"finetuned", "attn_factor"}.union(*_KINDS.values())
_NEUTRAL = {"extrapolation_factor": (1,)}


def rotary_from(config: ModelConfig, head_dim: int) -> Rotary:
    kind, rope = _scaling_of(config)
    rotated = int(head_dim * rope.number("partial_rotary_factor", 1.0) + 1e-9)
    dim = head_dim if kind == "proportional" and 0 < rotated < head_dim else rotated
    if not 0 < dim <= head_dim or dim % 2:
        raise ModelError(f"{config.name} rotates {dim} of a head's {head_dim} values; check it.")
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    frequencies: _Floats = np.reciprocal(np.float32(_positive(rope, "rope_theta")) ** exponents)

    scale = 1.0
    if kind == "linear":
        frequencies = frequencies / _positive(rope, "factor")
    elif kind == "llama3":
        frequencies = _slowed(frequencies, _llama3_shares(frequencies, rope), rope)
    elif kind == "yarn":
        frequencies, scale = _slowed(frequencies, _yarn_shares(dim, rope), rope), _yarn_scale(rope)
    elif kind == "longrope":
        frequencies, scale = _longrope(frequencies, config, rope)
    elif kind == "proportional":
        frequencies = frequencies / _positive(rope, "factor", 1.0)
        frequencies[rotated // 2 :] = 0
    if config.values.get("rope_divisors"):  # GGUF's form of the llama3 and proportional kinds
        frequencies = _divided(frequencies, config, "rope_divisors")
    return Rotary(head_dim, frequencies.astype(np.float32), scale)


def for_layer_type(config: ModelConfig, layer_type: str) -> ModelConfig:
    """The config with the rotary settings of full_attention or of sliding_attention layers, where
    rope_parameters has a section for each. Scaling given outside it is for full attention alone."""
    ropes = config.section("rope_parameters")
    if not ropes.values.keys() & set(_LAYER_TYPES):
        return config
    ropes.ignore(*_LAYER_TYPES)
    for key in ropes.unread():
        ropes.allow_only(key[-1])
    own = config.with_values(rope_parameters=ropes.section(layer_type).values)
    is_full = layer_type == "full_attention"
    return own if is_full else own.with_values(rope_scaling=None, rope_divisors=None)


def ignore_sections(config: ModelConfig) -> None:
    """Accepts multimodal rotation, whose sections turn by an image's time, height and width. In a
    text all three are the token's position, and it is the plain rotation."""
    for key in ("rope_parameters", "rope_scaling"):
        config.section(key).ignore("mrope_section", "mrope_interleaved")


def context_length(config: ModelConfig) -> int:
    """The longest sequence. Linear and YaRN scaling stretch it, and many configs leave that out."""
    kind, rope = _scaling_of(config)
    length = config.size("max_position_embeddings", 2048)
    if kind == "linear":
        return int(length * _positive(rope, "factor"))
    if kind == "yarn":
        return max(length, int(rope.size(_ORIGINAL) * _positive(rope, "factor")))
    if kind == "longrope" and not _wants_long_context(config, rope):
        return rope.size(_ORIGINAL)
    return length


def yarn_score_scale(config: ModelConfig) -> float:
    """DeepSeek's factor for whole attention scores, beside `Rotary.scale` for the rotated part."""
    kind, rope = _scaling_of(config)
    if kind == "default" or not (strength := rope.number("mscale_all_dim", 0)):
        return 1.0
    return (1 + 0.1 * strength * math.log(max(rope.number("factor"), 1))) ** 2


def _scaling_of(config: ModelConfig) -> tuple[str, ModelConfig]:
    # transformers 5 writes rope_parameters; earlier versions wrote rope_theta and rope_scaling.
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    rope = scaling if scaling.values else parameters
    kind = str(rope.values.get("rope_type") or rope.values.get("type") or "default")
    kind = "longrope" if kind == "su" or "short_factor" in rope.values else kind
    if kind not in _KINDS:
        raise ModelError(
            f"{config.name} uses the rotary scaling {kind!r}; use one of {', '.join(_KINDS)}."
        )
    rope.ignore(*_COMMON_KEYS, *_KINDS[kind], "finetuned")
    if rope is not parameters:  # the older key wins, and takes only the base from the newer
        parameters.ignore(*parameters.values)
    # Every key here is about the maths, so an unknown one is refused.
    for *_, key in rope.unread():
        if key not in _IGNORED_KEYS:
            rope.allow_only(key, *_NEUTRAL.get(key, ()))
    inherited = {
        "rope_theta": 10000.0,
        "partial_rotary_factor": 1.0,
        _ORIGINAL: config.size("max_position_embeddings", 2048),
    }
    for key, default in inherited.items():
        inherited[key] = parameters.raw(key) or config.raw(key) or default
        config.ignore(key)
    rope = rope.with_defaults(**inherited)
    if config.raw(_ORIGINAL):  # in transformers the outer value wins
        rope = rope.with_values(**{_ORIGINAL: config.raw(_ORIGINAL)})
    if kind == "yarn" and rope.raw("factor") is None:
        length = config.size("max_position_embeddings", 2048)
        rope = rope.with_values(factor=length / rope.size(_ORIGINAL))
    return kind, rope


def _positive(rope: ModelConfig, key: str, default: float | None = None) -> float:
    if (value := rope.number(key, default)) <= 0:
        raise ModelError(f"The rotary {key} of {rope.name} is {value}; it must be above zero.")
    return value


def _slowed(frequencies: _Floats, kept: NDArray[np.floating], rope: ModelConfig) -> _Floats:
    """The frequencies, interpolated as llama3 and YaRN scaling do it.

    Waves that turn seldom in the original context slow down; those that turn often stay.
    """
    kept = np.clip(kept, 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / _positive(rope, "factor")), np.float32)


def _llama3_shares(frequencies: _Floats, rope: ModelConfig) -> _Floats:
    turns = frequencies * rope.size(_ORIGINAL) / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return np.asarray((turns - low) / (high - low or 1e-3), np.float32)


def _yarn_shares(dim: int, rope: ModelConfig) -> _Floats:
    def index_turning(turns: float) -> float:
        wavelength = rope.size(_ORIGINAL) / (turns * 2 * math.pi)
        return dim / 2 * math.log(wavelength, max(rope.number("rope_theta"), 1.001))

    first = index_turning(_positive(rope, "beta_fast", 32))
    last = index_turning(_positive(rope, "beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.asarray(1 - (np.arange(dim // 2) - first) / (last - first or 1e-3), np.float32)


def _yarn_scale(rope: ModelConfig) -> float:
    growth = 0.1 * math.log(max(rope.number("factor"), 1))
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return rope.number("attention_factor", usual)


def _wants_long_context(config: ModelConfig, rope: ModelConfig) -> bool:
    """Whether LongRoPE uses its long factors.

    transformers changes LongRoPE's factors as a text grows. We choose once, by the option.
    """
    return config.size("max_model_len", 1) > rope.size(_ORIGINAL)


def _longrope(
    frequencies: _Floats, config: ModelConfig, rope: ModelConfig
) -> tuple[_Floats, float]:
    key = "long_factor" if _wants_long_context(config, rope) else "short_factor"
    original = rope.size(_ORIGINAL, low=2)
    factor = rope.number("factor", config.size("max_position_embeddings", original) / original)
    usual = math.sqrt(1 + math.log(max(factor, 1), original))
    return _divided(frequencies, rope, key), rope.number("attention_factor", usual)


def _divided(frequencies: _Floats, settings: ModelConfig, key: str) -> _Floats:
    divisors = np.array(settings.items(key, float), np.float32)
    if len(divisors) != len(frequencies) or np.any(divisors <= 0):
        raise ModelError(
            f"The {key} of {settings.name} must be {len(frequencies)} positive numbers; check it."
        )
    return frequencies / divisors
