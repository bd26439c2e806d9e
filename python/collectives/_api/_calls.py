"""The calls of the backend that the operators are made of."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collectives._api._info import backend_of
from collectives._torch import group_named


def tell_peers(members: dist.ProcessGroup, operation: str, x: object, on_cpu: bool = False) -> None:
    """Reports this rank's bad arguments to the peers, so that they raise too and stay in step.

    `on_cpu` says that the peers are exchanging sizes, which they do on the CPU.
    """
    if torch.compiler.is_compiling():
        return
    from collectives._extension import _C

    cpu = torch.device("cpu")
    device = x.device if isinstance(x, Tensor) and not x.is_meta else cpu
    with contextlib.suppress(ValueError):  # The group has another backend.
        backend = backend_of(members, device)
        backend.announce_refusal(getattr(_C.Operation, operation), cpu if on_cpu else device)


def resolved(x: Tensor) -> Tensor:
    return x.detach().resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x


def run(
    operation: str, group: str, out: Tensor, x: Tensor, async_op: bool, **how: Any
) -> dist.Work | None:
    from collectives._extension import _C

    backend = backend_of(group_named(group), x.device)
    return _C.run_along(
        backend, getattr(_C.Operation, operation), out, resolved(x), async_op, **how
    )


def exchange_extents(x: Tensor, extents: list[int], group: str) -> Tensor:
    """What each rank tells this one. `extents` has one number for all ranks, or one for each.

    The numbers travel on the CPU, so the host does not wait for x's GPU.
    """
    from collectives._extension import _C

    members = group_named(group)
    mine = torch.tensor(extents, dtype=torch.int64, device="cpu")
    theirs, ones = mine.new_empty(members.size()), (0, [1] * members.size())
    operation = _C.Operation.all_gather if len(extents) == 1 else _C.Operation.all_to_all
    _C.run_along(backend_of(members, x.device), operation, theirs, mine, False, ones, ones)
    return theirs
