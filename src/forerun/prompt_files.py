"""Files of prompts: JSON Lines, or one JSON array."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.config.fields import options_of
from forerun.engine.input_processor import InputProcessor
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams
from forerun.utils.textfiles import decode_text, parse_records, read_text

# A record has exactly one of these. Of `turns`, as in Spec-Bench, the first is used.
_PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids", "turns")


@dataclass(frozen=True)
class PromptRecord:
    place: str  # for messages: the file and line, or nothing
    fields: dict[str, Any]  # the prompt, any sampling options, and whatever else the user keeps

    def params(self, defaults: dict[str, Any]) -> SamplingParams:
        """Exported tables give every row every column, so a null counts as absent."""
        given = {name: self.fields.get(name) for name in options_of(SamplingParams)}
        own = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**(defaults | own))

    def request(
        self, input_processor: InputProcessor, defaults: dict[str, Any], raw: bool = False
    ) -> Request:
        """Text is wrapped in the chat template, if there is one, unless `raw`."""
        try:
            return self._request(input_processor, self.params(defaults), raw)
        except ForerunError as error:
            raise ForerunError(f"{self.place}: {error}" if self.place else str(error)) from None

    def _request(
        self, input_processor: InputProcessor, params: SamplingParams, raw: bool
    ) -> Request:
        if "prompt_token_ids" in self.fields:
            return input_processor.request(
                {"prompt_token_ids": self.fields["prompt_token_ids"]}, params
            )
        template = input_processor.tokenizer.chat_template
        messages = self.fields.get("messages")
        if messages is None:
            text = self.fields["turns"][0] if "turns" in self.fields else self.fields["prompt"]
            if raw or template.source is None:
                return input_processor.request(text, params)
            messages = [{"role": "user", "content": text}]
        return input_processor.request(template.render(messages), params, add_special_tokens=False)


def read_prompts(path: str) -> list[PromptRecord]:
    """The path "-" is standard input."""
    name = "Standard input" if path == "-" else path
    text = decode_text(sys.stdin.buffer.read(), name) if path == "-" else read_text(Path(path))
    records = [_record(place, value) for place, value in parse_records(text, name)]
    if not records:
        raise ForerunError(f'{name} holds no prompts; write one a line, as {{"prompt": "..."}}.')
    return records


def _record(place: str, value: Any) -> PromptRecord:
    fields = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        fields = {}
    fields = {
        key: item for key, item in fields.items() if item is not None or key not in _PROMPT_KEYS
    }
    keys = [key for key in _PROMPT_KEYS if key in fields]
    if len(keys) != 1:
        raise ForerunError(f"{place}, needs exactly one of the keys {', '.join(_PROMPT_KEYS)}.")
    given = fields[keys[0]]
    if keys[0] != "prompt" and not (isinstance(given, list) and given):
        raise ForerunError(f"{place}: `{keys[0]}` must be a list that is not empty.")
    text = given[0] if keys[0] == "turns" else given
    if keys[0] in ("prompt", "turns") and not (isinstance(text, str) and text):
        raise ForerunError(f"{place}: the prompt must be text that is not empty.")
    record = PromptRecord(place, fields)
    try:
        record.params({"max_tokens": None})
    except ForerunError as error:
        raise ForerunError(f"{place}: {error}") from None
    return record
