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

from forerun.distributed.control_channel import (
    BEAT_SECONDS,
    ControlChannel,
    Invitation,
    RankProgress,
    readable,
)
from forerun.errors import first_line
from forerun.utils.log import Relay, logger


def main() -> NoReturn:
    work(pickle.load(sys.stdin.buffer))


def work(invitation: Invitation) -> NoReturn:
    connection = socket.create_connection((invitation.host, invitation.port))
    connection.sendall(invitation.secret)
    channel, progress = ControlChannel(connection), RankProgress(is_busy=True)
    channel.send(invitation.rank, os.getpid(), socket.gethostname())
    threading.Thread(target=_beat, args=(channel, progress), daemon=True).start()
    logger.setLevel(logging.WARNING)  # rank 0 says the rest
    logger.handlers = [Relay(lambda level, text: channel.send("log", (level, text)))]
    try:
        _obey(channel, progress)
    except Exception as error:
        with suppress(OSError):
            channel.send("failed", f"{type(error).__name__}: {first_line(error)}")
            # Leaving now would fail the other ranks too, and hide which one was first.
            while True:
                channel.receive_pickle()
    os._exit(0)


def _obey(channel: ControlChannel, progress: RankProgress) -> NoReturn:
    from forerun.distributed.rank import Rank  # imports torch, which takes seconds

    rank = Rank(progress)
    while True:
        order, arguments, wants_answer = pickle.loads(channel.receive_pickle())
        answer = rank.obey(order, arguments)
        if wants_answer:
            channel.send("answer", answer)
        if not readable([channel], BEAT_SECONDS):
            rank.settle()


def _beat(channel: ControlChannel, progress: RankProgress) -> NoReturn:
    """Ends the process when rank 0 has gone, whatever the main thread is stuck in."""
    with suppress(OSError):
        while True:
            channel.send("beat", progress)
            time.sleep(BEAT_SECONDS)
    os._exit(0)
