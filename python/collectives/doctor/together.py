"""The checks that need all ranks."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives import info
from collectives._api._info import hosts_in_words
from collectives._bootstrap._members import Members, Unavailable, ranks_in_words
from collectives._transports import _shm
from collectives.doctor import gpu_test, gpus, mpi, ranks, selftest
from collectives.doctor.ranks import pooled
from collectives.doctor.report import Finding, has_problem, problem

_CPU_REMEDY = "Try another DENSECOLL_CPU, and DENSECOLL_ISA=portable, to find the part at fault."


def limit(timeout: timedelta) -> timedelta:
    """How long the checks may take in all."""
    return (8 if gpus.can_test() else 4) * timeout


def findings(
    members: Members, values: dict[str, Any], timeout: timedelta, launched: bool
) -> Iterator[Finding]:
    """Collective, and the same on all ranks. `launched` is false for the doctor's own ranks."""
    if len(members.hosts) > 1:
        yield Finding("topology", hosts_in_words(members.hosts))
    yield from pooled(members, [_shared_memory(members, values)])
    try:
        failures = ranks.make_default_group(members, timeout)
        yield from pooled(members, mpi.in_a_job(values, timeout))
        yield from failures
        if not failures:
            yield from _self_test(members, values, timeout, launched)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _shared_memory(members: Members, values: dict[str, Any]) -> Finding:
    workspace = members.exchange(values["workspace"])[0]  # Making the group tells if they differ.
    try:
        connected = _shm.connect_within_hosts(members, values | {"workspace": workspace})
    except Unavailable as why:
        if values["cpu"] not in ("auto", "shm"):
            return Finding("shared memory", f"not used, since {why}")
        return problem(
            "shared memory",
            f"it does not work, since {why}.",
            "Run all ranks as one user, raise `ulimit -f` and `ulimit -v`, or lower "
            "DENSECOLL_WORKSPACE. DENSECOLL_CPU=gloo or mpi does without it.",
        )
    members.synchronize(connected.connection)
    return Finding("shared memory", "; ".join(filter(None, ["works", connected.detail])))


def _self_test(
    members: Members, values: dict[str, Any], timeout: timedelta, launched: bool
) -> Iterator[Finding]:
    route = info().cpu
    yield from pooled(members, [Finding("CPU transport", f"{route.transport} ({route.reason})")])
    tests = selftest.of_transport(torch.device("cpu"), None)
    on_cpu = pooled(members, selftest.findings("CPU self-test", tests, _CPU_REMEDY))
    yield from on_cpu
    able = members.exchange(gpus.can_test())
    if all(able) and not has_problem(on_cpu):
        yield from gpu_test.findings(members, values, timeout, with_mpi=launched)
    elif any(able):
        lacking = [rank for rank, has_gpu in enumerate(able) if not has_gpu]
        why = f"of no usable GPU on {ranks_in_words(lacking)}" if lacking else "the CPU's failed"
        yield Finding("CUDA self-test", f"not run, because {why}")
