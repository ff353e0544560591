"""The package's logger, which writes to standard error unless the program set up logging."""

import logging
import os
import re
import sys
from collections.abc import Callable

# Control codes other than tab and newline; marks that reorder the text after them; and lone
# surrogates, which leave as raw bytes.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control codes spelled out, so that it cannot steer a terminal."""
    return _CONTROL_CODES.sub(_spelled_out, text)


def _spelled_out(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def make_printable(record: logging.LogRecord) -> bool:
    """A logging filter, for handlers that are not ours."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(printable(self.format(record)), file=sys.stderr, flush=True)


class Relay(logging.Handler):
    """In a helper process, hands each record's level and text to the process that started it."""

    def __init__(self, send: Callable[[int, str], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record.levelno, self.format(record))


def _make_logger() -> logging.Logger:
    made = logging.getLogger("forerun")
    handler = _FallbackHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    made.addHandler(handler)
    made.addFilter(make_printable)
    wanted = os.environ.get("FORERUN_LOG_LEVEL", "INFO").upper()
    try:
        made.setLevel(wanted)
    except ValueError:
        made.setLevel(logging.INFO)
        made.warning("FORERUN_LOG_LEVEL=%s is not DEBUG, INFO, WARNING or ERROR.", wanted)
    return made


logger = _make_logger()
