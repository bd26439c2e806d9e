"""Notices a rank that is late, or has ended, before it has joined the job.

Hydra takes no notice of the end of one that has not started MPI, and the others would wait for
it until their timeout, in calls that cannot be interrupted. Open MPI's mpirun ends such a job.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from _densecoll_autoload import asks_for_densecoll
from _densecoll_torch_versions import argument_of_new_group
from collectives import _settings
from collectives._bootstrap import _launchers, _pmi

_INTERVAL_S = 1.0


@contextlib.contextmanager
def warning_of_a_stall(rank: int, whom: str) -> Iterator[None]:
    """The stall warning, for the waits that come before there is a store."""
    if not asks_for_densecoll():
        yield
        return
    from collectives._extension import _C

    delay = _settings.value_or_default(argument_of_new_group("pg_options"), "warn_after")
    line = f"init_process_group has waited {delay:g} s for {whom}."
    timer = threading.Timer(min(delay, threading.TIMEOUT_MAX), _C.log_line, [rank, line])
    with contextlib.suppress(RuntimeError):  # The job works without the warning.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def all_needed() -> Iterator[None]:
    """For a wait that needs every rank of the job. Ends this process if one on this host ends.

    A process that has a default group is making a side group, whose members may be of other jobs.
    """
    over = threading.Event()
    launcher, proxy = _launchers.detect(), _launchers.daemon()
    started = os.environ.get("MPI_LOCALNRANKS", "")
    under_hydra = proxy is not None and proxy.program.name == "hydra_pmi_proxy"
    if launcher and proxy and under_hydra and started.isdigit() and not dist.is_initialized():
        arguments = over, proxy.pid, int(started), launcher.rank
        threading.Thread(target=_watch, args=arguments, name="densecoll", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _watch(over: threading.Event, proxy: int, started: int, rank: int) -> None:
    missing = 0
    while not over.wait(_INTERVAL_S):
        # Checked twice, since a rank may join and end while this one is nearly through.
        missed_before, missing = missing, started - _living_children(proxy)
        if missed_before > 0 and missing > 0 and not over.is_set():
            cause = (
                f"densecoll: rank {rank} is waiting for every rank to call init_process_group, but "
                f"{missing} of the {started} on its host exited without doing so. Ending the job.\n"
            )
            os.write(2, cause.encode())
            end_job()


@functools.cache
def end_job_on_failure() -> None:
    """Has Hydra end the job if this rank fails. Behind a shell, another program may yet follow."""
    from collectives._extension import _C

    proxy = _launchers.daemon()
    if proxy and proxy.program.name == "hydra_pmi_proxy" and proxy.pid == os.getppid():
        with _pmi.inherited_socket() as connection:
            if connection:
                _C.abort_on_failure(connection.fileno())


def end_job() -> NoReturn:
    """Exits at once, even while MPI_Init blocks, so that the launcher ends the other ranks."""
    if extension := sys.modules.get("collectives._C"):
        extension.unlink_mpi_files()
    with contextlib.suppress(OSError), _pmi.inherited_socket() as launcher:
        if launcher:  # Hydra would wait for the other ranks, if this one has not started MPI.
            time.sleep(0.5)  # It drops the output that it has not yet forwarded.
            launcher.sendall(b"cmd=abort exitcode=1\n")
    os._exit(1)


def _living_children(parent: int) -> int:
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # It has just ended.
            state, its_parent = _launchers.state_and_parent(int(process.name))
            count += its_parent == parent and state != "Z"
    return count
