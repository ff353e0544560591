"""The package's logger, which writes to standard error unless the program set up logging."""

import logging
import os
import re
import sys
from collections.abc import Callable

# Control codes other than tab and newline.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with control codes spelled out, so that it cannot steer a terminal."""
    return _CONTROL_CODES.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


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
    wanted = os.environ.get("FORERUN_LOG_LEVEL", "INFO").upper()
    try:
        made.setLevel(wanted)
    except ValueError:
        made.setLevel(logging.INFO)
        made.warning("FORERUN_LOG_LEVEL=%s is not DEBUG, INFO, WARNING or ERROR.", wanted)
    return made


logger = _make_logger()
