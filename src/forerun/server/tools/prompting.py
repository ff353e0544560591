"""Puts tools, calls and results into plain messages, for a template that would drop them."""

import json
from typing import Any

from forerun.server.http.responses import Json
from forerun.server.tools.formats import ToolFormat

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, answer in exactly this form:
{example}
Its result will come back within <tool_response> tags. Then answer in plain words."""


def with_instructions(
    messages: list[Json], tools: list[Json], format: ToolFormat, takes_system: bool
) -> list[Json]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = _written(format, [("function_name", {"argument_name": "value"})])
    text = _INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def with_calls_as_text(messages: list[Json], format: ToolFormat) -> list[Json]:
    """The results of one turn's calls become one message of the user's."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if calls := message.get("tool_calls"):
            functions = [call["function"] for call in calls]
            written = _written(format, [(f["name"], f["arguments"]) for f in functions])
            content = f"{message['content']}\n{written}".lstrip()
            plain.append({"role": message["role"], "content": content})
        elif message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            plain.append({"role": "user", "content": earlier + result})
        else:
            plain.append(message)
    return plain


def with_one_call_a_message(messages: list[Json]) -> list[Json]:
    """Llama's templates refuse more."""
    return [
        message | {"tool_calls": [call]} if call else message
        for message in messages
        for call in message.get("tool_calls") or [None]
    ]


def _written(format: ToolFormat, calls: list[tuple[str, Any]]) -> str:
    texts = [
        f"{format.before_name}{name}{format.before_arguments}"
        f"{json.dumps(arguments, ensure_ascii=False)}{format.after_arguments}"
        for name, arguments in calls
    ]
    return format.start + format.between.join(texts) + format.end
