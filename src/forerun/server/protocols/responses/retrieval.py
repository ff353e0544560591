"""The routes that read and delete stored responses."""

from typing import Any, Literal

from forerun.chat.chat_request import Json
from forerun.server.http.api_error import ApiError
from forerun.server.protocols.responses.store import Section, StoredResponses


def not_stored(id: str, param: str | None = None) -> ApiError:
    return ApiError(
        404,
        f"{id!r:.100} is not stored: it was made with store off, or was deleted, or has made way "
        "for newer responses. Send the whole conversation, or raise --max-stored-response-bytes.",
        param,
        code="previous_response_not_found" if param == "previous_response_id" else None,
    )


def retrieve(stored: StoredResponses, id: str, section: Section, param: str | None = None) -> Any:
    if (value := stored.load(id, section)) is None:
        raise not_stored(id, param)
    return value


def delete(stored: StoredResponses, id: str) -> Json:
    if not stored.delete(id):
        raise not_stored(id)
    return {"id": id, "object": "response.deleted", "deleted": True}


def input_items(
    stored: StoredResponses, id: str, order: Literal["asc", "desc"], after: str | None, limit: int
) -> Json:
    """One page of the items that a response answered."""
    items = retrieve(stored, id, "input")[:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise not_stored(after, "after")
    start = ids.index(after) + 1 if after else 0
    page = items[start : start + limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
        "has_more": start + limit < len(items),
    }
