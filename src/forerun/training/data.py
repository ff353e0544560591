"""Turns the rows of --data into prompts for the target to answer."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from forerun.chat.messages import read_messages
from forerun.checkpoints.chat_template import ChatTemplate, Message
from forerun.errors import ForerunError
from forerun.prompt_files import data_set_prompt, read_rows, text_in, unanswered
from forerun.training.prompt_source import Script

_FEWEST_ROWS = 8


def read_data(paths: Iterable[Path], template: ChatTemplate) -> list[Script]:
    """Reads and checks the prompts of the --data files.

    Repeats are dropped, since one could be both held out and learnt.
    """
    scripts: dict[str, Script] = {}
    for path in paths:
        for place, row in read_rows(str(path), plain_text=True):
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


def _script(fields: dict[str, Any], template: ChatTemplate) -> Script:
    prompt, tools = _prompt_of(fields), _tools_of(fields)
    if not isinstance(prompt, str):
        prompt = [message.for_template() for message in read_messages(prompt)]
    if isinstance(prompt, str):
        text = prompt
    elif template.source is None and len(prompt) == 1:
        prompt = text = text_in(prompt[0], "content")
    else:
        text = template.render(prompt, variables={"tools": tools})
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ForerunError("The text has a lone surrogate; save it as valid Unicode.") from None
    return Script(prompt, tools=tools)


def _prompt_of(row: dict[str, Any]) -> str | list[Message]:
    """A row's text, or its conversation without the last answer.

    The drafter must learn the target's answers, not another writer's.
    """
    prompt: str | list[Message]
    if "messages" in row:
        prompt = unanswered(row, "messages")
    elif found := data_set_prompt(row):
        prompt = found[1]
    elif "prompt" in row:
        prompt = (unanswered if isinstance(row["prompt"], list) else text_in)(row, "prompt")
    elif "text" in row:
        return text_in(row, "text")
    else:
        raise ForerunError(
            "A row needs one of messages, conversations, instruction, prompt or text."
        )
    messages: list[Message] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )
    if row.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": text_in(row, "system")}, *messages]
    return messages


def _tools_of(row: dict[str, Any]) -> list[Any] | None:
    tools = row.get("tools") or None
    if isinstance(tools, str):  # as ShareGPT files hold them
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if tools is not None and not isinstance(tools, list):
        raise ForerunError("`tools` must be a list.")
    return tools or None
