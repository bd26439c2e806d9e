"""Checks the MPI library: as it is loaded, beside its mpirun, and as it runs."""

import shutil
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import DistBackendError

from collectives._bootstrap import _launchers, _rendezvous
from collectives._harness import launch
from collectives._transports import _cuda_aware, _libmpi, _mpi
from collectives.doctor import settings
from collectives.doctor.report import Finding, counted, problem

_AWARE = "CUDA-aware MPI"
_TRY = "`mpirun -n 2 densecoll doctor` tries it"


def library(values: dict[str, Any]) -> Finding:
    """Loads the library without initialising it, and compares its family with the launcher's."""
    try:
        mpi = _mpi._load(values["libmpi"])
    except _libmpi.Unusable as error:
        if forcing := settings.asking_for_mpi(values):
            return problem("MPI", error, f"Or unset {' and '.join(forcing)}, to do without MPI.")
        if _rendezvous.meets_over_mpi():
            return problem("MPI", error, "Or set MASTER_ADDR and MASTER_PORT, to do without MPI.")
        if _libmpi.already_loaded():
            return Finding("MPI", f"not needed here. {str(error).removeprefix('densecoll: ')}")
        return Finding("MPI", "none found, and none is needed here")
    except DistBackendError as error:
        return problem("MPI", error)
    return Finding("MPI", f"{mpi.version} at {mpi.path}, {_libmpi.origin()}")


def mpirun(chosen: str) -> Finding:
    """Whether the PATH's mpirun suits the loaded library. `chosen` is the setting libmpi."""
    program = shutil.which("mpirun")
    if program is None:
        return Finding("mpirun", "none on the PATH")
    open_mpi = launch.is_open_mpi(program)
    if open_mpi is None:
        return Finding("mpirun", f"{program} is neither Hydra nor Open MPI's; {_TRY}")
    what = f"{program} is " + ("Open MPI's" if open_mpi else "Hydra")
    mpi = _libmpi.already_loaded()
    same_family = mpi is not None and mpi.is_open_mpi == open_mpi
    if chosen and mpi is None:
        return Finding("mpirun", what)
    if chosen and not same_family:
        return problem(
            "mpirun",
            f"{what}, and does not match the library that DENSECOLL_LIBMPI names.",
            "Put that library's own mpirun first on the PATH, or unset DENSECOLL_LIBMPI.",
        )
    # Ranks prefer the library beside their launcher, so one that differs here does no harm.
    own = None if chosen else _libmpi.nearest(_libmpi.names_for(open_mpi), Path(program).resolve())
    if own and not (mpi and Path(own[0]).samefile(mpi.path)):
        return Finding("mpirun", f"{what}, and its ranks would load {own[0]} instead")
    if same_family:
        return Finding("mpirun", f"{what}, and matches the library")
    return Finding("mpirun", f"{what}, and no library that matches it was found; {_TRY}")


def running(values: dict[str, Any], timeout: timedelta) -> Iterator[Finding]:
    """Initialises MPI unless that has been done, which can end the process."""
    try:
        mpi = _mpi.start(values["libmpi"], timeout)
    except DistBackendError as error:
        yield problem("MPI", error)
        return
    if _launchers.detect():
        yield Finding("MPI", f"matches the launcher, and sees its {counted(mpi.size, 'rank')}")
    lesser = "less than MPI_THREAD_MULTIPLE, so collectives run on the calling thread"
    yield Finding("MPI threads", "MPI_THREAD_MULTIPLE" if mpi.threaded else lesser)
    text = _verdict(mpi.path, values["mpi_cuda"])
    if values["mpi_cuda"] != "auto":
        text += f"; otherwise {_verdict(mpi.path, 'auto')}"
    yield Finding(_AWARE, text)


def in_a_job(values: dict[str, Any], timeout: timedelta) -> Iterator[Finding]:
    """Checks the running MPI. It has been started by now, if that is safe and of use."""
    if mpi := _libmpi.already_loaded():
        if mpi.initialized:
            yield from running(values, timeout)
        else:
            unused = "not started in this job. Alone, `densecoll doctor` tells if it is CUDA-aware"
            yield Finding("MPI", unused)


def found_cuda_aware(findings: Iterable[Finding]) -> bool:
    """Whether running() has said that the library takes device pointers."""
    return any(found.topic == _AWARE and found.text.startswith("yes") for found in findings)


def _verdict(path: str, setting: str) -> str:
    aware, why = _cuda_aware.detect(path, setting)
    return f"{'yes' if aware else 'no'}, since {why}"
