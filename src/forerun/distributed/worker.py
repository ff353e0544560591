"""The life of every rank but the first: do as it says, and end when it does."""

import logging
import os
import pickle
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from forerun.distributed.line import BEAT_SECONDS, Invitation, Line, Progress, readable
from forerun.errors import first_line
from forerun.log import Relay, logger


def main() -> NoReturn:
    work(pickle.load(sys.stdin.buffer))


def work(invitation: Invitation) -> NoReturn:
    connection = socket.create_connection((invitation.host, invitation.port))
    connection.sendall(invitation.secret)
    line, progress = Line(connection), Progress(is_busy=True)
    line.send(invitation.rank, os.getpid(), socket.gethostname())
    threading.Thread(target=_beat, args=(line, progress), daemon=True).start()
    logger.setLevel(logging.WARNING)  # rank 0 says the rest
    logger.handlers = [Relay(lambda level, text: line.send("log", (level, text)))]
    try:
        _obey(line, progress)
    except Exception as error:
        with suppress(OSError):
            line.send("failed", f"{type(error).__name__}: {first_line(error)}")
            # Leaving now would fail the other ranks too, and hide which one was first.
            while True:
                line.receive_pickle()
    os._exit(0)


def _obey(line: Line, progress: Progress) -> NoReturn:
    from forerun.distributed.rank import Rank  # imports torch, which takes seconds

    rank = Rank(progress)
    while True:
        order, arguments, wants_answer = pickle.loads(line.receive_pickle())
        answer = rank.obey(order, arguments)
        if wants_answer:
            line.send("answer", answer)
        if not readable([line], BEAT_SECONDS):
            rank.settle()


def _beat(line: Line, progress: Progress) -> NoReturn:
    """Ends the process when rank 0 has gone, whatever the main thread is stuck in."""
    with suppress(OSError):
        while True:
            line.send("beat", progress)
            time.sleep(BEAT_SECONDS)
    os._exit(0)
