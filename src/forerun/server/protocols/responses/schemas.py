"""The body of /v1/responses. Items are read in items.py, and tools in toolset.py."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from forerun.server.protocols.openai.schemas import AnswerBody, Objects, Texts


class ReasoningOptions(BaseModel):
    """The `reasoning` field. No summary is written: the reasoning itself is returned."""

    effort: str | None = Field(None, pattern=r"^[a-z_]{1,20}$")


class TextFormat(BaseModel):
    """The form of the answer. A schema is always enforced, whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    """The `text` field."""

    format: TextFormat | None = None
    verbosity: str | None = Field(None, pattern=r"^[a-z_]{1,20}$")


class ResponsesBody(AnswerBody):
    """The body of /v1/responses and of its token count."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 16}]}
    )
    without_effect: ClassVar = frozenset(["client_metadata", "max_tool_calls", "stream_options"])
    only_at: ClassVar = {
        **AnswerBody.only_at,
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }

    input: str | Objects | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Objects | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: Texts | None = None
    top_logprobs: int | None = Field(None, ge=0)
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, Any] | None = None
