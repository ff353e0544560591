"""From the items of a Responses request to the messages of a conversation."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from forerun.chat.chat_request import Json, Message, PastCall
from forerun.server.protocols.answer_call import unpacked_reasoning
from forerun.server.protocols.body_part import BodyPart, not_text, skip
from forerun.server.protocols.responses.toolset import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    Toolset,
    function_name,
)

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


@dataclass
class _AnswerTurn:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)


class ItemReader:
    """Collects items into messages. Reasoning, text and calls in a row are one assistant's turn.

    Tools that items bring are added to the toolset.
    """

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        self._turns: list[Message | _AnswerTurn] = []
        self.ends_within_answer = False  # the last item is text that the answer should continue

    def messages(self) -> list[Message]:
        return [
            Message("assistant", turn.texts, "\n".join(turn.thoughts), turn.calls)
            if isinstance(turn, _AnswerTurn)
            else turn
            for turn in self._turns
        ]

    def read(self, item: BodyPart) -> None:
        kind = item.get("type", str, "message")
        self.ends_within_answer = False
        match kind:
            case "message":
                self._read_message(item)
            case "reasoning":
                text = (
                    "\n".join(_texts(item, "content"))
                    or unpacked_reasoning(item.fields.get("encrypted_content"))
                    or "\n".join(_texts(item, "summary"))
                )
                if text:
                    self._answer().thoughts.append(text)
            case "function_call":
                self._add_call(item, function_name(item), _parsed(item.get("arguments", str, "")))
            case "custom_tool_call":
                self._add_call(item, function_name(item), {CUSTOM_INPUT: item.get("input", str)})
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, _texts(item, "output", is_result=True))
            case "tool_search_call" if item.fields.get("call_id"):  # else the provider ran it
                self._add_call(item, TOOL_SEARCH, item.fields.get("arguments") or {})
            case "tool_search_output" | "additional_tools":
                self._toolset.load(item.parts("tools"))
                if item.fields.get("call_id"):
                    names = [tool.name for tool in Toolset(item.parts("tools")).functions]
                    self._add_result(item, [f"Tools found: {', '.join(names) or 'none'}."])
            case "compaction":
                raise item.invalid("type", "only OpenAI can read a history that it has compacted")
            case _:
                skip("Input items", kind)

    def _read_message(self, item: BodyPart) -> None:
        role = item.get("role", str)
        if role not in _ROLES:
            raise item.invalid("role", f"it should be one of {', '.join(_ROLES)}")
        if item.fields.get("content") is None:
            raise item.invalid("content", "it should be text or a list of parts")
        if role != "assistant":
            self._turns.append(Message(role, _texts(item, "content")))
            return
        answer = self._answer()
        answer.texts += _texts(item, "content")
        is_open = item.fields.get("status") in ("in_progress", "incomplete")
        self.ends_within_answer = is_open and any(answer.texts) and not answer.calls

    def _answer(self) -> _AnswerTurn:
        if self._turns and isinstance(last := self._turns[-1], _AnswerTurn):
            return last
        self._turns.append(answer := _AnswerTurn())
        return answer

    def _add_call(self, item: BodyPart, name: str, arguments: Any) -> None:
        self._answer().calls.append(PastCall(name, arguments, item.get("call_id", str)))

    def _add_result(self, item: BodyPart, texts: list[str]) -> None:
        extras = {"tool_call_id": item.get("call_id", str)}
        self._turns.append(Message("tool", texts, extras=extras))


def as_listed(item: Json, id: str) -> Json:
    """An input item as it is stored and listed: with an id, and without shorthand."""
    listed = {"id": id, "type": "message", "status": "completed"}
    listed |= {key: value for key, value in item.items() if value is not None}
    if listed["type"] == "message" and isinstance(text := item.get("content"), str):
        part = output_text(text) if item.get("role") == "assistant" else _input_text(text)
        return listed | {"content": [part]}
    return listed


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _input_text(text: str) -> Json:
    return {"type": "input_text", "text": text}


def _texts(item: BodyPart, key: str, is_result: bool = False) -> list[str]:
    texts = []
    for part in item.content(key):
        kind = part.get("type", str, "text")
        if kind in (*_TEXT_TYPES, "refusal"):
            texts.append(part.get("refusal" if kind == "refusal" else "text", str))
        else:
            texts.append(not_text(part, kind, is_result))
    return texts


def _parsed(arguments: str) -> Any:
    """The protocol carries JSON text, and templates expect the object."""
    with suppress(ValueError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments
