"""The processes that the product starts, and their sockets."""

import ipaddress
import re
from contextlib import contextmanager, suppress

import psutil

from support.servers import wait_until


def logged_process(log, name):
    """The latest process that the log gives for "Rank 1" or "Replica 0"."""
    return psutil.Process(int(re.findall(rf"{name}\b[^\n]*?process (\d+)", log)[-1]))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def leaving_nothing(processes):
    """These must end soon after the block does."""
    assert processes
    try:
        yield
        wait_until(lambda: all(map(is_gone, processes)))
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def sockets_of(process):
    return {(connection.laddr, connection.raddr) for connection in process.net_connections()}


def assert_only_loopback(root, earlier=frozenset()):
    """Neither the process nor its descendants listen on, or talk to, any other address.

    `earlier` are sockets from before the test, such as one that downloaded a model.
    """
    addresses = set()
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            for ends in sockets_of(process) - earlier:
                addresses |= {end.ip for end in ends if end}
    assert addresses
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, addresses
