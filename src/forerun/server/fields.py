"""From a request's fields to the engine's options. What cannot be honoured is refused by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from forerun.config.fields import options_of, unknown_name
from forerun.config.server import ServerConfig
from forerun.engine.intake import Prompt
from forerun.sampling import params
from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.schemas import Body, Content, GenerationBody, Prediction, Prompts

# Accepted at any value: they change no answer.
HARMLESS = (
    "metadata",
    "parallel_tool_calls",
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
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_decoding_backend": (),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "reasoning_effort": (),
    "include_reasoning": (True,),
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
    if isinstance(body.prediction, Prediction):
        given["prediction"] = "".join(texts_of(body.prediction.content))
    given["stop"] = [body.stop] if body.stop and isinstance(body.stop, str) else body.stop or None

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


def texts_of(content: Content) -> Iterator[str]:
    for part in [content] if isinstance(content, str) else content:
        text = part if isinstance(part, str) else getattr(part, part.type)
        if text is None:
            raise ApiError(400, "A part of a content list has no text; only text is supported.")
        yield text


def _check_limit(what: str, value: int, limit: int, flag: str, field: str) -> None:
    if value > limit:
        raise ApiError(400, f"{what} must be at most {limit:,}; lower it or raise {flag}.", field)
