"""Collects what an engine logs while the doctor examines it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from forerun.utils.log import logger


@contextmanager
def captured_log(level: int) -> Iterator[list[str]]:
    """Keeps warnings and errors out of the log, and collects those from this level up."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= level:
            messages.append(record.getMessage())
        return record.levelno < logging.WARNING

    logger.addFilter(collect)
    try:
        yield messages
    finally:
        logger.removeFilter(collect)
