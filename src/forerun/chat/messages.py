"""Reads messages and tools from JSON in the shape that OpenAI, vLLM and transformers share."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from forerun.chat.chat_request import Json, Message, PastCall, Tool
from forerun.errors import RequestError

# Each type of content part, with the key that holds its text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = {"thinking": "thinking", "reasoning": "text"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = ("role", "content", "tool_calls", "function_call", "reasoning_content", "reasoning")
# A name stands unescaped within JSON strings and tags.
_TOOL_NAME = re.compile(r'[^"\\<>\[\]{}]{1,256}')
_NOUNS: dict[Any, str] = {str: "text", bool: "true or false", Mapping: "an object", list: "a list"}


def read_messages(given: Any) -> list[Message]:
    messages = [_message(item, path) for path, item in _items(given, "messages")]
    if not messages:
        raise _invalid("messages", "a conversation is a list of at least one message")
    return messages


def read_tools(given: Any) -> list[Tool]:
    return [_tool(item, path) for path, item in _items(given, "tools")]


def read_tool_choice(given: Any) -> Json:
    """The fields of a `ChatRequest` that a `tool_choice` sets."""
    if given in (None, "none", "auto", "required"):
        return {"tool_choice": given or "auto"}
    if not isinstance(given, Mapping):
        raise _invalid("tool_choice", 'it should be "none", "auto", "required" or one tool')
    if given.get("type") != "allowed_tools":
        named = [_tool(given, "tool_choice").name]
        return {"tool_choice": "required", "allowed_tools": named, "parallel_tool_calls": False}
    path = "tool_choice.allowed_tools"
    allowed = _checked(given.get("allowed_tools", given), Mapping, path)
    if allowed.get("mode") not in ("auto", "required"):
        raise _invalid(f"{path}.mode", 'it should be "auto" or "required"')
    tools = _items(allowed.get("tools"), f"{path}.tools")
    return {"tool_choice": allowed["mode"], "allowed_tools": [_tool(t, p).name for p, t in tools]}


def content_texts(content: Any, path: str) -> list[str]:
    """The texts of a content that is null, text or a list of parts."""
    return [text for text, _ in _parts(content, path)]


def _message(given: Any, path: str) -> Message:
    fields = _checked(given, Mapping, path)
    role = _checked(fields.get("role"), str, f"{path}.role")
    texts: list[str] = []
    thoughts: list[str] = []
    for text, is_reasoning in _parts(fields.get("content"), f"{path}.content"):
        (thoughts if is_reasoning and role == "assistant" else texts).append(text)
    stated = (value for key in _REASONING_KEYS if isinstance(value := fields.get(key), str))
    reasoning = next(filter(None, stated), "\n".join(thoughts))
    calls = [_call(c, at) for at, c in _items(fields.get("tool_calls"), f"{path}.tool_calls")]
    if fields.get("function_call") is not None:  # OpenAI's older form, as is the role `function`
        calls.append(_call(fields["function_call"], f"{path}.function_call"))
    extras = {k: value for k, value in fields.items() if k not in _READ_KEYS and value is not None}
    return Message("tool" if role == "function" else role, texts, reasoning, calls, extras)


def _parts(content: Any, path: str, is_nested: bool = False) -> Iterator[tuple[str, bool]]:
    """Each text, and whether it is reasoning."""
    if not isinstance(content, str | list | tuple | None):
        raise _invalid(path, "it should be text or a list of text parts")
    for at, part in _items([content] if isinstance(content, str) else content, path):
        if isinstance(part, str):
            yield part, False
            continue
        kind = str(_checked(part, Mapping, at).get("type", "text"))
        if kind in _TEXT_PARTS:
            key = _TEXT_PARTS[kind]
            yield _checked(part.get(key), str, f"{at}.{key}"), False
        elif kind in _REASONING_PARTS and not is_nested:  # Mistral's holds a list of text parts
            key = _REASONING_PARTS[kind]
            yield from ((text, True) for text, _ in _parts(part.get(key), f"{at}.{key}", True))
        elif kind != "redacted_thinking":
            raise _invalid(f"{at}.type", f"only text is supported, not {kind!r:.40}")


def _call(given: Any, path: str) -> PastCall:
    function, path = _function(_checked(given, Mapping, path), path)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # protocols carry JSON text; templates expect the object
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    name = _checked(function.get("name"), str, f"{path}.name")
    return PastCall(name, arguments, str(given.get("id") or "") or None)


def _tool(given: Any, path: str) -> Tool:
    fields = _checked(given, Mapping, path)
    if (kind := fields.get("type", "function")) != "function":
        raise _invalid(f"{path}.type", f"only functions are supported, not {kind!r:.40}")
    fields, path = _function(fields, path)
    name = _checked(fields.get("name"), str, f"{path}.name")
    if not (_TOOL_NAME.fullmatch(name) and name.isprintable() and name == name.strip()):
        reason = "it should be 1 to 256 characters, without quotes, backslashes or brackets"
        raise _invalid(f"{path}.name", reason)
    return Tool(
        name,
        _checked(fields.get("description") or "", str, f"{path}.description"),
        dict(_checked(fields.get("parameters") or {}, Mapping, f"{path}.parameters")) or None,
        _checked(fields.get("strict") or False, bool, f"{path}.strict"),
    )


def _function(fields: Mapping[str, Any], path: str) -> tuple[Any, str]:
    """The function of a tool or a call, with its path. Templates also take it unwrapped."""
    if "name" in fields and "function" not in fields:
        return fields, path
    return _checked(fields.get("function"), Mapping, f"{path}.function"), f"{path}.function"


def _items(given: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each item of a list that may be null, after its own path."""
    if not isinstance(given, tuple | None):
        _checked(given, list, path)
    return ((f"{path}.{index}", item) for index, item in enumerate(given or ()))


def _checked(value: Any, kind: Any, path: str) -> Any:
    if not isinstance(value, kind):
        raise _invalid(path, f"it should be {_NOUNS[kind]}")
    return value


def _invalid(path: str, reason: str) -> RequestError:
    return RequestError(f"{path} is not valid: {reason}.", path.partition(".")[0])
