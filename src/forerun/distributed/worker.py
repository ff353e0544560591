"""The main loop of every rank but rank 0. It obeys rank 0's orders, and ends when rank 0 does."""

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
    HEARTBEAT_SECONDS,
    ControlChannel,
    Invitation,
    RankProgress,
    connect,
)
from forerun.errors import first_line
from forerun.utils.log import Relay, logger


def main() -> NoReturn:
    work(pickle.load(sys.stdin.buffer))


def work(invitation: Invitation) -> NoReturn:
    channel, progress = connect(invitation), RankProgress(is_busy=True)
    channel.send(invitation.rank, os.getpid(), socket.gethostname())
    threading.Thread(target=_send_heartbeats, args=(channel, progress), daemon=True).start()
    logger.setLevel(logging.WARNING)  # rank 0 says the rest
    logger.handlers = [Relay(lambda level, text: channel.send("log", (level, text)))]
    try:
        _obey(channel, progress)
    except Exception as error:
        with suppress(EOFError, OSError):
            channel.send("failed", f"{type(error).__name__}: {first_line(error)}")
            # Leaving now would fail the other ranks too, and hide which one was first.
            while True:
                channel.connection.recv_bytes()
    os._exit(0)


def _obey(channel: ControlChannel, progress: RankProgress) -> NoReturn:
    from forerun.distributed.rank import Rank  # imports torch, which takes seconds

    rank = Rank(progress)
    while True:
        order, arguments, wants_answer = channel.receive()
        answer = rank.obey(order, arguments)
        if wants_answer:
            channel.send("answer", answer)
        if not channel.connection.poll(HEARTBEAT_SECONDS):
            rank.settle()


def _send_heartbeats(channel: ControlChannel, progress: RankProgress) -> NoReturn:
    """Reports progress until rank 0 has gone, then ends the process, even if it is stuck."""
    with suppress(OSError):
        while True:
            channel.send("heartbeat", progress)
            time.sleep(HEARTBEAT_SECONDS)
    os._exit(0)
