"""From a request's fields to the engine's options. What cannot be honoured is refused by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from forerun.config.fields import options_of, unknown_name
from forerun.config.server import ServerConfig
from forerun.engine.input_processor import Prompt
from forerun.sampling import params
from forerun.sampling.params import SamplingParams
from forerun.server.http.errors import ApiError
from forerun.server.protocols.openai.schemas import (
    Body,
    Content,
    GenerationBody,
    PredictedOutput,
    Prompts,
    ResponseFormat,
)

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")

# Accepted at any value: they change no answer.
HARMLESS = (
    "guided_decoding_backend",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "stream_interval",
    "user",
)

# Accepted at these values alone (and null).
ONLY_AT: dict[str, tuple[Any, ...]] = params.ONLY_AT | {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structural_tag": (),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "chat_template": (),
    "suffix": ("",),
    "prompt_embeds": (),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": (),
    "web_search_options": (),
    "store": (False,),
    "priority": (0,),
    "cache_salt": (),
    "truncation_side": ("left",),
    "logprob_token_ids": (),
    "repetition_detection": (),
    "vllm_xargs": ({},),
    "dimensions": (),
    "normalize": (True,),
}


def check_undeclared(body: Body) -> None:
    """An unknown field may be a misspelt one, so it is refused too."""
    for name, value in (body.model_extra or {}).items():
        if value is None or name in HARMLESS or value in ONLY_AT.get(name, ()):
            continue
        if name == "chat_template":
            raise ApiError(400, "A request cannot set chat_template; use --chat-template.", name)
        if name in ONLY_AT:
            raise ApiError(400, f"{name} is not supported by forerun; leave it out.", name)
        name = name[:100]
        raise ApiError(400, str(unknown_name("field", name, type(body).model_fields)), name)


def prompts_of(given: Prompts, field: str, limit: int) -> list[Prompt]:
    if not given:
        raise ApiError(400, f"{field} is empty; give at least one token.", field)
    listed: list[Any] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    _check_limit(f"The count of prompts in {field}", len(listed), limit, "--max-prompts", field)
    return [item if isinstance(item, str) else {"prompt_token_ids": item} for item in listed]


def sampling_params(
    body: GenerationBody, config: ServerConfig, defaults: Mapping[str, Any], **overrides: Any
) -> SamplingParams:
    """A field that is null or absent takes its value from `defaults`."""
    given = {name: getattr(body, name) for name in options_of(SamplingParams)} | overrides
    if isinstance(body.prediction, PredictedOutput):
        given["prediction"] = "".join(texts_of(body.prediction.content))
    given["stop"] = [body.stop] if body.stop and isinstance(body.stop, str) else body.stop or None
    given["structured_outputs"] = _structured_outputs(body)

    for name in ("n", "best_of"):
        _check_limit(name, given[name] or 1, config.max_n, "--max-n", name)
    for name, limit, flag in (
        ("stop", config.max_stop_strings, "--max-stop-strings"),
        ("bad_words", config.max_bad_words, "--max-bad-words"),
    ):
        strings = given[name] or ()
        _check_limit(f"The count of strings in {name}", len(strings), limit, flag, name)
        longest = max(map(len, strings), default=0)
        what = f"The length of a string in {name}"
        _check_limit(what, longest, config.max_stop_length, "--max-stop-length", name)
    stated = {name: value for name, value in given.items() if value is not None}
    return SamplingParams(**{**defaults, **stated})


def _structured_outputs(body: GenerationBody) -> dict[str, Any] | None:
    """Merges the three spellings: vLLM's, its older one, and OpenAI's."""
    guided = {name: getattr(body, f"guided_{name}") for name in _GUIDED}
    merged: dict[str, Any] = {}
    for options in (body.structured_outputs or {}, guided, _form_of(body.response_format)):
        for name, value in options.items():
            if value is not None and merged.setdefault(name, value) != value:
                raise ApiError(400, f"The answer's {name} is given twice, in two ways; keep one.")
    return merged or None


def _form_of(format: ResponseFormat | None) -> dict[str, Any]:
    if format is None or format.type == "text":
        return {}
    if format.type == "json_object":
        return {"json_object": True}
    if format.json_schema is None:
        raise ApiError(400, "response_format needs json_schema.schema.", "response_format")
    return {"json": format.json_schema.schema_}


def texts_of(content: Content) -> Iterator[str]:
    for part in [content] if isinstance(content, str) else content:
        text = part if isinstance(part, str) else getattr(part, part.type)
        if text is None:
            raise ApiError(400, "A part of a content list has no text; only text is supported.")
        yield text


def _check_limit(what: str, value: int, limit: int, flag: str, field: str) -> None:
    if value > limit:
        raise ApiError(400, f"{what} must be at most {limit:,}; lower it or raise {flag}.", field)
