"""The doctor with no launcher: one child tries MPI, while two others are the self-test's ranks."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import TCPStore

from collectives import _libmpi, _rendezvous, _settings
from collectives.doctor import child, mpi, mpirun, settings, together
from collectives.doctor.report import Finding, Report, problem

_SIZE = 2
_MPI_REMEDY = (
    "If this MPI starts only under its launcher, run `mpirun -n 2 densecoll doctor`. Otherwise "
    "mend what it names, set DENSECOLL_LIBMPI to another libmpi.so, or raise --timeout."
)
_RANK_REMEDY = "Try another DENSECOLL_CPU and DENSECOLL_ISA=portable, or raise --timeout."


def run(report: Report, values: dict[str, Any], timeout: timedelta) -> int:
    seconds, forcing = timeout.total_seconds(), settings.asking_for_mpi(values)
    store = _rendezvous.serve(None, _SIZE, timeout)
    with contextlib.ExitStack() as stack:

        def start(checks: child.Checks, *arguments: Any, env: dict[str, str]) -> child.Child:
            limit = 2 * timeout  # It has to import torch, and may then wait out one timeout.
            return stack.enter_context(child.started(checks, *arguments, env=env, limit=limit))

        probe = start(try_mpi, seconds, env=dict(os.environ))
        ranks = [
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
        failures = child.wait(ranks)
        report.add(ranks[0].findings())
        for rank, how in failures.items():
            report.add([problem("ranks", f"rank {rank} {how}", _RANK_REMEDY)])
    return report.conclude()


def _environment(rank: int, without: list[str]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in without}
    env |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if torch.cuda.device_count() == 1:
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        env["NCCL_HOSTID"] = f"densecoll-{rank}"
    return env


def try_mpi(seconds: float) -> Iterator[Finding]:
    values, timeout = _settings.resolve(), timedelta(seconds=seconds)
    yield mpi.library(values)
    yield mpirun.finding(values["libmpi"], timeout)
    if _libmpi.already_loaded():
        yield from mpi.running(values, timeout)


def take_part(host: str, port: int, rank: int, seconds: float) -> Iterator[Finding]:
    timeout = timedelta(seconds=seconds)
    store = TCPStore(host, port, _SIZE, is_master=False, timeout=timeout)
    members = together.meet(store, rank, _SIZE, timeout)
    yield from together.findings(members, _settings.resolve(), timeout)
