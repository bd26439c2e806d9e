"""Tells hosts apart."""

import os
import socket
from collections.abc import Callable
from pathlib import Path


def machine() -> str:
    """An id that is equal for processes under one kernel."""
    return _or_name(lambda: Path("/proc/sys/kernel/random/boot_id").read_text().strip())


def network() -> str:
    """An id that is equal for processes that share a loopback interface."""
    return f"{machine()} {_or_name(lambda: os.readlink('/proc/self/ns/net'))}"


def identity() -> str:
    """An id that is equal for processes that count as being on one host.

    Containers often share a host name. Those with a /dev/shm, an IPC namespace or a network of
    their own were not meant to share memory, and count as different hosts.
    """
    ipc = _or_name(lambda: os.readlink("/proc/self/ns/ipc"))
    return f"{network()} {ipc} {_or_name(lambda: str(os.stat('/dev/shm').st_dev))}"


def _or_name(read: Callable[[], str]) -> str:
    try:
        return read()
    except OSError:
        return socket.gethostname()
