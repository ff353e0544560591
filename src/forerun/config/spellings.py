"""Turns the options that people already write, vLLM's above all, into an `EngineConfig`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from forerun.config.engine import EngineConfig
from forerun.config.fields import Option, drop_defaults, unknown_name
from forerun.errors import OptionError
from forerun.utils.log import logger

ALIASES = {
    "draft_model": "speculative_model",
    "spec_model": "speculative_model",
    "spec_tokens": "num_speculative_tokens",
}

# Accepted at any value, and named in the log, since there is nothing for them to do.
IDLE: dict[str, type] = {
    "use_v2_block_manager": bool,
    "swap_space": float,
    "trust_remote_code": bool,
    "enable_chunked_prefill": bool,
    "num_lookahead_slots": int,
    "max_seq_len_to_capture": int,
    "disable_custom_all_reduce": bool,
    "disable_logprobs_during_spec_decoding": bool,
    "speculative_disable_mqa_scorer": bool,
    "guided_decoding_backend": str,
}

# Accepted at these values alone (and None), and named in the log too.
ONLY_AT: dict[str, tuple[Any, ...]] = {
    "pipeline_parallel_size": (1,),
    "runner": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
    "tokenizer_revision": (),
    "skip_tokenizer_init": (False,),
    "code_revision": (),
    "load_format": ("auto", "safetensors"),
    "cpu_offload_gb": (0,),
    "generation_config": ("auto",),
    "hf_overrides": ({},),
    "rope_theta": (),
    "disable_sliding_window": (False,),
    "enable_lora": (False,),
    "max_loras": (1,),
    "max_lora_rank": (16,),
    "enable_prompt_adapter": (False,),
    "limit_mm_per_prompt": ({},),
    "num_scheduler_steps": (1,),
    "scheduling_policy": ("fcfs",),
    "preemption_mode": ("recompute",),
    "compilation_config": (),
    "use_beam_search": (False,),
}

# Spellings that need more than a new name.
TRANSLATED = {
    "speculative_config": Option("vLLM's JSON form of the speculation options", dict),
    "spec_method": Option("the `method` of --speculative-config", str),
    "parallel_decoding_lookahead": Option("draft length plus one; 1 is off", int, low=1),
    "worker_use_ray": Option("the same as --distributed-executor-backend ray", bool),
}

_SPECULATIVE_KEYS = {
    "model": "speculative_model",
    "method": "spec_method",
    "num_speculative_tokens": "num_speculative_tokens",
    "quantization": "speculative_model_quantization",
    "revision": "speculative_model_revision",
    "max_model_len": "speculative_max_model_len",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "suffix_decoding_max_tree_depth": "ngram_prompt_lookup_max",
    "acceptance_method": "spec_decoding_acceptance_method",
    "posterior_threshold": "typical_acceptance_sampler_posterior_threshold",
    "posterior_alpha": "typical_acceptance_sampler_posterior_alpha",
    "disable_logprobs": "disable_logprobs_during_spec_decoding",
    "disable_mqa_scorer": "speculative_disable_mqa_scorer",
    "enforce_eager": "enforce_eager",
}

_SPECULATIVE_ONLY_AT: dict[str, tuple[Any, ...]] = {
    "rejection_sample_method": ("standard",),
    "draft_sample_method": ("greedy",),
    "suffix_decoding_max_cached_requests": (10000,),
    "suffix_decoding_max_spec_factor": (1.0,),
    "suffix_decoding_min_token_prob": (0.1,),
    "num_speculative_tokens_per_batch_size": (),
    "speculative_token_tree": (),
    "enable_adaptive_verification": (False,),
    "parallel_drafting": (False,),
    "use_heterogeneous_vocab": (False,),
    "use_local_argmax_reduction": (False,),
    "disable_padded_drafter_batch": (False,),
    "draft_lm_head_quantization": (),
    "code_revision": (),
    "kv_cache_dtype": ("auto",),
}

_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix", "[ngram]")
_MODEL_METHODS = ("draft_model", "medusa", "eagle", "eagle3", "mlp_speculator")


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    names = [field.name for field in dataclasses.fields(EngineConfig)]
    known = [*names, *ALIASES, *IDLE, *ONLY_AT, *TRANSLATED]
    given: dict[str, Any] = {}
    for name, value in options.items():
        if name not in known:
            raise unknown_name("option", name, known)
        _set(given, ALIASES.get(name, name), value)
    _spread_speculative_config(given)
    _apply_method(given)
    if "parallel_decoding_lookahead" in given:
        name = "parallel_decoding_lookahead"
        _set(given, "num_speculative_tokens", TRANSLATED[name].checked(name, given.pop(name)) - 1)
    if TRANSLATED["worker_use_ray"].checked("worker_use_ray", given.pop("worker_use_ray", False)):
        _set(given, "distributed_executor_backend", "ray")

    idle = [name for name in given if name in IDLE or name in ONLY_AT]
    drop_defaults(given, ONLY_AT)
    config = EngineConfig(**{name: value for name, value in given.items() if name not in IDLE})
    if idle:
        logger.info("Accepted, with nothing to do here: %s.", ", ".join(idle))
    return config


def _set(given: dict[str, Any], name: str, value: Any) -> None:
    if value is not None and given.setdefault(name, value) != value:
        raise OptionError(f"{name} is given twice, as {given[name]!r} and {value!r}; keep one.")


def _spread_speculative_config(given: dict[str, Any]) -> None:
    nested = given.pop("speculative_config", {})
    if isinstance(nested, str):
        try:
            nested = json.loads(nested)
        except (ValueError, RecursionError) as error:
            raise OptionError(f"speculative_config is not valid JSON ({error}).") from None
    nested = TRANSLATED["speculative_config"].checked("speculative_config", nested)
    nested = {str(key).replace("-", "_"): value for key, value in nested.items()}
    drop_defaults(nested, _SPECULATIVE_ONLY_AT)
    for key, value in nested.items():
        if key not in _SPECULATIVE_KEYS:
            raise unknown_name("speculative_config key", key, _SPECULATIVE_KEYS)
        _set(given, _SPECULATIVE_KEYS[key], value)


def _apply_method(given: dict[str, Any]) -> None:
    method = given.pop("spec_method", None)
    if given.get("speculative_model") in _LOOKUP_METHODS:
        given["speculative_model"] = "[ngram]"
    if method in _LOOKUP_METHODS:
        _set(given, "speculative_model", "[ngram]")
    elif method in _MODEL_METHODS:
        if "speculative_model" not in given:
            raise OptionError(f"The method {method!r} needs a drafter; name it as `model`.")
        _set(given, "speculative_method", method)
    elif method is not None:
        supported = ", ".join(("ngram", "suffix", *_MODEL_METHODS))
        raise OptionError(f"The method {method!r} is not supported; use one of {supported}.")
