"""The calls of the backend that the operators are made of.

Each `*_into` takes the output, the arguments of its operator, and whether the call is asynchronous.
It returns the work of an asynchronous call.
"""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from collectives._api._arguments import HALF_TYPES
from collectives._api._info import backend_of

if TYPE_CHECKING:
    from collectives._extension import _C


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


def _backend(group: Any, x: Tensor) -> "_C.Backend":
    return backend_of(_resolve_process_group(group), x.device)


def _half_type(x: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is None or dtype in HALF_TYPES:
        return dtype
    return x.dtype if x.dtype in HALF_TYPES else None


def all_gather_into(
    out: Tensor,
    x: Tensor,
    dim: int,
    sizes: list[int],
    rank: int,
    dtype: torch.dtype | None,
    group: str,
    async_op: bool,
) -> dist.Work | None:
    half = _half_type(x, dtype)
    return _backend(group, x).all_gather_along(out, resolved(x), dim, sizes, half, async_op)


def reduce_scatter_into(
    out: Tensor,
    x: Tensor,
    dim: int,
    sizes: list[int],
    rank: int,
    op: str,
    factor: float,
    dtype: torch.dtype | None,
    group: str,
    async_op: bool,
) -> dist.Work | None:
    return _backend(group, x).reduce_scatter_along(
        out, resolved(x), dim, sizes, op, factor, _half_type(x, dtype), async_op
    )


def all_reduce_into(
    out: Tensor,
    x: Tensor,
    op: str,
    factor: float,
    wire_dtype: torch.dtype | None,
    group: str,
    async_op: bool,
) -> dist.Work | None:
    half = _half_type(x, wire_dtype)
    return _backend(group, x).all_reduce_into(out, resolved(x), op, factor, half, async_op)


def all_to_all_into(
    out: Tensor,
    x: Tensor,
    split_dim: int,
    concat_dim: int,
    split_sizes: list[int],
    concat_sizes: list[int],
    rank: int,
    group: str,
    async_op: bool,
) -> dist.Work | None:
    return _backend(group, x).all_to_all_along(
        out, resolved(x), split_dim, concat_dim, split_sizes, concat_sizes, async_op
    )


def exchange_extents(x: Tensor, extents: list[int], group: str) -> Tensor:
    """What each rank tells this one. `extents` has one number for all ranks, or one for each.

    The numbers travel on the CPU, so the host does not wait for x's GPU.
    """
    backend = _backend(group, x)
    ones = [1] * backend.size()
    mine = torch.tensor(extents, dtype=torch.int64, device="cpu")
    theirs = mine.new_empty(len(ones))
    if len(extents) == 1:
        backend.all_gather_along(theirs, mine, 0, ones, None, False)
    else:
        backend.all_to_all_along(theirs, mine, 0, 0, ones, ones, False)
    return theirs
