"""The sampling options that a request gets when it sets none of its own."""

from collections.abc import Mapping
from typing import Any

from forerun.checkpoints.repository import Repository
from forerun.config.engine import EngineConfig
from forerun.config.fields import Option, unknown_name
from forerun.errors import OptionError
from forerun.sampling.params import SamplingParams

_SAMPLING_KEYS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens"),
)
_KEYS = (*_SAMPLING_KEYS, "max_new_tokens", "do_sample", "eos_token_id", "suppress_tokens")


def chosen_generation_config(config: EngineConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    """The model's `own` generation config, as the options replace or change it.

    The model's end tokens are kept under any choice. `max_new_tokens` is in the result only if
    the user gave it, and then it limits every answer.
    """
    chosen = {key: value for key, value in own.items() if key != "max_new_tokens"}
    if config.generation_config != "auto":
        chosen = {"eos_token_id": own.get("eos_token_id")}
    overrides = dict(config.override_generation_config or {})
    for key in overrides:
        if key not in _KEYS:
            raise unknown_name("override_generation_config key", str(key), _KEYS)
    if config.generation_config not in ("auto", "vllm"):
        overrides = _read(config) | overrides
    if overrides.get("do_sample") is False:
        overrides["temperature"] = (config.override_generation_config or {}).get("temperature", 0)
    if "temperature" in overrides:
        overrides["do_sample"] = True
    try:
        if overrides.get("max_new_tokens") is not None:
            limit = Option("", int, low=1).checked("max_new_tokens", overrides["max_new_tokens"])
            overrides["max_new_tokens"] = limit
        SamplingParams(**sampling_defaults(overrides))
    except OptionError as error:
        raise OptionError(f"In the generation config that was given, {error}") from None
    ends = [*_listed(own.get("eos_token_id")), *_listed(overrides.pop("eos_token_id", None))]
    return chosen | overrides | {"eos_token_id": ends}


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `SamplingParams`, from what `chosen_generation_config` returned."""
    defaults = {name: generation_config.get(name) for name in _SAMPLING_KEYS}
    defaults["max_tokens"] = generation_config.get("max_new_tokens")
    return {name: value for name, value in defaults.items() if value is not None}


def suppressed_tokens(generation_config: Mapping[str, Any], vocab_size: int) -> list[int]:
    """The tokens that are never sampled, such as those with which Gemma would open an image."""
    listed = _listed(generation_config.get("suppress_tokens"))
    return [token for token in listed if isinstance(token, int) and 0 <= token < vocab_size]


def _read(config: EngineConfig) -> dict[str, Any]:
    place = Repository(config.generation_config, None, config.download_dir)
    if not place.find("generation_config.json"):
        raise OptionError(
            f"generation_config is {config.generation_config!r}, which has no "
            "generation_config.json; give auto, vllm or that file's folder."
        )
    return place.json("generation_config.json")


def _listed(tokens: Any) -> list[Any]:
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
