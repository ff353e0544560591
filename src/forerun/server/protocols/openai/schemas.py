"""The bodies of requests. Fields that are not declared here are judged in fields.py."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, StrictInt, create_model

from forerun.config.fields import options_of
from forerun.sampling.params import SamplingParams

# Without this, a long list of wrong items would be answered with an error for each.
_FAIL_FAST = Field(fail_fast=True)

TokenIds: TypeAlias = Annotated[list[StrictInt], _FAIL_FAST]
Texts: TypeAlias = Annotated[list[str], _FAIL_FAST]
Prompts: TypeAlias = str | Texts | TokenIds | Annotated[list[TokenIds], _FAIL_FAST]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None


class ContentPart(BaseModel):
    type: Literal["text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None


Content: TypeAlias = str | Annotated[list[ContentPart | str], _FAIL_FAST]


FunctionName: TypeAlias = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]+$", max_length=128)]


class Function(BaseModel):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def as_shown(self) -> dict[str, Any]:
        """For a template, which may take each of these keys for granted."""
        function = {
            "name": self.function.name,
            "description": self.function.description or "",
            "parameters": self.function.parameters or {"type": "object", "properties": {}},
        }
        return {"type": self.type, "function": function}


class NamedFunction(BaseModel):
    name: FunctionName


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: NamedFunction


class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(BaseModel):
    model_config = ConfigDict(extra="allow")

    function: CalledFunction


class Message(BaseModel):
    """Other keys, such as `name`, go to the template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: Content | None = None
    tool_calls: Annotated[list[PastCall], _FAIL_FAST] | None = None


Messages: TypeAlias = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


class PredictedOutput(BaseModel):
    type: Literal["content"] = "content"
    content: Content


class NamedSchema(BaseModel):
    """`name`, `description` and `strict` change nothing: a schema is always enforced."""

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def _sampling_fields() -> dict[str, Any]:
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
    return fields


_SamplingBody: Any = create_model("SamplingBody", __base__=Body, **_sampling_fields())


class GenerationBody(_SamplingBody):  # type: ignore[misc]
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


class CompletionBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "A robot may not", "max_tokens": 16}]}
    )

    prompt: Prompts


class TemplateFields(BaseModel):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Annotated[list[dict[str, Any]], _FAIL_FAST] | None = None
    tools: Annotated[list[Tool], _FAIL_FAST] | None = None


class ChatBody(GenerationBody, TemplateFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}]
        }
    )

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None


class EmbeddingBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None


class TokenizeBody(Body, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: TokenIds


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(BaseModel):
    error: ErrorDetail
