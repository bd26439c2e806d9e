"""Makes the backend that torch itself makes for "nccl", and finds the GPU for it."""

import functools
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store

from collectives import _torch
from collectives._bootstrap._members import Members
from collectives._monitor import _flight_recorder

_has_made_one = False


def is_available() -> bool:
    return dist.is_nccl_available()


def gpu_name(device: torch.device) -> str:
    """The GPU's UUID, which is the same in all processes, whatever index each gives it."""
    return str(torch.cuda.get_device_properties(device).uuid)


def gpu_in_use() -> torch.device | None:
    """The GPU that this process has begun to use. Asking makes no context."""
    if not torch.cuda.is_initialized():
        return None
    # A thread that has chosen no GPU reports the first, and stray contexts land there too.
    if current := torch.cuda.current_device():
        return torch.device("cuda", current)
    used = filter(_torch.has_cuda_context, reversed(range(torch.cuda.device_count())))
    return next((torch.device("cuda", index) for index in used), None)


def gpu_by_rank(members: Members) -> torch.device:
    """The GPU that torch's NCCL backend guesses."""
    rank = int(os.environ.get("LOCAL_RANK", members.label.global_rank))
    return torch.device("cuda", rank % torch.cuda.device_count())


def is_options(options: object) -> bool:
    """Whether a program has passed the `pg_options` of torch's NCCL backend."""
    return str(getattr(options, "backend", "")).startswith("nccl")


def _global_ranks(members: Members) -> list[int]:
    """torch fills in an empty list only for the first NCCL backend of the process."""
    return members.global_ranks or list(range(members.size))


def create_lazy(members: Members, store: Store, options: Any) -> Any:
    """Makes a ProcessGroupNCCL, which connects ranks only at their first call, pair by pair."""
    global _has_made_one
    if not _has_made_one and members.global_ranks:
        _register_global_rank(store)
    _has_made_one = True
    nccl: Any = dist.ProcessGroupNCCL
    options = options or nccl.Options()
    _torch.set_timeout(options, members.timeout)
    options.group_name, options.global_ranks_in_group = members.label.id, _global_ranks(members)
    return nccl(store, members.rank, members.size, options)


def _register_global_rank(store: Store) -> None:
    """Makes a backend with this process's place in the whole job. It never connects.

    torch's flight recorder names its dump after the rank of the process's first NCCL backend, whose
    thread also writes it. Ours are made at a group's first CUDA tensor, so any can be first.
    """
    if not dist.is_initialized():
        return
    nccl: Any = dist.ProcessGroupNCCL
    job = dist.PrefixStore("job", store)
    first = nccl(job, dist.get_rank(), dist.get_world_size(), nccl.Options())
    weakref.finalize(dist.group.WORLD, first.shutdown)


def create_bound(members: Members, store: Store, options: Any, device: torch.device) -> Any:
    """Makes a ProcessGroupNCCL2, which has one GPU and one communicator. Collective."""
    group = _torch.FactoryArguments()
    group.store, group.timeout, group.group_id = store, members.timeout, members.label.id
    group.group_rank, group.group_size = members.rank, members.size
    group.global_ranks_in_group = _global_ranks(members)
    # Only to name the device, which that class would otherwise guess from the rank.
    owner = dist.ProcessGroup(store, members.rank, members.size)
    owner.bound_device_id = device
    group.process_group = owner
    factory: Any = _torch.nccl2_factory()
    backend = factory(group, options)
    # That class keeps no flight record, and runs this hook when a call fails or times out.
    dump = functools.partial(_flight_recorder.write_dump_of_failure, members.label.global_rank)
    backend.register_abort_hook(0, dump)
    return backend
