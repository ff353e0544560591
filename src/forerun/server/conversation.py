"""From a request's messages to the text of its prompt."""

import json
from typing import Any

from forerun.checkpoints.chat_template import ChatTemplate
from forerun.server.errors import ApiError
from forerun.server.fields import texts_of
from forerun.server.schemas import Message, TemplateFields

# The server sets these itself, or does not offer them.
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "messages",
    "tools",
}


def render(template: ChatTemplate, messages: list[Message], fields: TemplateFields) -> str:
    if template.source is None:
        raise ApiError(
            400, "This model has no chat template; use /v1/completions or --chat-template."
        )
    variables = fields.chat_template_kwargs or {}
    if reserved := sorted(_RESERVED & set(variables)):
        field = "chat_template_kwargs"
        raise ApiError(400, f"{field} cannot set {reserved[0]}; remove it.", field)
    continues = bool(fields.continue_final_message)
    opens_turn = fields.add_generation_prompt
    knows_developer = "developer" in template.source
    return template.render(
        [_for_template(message, knows_developer) for message in messages],
        add_generation_prompt=not continues if opens_turn is None else opens_turn,
        continue_final_message=continues,
        variables={"documents": fields.documents, **variables},
    )


def text_of(message: Message) -> str:
    return "\n".join(texts_of(message.content or ""))


def _for_template(message: Message, knows_developer: bool) -> dict[str, Any]:
    role = "system" if message.role == "developer" and not knows_developer else message.role
    # Templates test whether a key is there, so null must look like absence.
    others = {key: value for key, value in (message.model_extra or {}).items() if value is not None}
    if message.tool_calls:
        others["tool_calls"] = list(map(_with_parsed_arguments, message.tool_calls))
    return {"role": role, "content": text_of(message), **others}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The protocol carries a call's arguments as JSON text; templates expect the object."""
    try:
        arguments = json.loads(call["function"]["arguments"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}
