"""Reads the text that was piped to a command which also has a prompt of its own."""

import os
import select
import sys
from contextlib import suppress
from pathlib import Path

from forerun.utils.log import logger
from forerun.utils.textfiles import decode_text

# How long a parent process may take to begin writing to the pipe that it gave us.
_PARENT_SECONDS = 3.0


def read_standard_input() -> str:
    return decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")


def piped_text() -> str:
    """The text on standard input, or nothing if that is not meant for this command."""
    if sys.stdin is None or sys.stdin.isatty() or not sys.stdin.buffer.readable():
        return ""
    if sys.stdin.buffer.seekable():
        with suppress(OSError):  # nohup leaves a file that cannot be read
            # A file that is partly read belongs to a loop such as `while read`.
            return "" if sys.stdin.buffer.tell() else read_standard_input()
        return ""
    if _is_fed_by_a_command() or select.select([sys.stdin], [], [], _PARENT_SECONDS)[0]:
        return read_standard_input()
    logger.warning(
        "Standard input stayed silent for %g s, so only --prompt is used. Without --prompt the "
        "command waits for it; with </dev/null it does not wait at all.",
        _PARENT_SECONDS,
    )
    return ""


def _is_fed_by_a_command() -> bool:
    """Whether the pipe is a process's standard output, as in `slow | forerun`. That is worth any
    wait, unlike a pipe that a parent merely left open. Only Linux can tell."""
    pipe = os.fstat(sys.stdin.fileno())
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if process.name != str(os.getpid()) and os.path.samestat(
                (process / "fd/1").stat(), pipe
            ):
                return True
    return False
