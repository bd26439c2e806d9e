"""Makes the backend that torch itself makes for "nccl"."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from _densecoll_torch_versions import nccl_factory, nccl_takes_first_rank
from collectives._bootstrap._members import Members

_has_made_one = False


def is_available() -> bool:
    return dist.is_nccl_available()


def gpu_name(device: torch.device) -> str:
    """The GPU's UUID, which is the same in all processes, whatever index each gives it."""
    return str(torch.cuda.get_device_properties(device).uuid)


def is_options(options: object) -> bool:
    """Whether a program has passed the `pg_options` of torch's NCCL backend."""
    return str(getattr(options, "backend", "")).startswith("nccl")


def create(members: Members, device: torch.device, options: Any) -> Any:
    """Makes the NCCL backend, which connects the ranks only at its first call."""
    global _has_made_one
    if not _has_made_one and members.global_ranks and nccl_takes_first_rank():
        _register_global_rank(members)
    _has_made_one = True
    # torch fills in an empty list only for the first NCCL backend of the process.
    global_ranks = members.global_ranks or list(range(members.size))
    store = members.store_for("nccl")
    if factory := nccl_factory():
        group: Any = c10d._DistributedBackendOptions()
        group.store, group.timeout, group.group_id = store, members.timeout, members.label.id
        group.group_rank, group.group_size = members.rank, members.size
        group.global_ranks_in_group = global_ranks
        # Only to name the device, which that class would otherwise guess from the rank.
        owner = dist.ProcessGroup(store, members.rank, members.size)
        owner.bound_device_id = device
        group.process_group = owner
        return factory(group, options)
    nccl: Any = dist.ProcessGroupNCCL
    options = options or nccl.Options()
    options._timeout, options.group_name = members.timeout, members.label.id
    options.global_ranks_in_group = global_ranks
    return nccl(store, members.rank, members.size, options)


def _register_global_rank(members: Members) -> None:
    """Makes a backend with this process's place in the whole job. It never connects.

    torch's flight recorder names its dump after the rank of the process's first NCCL backend, whose
    thread also writes it. Ours are made at a group's first CUDA tensor, so any can be first.
    """
    if not dist.is_initialized():
        return
    nccl: Any = dist.ProcessGroupNCCL
    first = nccl(members.store_for("job"), dist.get_rank(), dist.get_world_size(), nccl.Options())
    weakref.finalize(dist.group.WORLD, first.shutdown)
