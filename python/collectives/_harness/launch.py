"""Finds this process's place in a launcher's job, or starts a job on this host."""

import contextlib
import ctypes
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist

from collectives._bootstrap import _launchers, _meeting

# The errors whose text names their cause, so that a traceback adds nothing.
ERRORS = (ImportError, OSError, ValueError, dist.DistError)
# The variables of a job that this process is in, which would mislead the ranks of its own.
_OF_A_JOB = (
    *("SLURM_", "PMI_", "PMIX_", "OMPI_COMM_", "MV2_COMM_", "MPI_LOCAL", "TORCHELASTIC_"),
    *("MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "_DENSECOLL_"),
)
_PR_SET_PDEATHSIG = 1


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


def rank() -> int:
    return here.rank if (here := place()) else 0


def claim_gpu() -> torch.device:
    """This rank's GPU, which becomes the current one."""
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank())) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def sharing_variables(rank: int, one_host: bool) -> dict[str, str]:
    """NCCL lets ranks share a GPU if it takes them for different hosts."""
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} if one_host else {}
    return {"NCCL_HOSTID": f"densecoll-{rank}", **loopback}


def is_open_mpi(mpirun: str) -> bool | None:
    """False for Hydra, and None for a launcher that is neither."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        ended = subprocess.run([mpirun, "--version"], capture_output=True, timeout=20)
        if re.search(b"HYDRA|Open MPI|OpenRTE", ended.stdout):
            return b"HYDRA" not in ended.stdout
    return None


def mpirun(folders: Iterable[Path], size: int, open_mpi: bool | None = None) -> list[str]:
    """The first mpirun in the folders or on the PATH, with the flags for ranks on this host alone.

    `open_mpi` asks for one family. The list is empty if there is no such mpirun.
    """
    for program in filter(None, (shutil.which("mpirun", path=each) for each in [*folders, None])):
        family = is_open_mpi(program)
        here = {True: f"--host localhost:{size} --oversubscribe --bind-to none", None: ""}
        here[False] = "-launcher fork -hosts 127.0.0.1"
        if open_mpi in (None, family):
            return [program, *here[family].split(), "-n", str(size)]
    return []


def run(
    call: Callable[[], int | None],
    size: int,
    mpirun: Sequence[str] = (),
    env: Mapping[str, str] = os.environ,
    log: IO[bytes] | None = None,
    seconds: float = math.inf,
) -> tuple[int, str]:
    """Calls `call` in `size` fresh processes, which can meet through env://, and waits for them.

    The first failure ends them all. Returns its exit status and a sentence about it, or 0 and "".
    """
    given = {name: value for name, value in env.items() if not name.startswith(_OF_A_JOB)}
    given = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | given
    with tempfile.NamedTemporaryFile(prefix="densecoll-") as file, contextlib.ExitStack() as stack:
        Path(file.name).write_bytes(pickle.dumps(call))
        program = [
            f"import gc, sys; sys.path[:] = {list(map(str, sys.path))!r}",  # Not -c's own folder.
            "gc.disable()",  # Collecting would take a third of the time of importing torch.
            f"import {__name__} as launch; gc.freeze(); gc.enable(); launch._serve({file.name!r})",
        ]
        command = [*mpirun, sys.executable, "-c", "\n".join(program)]
        if mpirun:
            starts = {f"`{' '.join(mpirun)}`": given}
        else:
            store = _meeting.serve(None, size, dist.default_pg_timeout)
            starts = {f"rank {r}": given | _variables(store, r, size) for r in range(size)}
        processes = {}
        for name, variables in starts.items():
            processes[name] = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(_end, processes[name])
        return _wait(processes, seconds)


def _variables(store: dist.TCPStore, rank: int, size: int) -> dict[str, str]:
    """The variables of a worker of torchrun, whose agent likewise serves the store."""
    variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    variables |= {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port)}
    variables["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    shares = 0 < torch.cuda.device_count() < size
    return variables | (sharing_variables(rank, one_host=True) if shares else {})


def _wait(processes: Mapping[str, "subprocess.Popen[bytes]"], seconds: float) -> tuple[int, str]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        statuses = {name: process.poll() for name, process in processes.items()}
        # A signal comes first, since the other ranks then fail too.
        if failures := [(status, name) for name, status in statuses.items() if status]:
            status, name = min(failures)
            if status < 0:
                return (
                    status,
                    f"{name} was ended by signal {-status} ({signal.strsignal(-status)}).",
                )
            return status, f"{name} exited with status {status}."
        if None not in statuses.values():
            return 0, ""
        time.sleep(0.05)
    return 1, f"the job did not end within {seconds:g} s."


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()  # An mpirun then ends its ranks.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)
    process.kill()
    process.wait()


def _serve(file: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # No rank outlives the command.
    try:
        sys.exit(pickle.loads(Path(file).read_bytes())())
    except ERRORS as error:
        sys.exit(str(error))
