"""The bodies of requests. Fields that are not declared here are judged in unknown_fields.py."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    create_model,
    model_validator,
)

from forerun.config.fields import options_of
from forerun.errors import RequestError
from forerun.sampling.params import SamplingParams
from forerun.server.protocols.openai.dialects import translated

# Without this, a long list of wrong items would be answered with an error for each.
_FAIL_FAST = Field(fail_fast=True)
# pydantic's locations also name a union's member: str, list[int], PredictedOutput.
_TYPE_NAME = re.compile(r"str|.*\[.*|[A-Z][a-z]\w*")

TokenIds: TypeAlias = Annotated[list[StrictInt], _FAIL_FAST]
Texts: TypeAlias = Annotated[list[str], _FAIL_FAST]
Prompts: TypeAlias = str | Texts | TokenIds | Annotated[list[TokenIds], _FAIL_FAST]


class Body(BaseModel):
    """The base of all request bodies. It keeps undeclared fields, to be judged later."""

    model_config = ConfigDict(extra="allow")
    # This route's undeclared fields, beside those that dialects.py lists for all routes.
    without_effect: ClassVar[frozenset[str]] = frozenset()
    only_at: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str | None = None


class PromptBody(Body):
    """A body whose prompts are run."""

    cache_salt: str | None = Field(
        None, min_length=1, description="shares cached prefixes only with requests of this salt"
    )
    cache_prompt: bool | None = Field(None, description="false: use no cached prefix")


# The conversation layer reads and checks these, as it does for every other caller.
Objects: TypeAlias = Annotated[list[dict[str, Any]], _FAIL_FAST]


class PredictedOutput(BaseModel):
    """The `prediction` field: the expected answer, which is used as a draft."""

    type: Literal["content"] = "content"
    content: str | list[Any]


class NamedSchema(BaseModel):
    """The `json_schema` of a response format.

    `name`, `description` and `strict` change nothing: a schema is always enforced.
    """

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    """The `response_format` field."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's place for it


class StreamOptions(BaseModel):
    """The `stream_options` field."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def _translated(given: Any) -> Any:
    return translated(given) if isinstance(given, dict) else given


def _sampling_fields(without: Collection[str] = ()) -> dict[str, Any]:
    """Each option of `SamplingParams`. Ranges are only described here; that class checks them."""
    special = {
        "stop": str | Texts,
        "logit_bias": dict[str, float],
        "prediction": str | PredictedOutput,
        "structured_outputs": dict[str, Any],
    }
    fields = {}
    for name, (spec, _) in options_of(SamplingParams).items():
        plain = (TokenIds if spec.item is int else Texts) if spec.kind is list else spec.kind
        kind: Any = special.get(name, plain)
        fields[name] = kind | None, Field(None, description=f"{spec.help} ({spec.describe()})")
    return {name: field for name, field in fields.items() if name not in without}


_SamplingBody: Any = create_model("SamplingBody", __base__=PromptBody, **_sampling_fields())


# The options that a reply with one answer has no place for, and their harmless values.
_OF_CHOICES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "prompt_logprobs": (),
}
_OneAnswerBody: Any = create_model(
    "OneAnswerBody", __base__=PromptBody, **_sampling_fields(without=_OF_CHOICES)
)


class AnswerBody(_OneAnswerBody):  # type: ignore[misc]
    """The fields that the routes with one answer share: Responses, Messages and /infill."""

    only_at: ClassVar = _OF_CHOICES

    stream: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class GenerationBody(_SamplingBody):  # type: ignore[misc]
    """The fields that completions and chat share."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_drafters: bool | None = Field(None, description="say who drafted each token's text")
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    request_id: str | None = Field(None, max_length=200, description="ends the reply's id")
    max_completion_tokens: int | None = None

    _translate = model_validator(mode="before")(_translated)

    @property
    def token_limit(self) -> int | None:
        newer = self.max_completion_tokens
        return self.max_tokens if newer is None else newer


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "A robot may not", "max_tokens": 16}]}
    )

    prompt: Prompts
    suffix: str | None = Field(None, description="the text after the answer, for a code model")


class ConversationFields(BaseModel):
    """All that shapes the prompt of a conversation, beside its messages."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Objects | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z_]{1,20}$")
    verbosity: str | None = Field(None, pattern=r"^[a-z_]{1,20}$")
    add_special_tokens: bool | None = None


class ChatBody(GenerationBody, ConversationFields):
    """The body of /v1/chat/completions."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}]
        }
    )

    only_at: ClassVar = {"suffix": ("",)}

    messages: Objects
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None


class EmbeddingBody(PromptBody):
    """The body of /v1/embeddings."""

    input: Prompts
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None


class TokenizeBody(Body, ConversationFields):
    """The body of /tokenize: a prompt, or a conversation."""

    prompt: str | None = None
    messages: Objects | None = None
    return_token_strs: bool | None = None

    _translate = model_validator(mode="before")(_translated)


class DetokenizeBody(Body):
    """The body of /detokenize."""

    tokens: TokenIds


class ErrorDetail(BaseModel):
    """What went wrong, and the request field at fault."""

    message: str
    type: str
    param: str | None
    code: int | str


class ErrorReply(BaseModel):
    """The body of an error, in OpenAI's shape."""

    error: ErrorDetail


_Body = TypeVar("_Body", bound=Body)


def parse_body(kind: type[_Body], given: Any) -> _Body:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise invalid_field(error.errors()) from None


def invalid_field(faults: Iterable[Mapping[str, Any]], skip: int = 0) -> RequestError:
    """One refusal for pydantic's faults, whose locations start with `skip` parts of no interest.

    A union has a fault for each of its members. The deepest are nearest to what was meant.
    """
    reasons: dict[tuple[str, ...], list[str]] = {}
    for fault in faults:
        parts = map(str, fault["loc"][skip:])
        path = tuple(part for part in parts if not _TYPE_NAME.fullmatch(part))
        reasons.setdefault(path, []).append(fault["msg"][0].lower() + fault["msg"][1:])
    path = max(reasons, key=len)
    if not path:
        return RequestError("The body must be a JSON object.")
    reason = " or ".join(dict.fromkeys(reasons[path])).replace(" or input should be", " or")
    return RequestError(f"{'.'.join(path)[:200]} is not valid: {reason}.", path[0])
