"""Every failure leaves in OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from forerun.errors import EngineError, ForerunError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# pydantic's locations also name a union's member: str, list[int], ContentPart.
_TYPE_NAME = re.compile(r"str|.*\[.*|[A-Z][a-z]\w*")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request field that is at fault
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")


def busy(reason: str, status: int = 429) -> ApiError:
    """A refusal that is no fault of the request. Clients repeat it by themselves."""
    return ApiError(status, f"{reason}; try again shortly.", headers={"Retry-After": "1"})


def shutting_down() -> ApiError:
    return ApiError(503, "The server is being shut down; send the request again later.")


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ForerunError):
        return ApiError(400, str(error))
    if isinstance(error, EngineError):
        return ApiError(503, str(error))
    if isinstance(error, RequestValidationError):
        return _invalid_field(error)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    return ApiError(500, f"This request failed ({type(error).__name__}); see the server's log.")


async def handle_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


def _invalid_field(error: RequestValidationError) -> ApiError:
    """A union has a fault for each of its members. The deepest are nearest to what was meant."""
    reasons: dict[tuple[str, ...], list[str]] = {}
    for fault in error.errors():
        path = tuple(part for part in map(str, fault["loc"][1:]) if not _TYPE_NAME.fullmatch(part))
        reasons.setdefault(path, []).append(fault["msg"][0].lower() + fault["msg"][1:])
    path = max(reasons, key=len)
    if not path:
        return ApiError(400, "The body must be a JSON object.")
    reason = " or ".join(dict.fromkeys(reasons[path])).replace(" or input should be", " or")
    return ApiError(400, f"{'.'.join(path)[:200]} is not valid: {reason}.", path[0])
