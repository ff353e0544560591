"""The rows of `forerun generate`: a prompt, its options and the user's columns, side by side."""

import dataclasses
from functools import cache
from typing import Any

from forerun.batch.columns import options_in
from forerun.batch.row_format import Line, digest, free_name
from forerun.errors import RequestError
from forerun.outputs import RequestOutput
from forerun.prompt_files import fields_of, prompt_of
from forerun.server.protocols.call import Call
from forerun.server.protocols.dispatch import decode
from forerun.server.protocols.openai.schemas import ChatBody, CompletionBody
from forerun.server.protocols.served_model import ServedModel
from forerun.utils.log import logger
from forerun.utils.records import Record

# Goes before one of our keys, as often as it takes, if the row has a column of that name.
_PREFIX = "forerun_"
_CHAT_OPTIONS = ChatBody.model_fields.keys() - CompletionBody.model_fields.keys()


class PromptRows:
    """The `RowFormat` of `forerun generate`.

    An output line is its input row, followed by the result's keys. The first of those is `text`, or
    `error`.
    """

    def __init__(self, raw: bool) -> None:
        self._raw = raw

    def key_of_row(self, value: Any) -> int:
        return digest(fields_of(value))

    def key_of_line(self, line: Line) -> int | None:
        ours = [name.rpartition(_PREFIX)[2] for name in line]
        if ours[-1:] == ["error"]:
            return None
        if ours[-1:] not in (["outputs"], ["prompt_scores"]):
            raise ValueError
        columns = len(ours) - 1 - ours[::-1].index("text")
        return digest(dict(list(line.items())[:columns]))

    def decode(self, model: ServedModel, value: Any) -> Call:
        """Turns a row into a chat or completion call.

        Text is wrapped in the chat template, if there is one, unless the job is raw.
        """
        fields = fields_of(value)
        (key, prompt), body = prompt_of(fields), options_in(fields)
        logprobs = body.get("logprobs")
        if key == "messages" or (key == "prompt" and model.chat.has_template and not self._raw):
            if type(logprobs) in (int, float):  # a count, as in SamplingParams
                body |= {"logprobs": True, "top_logprobs": logprobs}
            messages = [{"role": "user", "content": prompt}] if key == "prompt" else prompt
            return decode(model, "/v1/chat/completions", body | {"messages": messages})
        if isinstance(logprobs, bool):
            body["logprobs"] = body.pop("top_logprobs", 0) if logprobs else None
        if stray := sorted(body.keys() & _CHAT_OPTIONS):
            raise RequestError(f"{stray[0]} applies only to a prompt in the chat template.")
        if key == "prompt_token_ids" and not all(type(token) is int for token in prompt):
            raise RequestError("`prompt_token_ids` must be a list of whole numbers.")
        return decode(model, "/v1/completions", body | {"prompt": prompt})

    def answer(self, value: Any, call: Call, outputs: list[RequestOutput]) -> Line:
        [output], choice = outputs, call.reply(outputs)["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        ours: Line = {"text": message["content"] or ""}
        ours |= {name: message[name] for name in ("reasoning", "tool_calls") if name in message}
        ours["outputs"] = [dataclasses.asdict(answer) for answer in output.outputs]
        for answer in ours["outputs"]:
            del answer["text_offsets"], answer["token_drafters"]
        if output.prompt_logprobs:
            ours["prompt_scores"] = [
                entry and {token: vars(logprob) for token, logprob in entry.items()}
                for entry in output.prompt_logprobs
            ]
        return _joined(fields_of(value), ours)

    def failure(self, record: Record, error: Exception, message: str) -> Line:
        row = {"input": record.value} if record.fault else fields_of(record.value)
        return _joined(row, {"error": message})


def _joined(row: Line, ours: Line) -> Line:
    line = dict(row)
    for name, value in ours.items():
        line[key := free_name(name, _PREFIX, row)] = value
        if key != name:
            _note_clash(name, key)
    return line


@cache
def _note_clash(name: str, key: str) -> None:
    logger.warning("Rows that have a column %r keep it, and get ours as %r.", name, key)
