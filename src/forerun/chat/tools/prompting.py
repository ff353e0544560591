"""Puts tools, calls and results into plain messages, for a template that would drop them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from forerun.chat.chat_request import Message, PastCall, Tool
from forerun.chat.tools.formats.tool_format import ToolFormat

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
    example = format.written([PastCall("function_name", {"argument_name": "value"})])
    text = _INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    if first.role == "system":
        return [replace(first, parts=[f"{first.text}\n\n{text}"]), *rest]
    if takes_system:
        return [Message("system", [text]), *messages]
    return [replace(first, parts=[f"{text}\n\n{first.text}"]), *rest]


def with_calls_as_text(
    messages: list[Message], format: ToolFormat, keeps_results: bool
) -> list[Message]:
    """The messages with calls as text.

    Unless the template `keeps_results`, those of one turn become one message of the user's.
    """
    plain: list[Message] = []
    gap = "\n" if format.is_bare or format.start.endswith("\n") else ""
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result and not keeps_results:
            results = (f"<tool_response>\n{message.text}\n</tool_response>" for message in run)
            plain.append(Message("user", ["\n".join(results)]))
            continue
        for message in run:
            if message.calls:
                before = message.text + gap * (not message.text.endswith("\n"))
                text = before.lstrip() + format.written(message.calls)
                message = replace(message, parts=[text], calls=())
            plain.append(message)
    return plain
