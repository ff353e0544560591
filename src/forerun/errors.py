"""Errors whose message is meant for the user: one sentence with the cause and the remedy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ForerunError(ValueError):
    """Something that the user gave cannot be used. Commands print it without a traceback."""

    code: str | None = None  # for programs that act on one kind of error

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the request field that is at fault


class OptionError(ForerunError):
    """An engine or sampling option is unknown, out of range or in conflict with another."""


class ModelError(ForerunError):
    """A model, drafter or datastore is missing, damaged, unsupported or too large."""


class RequestError(ForerunError):
    """One request cannot be served. The engine and other requests are unharmed."""


class ContextLengthError(RequestError):
    """A prompt does not fit the model's context."""

    code = "context_length_exceeded"


class UnknownModelError(RequestError):
    """A request names a model that is not served."""

    code = "model_not_found"


class EngineError(RuntimeError):
    """The engine's loop has stopped or stalled. The request is not at fault."""


class DeviceError(EngineError):
    """The device has failed in a way that only a new process can mend."""


def first_line(error: BaseException) -> str:
    """Another library's reason, short enough to quote inside our own sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


@contextmanager
def refusing(refusal: Callable[[str], ForerunError]) -> Iterator[None]:
    """Turns whatever a library raises on bad input into a `ForerunError`.

    `refusal` is given the reason.
    """
    try:
        yield
    except ForerunError:
        raise
    except BaseException as error:
        # Each library in Rust has its own class for a panic, and none is an Exception.
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise refusal(first_line(error)) from None
        raise
