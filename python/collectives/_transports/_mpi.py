"""Starts MPI for this process, and makes a group's MPI transport."""

import functools
import os
import sys
import threading
import warnings
import zlib
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import DistBackendError

from collectives._bootstrap import _launchers, _pmi, _shutdown
from collectives._bootstrap._members import Connected, Members, Unavailable
from collectives._extension import _C
from collectives._process import state
from collectives._transports import _cray, _libmpi, _mpi_probe

_starting = threading.Lock()


@dataclass(frozen=True)
class Parent:
    """A private communicator of part of the job, from which groups' communicators are made.

    In Open MPI, making one from MPI_COMM_WORLD sends messages on that, which a wildcard receive of
    the program's would take.
    """

    name: str
    handle: int
    rank: int


parents: list[Parent] = []


def is_asked_for(settings: dict[str, Any]) -> bool:
    """Whether a group with these settings takes MPI even on one host."""
    native = settings["reduce"] == "native" and settings["cpu"] == "auto"
    return native or "mpi" in (settings["cpu"], settings["cuda"])


def is_running() -> bool:
    """Whether this process has an MPI of its own. A forked child has only a copy of one."""
    return not _launchers.is_forked_from_rank() and _pmi.running_mpi() is not None


def _load(libmpi: str) -> _C.Mpi:
    launcher = _launchers.detect()
    with _starting:
        mpi = _libmpi.load(launcher, libmpi)
    # Some mismatches abort in MPI_Init. The others start jobs of one rank, which start() sees.
    if launcher and not mpi.initialized and launcher.kind.open_mpi not in (None, mpi.is_open_mpi):
        raise _mismatch(launcher, mpi, "is of another family")
    if not mpi.initialized and (obstacle := _cray.obstacle(mpi.path)):
        raise DistBackendError(f"densecoll: {obstacle}.")
    if launcher and not mpi.initialized and (obstacle := _obstacle(launcher, mpi)):
        raise _libmpi.Unusable(f"densecoll: {obstacle}.")
    return mpi


def _obstacle(launcher: _launchers.Launcher, mpi: _C.Mpi) -> str | None:
    """Why the library cannot talk to the launcher, which would make MPI_Init end the process."""
    env, library = os.environ, f"{mpi.version} at {mpi.path}"
    if mpi.is_open_mpi:
        speaks_pmi2 = any(Path(mpi.path).parent.glob("openmpi*/mca_pmix_s[12].so"))
        if launcher.kind.name == "srun" and "PMIX_RANK" not in env and not speaks_pmi2:
            return f"{library} needs PMIx, which this step lacks. Use `srun --mpi=pmix`"
    elif "PMI_FD" in env:
        with _pmi.inherited_socket() as connection:
            if connection is None:
                return (
                    "MPI cannot start, since the connection to the launcher (PMI_FD) is closed. A "
                    "wrapper such as subprocess.run closes it, and so does an earlier MPI program "
                    "of the same launch. Behind a wrapper, use `mpiexec -pmi-port` or pass that "
                    "descriptor on. Otherwise launch each program by itself"
                )
    elif "PMIX_RANK" in env and "PMI_PORT" not in env and not _mpi_probe.Probe(mpi.path).has_pmix:
        return f"{library} lacks PMIx, which is all that the launcher offers. Use `srun --mpi=pmi2`"
    return None


def start(libmpi: str, timeout: timedelta) -> _C.Mpi:
    """Initialises MPI unless that has been done. Every rank of the job must call it."""
    mpi = _load(libmpi)
    with _starting:
        _launchers.note_mpi_owner()
        if not mpi.initialized:
            _yield_if_crowded()
        try:
            mpi.start(timeout)
        except RuntimeError as error:
            raise DistBackendError(f"densecoll: {error}.") from None
    if (launcher := _launchers.detect()) and mpi.size != launcher.size:
        raise _mismatch(launcher, mpi, f"sees {mpi.size}")
    if mpi.size > 1:
        state.mpi = mpi
        _shutdown.wrap_os_exit()
    return mpi


def _yield_if_crowded() -> None:
    """MPICH spins through whole time slices when ranks outnumber cores, unless told to yield."""
    neighbours = os.environ.get("MPI_LOCALNRANKS", "")
    # Ranks may be bound, and the proxy pins itself to each core in turn as it maps the machine.
    proxy = _launchers.hydra_proxy() or os.getppid()
    cores = os.sched_getaffinity(next(_launchers.ancestors(proxy), proxy))
    if neighbours.isdigit() and int(neighbours) > len(cores):
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


def _mismatch(launcher: _launchers.Launcher, mpi: _C.Mpi, symptom: str) -> DistBackendError:
    program = _launchers.program()
    remedy = (
        "Give srun the --mpi= type that this library speaks (see `srun --mpi=list`)"
        if launcher.kind.name == "srun"
        else "Launch with that library's own mpirun"
    )
    setting = "DENSECOLL_LIBMPI to the launcher's libmpi.so"
    if "mpi4py.MPI" in sys.modules:
        setting = "MPI4PY_LIBMPI to the launcher's libmpi.so, or import collectives before mpi4py"
    return DistBackendError(
        f"densecoll: the launcher and the MPI library do not match. {launcher.kind.name}"
        f"{f' at {program}' if program else ''} started {launcher.size} ranks, but {mpi.version} "
        f"at {mpi.path} {symptom}. {remedy}, or set {setting}."
    )


def connect(members: Members, settings: dict[str, Any]) -> Connected:
    """Collective over the group's members."""
    ranks = start_together(members, settings)
    world_ranks = [entry["rank"] for entry in ranks]
    if len(set(world_ranks)) < members.size:
        raise Unavailable(_NOT_LAUNCHED, expected=True)
    if len({entry["size"] for entry in ranks}) > 1:
        raise Unavailable(_SEVERAL_JOBS, expected=True)
    threaded = all(entry["threaded"] for entry in ranks)
    if not threaded:
        _warn_single_threaded()
    tag = zlib.crc32(members.label.id.encode()) % 32768  # The largest that MPI guarantees is 32767.
    mpi = _load(settings["libmpi"])
    shared = [parent for parent in parents if all(parent.name in e["parents"] for e in ranks)]
    places = [entry["parents"][shared[0].name] for entry in ranks] if shared else world_ranks
    parent = shared[0].handle if shared else 0
    connection = mpi.connect(
        parent,
        places,
        tag,
        threaded,
        len(members.hosts) == 1,
        settings["workspace"],
        members.timeout,
    )
    return Connected(connection, mpi.version)


def start_together(members: Members, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """MPI_Init can abort or hang, so all ranks first make sure together that it will do neither."""
    launcher = _launchers.detect()
    # Programs that srun starts often have no MPI that suits it, and want none.
    is_optional = launcher and launcher.kind.name == "srun" and not is_asked_for(settings)
    if launcher and not launcher.speaks_pmi and "mpi" not in (settings["cpu"], settings["cuda"]):
        launcher = None
    reports = members.exchange(
        {
            "running": is_running(),
            "place": launcher and (launcher.rank, launcher.size),
            "job": launcher and _launchers.job_id(launcher),
        }
    )
    if len({report["job"] for report in reports} - {None}) > 1:
        raise Unavailable(_SEVERAL_JOBS, expected=True)
    if not all(report["running"] for report in reports):
        _check_launch(members, [report["place"] for report in reports])
        try:
            with members.attempt():
                _load(settings["libmpi"])
        except Unavailable as why:
            raise Unavailable(str(why), expected=bool(is_optional)) from None
    with members.attempt() as entries:
        mpi = start(settings["libmpi"], members.timeout)
        places = {parent.name: parent.rank for parent in parents}
        entry = {"rank": mpi.rank, "size": mpi.size, "threaded": mpi.threaded, "parents": places}
        entries[members.rank] = entry
    return entries


_NOT_LAUNCHED = (
    "the ranks must be started directly by mpirun or `srun --mpi=...`, and workers of torchrun or "
    "multiprocessing are not MPI ranks, nor are a rank's other children"
)
_SEVERAL_JOBS = "the ranks belong to different MPI jobs"


def _check_launch(members: Members, places: list[list[int] | None]) -> None:
    launched = [place for place in places if place]
    if len({rank for rank, _ in launched}) < members.size:
        raise Unavailable(_NOT_LAUNCHED, expected=True)
    if any(size != members.size for _, size in launched):
        raise Unavailable(
            f"starting MPI needs all {launched[0][1]} ranks that the launcher started, but the "
            f"group has {members.size}. Make it with new_group on all ranks, or first make a "
            "group of all ranks that uses MPI"
        )


@functools.cache
def _warn_single_threaded() -> None:
    warnings.warn(
        "densecoll: MPI was initialised without MPI_THREAD_MULTIPLE, so collectives run on the "
        "calling thread, also with async_op=True.",
        stacklevel=2,
    )
