"""From a Responses body, and the stored responses that it names, to a chat request."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import replace

import pydantic_core

from forerun.chat.chat_request import ChatRequest, Json, Message
from forerun.errors import ContextLengthError, RequestError
from forerun.server.protocols.body_part import BodyPart
from forerun.server.protocols.openai.request_params import cache_salt_of
from forerun.server.protocols.responses.items import ItemReader, as_listed
from forerun.server.protocols.responses.retrieval import not_stored, retrieve
from forerun.server.protocols.responses.schemas import ResponsesBody
from forerun.server.protocols.responses.store import StoredResponses
from forerun.server.protocols.responses.toolset import Toolset, tool_choice_fields

# An output item's id holds its response's, so a reference to it needs no index.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:02x}"


class ResponsesDecoder:
    """Reads one body. Making it is quick; `chat_request` may wait for the store.

    With all that it fetches, a conversation may have `most_bytes`, as if a body had held it.
    """

    def __init__(
        self, body: ResponsesBody, stored: StoredResponses | None, most_bytes: int
    ) -> None:
        given = body.input
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._root = BodyPart({"input": items, "tools": body.tools})
        self._body = body
        self._stored = stored
        self._bytes_left = most_bytes
        self._outputs: dict[str, dict[str, Json]] = {}  # by the response's id, then the item's
        self.toolset = Toolset(self._root.parts("tools"))
        self.items: list[Json] = []  # the whole conversation but its instructions, once read

    def options(self) -> ChatRequest:
        """The request without its messages."""
        body = self._body
        effort = body.reasoning.effort if body.reasoning else None
        verbosity = {"verbosity": body.text.verbosity} if body.text and body.text.verbosity else {}
        parallel: Json = {"parallel_tool_calls": body.parallel_tool_calls is not False}
        return ChatRequest(
            [],
            self.toolset.functions,
            thinking=effort != "none" if effort else None,
            reasoning_effort=effort,
            variables=verbosity | (body.chat_template_kwargs or {}),
            cache_salt=cache_salt_of(body),
            **parallel | tool_choice_fields(body.tool_choice),
        )

    def chat_request(self) -> ChatRequest:
        reader = ItemReader(self.toolset)
        for item in self._all_items():
            reader.read(item)
            self.items.append(as_listed(item.fields, f"item_{uuid.uuid4().hex}"))
        messages = reader.messages()
        if self._body.instructions:  # those of an earlier response do not carry over
            messages.insert(0, Message("system", [self._body.instructions]))
        if not messages:
            raise RequestError("input is empty; give text or at least one message.", "input")
        continues = reader.ends_within_answer
        return replace(self.options(), messages=messages, continue_final_message=continues)

    def _all_items(self) -> Iterator[BodyPart]:
        if id := self._body.previous_response_id:
            field = "previous_response_id"
            stored = self._store(field)
            earlier = retrieve(stored, id, "input", field)
            earlier += retrieve(stored, id, "response", field)["output"]
            yield from BodyPart({field: self._counted(earlier)}).parts(field)
        for item in self._root.parts("input"):
            kind, is_bare = (
                item.fields.get("type"),
                "id" in item.fields and "role" not in item.fields,
            )
            is_reference = kind == "item_reference" or (kind is None and is_bare)
            yield BodyPart(self._referred(item.get("id", str)), item.path) if is_reference else item

    def _referred(self, id: str) -> Json:
        response_id = f"resp_{parts[1]}" if (parts := _ITEM_ID.fullmatch(id)) else ""
        if response_id not in self._outputs:
            response = self._store("input").load(response_id, "response") or {"output": []}
            self._outputs[response_id] = {item["id"]: item for item in response["output"]}
        if id not in self._outputs[response_id]:
            raise not_stored(id, "input")
        return self._counted([self._outputs[response_id][id]])[0]

    def _store(self, field: str) -> StoredResponses:
        if not self._stored:
            raise RequestError("A batch stores no responses; send the whole conversation.", field)
        return self._stored

    def _counted(self, items: list[Json]) -> list[Json]:
        self._bytes_left -= len(pydantic_core.to_json(items))
        if self._bytes_left < 0:
            raise ContextLengthError(
                "The stored items of this conversation are larger than a body may be; start a new "
                "one, or raise --max-body-bytes.",
                "input",
            )
        return items


def without_oldest_turns(request: ChatRequest) -> ChatRequest | None:
    """The request less the older half of its turns, but for system text. None if it has but one."""
    messages = request.messages
    starts = [place for place, message in enumerate(messages) if message.role == "user"]
    if len(starts) < 2:
        return None
    cut = starts[len(starts) // 2]
    kept = [message for message in messages[:cut] if message.role in ("system", "developer")]
    return replace(request, messages=[*kept, *messages[cut:]])
