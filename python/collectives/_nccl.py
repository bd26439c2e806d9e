"""Makes the backend that torch itself makes for "nccl"."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from _densecoll_torch_versions import nccl_factory
from collectives._members import Members


def is_available() -> bool:
    return dist.is_nccl_available()


def gpu_name(device: torch.device) -> str:
    """The same in all processes that use this GPU, whatever each of them numbers it."""
    return str(torch.cuda.get_device_properties(device).uuid)


def is_options(options: object) -> bool:
    """Whether a program has passed the `pg_options` of torch's NCCL backend."""
    return str(getattr(options, "backend", "")).startswith("nccl")


def create(members: Members, device: torch.device, options: Any) -> Any:
    """NCCL connects the ranks at the backend's first call."""
    store = members.store_for("nccl")
    if factory := nccl_factory():
        group: Any = c10d._DistributedBackendOptions()
        group.store, group.timeout, group.group_id = store, members.timeout, members.name
        group.group_rank, group.group_size = members.rank, members.size
        group.global_ranks_in_group = members.global_ranks
        # Only to name the device, which that class would otherwise guess from the rank.
        owner = dist.ProcessGroup(store, members.rank, members.size)
        owner.bound_device_id = device
        group.process_group = owner
        return factory(group, options)
    nccl: Any = dist.ProcessGroupNCCL
    options = options or nccl.Options()
    options._timeout, options.group_name = members.timeout, members.name
    options.global_ranks_in_group = members.global_ranks
    return nccl(store, members.rank, members.size, options)
