"""Reads --data: prompts or conversations in the shapes that data sets come in."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from forerun.checkpoints.chat_template import ChatTemplate, Message
from forerun.errors import ForerunError
from forerun.training.prompt_source import Script
from forerun.utils.textfiles import BYTE_ORDER_MARK, parse_records, read_text

_FEWEST_ROWS = 8
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\["])')
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_ROLE_SPELLINGS = {
    "human": "user",
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_data(paths: Iterable[Path], template: ChatTemplate) -> list[Script]:
    """Every row is checked. Repeats are dropped, since one could be both held out and learnt."""
    scripts: dict[str, Script] = {}
    for path in paths:
        for place, row in _rows_of(path):
            try:
                script = _script(row, template)
            except ForerunError as error:
                raise ForerunError(f"{place}: {error}") from None
            scripts[json.dumps(script, sort_keys=True)] = script
    if len(scripts) < _FEWEST_ROWS:
        raise ForerunError(
            f"That is too little data: {len(scripts)} different prompts, where {_FEWEST_ROWS} are "
            "the least and some thousands are good. Leave --data out, and the model writes its own."
        )
    return list(scripts.values())


def _rows_of(path: Path) -> list[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise ForerunError(f"{path} is a table; save its rows as JSON Lines, or as plain text.")
    text = read_text(path)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        rows = parse_records(text, str(path))
    else:
        lines = enumerate((line.lstrip(BYTE_ORDER_MARK).strip() for line in text.split("\n")), 1)
        rows = [(f"{path}, line {number}", line) for number, line in lines if line]
    if not rows:
        raise ForerunError(f"{path} holds no prompts; write one a line.")
    return rows


def _script(row: Any, template: ChatTemplate) -> Script:
    fields = _fields_of(row)
    prompt, tools = _prompt_of(fields), _tools_of(fields)
    if isinstance(prompt, str):
        text = prompt
    elif template.source is None and len(prompt) == 1:
        prompt = text = _text(prompt[0], "content")
    else:
        text = template.render(prompt, variables={"tools": tools})
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ForerunError("The text has a lone surrogate; save it as valid Unicode.") from None
    return Script(prompt, tools=tools)


def _fields_of(row: Any) -> dict[str, Any]:
    """Exported tables give every row every column, so a null counts as absent."""
    if isinstance(row, str | list):
        return {"prompt": row}
    return {k: v for k, v in row.items() if v is not None} if isinstance(row, dict) else {}


def _prompt_of(row: dict[str, Any]) -> str | list[Message]:
    system = [{"role": "system", "content": _text(row, "system")}] if row.get("system") else []
    for key in ("messages", "conversations", "conversation", "prompt"):
        if key in row and (key != "prompt" or isinstance(row[key], list)):
            messages = _conversation(row[key], key)
            return messages if messages[0]["role"] == "system" else system + messages
    if "instruction" in row:
        parts = [_text(row, "instruction"), *([_text(row, "input")] if row.get("input") else [])]
        return [*system, {"role": "user", "content": "\n\n".join(parts)}]
    if "prompt" in row:
        return [*system, {"role": "user", "content": _text(row, "prompt")}]
    if "text" in row:
        return _text(row, "text")
    raise ForerunError("A row needs one of messages, conversations, instruction, prompt or text.")


def _tools_of(row: dict[str, Any]) -> list[Any] | None:
    tools = row.get("tools") or None
    if isinstance(tools, str):  # as ShareGPT files hold them
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if tools is not None and not isinstance(tools, list):
        raise ForerunError("`tools` must be a list.")
    return tools or None


def _conversation(turns: Any, key: str) -> list[Message]:
    """Without its last answer. The drafter must learn the target's, not another writer's."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ForerunError(f"`{key}` must be a list of messages.")
    messages = list(map(_message, turns))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise ForerunError(f"`{key}` has no message from the user.")
    return messages


def _message(turn: dict[str, Any]) -> Message:
    turn = _fields_of(turn)
    if "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    speaker = str(turn.get("role")).lower()
    role = _ROLE_SPELLINGS.get(speaker, speaker)
    if role not in _ROLES:
        raise ForerunError(f"The role {turn.get('role')!r:.40} is none of {', '.join(_ROLES)}.")
    if turn.get("content") is None and not turn.get("tool_calls"):
        raise ForerunError(f"A message of the {role} has no text.")
    return {"content": None, **turn, "role": role}


def _text(fields: Message, key: str) -> str:
    text = fields[key]
    if not isinstance(text, str) or not text.strip():
        raise ForerunError(f"`{key}` must be text that is not empty.")
    return text
