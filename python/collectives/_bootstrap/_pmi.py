"""Talks to the launcher by its process management interface (PMI), without starting MPI."""

import contextlib
import os
import re
import select
import socket
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from collectives._bootstrap import _hosts
from collectives._process import state

if TYPE_CHECKING:
    from collectives._extension import _C

_KNOWN_SIZE = "_DENSECOLL_PMI_SIZE"  # The port and the size, so that no child asks again.


@contextlib.contextmanager
def inherited_socket() -> Iterator[socket.socket | None]:
    """A copy of PMI_FD, unless that has been closed, here or by the launcher.

    Another file may have taken its number since, but would not be an inherited Unix socket.
    """
    with contextlib.ExitStack() as stack:
        usable = None
        with contextlib.suppress(OSError, ValueError):
            number = int(os.environ.get("PMI_FD", ""))
            stack.callback(os.close, copy := os.dup(number))
            stack.callback(os.set_blocking, copy, os.get_blocking(copy))  # A timeout changes it.
            stack.callback((found := socket.socket(fileno=copy)).detach)
            (events := select.poll()).register(found, select.POLLIN)
            if os.get_inheritable(number) and found.family == socket.AF_UNIX and not events.poll(0):
                usable = found
        yield usable


def size_at(address: str, rank: int) -> int:
    """The job's size under `mpiexec -pmi-port`, which sets no variable for that."""
    known, _, size = os.environ.get(_KNOWN_SIZE, "").partition(" ")
    if known != address:
        try:
            if mpi := running_mpi():  # A second connection would displace that of MPI.
                mpi.start(timedelta(minutes=30))
            size = str(mpi.size) if mpi else _ask_hydra(address, rank)
        except (OSError, RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                f"densecoll: the launcher at PMI_PORT={address} does not say how many ranks there "
                f"are ({error}). Launch without -pmi-port."
            ) from None
        os.environ[_KNOWN_SIZE] = f"{address} {size}"
    return int(size)


def running_mpi() -> "_C.Mpi | None":
    """The MPI that anyone has initialised here. With none mapped, this loads no extension."""
    is_cheap = "collectives._extension" in sys.modules
    if not (is_cheap or "/libmpi" in Path("/proc/self/maps").read_text(errors="replace")):
        return None
    from collectives._transports import _libmpi

    return mpi if (mpi := _libmpi.already_loaded()) and mpi.initialized else None


def _ask(launcher: socket.socket, command: str, replies: int) -> str:
    launcher.settimeout(60)
    launcher.sendall(f"cmd={command}\n".encode())
    with launcher.makefile() as lines:
        return "".join(lines.readline() for _ in range(replies))


def _ask_hydra(address: str, rank: int) -> str:
    """Keeps the connection until exit, where Hydra would kill the job if it merely closed.

    Hydra remembers the descriptor of one that has ended, and would mix up the ranks in MPI_Init.
    """
    host, _, port = address.rpartition(":")
    # The proxy is on this host, whose name may have no address.
    proxy = socket.create_connection((host if _hosts.resolve(host) else "127.0.0.1", int(port)), 60)
    size: str = re.findall(r"size=(\d+)", _ask(proxy, f"initack pmiid={rank}", 4))[0]
    state.pmi_port = proxy, rank
    return size


def finalize(for_mpi: bool = False) -> None:
    """Ends our own connection, and with `for_mpi` that of an MPI which has been finalized."""
    with contextlib.suppress(OSError), inherited_socket() as launcher:
        if launcher and for_mpi:
            _ask(launcher, "finalize", 1)
        elif state.pmi_port and not running_mpi():
            proxy, rank = state.pmi_port
            _ask(proxy, f"initack pmiid={rank}", 4)  # A child's MPI may have been the rank since.
            _ask(proxy, "finalize", 1)


def abort() -> None:
    with contextlib.suppress(OSError), inherited_socket() as launcher:
        if launcher:
            time.sleep(0.5)  # The launcher drops the output that it has not yet forwarded.
            _ask(launcher, "abort exitcode=1", 0)
