"""From a request's messages and tools to the text of its prompt."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from forerun.checkpoints.chat_template import ChatTemplate
from forerun.config.server import ServerConfig
from forerun.errors import RequestError
from forerun.sampling.structured import END_THINK, THINK
from forerun.server.http.errors import ApiError
from forerun.server.http.responses import Json
from forerun.server.protocols.openai.fields import texts_of
from forerun.server.protocols.openai.schemas import Message, PastCall, TemplateFields
from forerun.server.tools import prompting
from forerun.server.tools.formats import HERMES, LLAMA, shows_calls, shows_tools, tool_format

# The server sets these itself, or does not offer them.
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "messages",
    "tools",
}


class Conversations:
    """A chat template, with what it can show and what it teaches the model to write."""

    def __init__(self, template: ChatTemplate, config: ServerConfig) -> None:
        self._template = template
        self._source = template.source or ""
        self._shows_tools = shows_tools(template)
        self._shows_calls = shows_calls(template)
        self.tool_format = tool_format(template, config.tool_call_parser)
        parser = config.reasoning_parser
        has_tags = THINK in self._source or END_THINK in self._source
        self.reasons = parser != "none" if parser else has_tags

    def render(self, messages: list[Message], fields: TemplateFields) -> str:
        if not self._source:
            raise ApiError(
                400, "This model has no chat template; use /v1/completions or --chat-template."
            )
        variables = fields.chat_template_kwargs or {}
        if reserved := sorted(_RESERVED & set(variables)):
            field = "chat_template_kwargs"
            raise ApiError(400, f"{field} cannot set {reserved[0]}; remove it.", field)
        tools = [tool.as_shown() for tool in fields.tools or ()]
        continues = bool(fields.continue_final_message)
        opens_turn = fields.add_generation_prompt
        return self._template.render(
            self._adapted([self._for_template(message) for message in messages], tools),
            add_generation_prompt=not continues if opens_turn is None else opens_turn,
            continue_final_message=continues,
            variables={"documents": fields.documents, "tools": tools or None, **variables},
        )

    def reasoning_after(self, prompt: str, continued: str) -> str | None:
        """Whether the answer may reason, or starts within reasoning. `continued` is its start."""
        ending = continued or prompt.rstrip()[-len(END_THINK) :]
        if not self.reasons or END_THINK in ending:
            return None
        if THINK in ending:
            return "started"
        return None if continued else "optional"

    def _adapted(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        format = self.tool_format or HERMES
        if not self._shows_calls:
            messages = prompting.with_calls_as_text(messages, format)
        elif format is LLAMA:
            messages = prompting.with_one_call_a_message(messages)
        if tools and not self._shows_tools:
            messages = prompting.with_instructions(messages, tools, format, self._takes_system)
        return messages

    @cached_property
    def _takes_system(self) -> bool:
        try:
            roles = ("system", "user")
            text = self._template.render([{"role": role, "content": f"{role}!"} for role in roles])
        except RequestError:
            return False
        return "system!" in text

    def _for_template(self, message: Message) -> Json:
        is_unknown = message.role == "developer" and "developer" not in self._source
        # Templates test whether a key is there, so null must look like absence.
        extra = message.model_extra or {}
        others = {key: value for key, value in extra.items() if value is not None}
        if "reasoning" in others:
            others.setdefault("reasoning_content", others["reasoning"])
        if message.tool_calls:
            others["tool_calls"] = list(map(_with_parsed_arguments, message.tool_calls))
        role = "system" if is_unknown else message.role
        return {"role": role, "content": text_of(message), **others}


def text_of(message: Message) -> str:
    return "\n".join(texts_of(message.content or ""))


def _with_parsed_arguments(call: PastCall) -> Json:
    """The protocol carries a call's arguments as JSON text; templates expect the object."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return call.model_dump(exclude_none=True) | {"function": function}
