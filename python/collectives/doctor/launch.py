"""What started this process, and how to leave a job whose ranks cannot talk."""

import os
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from collectives._bootstrap import _launchers, _rendezvous, _shutdown
from collectives.doctor.report import Finding, Report, counted

_LINGER_SECONDS = 1.5


@dataclass(frozen=True)
class Place:
    launcher: str
    rank: int
    size: int


def place() -> Place | None:
    """Where this process stands in a job, unless it is alone."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if launcher := _launchers.detect():
        program, rank = _launchers.program(), _launchers.users("RANK") or ""
        name = launcher.kind.name + (f" in {program.parent}" if program else "")
        return Place(name, int(rank) if rank.isdecimal() else launcher.rank, launcher.size)
    if rank.isdecimal() and size.isdecimal():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return Place("torchrun", int(rank), int(size))
        if int(size) > 1:
            return Place("one that sets RANK and WORLD_SIZE", int(rank), int(size))
    return None


def describe(place: Place | None) -> Finding:
    if place:
        return Finding("launcher", f"{place.launcher}, with {counted(place.size, 'rank')}")
    if _rendezvous._is_alone({}) and not _launchers.sign():
        return Finding("launcher", "none")
    return Finding(
        "launcher",
        "none, but some of a launcher's variables are set, such as RANK or MASTER_ADDR, so a "
        "program started here would not form a group of one",
    )


def may_start_mpi(launcher: _launchers.Launcher, values: dict[str, Any]) -> bool:
    """Whether the doctor starts MPI. Under mpirun it tries that even if the job would not."""
    if _rendezvous.meets_over_mpi() or "mpi" in (values["cpu"], values["cuda"]):
        return True
    if launcher.kind.name == "srun":
        takes_shm = _launchers.on_one_host(launcher) and values["reduce"] != "native"
        return values["cpu"] == "auto" and launcher.speaks_pmi and not takes_shm
    return bool(values["cpu"] == "auto")


def give_up(report: Report) -> NoReturn:
    """Ends the process, from any thread, without waiting for MPI or for the other ranks."""
    report.conclude_apart()
    # Launchers end the job when one rank fails, and the others may not have printed yet.
    time.sleep(_LINGER_SECONDS)
    _shutdown.end_job()
