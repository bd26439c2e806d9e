"""Starts MPI for this process, and makes a group's MPI transport."""

import functools
import os
import threading
import warnings
import zlib
from datetime import timedelta
from typing import Any

from torch.distributed import DistBackendError

from collectives import _launchers, _libmpi
from collectives._extension import _C
from collectives._members import Members

_starting = threading.Lock()


def _is_running() -> bool:
    mpi = _libmpi.already_loaded()
    return mpi is not None and mpi.initialized


def finalized_by_others() -> bool:
    mpi = _libmpi.already_loaded()
    return mpi is not None and mpi.initialized and not mpi.ours_to_finalize


def start(libmpi: str, timeout: timedelta) -> _C.Mpi:
    """Initialises MPI unless that has been done. Every rank of the job must call it."""
    launcher = _launchers.detect()
    with _starting:
        mpi = _libmpi.load(launcher, libmpi)
        if not mpi.initialized:
            # Some mismatches abort in MPI_Init. The others start jobs of one rank, as seen below.
            if launcher and launcher.kind.open_mpi not in (None, mpi.is_open_mpi):
                raise _mismatch(launcher, mpi, "is of another family")
            _yield_if_crowded()
        try:
            mpi.start(timeout)
        except RuntimeError as error:
            raise DistBackendError(f"densecoll: {error}.") from None
    if launcher and mpi.size != launcher.size:
        raise _mismatch(launcher, mpi, f"sees {mpi.size}")
    if launcher and launcher.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(launcher.local_rank))
    return mpi


def _yield_if_crowded() -> None:
    """MPICH spins through whole time slices when ranks outnumber cores, unless told to yield."""
    neighbours = os.environ.get("MPI_LOCALNRANKS", "")
    if neighbours.isdigit() and int(neighbours) > len(os.sched_getaffinity(os.getppid())):
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


def _mismatch(launcher: _launchers.Launcher, mpi: _C.Mpi, symptom: str) -> DistBackendError:
    program = _launchers.program()
    remedy = (
        "Give srun the --mpi= type that this library speaks (see `srun --mpi=list`)"
        if launcher.kind.name == "srun"
        else "Launch with that library's own mpirun"
    )
    return DistBackendError(
        f"densecoll: the launcher and the MPI library do not match. {launcher.kind.name}"
        f"{f' at {program}' if program else ''} started {launcher.size} ranks, but {mpi.version} "
        f"at {mpi.path} {symptom}. {remedy}, or set DENSECOLL_LIBMPI to the launcher's libmpi.so."
    )


def connect(members: Members, settings: dict[str, Any]) -> _C.Transport:
    """Collective over the group's members."""
    # MPI_Init can abort or hang, so all ranks first make sure together that it will do neither.
    launcher = _launchers.detect()
    running = _is_running()
    offers = members.exchange(
        {"running": running, "place": launcher and (launcher.rank, launcher.size)}
    )
    if not all(offer["running"] for offer in offers):
        _check_launch(members, [offer["place"] for offer in offers])

    with members.sharing_errors():
        mpi = start(settings["libmpi"], members.timeout)
    ranks = members.exchange({"rank": mpi.rank, "threaded": mpi.threaded})
    world_ranks = [entry["rank"] for entry in ranks]
    if len(set(world_ranks)) < members.size:
        raise members.error(_NOT_LAUNCHED)
    threaded = all(entry["threaded"] for entry in ranks)
    if not threaded:
        _warn_single_threaded()
    tag = zlib.crc32(members.name.encode()) % 32768  # The largest that MPI guarantees is 32767.
    return mpi.transport(world_ranks, tag, threaded, settings["workspace"], members.timeout)


_NOT_LAUNCHED = (
    "the ranks must be started directly by mpirun or srun, as in `mpirun -n 2 python train.py`. "
    "Workers of torchrun or multiprocessing are not MPI ranks."
)


def _check_launch(members: Members, places: list[list[int] | None]) -> None:
    launched = [place for place in places if place]
    if len({rank for rank, _ in launched}) < members.size:
        raise members.error(_NOT_LAUNCHED)
    if any(size != members.size for _, size in launched):
        raise members.error(
            f"starting MPI needs all {launched[0][1]} ranks that the launcher started, but the "
            f"group has {members.size}. First make a densecoll group of all ranks."
        )


@functools.cache
def _warn_single_threaded() -> None:
    warnings.warn(
        "densecoll: MPI was initialised without MPI_THREAD_MULTIPLE, so collectives run on the "
        "calling thread, also with async_op=True.",
        stacklevel=2,
    )
