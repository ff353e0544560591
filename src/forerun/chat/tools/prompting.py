"""Puts tools, calls and results into plain messages, for a template that would drop them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from forerun.chat.chat_request import Message, PastCall, Tool
from forerun.chat.tools.tool_formats import ToolFormat

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, answer in exactly this form:
{example}
Its result will come back within <tool_response> tags. Then answer in plain words."""


def with_instructions(
    messages: list[Message], tools: Sequence[Tool], format: ToolFormat, takes_system: bool
) -> list[Message]:
    listed = "\n".join(json.dumps(tool.for_template(), ensure_ascii=False) for tool in tools)
    example = _written(format, [PastCall("function_name", {"argument_name": "value"})])
    text = _INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    if first.role == "system":
        return [replace(first, parts=[f"{first.text}\n\n{text}"]), *rest]
    if takes_system:
        return [Message("system", [text]), *messages]
    return [replace(first, parts=[f"{text}\n\n{first.text}"]), *rest]


def with_calls_as_text(messages: list[Message], format: ToolFormat) -> list[Message]:
    """The messages with calls as text, and one turn's results as one message of the user's."""
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message.text}\n</tool_response>" for message in run)
            plain.append(Message("user", ["\n".join(results)]))
            continue
        for message in run:
            if message.calls:
                text = f"{message.text}\n{_written(format, message.calls)}".lstrip()
                message = replace(message, parts=[text], calls=())
            plain.append(message)
    return plain


def with_one_call_a_message(messages: list[Message]) -> list[Message]:
    """The messages with each call in one of its own, as Llama's templates demand."""
    return [
        single
        for message in messages
        for single in [replace(message, calls=[call]) for call in message.calls] or [message]
    ]


def _written(format: ToolFormat, calls: Sequence[PastCall]) -> str:
    texts = [
        f"{format.before_name}{call.name}{format.before_arguments}"
        f"{json.dumps(call.arguments, ensure_ascii=False)}{format.after_arguments}"
        for call in calls
    ]
    return format.start + format.between.join(texts) + format.end
