"""Reads the nested objects of a body, and names the place of whatever is wrong in them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forerun.chat.chat_request import Json, Tool
from forerun.chat.messages import read_tools
from forerun.errors import RequestError
from forerun.server.protocols.openai.unknown_fields import log_once

_NOUNS = {str: "text", bool: "true or false", dict: "an object", list: "a list"}
_REQUIRED: Any = object()


@dataclass(frozen=True)
class BodyPart:
    """An object within a body, with its path, such as `messages.2.content.0`."""

    fields: Json
    path: str = ""

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A field of this type. One that is null or absent is `default`, if that is given."""
        value = self.fields.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if not isinstance(value, kind):
            raise self.invalid(key, f"it should be {_NOUNS[kind]}")
        return value

    def part(self, key: str) -> "BodyPart":
        return BodyPart(self.get(key, dict, {}), self._path_of(key))

    def parts(self, key: str) -> Iterator["BodyPart"]:
        """The objects of a list that may be absent."""
        for index, item in enumerate(self.get(key, list, [])):
            if not isinstance(item, dict):
                raise self.invalid(f"{key}.{index}", "it should be an object")
            yield BodyPart(item, self._path_of(f"{key}.{index}"))

    def content(self, key: str) -> Iterator["BodyPart"]:
        """The objects of a list, for which plain text may stand as one of the type `text`."""
        if isinstance(text := self.fields.get(key), str):
            return iter([BodyPart({"type": "text", "text": text}, self._path_of(key))])
        return self.parts(key)

    def tool(self, name: str, description: str, schema: Json | None, strict: bool) -> Tool:
        """The tool that this object declares, checked as a chat's tools are."""
        fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
        try:
            return read_tools([fields])[0]
        except RequestError as error:
            message = str(error).replace("tools.0", self.path, 1)
            raise RequestError(message, self.path.partition(".")[0]) from None

    def invalid(self, key: str, reason: str) -> RequestError:
        path = self._path_of(key)
        return RequestError(f"{path} is not valid: {reason}.", path.partition(".")[0])

    def _path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key


def not_text(part: BodyPart, kind: str, is_result: bool) -> str:
    """Refuses an image or a file, unless a tool gave it: then the model is told of the gap.

    An agent sends a result again with every later turn, so a refusal would end its session.
    """
    if not is_result:
        raise part.invalid("type", f"only text is supported, not {kind!r:.40}")
    log_once(f"Content of the type {kind!r:.40} in a tool's result is replaced by a note.")
    return f"[Content of the type {kind:.40} is left out, since this model reads only text.]"


def skip(what: str, kind: str) -> None:
    """Logs something that only the protocol's own provider can run or read."""
    log_once(f"{what} of the type {kind!r:.60} are not supported, and are skipped.")
