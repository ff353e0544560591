"""The bodies of /v1/messages and its token count. Blocks and tools are read in decoder.py."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from forerun.server.protocols.openai.schemas import AnswerBody, Objects, Texts


class ThinkingOptions(BaseModel):
    """The `thinking` field. Every type but `disabled` turns reasoning on."""

    type: str
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputSchema(BaseModel):
    """A schema for the answer."""

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputOptions(BaseModel):
    """The `output_config` field."""

    effort: str | None = Field(None, pattern=r"^[a-z_]{1,20}$")
    format: OutputSchema | None = None


class AnthropicToolChoice(BaseModel):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class CountTokensBody(AnswerBody):
    """The body of /v1/messages/count_tokens."""

    without_effect: ClassVar = frozenset(
        ["betas", "cache_control", "diagnostics", "inference_geo", "speed"]
    )

    messages: Objects
    system: str | Objects | None = None
    tools: Objects | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: OutputSchema | None = None  # the beta's place for output_config.format
    stop_sequences: Texts | None = None


class MessagesBody(CountTokensBody):
    """The body of /v1/messages."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}]
        }
    )

    max_tokens: int = Field(ge=0, description="0 only fills the prefix cache")


class AnthropicErrorDetail(BaseModel):
    """What went wrong."""

    type: str
    message: str


class AnthropicErrorReply(BaseModel):
    """The body of an error, in Anthropic's shape."""

    type: Literal["error"]
    error: AnthropicErrorDetail
