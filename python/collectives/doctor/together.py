"""The checks that need all ranks. They talk through the store, which works when no group does."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from collectives import _shm
from collectives._members import Members, Unavailable, ranks_in_words
from collectives.bench.measure import choose_device
from collectives.doctor import gpus, mpi, selftest
from collectives.doctor.report import Finding, problem


def meet(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Members:
    members = Members(
        SimpleNamespace(
            group_rank=rank,
            group_size=size,
            group_id="doctor",
            timeout=timeout,
            store=dist.PrefixStore("doctor", store),
            global_ranks_in_group=[],
        )
    )
    members.doing = "checking"
    members.introduce(None)
    members.timeout = 2 * timeout  # From here on, a peer may first wait out a timeout of its own.
    return members


def pooled(members: Members, mine: Iterable[Finding]) -> list[Finding]:
    """All ranks' findings, each once and by topic. Those that only some have name their ranks."""
    mine = list(mine)
    try:
        everyones = members.exchange([astuple(finding) for finding in mine])
    except dist.DistError as error:  # This rank may have seen why the other is gone.
        seen = [finding.text.splitlines()[0] for finding in mine if finding.problem]
        raise dist.DistError("\nBefore that: ".join([str(error), *seen])) from None
    holders: dict[Finding, list[int]] = {}
    for rank, theirs in enumerate(everyones):
        for fields in theirs:
            holders.setdefault(Finding(*fields), []).append(rank)
    topics = [finding.topic for finding in holders]
    return [
        replace(finding, ranks=ranks_in_words(ranks) if len(ranks) < members.size else "")
        for finding, ranks in sorted(holders.items(), key=lambda item: topics.index(item[0].topic))
    ]


def findings(members: Members, values: dict[str, Any], timeout: timedelta) -> Iterator[Finding]:
    """Collective, and the same on all ranks."""
    yield from pooled(members, [_shared_memory(members, values)])
    try:
        failures = pooled(members, _make_group(members, timeout))
        yield from pooled(members, mpi.in_a_job(values, timeout))
        yield from failures
        if not failures:
            yield from _self_test(members)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _shared_memory(members: Members, values: dict[str, Any]) -> Finding:
    workspace = members.exchange(values["workspace"])[0]  # Making the group tells if they differ.
    try:
        connected = _shm.connect(members, values | {"workspace": workspace})
    except Unavailable as why:
        if why.expected or values["cpu"] not in ("auto", "shm"):
            return Finding("shared memory", f"not used, since {why}")
        return problem(
            "shared memory",
            f"it does not work, since {why}.",
            "Run all ranks as one user, raise `ulimit -f` and `ulimit -v`, or lower "
            "DENSECOLL_WORKSPACE. DENSECOLL_CPU=gloo or mpi does without it.",
        )
    members.synchronize(connected.transport)
    return Finding("shared memory", "; ".join(filter(None, ["works", connected.detail])))


def _make_group(members: Members, timeout: timedelta) -> Iterator[Finding]:
    store, rank, size = members.store_for("self-test"), members.rank, members.size
    try:
        dist.init_process_group(
            "densecoll", store=store, rank=rank, world_size=size, timeout=timeout
        )
    except (RuntimeError, ValueError) as error:
        remedy = "Give all ranks the same DENSECOLL_* variables, and unset one that cannot work."
        yield problem("group", error, remedy)


def _self_test(members: Members) -> Iterator[Finding]:
    on_cpu = pooled(members, selftest.findings(torch.device("cpu")))
    yield from on_cpu
    able = members.exchange(gpus.can_test())
    if all(able) and not any(finding.problem for finding in on_cpu):
        yield from pooled(members, _on_gpu(members.rank))
    elif any(able):
        lacking = [rank for rank, has_gpu in enumerate(able) if not has_gpu]
        why = f"of no usable GPU on {ranks_in_words(lacking)}" if lacking else "the CPU's failed"
        yield Finding("CUDA self-test", f"not run, because {why}")


def _on_gpu(rank: int) -> Iterator[Finding]:
    try:
        device = choose_device("cuda", int(os.environ.get("LOCAL_RANK", rank)))
    except RuntimeError as error:
        yield problem("CUDA self-test", error, "Check with nvidia-smi that the GPU is free.")
    else:
        yield from selftest.findings(device)
