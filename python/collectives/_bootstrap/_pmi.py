"""Talks to the launcher by its process management interface (PMI), without starting MPI."""

import atexit
import contextlib
import os
import re
import select
import socket
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from collectives._bootstrap import _hosts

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
            if mpi := _started_mpi():  # A second connection would displace that of MPI.
                mpi.start(timedelta(minutes=30))
            size = str(mpi.size) if mpi else _ask_hydra(address, rank)
        except (OSError, RuntimeError, ValueError, IndexError) as error:
            raise ValueError(
                f"densecoll: the launcher at PMI_PORT={address} does not say how many ranks there "
                f"are ({error}). Launch without -pmi-port."
            ) from None
        os.environ[_KNOWN_SIZE] = f"{address} {size}"
    return int(size)


def _started_mpi() -> "_C.Mpi | None":
    if "/libmpi" not in Path("/proc/self/maps").read_text(errors="replace"):
        return None
    from collectives._transports import _libmpi

    return mpi if (mpi := _libmpi.already_loaded()) and mpi.initialized else None


def _ask_hydra(address: str, rank: int) -> str:
    """Keeps the connection until exit, where Hydra would kill the job if it merely closed.

    Hydra remembers the descriptor of one that has ended, and would mix up the ranks in MPI_Init.
    """
    host, _, port = address.rpartition(":")
    # The proxy is on this host, whose name may have no address.
    proxy = socket.create_connection((host if _hosts.resolve(host) else "127.0.0.1", int(port)), 60)
    lines, owner, stock_exit = proxy.makefile(), os.getpid(), os._exit

    def ask(command: str, count: int) -> str:
        proxy.sendall(f"cmd={command}\n".encode())
        return "".join(lines.readline() for _ in range(count))

    def leave() -> None:
        with contextlib.suppress(OSError):
            if os.getpid() == owner and not _started_mpi():
                ask(f"initack pmiid={rank}", 4)  # A child's MPI may have been the rank meanwhile.
                ask("finalize", 1)

    def exit_(status: int) -> NoReturn:
        if status == 0:
            leave()
        stock_exit(status)

    size: str = re.findall(r"size=(\d+)", ask(f"initack pmiid={rank}", 4))[0]
    atexit.register(leave)
    os._exit = exit_
    return size
