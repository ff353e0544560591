"""A chat request in no protocol's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Json | None = None  # a JSON Schema
    strict: bool = False  # calls are held to the schema even if they are optional

    def for_template(self) -> Json:
        """The tool as a chat template takes it. Every key is there, since templates assume so."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class PastCall:
    """A tool call in an earlier answer."""

    name: str
    arguments: Any  # the JSON value, or the text if it is not JSON
    id: str | None = None

    def for_template(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}


@dataclass(frozen=True)
class Message:
    """One message of a conversation."""

    role: str
    parts: Sequence[str] = ()  # the content
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    # Keys such as `name` and `tool_call_id`, which go to the template as they are.
    extras: Mapping[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "\n".join(self.parts)

    def for_template(self, lists_parts: bool = False, reasoning_as_part: bool = False) -> Json:
        """The message as a chat template takes it.

        Templates test whether a key is there, so an empty one is left out.
        """
        parts = [{"type": "text", "text": part} for part in self.parts or [""]]
        shown = {"role": self.role, "content": parts if lists_parts else self.text, **self.extras}
        if self.reasoning and reasoning_as_part:
            shown["content"] = [{"type": "thinking", "thinking": self.reasoning}, *parts]
        elif self.reasoning:
            shown |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), self.reasoning)
        if self.calls:
            shown["tool_calls"] = [call.for_template() for call in self.calls]
        return shown


@dataclass(frozen=True)
class ChatRequest:
    """A conversation to answer. The output format is in the `SamplingParams` that go with it."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the others are shown, but cannot be called
    parallel_tool_calls: bool = True
    parses_calls: bool = True  # if not, calls may be in a format that the layer cannot parse
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # in tokens; by default, that of the `SamplingParams`
    documents: Sequence[Json] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, unless a message is continued
    add_special_tokens: bool = False  # beyond those that the template places
    cache_salt: str | None = None
