"""The doctor with no launcher: one child tries MPI, while two others are the self-test's ranks.

On a GPU machine, two more then test the MPI transport for CUDA tensors, under mpirun.
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import TCPStore

from collectives import _settings
from collectives._bootstrap import _launchers, _meeting
from collectives._bootstrap._members import Members
from collectives._transports import _libmpi
from collectives.doctor import (
    child,
    dev_shm,
    gpu_test,
    gpus,
    mpi,
    mpirun,
    ranks,
    settings,
    together,
)
from collectives.doctor.report import Finding, Report, problem

_SIZE = 2
_MPI_REMEDY = (
    "If this MPI starts only under its launcher, run `mpirun -n 2 densecoll doctor`. Otherwise "
    "mend what it names, set DENSECOLL_LIBMPI to another libmpi.so, or raise --timeout."
)
_RANK_REMEDY = (
    "If the CUDA self-test had begun, its next part is at fault. Otherwise try another "
    "DENSECOLL_CPU and DENSECOLL_ISA=portable, or raise --timeout."
)


def run(report: Report, values: dict[str, Any], timeout: timedelta) -> int:
    seconds, forcing = timeout.total_seconds(), settings.asking_for_mpi(values)
    store = _meeting.serve(None, _SIZE, timeout)
    with contextlib.ExitStack() as stack:

        def start(checks: child.Checks, *arguments: Any, env: dict[str, str]) -> child.Child:
            limit = 2 * timeout  # A child imports torch, and may then wait out one timeout.
            return stack.enter_context(child.started(checks, *arguments, env=env, limit=limit))

        probe = start(try_mpi, seconds, env=dict(os.environ))
        testers = [
            start(take_part, store.host, store.port, rank, seconds, env=_environment(rank, forcing))
            for rank in range(_SIZE)
        ]
        failures = child.wait([probe])
        report.add(probe.findings())
        for how in failures.values():
            report.add([problem("MPI", f"the process that tried it {how}", _MPI_REMEDY)])
        text = f"{_SIZE} started on this host"
        if forcing:
            text += f", without {' and '.join(forcing)}, since only a launcher's ranks can use MPI"
        report.add([Finding("ranks", text)])
        failures = child.wait(testers)
        report.add(testers[0].findings())
        for rank, how in failures.items():
            report.add([problem("ranks", f"rank {rank} {how}", _RANK_REMEDY)])
        tried_mpi = probe.findings() if probe.process.returncode == 0 else []
    if gpus.can_test():
        report.add(_test_mpi_on_gpus(tried_mpi, values, timeout))
    return report.conclude()


def _test_mpi_on_gpus(
    tried_mpi: list[Finding], values: dict[str, Any], timeout: timedelta
) -> Iterator[Finding]:
    """`tried_mpi` is what try_mpi() found, if it came to its end."""
    topic = gpu_test.topic("mpi")
    failed = {found.topic for found in tried_mpi if found.problem}
    if not tried_mpi or failed & {"MPI", dev_shm.TOPIC}:
        yield Finding(topic, "not tested, since MPI does not start")
        return
    if not (mpi.found_cuda_aware(tried_mpi) or values["cuda"] == "mpi"):
        yield Finding(topic, "not tested, since no CUDA-aware MPI was found")
        return
    library = _libmpi.load(None, values["libmpi"])
    launcher = mpirun.command_for(library.path, library.is_open_mpi, _SIZE, timeout)
    if launcher is None:
        yield Finding(topic, "not tested, since this MPI has no mpirun here. Use its launcher")
        return
    store = _meeting.serve(None, _SIZE, timeout)
    env = os.environ | {"DENSECOLL_LIBMPI": library.path, "DENSECOLL_CUDA": "mpi"}
    arguments = store.host, store.port, timeout.total_seconds()
    with child.started(
        take_part_over_mpi, *arguments, env=env, limit=3 * timeout, launcher=launcher
    ) as job:
        failures = child.wait([job])
        yield from job.findings()
        for how in failures.values():
            yield problem(topic, f"`{' '.join(launcher)}` {how}", gpu_test.REMEDIES["mpi"])


def _environment(rank: int, without: list[str]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in without}
    env |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if torch.cuda.device_count() == 1:
        env |= gpus.sharing_variables(rank, one_host=True)
    return env


def try_mpi(seconds: float) -> Iterator[Finding]:
    values, timeout = _settings.resolve(), timedelta(seconds=seconds)
    yield mpi.library(values)
    yield mpirun.finding(values["libmpi"], timeout)
    if _libmpi.already_loaded():
        yield (room := dev_shm.alone(_SIZE))
        if not room.problem:
            yield from mpi.running(values, timeout)


def take_part(host: str, port: int, rank: int, seconds: float) -> Iterator[Finding]:
    timeout = timedelta(seconds=seconds)
    members = _join(host, port, rank, timeout)
    yield from together.findings(members, _settings.resolve(), timeout, launched=False)


def take_part_over_mpi(host: str, port: int, seconds: float) -> Iterator[Finding]:
    timeout, launcher = timedelta(seconds=seconds), _launchers.detect()
    if launcher is None:
        raise RuntimeError("mpirun did not give this process a rank")
    members = _join(host, port, launcher.rank, timeout)
    for finding in gpu_test.of_mpi_alone(members, timeout):
        if launcher.rank == 0:
            yield finding


def _join(host: str, port: int, rank: int, timeout: timedelta) -> Members:
    store = TCPStore(host, port, _SIZE, is_master=False, timeout=timeout)
    return ranks.meet(store, rank, _SIZE, timeout)
