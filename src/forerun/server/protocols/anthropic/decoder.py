"""From Anthropic's messages, blocks and tools to a chat request."""

import re
from collections.abc import Iterator
from dataclasses import replace

from forerun.chat.chat_request import ChatRequest, Json, Message, PastCall, Tool
from forerun.errors import RequestError
from forerun.server.protocols.answer_call import unpacked_reasoning
from forerun.server.protocols.anthropic.schemas import CountTokensBody
from forerun.server.protocols.body_part import BodyPart, not_text, skip
from forerun.server.protocols.openai.request_params import cache_salt_of

# Claude Code opens its system prompt with this line, which differs from request to request.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*", re.IGNORECASE)
_SAYS_ERROR = re.compile(r"\W*(tool_use_)?error", re.IGNORECASE)
_MEDIA = ("image", "document", "container_upload")


def chat_request(body: CountTokensBody) -> ChatRequest:
    """The conversation. If it ends with the assistant's text, the answer continues that."""
    root = BodyPart({"system": body.system, "messages": body.messages, "tools": body.tools})
    turns: list[Message] = []
    for message in root.parts("messages"):
        for turn in _turns(message):
            if turns and turn.role == turns[-1].role and turn.role in ("user", "assistant"):
                turn = _joined(turns.pop(), turn)
            turns.append(turn)
    if turns and turns[-1].role == "assistant" and not (turns[-1].text or turns[-1].calls):
        turns.pop()  # an empty prefill
    if not turns:
        raise root.invalid("messages", "a conversation is a list of at least one message")
    return ChatRequest(
        [*_system(root, "system"), *turns],
        list(_tools(root)),
        thinking=body.thinking.type != "disabled" if body.thinking else None,
        reasoning_effort=body.output_config.effort if body.output_config else None,
        variables=body.chat_template_kwargs or {},
        continue_final_message=turns[-1].role == "assistant" and not turns[-1].calls,
        cache_salt=cache_salt_of(body),
        **_tool_choice(body),
    )


def _turns(message: BodyPart) -> list[Message]:
    role = message.get("role", str)
    if message.fields.get("content") is None:
        raise message.invalid("content", "it should be text or a list of blocks")
    if role == "system":
        return _system(message, "content")
    if role == "assistant":
        return [_answer(message)]
    if role != "user":
        raise message.invalid("role", 'it should be "user", "assistant" or "system"')
    # Templates want results straight after their calls.
    results, texts = [], []
    for block in message.content("content"):
        if block.get("type", str) == "tool_result":
            results.append(_result(block))
        else:
            texts += _texts(block)
    return [*results, Message("user", texts)] if texts or not results else results


def _system(holder: BodyPart, key: str) -> list[Message]:
    texts = (text for block in holder.content(key) for text in _texts(block))
    kept = [rest for text in texts if (rest := _BILLING_HEADER.sub("", text))]
    return [Message("system", kept)] if kept else []


def _answer(message: BodyPart) -> Message:
    texts, thoughts, calls = [], [], []
    for block in message.content("content"):
        kind = block.get("type", str)
        if kind == "thinking":
            hidden = unpacked_reasoning(block.fields.get("signature"))
            thoughts.append(block.get("thinking", str, "") or hidden)
        elif kind == "tool_use":
            name, arguments = block.get("name", str), block.get("input", dict, {})
            calls.append(PastCall(name, arguments, block.get("id", str)))
        elif kind != "redacted_thinking":
            texts += _texts(block)
    return Message("assistant", texts, "\n".join(filter(None, thoughts)), calls)


def _result(block: BodyPart) -> Message:
    texts = [text for inner in block.content("content") for text in _texts(inner, is_result=True)]
    result = Message("tool", texts, extras={"tool_call_id": block.get("tool_use_id", str)})
    # No template has a flag for it, so the text has to say so.
    if block.get("is_error", bool, False) and not _SAYS_ERROR.match(result.text):
        return replace(result, parts=[f"Error: {result.text}"])
    return result


def _texts(block: BodyPart, is_result: bool = False) -> list[str]:
    """What a model that reads only text is shown of a block."""
    kind = block.get("type", str)
    if kind == "text":
        return [block.get("text", str)]
    if kind == "tool_reference":
        return [f"The tool {block.get('tool_name', str)} can now be called."]
    if kind == "compaction":  # a summary of the turns before it
        return [block.get("content", str, "")]
    if kind == "search_result":
        return _titled(block, ("title", "source"), _inner_texts(block, is_result))
    if kind == "document":
        source = block.part("source")
        if source.fields.get("type") == "text":
            return _titled(block, ("title", "context"), [source.get("data", str)])
        if source.fields.get("type") == "content":
            return _titled(block, ("title", "context"), _inner_texts(source, is_result))
    if kind in _MEDIA or is_result:
        return [not_text(block, kind, is_result)]
    if kind in ("tool_use", "tool_result"):
        raise block.invalid("type", f"a message of this role cannot hold a {kind} block")
    skip("Content blocks", kind)
    return []


def _inner_texts(holder: BodyPart, is_result: bool) -> list[str]:
    return [text for block in holder.content("content") for text in _texts(block, is_result)]


def _titled(block: BodyPart, keys: tuple[str, ...], texts: list[str]) -> list[str]:
    return [*filter(None, (block.get(key, str, "") for key in keys)), *texts]


def _joined(first: Message, second: Message) -> Message:
    """Two messages of one role in a row, which are one turn in this protocol."""
    reasoning = "\n".join(filter(None, [first.reasoning, second.reasoning]))
    parts, calls = [*first.parts, *second.parts], [*first.calls, *second.calls]
    return Message(first.role, parts, reasoning, calls)


def _tools(root: BodyPart) -> Iterator[Tool]:
    for tool in root.parts("tools"):
        if (kind := tool.get("type", str, "custom")) != "custom":
            skip("Tools", kind)
            continue
        yield tool.tool(
            tool.get("name", str),
            tool.get("description", str, ""),
            tool.get("input_schema", dict, None),
            tool.get("strict", bool, False),
        )


def _tool_choice(body: CountTokensBody) -> Json:
    if not (choice := body.tool_choice):
        return {}
    if choice.type != "tool":
        mode = "required" if choice.type == "any" else choice.type
        return {"tool_choice": mode, "parallel_tool_calls": not choice.disable_parallel_tool_use}
    if not choice.name:
        raise RequestError("tool_choice of the type tool needs a name.", "tool_choice")
    return {"tool_choice": "required", "allowed_tools": [choice.name], "parallel_tool_calls": False}
