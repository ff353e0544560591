"""What a tool format needs from the syntax of its arguments."""

import json
from typing import Any, Protocol

from forerun.chat.chat_request import Json
from forerun.chat.text_cursor import Parsing, TextCursor
from forerun.sampling.speller import Speller


class JsonSink:
    """Takes JSON text as it is read. This base class collects it."""

    def __init__(self) -> None:
        self.parts: list[str] = []

    def send(self, text: str) -> None:
        self.parts.append(text)

    def send_within_string(self, text: str) -> None:
        self.send(as_json(text)[1:-1])

    def confirm(self) -> None:
        """Says that a value has begun, so the text is not one that only looks like a call."""


class ArgumentSyntax(Protocol):
    """A way to write the arguments of a call. It is hashable."""

    @property
    def texts(self) -> tuple[str, ...]:
        """Its fixed texts, in which a vocabulary may have special tokens."""

    def read(self, cursor: TextCursor, sink: JsonSink, schema: Json, ending: str) -> Parsing[bool]:
        """Sends the arguments as a JSON object. `ending` is the text that follows them.

        False if they are garbled or cut off. Then the object's last brace has not been sent.
        """

    def written(self, arguments: Any) -> str:
        """The arguments as a model writes them."""

    def rule(self, schema: Json, speller: Speller) -> str:
        """Lark's expression for the arguments that fit a schema of objects."""


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
