"""Checks that /dev/shm has room for MPI, which crashes without a message if it runs out."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from collectives._bootstrap import _launchers
from collectives.doctor.report import Finding, counted, problem

TOPIC = "/dev/shm"
# MPICH and MVAPICH take about 1 MiB for each rank, and UCX takes a little over 4 MiB more.
_MIB_PER_RANK = 6
_MPI_FILE = re.compile(rb" /dev/shm/(mpich_|ucx_|sm_segment|vader_segment)")


def alone(ranks: int) -> Finding:
    """Checks the room for a job of `ranks` ranks, and says how many would fit."""
    free = _free_mib()
    if free < ranks * _MIB_PER_RANK:
        return _shortage(free, ranks)
    fitting = counted(int(free // _MIB_PER_RANK), "rank")
    return Finding(TOPIC, f"{free:.0f} MiB free, which is room for MPI with {fitting} on this host")


def in_a_job(launcher: _launchers.Launcher) -> Finding:
    """Checks the room for the job's ranks on this host, before this rank starts MPI."""
    free, ranks = _free_mib(), _launchers.local_size(launcher) or 1
    # A rank that is in MPI_Init already has passed this check, and has since taken its share.
    if free < ranks * _MIB_PER_RANK and not _mpi_is_starting_nearby():
        return _shortage(free, ranks)
    return Finding(TOPIC, "has room for MPI")


def _free_mib() -> float:
    try:
        return shutil.disk_usage("/dev/shm").free / 2**20
    except OSError:
        return 0


def _shortage(free: float, ranks: int) -> Finding:
    return problem(
        TOPIC,
        f"{free:.1f} MiB is free, but MPI takes about {ranks * _MIB_PER_RANK} MiB there for "
        f"{counted(ranks, 'rank')} on a host, and can die of a bus error with less.",
        "Enlarge it (docker run --shm-size), or remove what ended jobs have left there. To do "
        "without MPI, set DENSECOLL_CPU=shm or gloo, and on several hosts also MASTER_ADDR.",
    )


def _mpi_is_starting_nearby() -> bool:
    """Whether another rank of this job on this host has mapped one of MPI's files."""
    daemon = _launchers.daemon()
    root = daemon.pid if daemon else os.getppid()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has ended, or is another user's.
            is_rank = root in _launchers.ancestors(int(process.name))
            if is_rank and _MPI_FILE.search((process / "maps").read_bytes()):
                return True
    return False
