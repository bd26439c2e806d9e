"""The CUDA self-test: the kernels, and then each transport for CUDA tensors that is present.

The public functions are collective, need a default group, and give the same findings on all ranks.
"""

import os
from collections.abc import Generator, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives import Options, info
from collectives._bootstrap._members import Members, ranks_in_words
from collectives._harness import launch
from collectives._transports import _cuda_aware, _libmpi, _nccl
from collectives.doctor import selftest
from collectives.doctor.ranks import pooled
from collectives.doctor.report import Finding, has_problem, problem

REMEDIES = {
    "kernels": "Rebuild densecoll with this GPU in TORCH_CUDA_ARCH_LIST, and check the driver.",
    "transport": "Try another DENSECOLL_CUDA.",
    "host": "Try another DENSECOLL_CPU, which carries these tensors.",
    "nccl": "NCCL_DEBUG=INFO tells what NCCL does. DENSECOLL_CUDA=host does without it.",
    "mpi": "DENSECOLL_MPI_CUDA=off keeps device pointers from MPI, and DENSECOLL_CUDA=nccl does "
    "without it.",
}


def findings(
    members: Members, values: dict[str, Any], timeout: timedelta, with_mpi: bool
) -> Iterator[Finding]:
    """The transport that the default group chooses is tested first, and unaided."""
    yield Finding("CUDA self-test", "of the kernels, the chosen transport, and then the others")
    try:
        device = launch.claim_gpu()
        mine = [
            *selftest.findings("CUDA kernels", selftest.of_kernels(device), REMEDIES["kernels"])
        ]
    except RuntimeError as error:
        mine = [problem("CUDA kernels", error, "Check with nvidia-smi that the GPU is free.")]
    yield from (found := pooled(members, mine))
    if has_problem(found):
        yield Finding("CUDA self-test", "ends here, since every transport needs the kernels")
        return
    chosen = yield from of_transport(members, "transport", device, timeout)
    # MPI comes last, since a library that cannot take device pointers crashes on one.
    for name in (name for name in ("host", "nccl", *["mpi"] * with_mpi) if name != chosen):
        absences = members.exchange(_absence(name, values))
        if lacking := [rank for rank, absence in enumerate(absences) if absence]:
            where = f" on {ranks_in_words(lacking)}" if len(lacking) < members.size else ""
            yield Finding(f"CUDA {name}", f"not tested, since {absences[lacking[0]]}{where}")
            continue
        if name == "nccl" and len(set(members.exchange(_nccl.gpu_name(device)))) < members.size:
            os.environ.update(launch.sharing_variables(members.rank, members.shares_loopback))
            yield Finding("CUDA nccl", "ranks share a GPU, so each has its own NCCL_HOSTID here")
        yield from of_transport(members, name, device, timeout)


def _absence(name: str, values: dict[str, Any]) -> str | None:
    if name != "mpi":
        return "torch has no NCCL" if name == "nccl" and not _nccl.is_available() else None
    mpi = _libmpi.already_loaded()
    if mpi is None or not mpi.initialized:
        return "MPI is not running"
    return None if _cuda_aware.detect(mpi.path, values["mpi_cuda"])[0] else "MPI is not CUDA-aware"


def of_transport(
    members: Members, name: str, device: torch.device, timeout: timedelta
) -> Generator[Finding, None, str | None]:
    """The name "transport" stands for the default group's. Returns the one that has connected."""
    group, topic = None, f"CUDA {name}"
    try:
        if name != "transport":
            group = dist.new_group(timeout=timeout, pg_options=Options(cuda=name))
        dist.broadcast(torch.zeros(1).to(device), 0, group)  # Chooses and connects the transport.
        route = info(group).cuda
        assert route is not None
        # The reason says why it was chosen, or whether MPI gets device pointers.
        mine = [Finding(topic, f"{route.transport} ({route.reason})")] * (
            name in ("transport", "mpi")
        )
        name = route.transport
    except RuntimeError as error:
        mine = [problem(topic, error, REMEDIES[name])]
    yield from (found := pooled(members, mine))
    if not has_problem(found):
        tests = selftest.of_transport(device, group)
        yield from pooled(members, selftest.findings(f"CUDA {name}", tests, REMEDIES[name]))
    if group is not None:
        dist.destroy_process_group(group)
    return None if has_problem(found) else name
