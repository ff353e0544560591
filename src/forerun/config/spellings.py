"""Turns the options that people already write, vLLM's above all, into an `EngineConfig`."""

import argparse
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.config import vllm_options
from forerun.config.engine import EngineConfig
from forerun.config.fields import Option, options_of, unknown_name
from forerun.config.foreign import ForeignOptions
from forerun.errors import OptionError
from forerun.utils.log import logger

_ALIASES = {
    "draft_model": "speculative_model",
    "spec_model": "speculative_model",
    "spec_tokens": "num_speculative_tokens",
    "override_pooler_config": "pooler_config",
}

# Spellings that need more than a new name.
TRANSLATED = {
    "speculative_config": Option("vLLM's JSON form of the speculation options", dict),
    "spec_method": Option("the `method` of --speculative-config", str),
    "parallel_decoding_lookahead": Option("the draft length plus one; 1 is off", int, low=1),
    "worker_use_ray": Option("the same as --distributed-executor-backend ray", bool),
    "runner": Option(
        "pooling is the same as --task embed", str, choices=("auto", "generate", "pooling")
    ),
    "convert": Option("embed is the same as --task embed", str, choices=("auto", "none", "embed")),
    "pooler_config": Option("its `pooling_type`, LAST or MEAN, is the same as --pooling", dict),
    "structured_outputs_config": Option("accepted where it asks for what forerun does", dict),
    "rope_theta": Option("the same as that key of --hf-overrides", float, low=1),
    "log_level": Option(
        "the least level that the process logs (default: $FORERUN_LOG_LEVEL, or INFO)",
        str,
        choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"),
    ),
}

_SPECULATIVE_KEYS = {
    "model": "speculative_model",
    "method": "spec_method",
    "num_speculative_tokens": "num_speculative_tokens",
    "quantization": "speculative_model_quantization",
    "revision": "speculative_model_revision",
    "parallel_drafting": "parallel_drafting",
    "max_model_len": "speculative_max_model_len",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "suffix_decoding_max_tree_depth": "ngram_prompt_lookup_max",
    "acceptance_method": "spec_decoding_acceptance_method",
    "posterior_threshold": "typical_acceptance_sampler_posterior_threshold",
    "posterior_alpha": "typical_acceptance_sampler_posterior_alpha",
}
_POOLER_KEYS = {"pooling_type": "pooling", "seq_pooling_type": "pooling"}

_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix", "[ngram]")
_MODEL_METHODS: tuple[str, ...] = ("draft_model", "medusa", "eagle", "eagle3", "mlp_speculator")
_MODEL_METHODS += ("dflash", "dflash2", "dspark")


@functools.cache
def engine_options() -> dict[str, Option]:
    """Every option that `engine_config` knows, in any spelling."""
    options = {name: spec for name, (spec, _) in options_of(EngineConfig).items()} | TRANSLATED
    for table in vllm_options.ENGINE:
        options |= table.options()
    for alias, name in _ALIASES.items():
        options[alias] = dataclasses.replace(options[name], help=argparse.SUPPRESS)
    return options


def engine_config(options: Mapping[str, Any], also_idle: Iterable[str] = ()) -> EngineConfig:
    """Builds an `EngineConfig` from options in any known spelling.

    `also_idle` are the caller's own idle options, which join the engine's in its log line.
    """
    known = [*engine_options(), "drafters"]
    given: dict[str, Any] = {}
    for name, value in options.items():
        if name not in known:
            raise unknown_name("option", name, known)
        _set(given, _ALIASES.get(name, name), value)
    idle = [*also_idle, *(name for table in vllm_options.ENGINE for name in table.take_from(given))]
    idle += _spread(given, "speculative_config", _SPECULATIVE_KEYS, vllm_options.SPECULATIVE_CONFIG)
    idle += _spread(given, "structured_outputs_config", {}, vllm_options.STRUCTURED_OUTPUTS_CONFIG)
    idle += _apply_pooling(given)
    _apply_method(given)
    if given.get("quantization") == "moe_wna16":  # a GPU kernel for both GPTQ and AWQ
        idle.append(f"quantization={given.pop('quantization')}")
    if lookahead := _take(given, "parallel_decoding_lookahead"):
        _set(given, "num_speculative_tokens", lookahead - 1)
    if _take(given, "worker_use_ray"):
        _set(given, "distributed_executor_backend", "ray")
    if theta := _take(given, "rope_theta"):
        given["hf_overrides"] = _mapping(given, "hf_overrides") | {"rope_theta": theta}
    if isinstance(given.get("log_level"), str):
        given["log_level"] = given["log_level"].upper()
    if level := _take(given, "log_level"):
        logger.setLevel(level)
    return EngineConfig(**given, idle_options=tuple(idle))


def _set(given: dict[str, Any], name: str, value: Any) -> None:
    if value is not None and given.setdefault(name, value) is not value and given[name] != value:
        raise OptionError(f"{name} is given twice, as {given[name]!r} and {value!r}; keep one.")


def _take(given: dict[str, Any], name: str) -> Any:
    return TRANSLATED[name].checked(name, given.pop(name)) if name in given else None


def _mapping(given: dict[str, Any], name: str) -> dict[str, Any]:
    """Takes out an option that is a mapping, or the JSON of one."""
    nested = given.pop(name, {})
    if isinstance(nested, str):
        try:
            nested = json.loads(nested)
        except (ValueError, RecursionError) as error:
            raise OptionError(f"{name} is not valid JSON ({error}).") from None
    return dict(Option("", dict).checked(name, nested))


def _spread(
    given: dict[str, Any], name: str, keys: Mapping[str, str], others: ForeignOptions
) -> list[str]:
    """Turns the `keys` of the mapping `name` into options, and returns its idle ones."""
    nested = {str(key).replace("-", "_"): value for key, value in _mapping(given, name).items()}
    idle = others.take_from(nested, f"{name}.")
    for key, value in nested.items():
        if key not in keys:
            raise unknown_name(f"{name} key", key, [*keys, *others.options()])
        _set(given, keys[key], value)
    return idle


def _apply_pooling(given: dict[str, Any]) -> list[str]:
    runner, convert = _take(given, "runner"), _take(given, "convert")
    if given.get("task") == "auto":
        del given["task"]
    if given.get("task") == "embedding":
        given["task"] = "embed"
    if runner == "pooling" or convert == "embed":
        _set(given, "task", "embed")
    if runner == "generate":
        _set(given, "task", "generate")
    idle = _spread(given, "pooler_config", _POOLER_KEYS, vllm_options.POOLER_CONFIG)
    if isinstance(given.get("pooling"), str):
        given["pooling"] = given["pooling"].lower()
    return idle


def _is_mtp(name: object) -> bool:
    """Whether it is vLLM's name for MTP, or one of those that it has by family."""
    return isinstance(name, str) and bool(re.fullmatch(r"(\w+_)?mtp", name))


def _apply_method(given: dict[str, Any]) -> None:
    method = given.pop("spec_method", None)
    if given.get("speculative_model") in _LOOKUP_METHODS:
        given["speculative_model"] = "[ngram]"
    if _is_mtp(name := given.get("speculative_model")) and not os.path.isdir(str(name)):
        given["speculative_model"] = "[mtp]"
    if _is_mtp(method):
        given.setdefault("speculative_model", "[mtp]")
        _set(given, "speculative_method", "mtp")
    elif method in _LOOKUP_METHODS:
        _set(given, "speculative_model", "[ngram]")
    elif method in _MODEL_METHODS:
        if "speculative_model" not in given:
            raise OptionError(f"The method {method!r} needs a drafter; name it as `model`.")
        _set(given, "speculative_method", method)
    elif method is not None:
        supported = ", ".join(("ngram", "suffix", "mtp", *_MODEL_METHODS))
        raise OptionError(f"The method {method!r} is not supported; use one of {supported}.")
