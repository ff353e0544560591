"""Files of prompts, in the shapes that data sets come in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from forerun.chat.chat_model import ChatModel
from forerun.chat.chat_request import ChatRequest
from forerun.chat.messages import read_messages, read_tools
from forerun.checkpoints.chat_template import Message
from forerun.config.chat import ChatConfig
from forerun.config.fields import options_of
from forerun.engine.input_processor import InputProcessor
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.utils.records import open_records

# A record has exactly one of these. Of `turns`, as in Spec-Bench, the first is used.
PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids", "turns")
# ShareGPT's and LMSYS's keys for a conversation that ends with another writer's answer.
_CONVERSATION_KEYS = ("conversations", "conversation")
_ROLE_SPELLINGS = {
    "human": "user",
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class PromptRecord:
    """One prompt of a file, for commands that measure. Batch jobs take more options."""

    place: str  # for messages: the file and line, or nothing
    fields: dict[str, Any]  # the prompt, any sampling options, and whatever else the user keeps

    def params(self, defaults: dict[str, Any]) -> SamplingParams:
        given = without_nulls({name: self.fields.get(name) for name in options_of(SamplingParams)})
        return SamplingParams(**(defaults | given))

    def request(
        self, input_processor: InputProcessor, defaults: dict[str, Any], raw: bool = False
    ) -> Request:
        """The engine's request for this prompt.

        Text is wrapped in the chat template, if there is one, unless `raw`.
        """
        try:
            return self._request(input_processor, self.params(defaults), raw)
        except ForerunError as error:
            raise ForerunError(f"{self.place}: {error}" if self.place else str(error)) from None

    def _request(
        self, input_processor: InputProcessor, params: SamplingParams, raw: bool
    ) -> Request:
        key, prompt = prompt_of(self.fields)
        chat = _chat_model(input_processor)
        if key == "prompt_token_ids" or (key == "prompt" and (raw or not chat.has_template)):
            return input_processor.request({key: prompt}, params)
        messages = [{"role": "user", "content": prompt}] if key == "prompt" else prompt
        tools = read_tools(self.fields.get("tools") if key == "messages" else None)
        asked = ChatRequest(read_messages(messages), tools, parses_calls=False)
        return chat.prepare(asked, params).request


@lru_cache(1)
def _chat_model(input_processor: InputProcessor) -> ChatModel:
    """The model's `ChatModel`, cached because making one probes the template."""
    return ChatModel(input_processor, ChatConfig())


def read_prompts(path: str) -> list[PromptRecord]:
    """Reads and checks all the prompts of a file. The path "-" is standard input."""
    records = []
    for place, fields in read_rows(path):
        try:
            key, prompt = prompt_of(fields)
            is_data_set = not fields.keys() & PROMPT_KEYS
            records.append(PromptRecord(place, fields | {key: prompt} if is_data_set else fields))
            records[-1].params({"max_tokens": None})
        except ForerunError as error:
            raise ForerunError(f"{place}: {error}") from None
    return records


def read_rows(path: str, plain_text: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record's place and fields. With `plain_text`, a file may also have a prompt a line."""
    place = None
    with open_records(path, plain_text) as records:
        for place, value, fault in records:
            if fault:
                raise fault
            yield place, without_nulls(fields_of(value))
    if place is None:
        raise ForerunError(f"{records.name} holds no prompts; write one a line.")


def fields_of(value: Any) -> dict[str, Any]:
    """A record's fields. A record that is not an object is its prompt alone."""
    return value if isinstance(value, dict) else {"prompt": value}


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not null. Exported tables give every row every column."""
    return {name: value for name, value in fields.items() if value is not None}


def prompt_of(fields: dict[str, Any]) -> tuple[str, Any]:
    """The kind of a record's prompt (prompt, messages or prompt_token_ids), and its value."""
    keys = [key for key in PROMPT_KEYS if fields.get(key) is not None]
    if not keys and (found := data_set_prompt(fields)):
        return found
    if not keys and {"custom_id", "body"} <= fields.keys():
        raise ForerunError("This row is in OpenAI's batch format, which `forerun run-batch` reads.")
    if len(keys) != 1:
        raise ForerunError(f"A row needs exactly one of the keys {', '.join(PROMPT_KEYS)}.")
    key, given = keys[0], fields[keys[0]]
    if key == "prompt" and isinstance(given, list) and given and isinstance(given[0], dict):
        key = "messages"  # as in TRL's data sets
    if key != "prompt" and not (isinstance(given, list) and given):
        raise ForerunError(f"`{key}` must be a list that is not empty.")
    if key in ("messages", "prompt_token_ids"):
        return key, given
    text = given[0] if key == "turns" else given
    if not (isinstance(text, str) and text):
        raise ForerunError("The prompt must be text that is not empty.")
    return "prompt", text


def data_set_prompt(fields: dict[str, Any]) -> tuple[str, Any] | None:
    """As `prompt_of`, for a row in ShareGPT's or Alpaca's shape."""
    for key in _CONVERSATION_KEYS:
        if fields.get(key) is not None:
            return "messages", unanswered(fields, key)
    if fields.get("instruction") is None:
        return None
    keys = ["instruction", *(["input"] if fields.get("input") else [])]
    return "prompt", "\n\n".join(text_in(fields, key) for key in keys)


def unanswered(fields: dict[str, Any], key: str) -> list[Message]:
    """A data set's conversation as messages, without its last answer."""
    turns = fields[key]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ForerunError(f"`{key}` must be a list of messages.")
    messages = list(map(_message, turns))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise ForerunError(f"`{key}` has no message from the user.")
    return messages


def text_in(fields: Message, key: str) -> str:
    text = fields[key]
    if not isinstance(text, str) or not text.strip():
        raise ForerunError(f"`{key}` must be text that is not empty.")
    return text


def _message(turn: dict[str, Any]) -> Message:
    turn = without_nulls(turn)
    if "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    speaker = str(turn.get("role")).lower()
    role = _ROLE_SPELLINGS.get(speaker, speaker)
    if role not in _ROLES:
        raise ForerunError(f"The role {turn.get('role')!r:.40} is none of {', '.join(_ROLES)}.")
    if turn.get("content") is None and not turn.get("tool_calls"):
        raise ForerunError(f"A message of the {role} has no text.")
    return {"content": None, **turn, "role": role}
