"""Other servers' request fields: those of OpenAI, vLLM, SGLang, llama.cpp, Ollama, LM Studio and
OpenRouter that are not ours. Each is translated, has no effect, or is refused by name."""

import math
from contextlib import suppress
from typing import Any

from forerun.sampling import params

# Other names of our fields. Where a request has both, ours counts.
ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "random_seed": "seed",
    "sampling_seed": "seed",
    "stop_sequence": "stop",
    "stop_sequences": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "guided_decoding": "structured_outputs",
    "json_schema": "guided_json",
    "grammar": "guided_grammar",
    "ebnf": "guided_grammar",
    "regex": "guided_regex",
    "think": "enable_thinking",
    "thinking_budget": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
    "reasoningEffort": "reasoning_effort",
}
# Objects and values that `translated` takes apart.
COMPOUND = ("options", "format", "reasoning", "thinking")

# Accepted at any value: they change no answer, or only tune something that is refused below.
_HARMLESS = """
    metadata prompt_cache_key prompt_cache_retention prompt_cache_options safety_identifier
    service_tier store user
    session_id stream_interval guided_decoding_backend mm_processor_kwargs media_io_kwargs
    flat_logprobs skip_reading_prefix_cache return_token_offsets return_mm_kwargs
    routed_experts_prompt_start
    rid separate_reasoning stream_reasoning
    id_slot slot_id n_keep n_discard n_cache_reuse timings_per_token return_progress samplers
    reasoning_format backend_sampling min_keep mirostat_tau mirostat_eta dynatemp_exponent
    xtc_threshold dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    keep_alive num_ctx num_keep num_batch num_gpu num_thread main_gpu use_mmap use_mlock numa
    ttl provider route transforms usage
"""
HARMLESS = frozenset(_HARMLESS.split())

# Ignored as any unknown field is. They are listed since they look like misspellings of ours.
LOOKALIKES = frozenset(["mode", "models", "return_tokens", "speed", "top_h", "top_n"])

# Accepted at these values alone (and null).
ONLY_AT: dict[str, tuple[Any, ...]] = params.ONLY_AT | {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structural_tag": (),
    "detokenize": (True,),
    "chat_template": (),
    "prompt_embeds": (),
    "modalities": (["text"],),
    "audio": (),
    "images": ([],),
    "web_search_options": (),
    "priority": (0,),
    "truncation_side": ("left",),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "watermarking": (False,),
    "moderation": (),
    "vllm_xargs": ({},),
    "normalize": (True,),
    "use_activation": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "typical_p": (1,),
    "typ_p": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "no_repeat_ngram_size": (0,),
    "stop_regex": ([],),
    "lora": ([],),
    "lora_path": (),
}

# As max_tokens: llama.cpp's and Ollama's "until the end" and "until the context is full".
NO_LIMIT = (-1, -2)


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """A generation request with our fields in place of other servers'. What cannot be translated
    stays, and is then judged as any unknown field is."""
    body = dict(given)
    if isinstance(body.get("options"), dict):  # Ollama's
        _fill(body, body.pop("options"))
    if body.get("format") == "json":
        del body["format"]
        _fill(body, {"response_format": {"type": "json_object"}})
    elif isinstance(body.get("format"), dict):
        _fill(body, {"guided_json": body.pop("format")})
    if isinstance(body.get("logit_bias"), list):
        with suppress(TypeError, ValueError):  # llama.cpp's pairs, where false bans a token
            pairs = body["logit_bias"]
            body["logit_bias"] = {str(t): -math.inf if bias is False else bias for t, bias in pairs}
    _translate_reasoning(body)
    for alias, name in ALIASES.items():
        if alias in body and (value := body.pop(alias)) != "":
            _fill(body, {name: value})
    return body


def _translate_reasoning(body: dict[str, Any]) -> None:
    if isinstance(body.get("think"), str):  # Ollama's levels
        _fill(body, {"reasoning_effort": body.pop("think")})
    # Anthropic's and DeepSeek's; OpenRouter's.
    for name, budget in (("thinking", "budget_tokens"), ("reasoning", "max_tokens")):
        if isinstance(body.get(name), bool):
            _fill(body, {"enable_thinking": body.pop(name)})
        elif isinstance(body.get(name), dict):
            options = dict(body.pop(name))
            kind, enabled = options.pop("type", None), options.pop("enabled", None)
            ours = {
                "enable_thinking": enabled if kind is None else kind != "disabled",
                "reasoning_effort": options.pop("effort", None),
                "thinking_token_budget": options.pop(budget, None),
                "include_reasoning": False if options.pop("exclude", None) else None,
            }
            _fill(body, ours | {f"{name}.{key}": value for key, value in options.items()})


def _fill(body: dict[str, Any], fields: dict[str, Any]) -> None:
    """Sets the fields that the body does not."""
    body |= {k: value for k, value in fields.items() if value is not None and body.get(k) is None}
