"""What a job needs to know of its rows, whichever format they are in."""

import json
from typing import Any, Protocol

import xxhash

from forerun.outputs import RequestOutput
from forerun.server.protocols.call import Call
from forerun.server.protocols.served_model import ServedModel
from forerun.utils.records import Record

Line = dict[str, Any]  # of the output


class RowFormat(Protocol):
    """How input rows become calls of the API, and their results become output lines.

    A row's key is a digest of its content. An answer's line gives its row's key back, so the
    output file itself says which rows are done, and no journal has to keep in step with it.
    """

    def key_of_row(self, value: Any) -> int: ...

    def key_of_line(self, line: Line) -> int | None:
        """The key of the row that an output line answers.

        None for a failure's line. Raises ValueError for a line that is not of this format.
        """

    def decode(self, model: ServedModel, value: Any) -> Call: ...

    def answer(self, value: Any, call: Call, outputs: list[RequestOutput]) -> Line: ...

    def failure(self, record: Record, error: Exception, message: str) -> Line: ...


def digest(value: Any) -> int:
    """A 64-bit hash of a JSON value, whatever the spacing and escapes of its source."""
    return xxhash.xxh3_64_intdigest(json.dumps(value).encode())


def free_name(name: str, prefix: str, taken: Line) -> str:
    while name in taken:
        name = prefix + name
    return name
