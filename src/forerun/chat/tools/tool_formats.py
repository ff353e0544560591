"""The ways in which models write tool calls, and which of them a chat template teaches."""

from dataclasses import dataclass

from forerun.checkpoints.chat_template import ChatTemplate, Message
from forerun.errors import RequestError


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes calls.

    The calls of one answer are `start`, calls with `between` them, and `end`. One call is
    `before_name`, the name, `before_arguments`, a JSON object, and `after_arguments`."""

    opener: str  # the tag that announces a call
    closer: str = ""
    start: str = ""
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    between: str = ""
    end: str = ""
    # The opener may be left out, and so only a whole answer can be a call.
    is_bare: bool = False


HERMES = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    start="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
LLAMA = ToolFormat(
    "<|python_tag|>", before_arguments='", "parameters": ', between="; ", is_bare=True
)
MISTRAL = ToolFormat("[TOOL_CALLS]", start="[TOOL_CALLS][", between=", ", end="]")
# Since Mistral Small 3.2.
MISTRAL_ARGS = ToolFormat(
    "[TOOL_CALLS]",
    start="[TOOL_CALLS]",
    before_name="",
    before_arguments="[ARGS]",
    after_arguments="",
    between="[TOOL_CALLS]",
)

# Every tag that a vocabulary may hold as a special token.
TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

_PROBE = "probe_of_the_template"
_QUESTION = {"role": "user", "content": "?"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "", "parameters": _NO_ARGUMENTS},
}


def shows_tools(template: ChatTemplate) -> bool:
    try:
        return _PROBE in template.render([_QUESTION], variables={"tools": [_TOOL]})
    except RequestError:
        return "tools" in (template.source or "")


def shows_calls(template: ChatTemplate) -> bool:
    """Whether earlier calls and results reach the prompt. Some templates only mention them."""
    function = {"name": f"{_PROBE}_call", "arguments": {}}
    call = {"id": "123456789", "type": "function", "function": function}
    messages: list[Message] = [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": f"{_PROBE}_result"},
    ]
    try:
        text = template.render(messages, variables={"tools": [_TOOL]})
    except RequestError:
        return shows_tools(template)
    return f"{_PROBE}_call" in text and f"{_PROBE}_result" in text


def tool_format(template: ChatTemplate, parser: str | None) -> ToolFormat | None:
    """The format that --tool-call-parser names or the template teaches. None if it is unknown."""
    source = template.source or ""
    parser = parser or (_parser_for(source) if shows_tools(template) else "hermes")
    if parser == "mistral":
        return MISTRAL_ARGS if "[ARGS]" in source else MISTRAL
    return {"hermes": HERMES, "llama3_json": LLAMA}.get(parser or "")


def _parser_for(source: str) -> str | None:
    if "[TOOL_CALLS]" in source:
        return "mistral"
    # Qwen3-Coder and GLM put XML within the same tags.
    if "<tool_call>" in source and "<function=" not in source and "<arg_key>" not in source:
        return "hermes"
    return "llama3_json" if "<|start_header_id|>" in source and "ipython" in source else None
