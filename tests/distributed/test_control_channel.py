"""Rank 0's port admits those who hold its key, and no other caller gets in their way."""

import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

from forerun.distributed import control_channel
from forerun.distributed.control_channel import ControlListener, connect
from support.servers import PATIENCE, wait_until


@pytest.fixture
def listener():
    with closing(ControlListener("127.0.0.1")) as listener:
        yield listener


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def join(listener, pool):
    """Both ends of a new rank's channel."""

    def call():
        channel = connect(listener.invitation(1))
        channel.send("hello", 1)
        return channel

    calling = pool.submit(call)
    arrival = wait_until(listener.accept)
    assert arrival[1:] == ("127.0.0.1", ("hello", 1))
    return arrival.channel, calling.result()


def read_to_the_end(caller):
    with suppress(ConnectionResetError):
        while caller.recv(1024):
            pass


def test_messages_pass_until_one_side_hangs_up(pool, listener):
    first, other = join(listener, pool)
    listener.close()
    data = os.urandom(1 << 23)
    pool.submit(first.send, "order", data)
    assert other.receive() == ("order", data)
    waiting = [pool.submit(channel.receive) for channel in (first, other)]
    first.hang_up()
    assert all(isinstance(each.exception(PATIENCE), EOFError) for each in waiting)
    for channel in (first, other):
        channel.close()
        with pytest.raises(OSError):
            channel.send("late")


def test_nothing_is_unpickled_without_the_key(pool, listener, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    invitation = listener.invitation(1)
    wrong = pool.submit(connect, invitation._replace(authkey=b"another key"))
    with Client(invitation[:2]) as keyless:
        for _ in range(3):
            keyless.send_bytes(pickle.dumps(MakesAFolder()))
        join(listener, pool)
        with pytest.raises((EOFError, OSError)):
            while wait_until(lambda: listener.accept() or keyless.poll()) is True:
                keyless.recv_bytes()
    assert wait_until(lambda: listener.accept() or wrong.done()) is True
    assert isinstance(wrong.exception(), AuthenticationError)
    assert not (tmp_path / "unpickled").exists()


def test_silent_callers_block_nobody_and_are_dropped(pool, listener, monkeypatch):
    monkeypatch.setattr(control_channel, "_MOST_CALLERS", 3)
    address = listener.invitation(1)[:2]
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in "12345"]
        silent[-1].sendall(b"\0")  # a message that never ends
        join(listener, pool)
        for caller in silent[:3]:
            read_to_the_end(caller)
        listener.close()
        for caller in silent[3:]:
            read_to_the_end(caller)
