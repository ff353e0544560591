"""From a body's fields to the engine's prompts and options."""

import uuid
from collections.abc import Mapping
from typing import Any

from forerun.chat.messages import content_texts
from forerun.config.fields import options_of
from forerun.config.server import ServerConfig
from forerun.engine.input_processor import Prompt
from forerun.errors import RequestError
from forerun.sampling.params import SamplingParams
from forerun.server.protocols.openai.dialects import NO_LIMIT
from forerun.server.protocols.openai.schemas import (
    AnswerBody,
    Body,
    GenerationBody,
    PredictedOutput,
    PromptBody,
    Prompts,
    ResponseFormat,
)
from forerun.server.protocols.openai.unknown_fields import check_undeclared
from forerun.server.protocols.served_model import ServedAdapter, ServedModel

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def check_body(model: ServedModel, body: Body) -> ServedAdapter | None:
    """Checks the model's name and the undeclared fields. Returns the adapter that is named."""
    if body.model:
        model.check_name(body.model)
    check_undeclared(body)
    return model.adapters.get(body.model or "")


def cache_salt_of(body: PromptBody) -> str | None:
    """The request's salt for the prefix cache.

    A request that wants no cached prefix gets a salt that no other has.
    """
    return uuid.uuid4().hex if body.cache_prompt is False else body.cache_salt


def prompts_of(given: Prompts, field: str, limit: int, cache_salt: str | None) -> list[Prompt]:
    if not given:
        raise RequestError(f"{field} is empty; give at least one token.", field)
    listed: list[Any] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    _check_limit(f"The count of prompts in {field}", len(listed), limit, "--max-prompts", field)
    return [
        {"prompt" if isinstance(item, str) else "prompt_token_ids": item, "cache_salt": cache_salt}
        for item in listed
    ]


def sampling_params(
    body: GenerationBody, config: ServerConfig, defaults: Mapping[str, Any], **overrides: Any
) -> SamplingParams:
    """The body's options. One that is null or absent takes its value from `defaults`."""
    overrides |= {"max_tokens": body.token_limit, "structured_outputs": _structured_outputs(body)}
    return _checked_params(body, config, defaults, overrides)


def answer_params(
    model: ServedModel, body: AnswerBody, form: Mapping[str, Any], **own: Any
) -> SamplingParams:
    """The options of a route with one answer, which may fill the context.

    `form` and `own` are what the protocol's own fields say. Those that are None say nothing.
    """
    overrides = {name: value for name, value in own.items() if value is not None}
    overrides["structured_outputs"] = _merged(body.structured_outputs or {}, form)
    return _checked_params(body, model.config, {"max_tokens": None, **model.defaults}, overrides)


def _checked_params(
    body: GenerationBody | AnswerBody,
    config: ServerConfig,
    defaults: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> SamplingParams:
    given = {name: vars(body).get(name) for name in options_of(SamplingParams)} | dict(overrides)
    if given["max_tokens"] in NO_LIMIT:
        given["max_tokens"], defaults = None, {**defaults, "max_tokens": None}
    if isinstance(body.prediction, PredictedOutput):
        given["prediction"] = "".join(content_texts(body.prediction.content, "prediction.content"))
    stop = given["stop"]
    given["stop"] = [stop] if stop and isinstance(stop, str) else stop or None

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
    return _merged(body.structured_outputs or {}, guided, _form_of(body.response_format))


def _merged(*forms: Mapping[str, Any]) -> dict[str, Any] | None:
    merged: dict[str, Any] = {}
    for options in forms:
        for name, value in options.items():
            if value is not None and merged.setdefault(name, value) != value:
                raise RequestError(f"The answer's {name} is given twice, in two ways; keep one.")
    return merged or None


def _form_of(format: ResponseFormat | None) -> dict[str, Any]:
    if format is None or format.type == "text":
        return {}
    schema = format.json_schema.schema_ if format.json_schema else format.schema_
    if format.type == "json_object" and not schema:
        return {"json_object": True}
    if schema is None:
        raise RequestError("response_format needs json_schema.schema.", "response_format")
    return {"json": schema}


def _check_limit(what: str, value: int, limit: int, flag: str, field: str) -> None:
    if value > limit:
        raise RequestError(f"{what} must be at most {limit:,}; lower it or raise {flag}.", field)
