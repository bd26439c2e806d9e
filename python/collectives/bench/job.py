"""How the benchmark's ranks tell each other things. `pack` has no group, and is a job of one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import collectives

Result = TypeVar("Result")


class Refused(ValueError):
    """A plan that cannot be run. Every rank raises it alike, so only the first prints it."""


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def hosts() -> list[int]:
    """The number of ranks on each host."""
    return [*map(len, collectives.info().hosts)] if dist.is_initialized() else [1]


def route(device: torch.device, group: Any = None) -> collectives.Route:
    dist.all_reduce(torch.zeros(1, device=device), group=group)  # Chooses the transport.
    return (info := collectives.info(group)).cuda or info.cpu


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def from_all(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_all_ranks(action: Callable[[], Result]) -> Result:
    """The action's result. If it raises OSError on any rank, every rank raises Refused."""
    failure = None
    try:
        result = action()
    except OSError as error:
        failure = str(error)
    for rank, text in enumerate(from_all(failure)):
        if text is not None:
            raise Refused(f"{f'on rank {rank} ' if rank else ''}{text}")
    return result
