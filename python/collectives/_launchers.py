"""Which MPI launcher started this process, if any."""

import contextlib
import multiprocessing
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Kind:
    """A family of launchers, and the variables that it sets."""

    name: str
    rank: str
    size: str
    local_rank: str
    open_mpi: bool | None  # Whether it starts Open MPI's ABI or MPICH's. None for either.
    local_size: str = ""
    marked: bool = True  # Whether it always sets the local rank, which then tells it from others.


# The first match counts. An mpirun inside a Slurm allocation passes Slurm's variables on, so srun
# comes after those. A batch script's own shell has SLURM_NTASKS, but only a step has the one here.
_KINDS = (
    Kind(
        "Open MPI's mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        open_mpi=True,
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    Kind(
        "mpirun_rsh",
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        open_mpi=False,
        local_size="MV2_COMM_WORLD_LOCAL_SIZE",
    ),
    Kind(
        "Hydra (MPICH's and MVAPICH's mpirun)",
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        open_mpi=False,
        local_size="MPI_LOCALNRANKS",
    ),
    Kind("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", open_mpi=None),
    Kind("a PMI launcher", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", open_mpi=None, marked=False),
)

_PROGRAMS = {"hydra_pmi_proxy", "prterun", "prted", "prte", "orterun", "orted", "mpispawn"}


@dataclass(frozen=True)
class Launcher:
    kind: Kind
    rank: int
    size: int
    local_rank: int | None
    speaks_pmi: bool  # Without this, MPI_Init would abort, or start jobs of one rank.


def detect(env: Mapping[str, str] = os.environ) -> Launcher | None:
    """The launcher that started this very process as a rank.

    Workers of torchrun and multiprocessing inherit the variables of a launcher above them, but
    are not its ranks: MPI_Init would abort in them.
    """
    if "TORCHELASTIC_RUN_ID" in env or multiprocessing.parent_process() is not None:
        return None
    for kind in _KINDS:
        rank, size, local = (env.get(name, "") for name in (kind.rank, kind.size, kind.local_rank))
        if rank.isdigit() and size.isdigit() and (local.isdigit() or not kind.marked):
            pmi = kind.name != "srun" or "PMI_RANK" in env or "PMIX_RANK" in env
            local_rank = int(local) if local.isdigit() else None
            return Launcher(kind, int(rank), int(size), local_rank, pmi)
    return None


def on_one_host(launcher: Launcher, env: Mapping[str, str] = os.environ) -> bool:
    """Whether the launcher says that all its ranks are on this host."""
    if launcher.kind.name == "srun":
        return env.get("SLURM_STEP_NUM_NODES") == "1"
    return env.get(launcher.kind.local_size) == str(launcher.size)


def export_local_rank() -> None:
    """Sets LOCAL_RANK as torchrun does, unless it is set."""
    if (launcher := detect()) and launcher.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(launcher.local_rank))


def state_and_parent(pid: int) -> tuple[str, int]:
    # They follow the command's name, which may contain anything.
    state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return state.decode(), int(parent)


@dataclass(frozen=True)
class Daemon:
    """The launcher's own process on this host."""

    pid: int
    program: Path


def daemon() -> Daemon | None:
    """None unless its program is one that an MPI installs."""
    pid = os.getppid()
    with contextlib.suppress(OSError):  # It belongs to another user, as Slurm's does.
        while pid > 1:
            if (path := Path(f"/proc/{pid}/exe").readlink()).name in _PROGRAMS:
                return Daemon(pid, path)
            pid = state_and_parent(pid)[1]
    return None


def program() -> Path | None:
    found = daemon()
    return found.program if found else None
