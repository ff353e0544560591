"""Turns every failure into an HTTP error. wire_formats.py gives it its protocol's shape."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from forerun.errors import EngineError, ForerunError, UnknownModelError
from forerun.server.protocols.openai.schemas import invalid_field

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An HTTP error: its status, and the fields of OpenAI's error body."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request field that is at fault
        self.headers = headers
        self.code = code or status  # a name where OpenAI has one, and otherwise as in vLLM

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def busy(reason: str, status: int = 429) -> ApiError:
    """A refusal that is no fault of the request. Clients repeat it by themselves."""
    return ApiError(status, f"{reason}; try again shortly.", headers={"Retry-After": "1"})


def shutting_down() -> ApiError:
    return ApiError(503, "The server is being shut down; send the request again later.")


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ForerunError):
        status = 404 if isinstance(error, UnknownModelError) else 400
        return ApiError(status, str(error), error.param, code=error.code)
    if isinstance(error, EngineError):
        return ApiError(503, str(error))
    if isinstance(error, RequestValidationError):
        return as_api_error(invalid_field(error.errors(), skip=1))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
    return ApiError(500, f"This request failed ({type(error).__name__}); see the server's log.")
