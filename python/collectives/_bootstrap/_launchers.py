"""Which MPI launcher started this process, if any."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from collectives._bootstrap import _hosts, _pmi


class Kind(NamedTuple):
    """A family of launchers, and the variables that it sets."""

    name: str
    open_mpi: bool | None  # Whether it starts Open MPI's ABI or MPICH's. None for either.
    rank: str
    size: str  # If empty, the launcher is asked.
    local_rank: str
    local_size: str = ""


def _comm_world(prefix: str) -> list[str]:
    return [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]


_HYDRA = "Hydra (MPICH's and MVAPICH's mpirun)"
# The others always set the local rank, which tells them from this one.
_ANY_PMI = Kind("a PMI launcher", None, "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK")
# The first match counts. An mpirun inside a Slurm allocation passes Slurm's variables on, so srun
# comes after those. A batch script's own shell has SLURM_NTASKS, but only a step has the one here.
_KINDS = (
    Kind("Open MPI's mpirun", True, *_comm_world("OMPI")),
    Kind("mpirun_rsh", False, *_comm_world("MV2")),
    Kind(_HYDRA, False, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Kind(_HYDRA, False, "PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Kind("srun", None, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    _ANY_PMI,
)

# A launcher that detect() cannot read gives each rank one of these.
_SIGNS = (
    *("PMI_RANK", "PMI_ID", "PMI_PORT", "PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"),
    *("MV2_COMM_WORLD_RANK", "MPIRUN_RANK", "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK"),
)

_PROGRAMS = {"hydra_pmi_proxy", "prterun", "prted", "prte", "orterun", "orted", "mpispawn"}

# This variable holds the id of the process that has joined as the rank, for its children.
_MPI_OWNER = "_DENSECOLL_MPI_PID"
# This one lists what densecoll has set, as NAME=VALUE, which tells that from the user's variables.
_EXPORTED = "_DENSECOLL_EXPORTED"
_FORKED = 0x40  # PF_FORKNOEXEC, a flag that the kernel sets at fork and clears at exec.


@dataclass(frozen=True)
class Launcher:
    kind: Kind
    rank: int
    size: int
    local_rank: int | None
    speaks_pmi: bool  # Without this, MPI_Init would abort, or start jobs of one rank.


def detect(env: Mapping[str, str] = os.environ) -> Launcher | None:
    """The launcher that started this very process as a rank.

    Workers of torchrun and multiprocessing, and a rank's other children, inherit the variables of
    a launcher above them, but are not its ranks. MPI_Init would abort in them, or would take over
    the rank's connection to the launcher.
    """
    if "TORCHELASTIC_RUN_ID" in env or multiprocessing.parent_process() is not None:
        return None
    if is_child_of_rank(env) or not (kind := _kind_in(env)):
        return None
    rank, local = int(env[kind.rank]), env.get(kind.local_rank, "")
    size = int(env[kind.size]) if kind.size else _pmi.size_at(env["PMI_PORT"], rank)
    pmi = kind.name != "srun" or "PMI_RANK" in env or "PMIX_RANK" in env
    return Launcher(kind, rank, size, int(local) if local.isdigit() else None, pmi)


def _kind_in(env: Mapping[str, str]) -> Kind | None:
    for kind in _KINDS:
        rank, size, local = (env.get(name, "") for name in (kind.rank, kind.size, kind.local_rank))
        has_size = size.isdigit() if kind.size else "PMI_PORT" in env
        if rank.isdigit() and has_size and (local.isdigit() or kind is _ANY_PMI):
            return kind
    return None


def sign() -> str | None:
    """A variable which shows that a launcher has started other ranks, or may have."""
    if os.environ.get("SLURM_PROCID", "0") != "0":  # A batch script's own shell has 0.
        return "SLURM_PROCID"
    return next(filter(os.environ.get, _SIGNS), None)


def note_mpi_owner() -> None:
    """Lets this process's children know that the rank is taken, also after they call exec."""
    os.environ[_MPI_OWNER] = str(os.getpid())


def is_forked_from_rank(env: Mapping[str, str] = os.environ) -> bool:
    """Whether this is a forked copy of a process that has MPI, or that may yet start it.

    The kernel knows that also of a copy that was made before densecoll was imported.
    """
    with contextlib.suppress(OSError):
        return bool((_MPI_OWNER in env or _kind_in(env)) and int(_status("self")[6]) & _FORKED)
    return False


def is_child_of_rank(env: Mapping[str, str] = os.environ) -> bool:
    """Whether the launcher's variables here are those of an ancestor, and so is any MPI."""
    if is_forked_from_rank(env):
        return True
    if not env.get(_MPI_OWNER, "").isdigit() or _kind_in(env) is None:
        return False
    # A rank may run an mpirun of its own, whose daemon then lies between it and the new ranks.
    nearest = daemon()
    for pid in ancestors(os.getpid()):
        if nearest and pid == nearest.pid:
            return False
        if pid == int(env[_MPI_OWNER]):
            return True
    return False


def job_id(launcher: Launcher, env: Mapping[str, str] = os.environ) -> str | None:
    """A name that the ranks of one launch share and others lack, if the launcher gives one."""
    if launcher.kind.name == "srun":
        return f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    if launcher.kind.open_mpi:
        return env.get("PMIX_NAMESPACE")
    # Hydra's variables do not name the job, but all its proxies connect to one port of mpiexec's.
    if proxy := daemon():
        with contextlib.suppress(OSError, ValueError):
            words = Path(f"/proc/{proxy.pid}/cmdline").read_text(errors="replace").split("\0")
            return words[words.index("--control-port") + 1]
    return None


def local_size(launcher: Launcher, env: Mapping[str, str] = os.environ) -> int | None:
    """The number of the launcher's ranks on this host, if it says."""
    if on_one_host(launcher, env):
        return launcher.size
    count = env.get(launcher.kind.local_size, "")
    return int(count) if count.isdigit() else None


def on_one_host(launcher: Launcher, env: Mapping[str, str] = os.environ) -> bool:
    """Whether the launcher says that all its ranks are on this host."""
    if launcher.kind.name == "srun":
        return env.get("SLURM_STEP_NUM_NODES") == "1"
    return env.get(launcher.kind.local_size) == str(launcher.size)


def first_hosts(launcher: Launcher) -> list[str]:
    """Where the other ranks may find the launcher's first rank without MPI, if that is known."""
    if on_one_host(launcher):
        with contextlib.suppress(OSError):  # Ranks in containers may each have their own loopback.
            if (proxy := daemon()) and not Path(f"/proc/{proxy.pid}/ns/net").samefile(
                "/proc/self/ns/net"
            ):
                return []
        return ["127.0.0.1"]
    if stated := os.environ.get("MASTER_ADDR"):
        return [stated]
    nodes = os.environ.get("SLURM_STEP_NODELIST") if launcher.kind.name == "srun" else None
    if not nodes:
        return []
    node = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]  # From "gpu[07-09,12],cpu1".
    if _hosts.resolve(node):
        return [node]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.check_output(["scontrol", "show", "node", node], text=True, timeout=30)
        if address := re.search(r"NodeAddr=(\S+)", shown):
            return [address[1]]
    return [node, *os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "").split()]


def is_first(launcher: Launcher) -> bool:
    """Whether this is the rank at first_hosts(). srun can put its task 0 on any node."""
    node = os.environ.get("SLURM_NODEID") if launcher.kind.name == "srun" else None
    if node is None or os.environ.get("MASTER_ADDR") or on_one_host(launcher):
        return launcher.rank == 0
    return node == "0" and launcher.local_rank == 0


def users(name: str) -> str | None:
    """A variable's value, unless densecoll has set it, here or in a launcher's own parent."""
    value = os.environ.get(name)
    return None if f"{name}={value}" in os.environ.get(_EXPORTED, "").split() else value


def _export(**values: int | None) -> None:
    ours = dict(each.split("=") for each in os.environ.get(_EXPORTED, "").split())
    for name, value in values.items():
        if value is not None and not users(name):
            os.environ[name] = ours[name] = str(value)
    os.environ[_EXPORTED] = " ".join(map("=".join, ours.items()))


def export_local_rank() -> None:
    if launcher := detect():
        _export(LOCAL_RANK=launcher.local_rank)


def export(launcher: Launcher, rank: int) -> None:
    """Sets those of torchrun's variables that the user has not set."""
    local = {"LOCAL_RANK": launcher.local_rank, "LOCAL_WORLD_SIZE": local_size(launcher)}
    _export(RANK=rank, WORLD_SIZE=launcher.size, **local)


def export_for_frameworks() -> None:
    """Frameworks read torchrun's variables before they make a group, and train alone without.

    The only task of a launch is left alone, since it may start ranks of its own.
    """
    if (launcher := detect()) and launcher.size > 1:
        export(launcher, launcher.rank)
    is_one_of_several = launcher.size > 1 if launcher else sign() and not _kind_in(os.environ)
    if is_one_of_several and "LOCAL_RANK" not in os.environ:
        sys.stderr.write(
            "densecoll: this launcher does not say where its ranks are, so a framework may train "
            "alone on each. Set RANK, WORLD_SIZE and LOCAL_RANK.\n"
        )


def _status(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the command's name, which may contain anything."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def state_and_parent(pid: int) -> tuple[str, int]:
    state, parent, *_ = _status(pid)
    return state.decode(), int(parent)


def ancestors(pid: int) -> Iterator[int]:
    """The process's parent, that one's parent, and so on, as far as they can be seen."""
    with contextlib.suppress(OSError):
        while (pid := state_and_parent(pid)[1]) > 0:
            yield pid


@dataclass(frozen=True)
class Daemon:
    """The launcher's own process on this host."""

    pid: int
    program: Path


def daemon() -> Daemon | None:
    """None unless its program is one that an MPI installs."""
    pid = os.getppid()
    with contextlib.suppress(OSError):  # The daemon may be another user's, as Slurm's is.
        while pid > 1:
            if (path := Path(f"/proc/{pid}/exe").readlink()).name in _PROGRAMS:
                return Daemon(pid, path)
            pid = state_and_parent(pid)[1]
    return None


def program() -> Path | None:
    found = daemon()
    return found.program if found else None


def hydra_proxy() -> int | None:
    """The id of the daemon, if that is Hydra's."""
    found = daemon()
    return found.pid if found and found.program.name == "hydra_pmi_proxy" else None
