"""Finished responses in memory, for `previous_response_id`, item references and retrieval."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import pydantic_core

from forerun.chat.chat_request import Json

# A response is kept as two JSON texts: itself, and all the input items that led to it. So it does
# not depend on earlier responses, which may go first.
Section = Literal["response", "input"]


class ResponseStorage(Protocol):
    """What holds the responses: a `ResponseStore`, here or in another process. Calls may block."""

    def put(self, owner: str, id: str, sections: dict[Section, bytes]) -> bool: ...
    def get(self, owner: str, id: str, section: Section) -> bytes | None: ...
    def delete(self, owner: str, id: str) -> bool: ...


class ResponseStore:
    """At most `capacity` bytes of responses, by owner. Safe for several threads.

    The owner who holds most loses its least recently used, so none can push out a smaller one.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[str, OrderedDict[str, dict[Section, bytes]]] = {}
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, owner: str, id: str, sections: dict[Section, bytes]) -> bool:
        """Stores a new response, and says whether there was room for it."""
        if (size := _size(sections)) > self._capacity:
            return False
        with self._lock:
            self._entries.setdefault(owner, OrderedDict())[id] = sections
            self._held[owner] += size
            while self._held.total() > self._capacity:
                [(largest, _)] = self._held.most_common(1)
                self._held[largest] -= _size(self._entries[largest].popitem(last=False)[1])
            return id in self._entries[owner]

    def get(self, owner: str, id: str, section: Section) -> bytes | None:
        with self._lock:
            if id not in self._entries.get(owner, ()):
                return None
            self._entries[owner].move_to_end(id)
            return self._entries[owner][id][section]

    def delete(self, owner: str, id: str) -> bool:
        with self._lock:
            if id not in self._entries.get(owner, ()):
                return False
            self._held[owner] -= _size(self._entries[owner].pop(id))
            return True


def _size(sections: dict[Section, bytes]) -> int:
    return sum(map(len, sections.values()))


@dataclass(frozen=True)
class StoredResponses:
    """The responses of one API key, as JSON values."""

    storage: ResponseStorage
    owner: str

    def save(self, response: Json, items: list[Json]) -> bool:
        encode = pydantic_core.to_json
        sections: dict[Section, bytes] = {"response": encode(response), "input": encode(items)}
        return self.storage.put(self.owner, response["id"], sections)

    def load(self, id: str, section: Section) -> Any:
        data = self.storage.get(self.owner, id, section)
        return data and pydantic_core.from_json(data)

    def delete(self, id: str) -> bool:
        return self.storage.delete(self.owner, id)
