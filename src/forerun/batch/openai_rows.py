"""The rows of `forerun run-batch`: OpenAI's batch format."""

import uuid
from typing import Any

from forerun.batch.row_format import Line, digest, free_name
from forerun.errors import ForerunError, RequestError
from forerun.outputs import RequestOutput
from forerun.server.http.api_error import as_api_error
from forerun.server.http.wire_formats import wire_format
from forerun.server.protocols.call import Call
from forerun.server.protocols.dispatch import ROUTES, decode
from forerun.server.protocols.served_model import ServedModel
from forerun.utils.records import Record

_ID_PREFIX = "batch_req_"
_REQUEST_KEYS = ("custom_id", "method", "url", "body")


class OpenAIRows:
    """The `RowFormat` of OpenAI's batch files. An output line's `id` holds its row's key."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed

    def key_of_row(self, value: Any) -> int:
        return digest(value)

    def key_of_line(self, line: Line) -> int | None:
        name = str(line.get("id"))
        if not name.startswith(_ID_PREFIX) or "response" not in line:
            raise ValueError
        return None if line.get("error") else int(name.removeprefix(_ID_PREFIX)[:16], 16)

    def decode(self, model: ServedModel, value: Any) -> Call:
        row = value if isinstance(value, dict) else {}
        url, body = row.get("url"), row.get("body")
        if row.get("custom_id") is None or not isinstance(body, dict):
            raise RequestError("A row needs a custom_id, a url, and a body that is an object.")
        if row.get("method", "POST") != "POST":
            raise RequestError("method must be POST.", "method")
        if not isinstance(url, str) or url not in ROUTES:
            raise RequestError(f"url must be one of {', '.join(ROUTES)}, not {url!r:.80}.", "url")
        if self._seed is not None and body.get("seed") is None and url != "/v1/embeddings":
            # The engine's own seeds go by order of arrival, which differs in a resumed job.
            body = body | {"seed": digest([self._seed, row]) >> 1}
        call = decode(model, url, body)
        if call.is_stream:
            raise RequestError("A batch cannot stream; leave stream out.", "stream")
        return call

    def answer(self, value: Any, call: Call, outputs: list[RequestOutput]) -> Line:
        return _line(value, 200, call.reply(outputs), None)

    def failure(self, record: Record, error: Exception, message: str) -> Line:
        refusal = as_api_error(error)
        url = record.value.get("url") if isinstance(record.value, dict) else None
        body = wire_format(str(url)).error_body(refusal)
        code = error.code if isinstance(error, ForerunError) else None
        detail = {"code": code or body["error"]["type"], "message": message}
        line = _line(record.value, refusal.status, body, detail)
        return line if isinstance(record.value, dict) else line | {"input": record.value}


def _line(value: Any, status: int, body: Any, error: Any) -> Line:
    row = value if isinstance(value, dict) else {}
    line = {
        "id": f"{_ID_PREFIX}{digest(value):016x}",
        "custom_id": row.get("custom_id"),
        "response": {"status_code": status, "request_id": uuid.uuid4().hex, "body": body},
        "error": error,
    }
    # The format fixes our keys, so here it is the user's column that gives way in a clash.
    for name, column in row.items():
        if name not in _REQUEST_KEYS:
            line[free_name(name, "input_", line | row) if name in line else name] = column
    return line
