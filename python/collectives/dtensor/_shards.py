"""From a DTensor to this rank's shard, and back.

An axis is a dimension of the mesh, and a dim is one of the tensor.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from collectives._api._functional import all_gather
from collectives._api._shapes import surely
from collectives._torch import to_local
from collectives.dtensor._private import DTensorSpec


def split(span: range, parts: int) -> list[range]:
    """As Shard does: full parts first, then a short one, then empty ones."""
    full = -(-len(span) // parts)
    return [span[part * full : (part + 1) * full] for part in range(parts)]


def axes_of(placements: Sequence[Placement], dim: int) -> list[int]:
    """The axes that shard `dim`. Each splits what the one before it leaves."""
    return [axis for axis, p in enumerate(placements) if isinstance(p, Shard) and p.dim == dim]


def in_mesh_order(spec: DTensorSpec) -> bool:
    """Whether the axes split each dim in that order, as is usual."""
    return all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in spec.shard_order or ())


def span_of(size: int, mesh: DeviceMesh, axes: Iterable[int]) -> range:
    """The indices that this rank holds, of a dim that these axes shard."""
    span = range(size)
    for axis in axes:
        span = split(span, mesh.size(axis))[mesh.get_local_rank(axis)]
    return span


def shape_if_wrong(x: DTensor) -> list[int] | None:
    """The shape that this rank's shard should have, unless it has. An empty one may have any."""
    mesh, local = x.device_mesh, x._local_tensor
    shape = [len(span_of(size, mesh, axes_of(x.placements, d))) for d, size in enumerate(x.shape)]
    return None if list(local.shape) == shape or (0 in shape and not local.numel()) else shape


def distributed(x: Tensor, mesh: DeviceMesh) -> DTensor:
    """`x` as a DTensor. A plain tensor counts as replicated."""
    if not isinstance(x, DTensor):
        return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if x.device_mesh != mesh:
        raise ValueError(f"densecoll: one operand is on {mesh}, and another on {x.device_mesh}.")
    return x


def settled(x: DTensor, *, keep_partial: bool = False) -> DTensor:
    """`x`, replicated where it was partial or had one of torch's private placements."""
    kinds = (Shard, Replicate, Partial) if keep_partial else (Shard, Replicate)
    if all(type(p) in kinds for p in x.placements):
        return x
    placements = [p if type(p) in kinds else Replicate() for p in x.placements]
    x = x.redistribute(placements=placements)
    # The second call acts only in backward. It sums a partial gradient, which the first could not
    # turn into a partial of another kind.
    return x if keep_partial else x.redistribute(placements=placements)


class _GatherReplicas(torch.autograd.Function):
    """all_gather, where every rank goes on to do the same, so that each has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: list[int], group: Any) -> Tensor:
        ctx.part = dim, sum(sizes[: group.rank()]), x.size(dim)
        whole: Tensor = all_gather(x, dim, group=group, sizes=sizes)
        return whole

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.narrow(*ctx.part), None, None, None


def gathered(x: DTensor, axes: Collection[int], divided: Collection[int] = ()) -> Tensor:
    """This rank's shard of `x`, joined with the others along `axes`.

    With any axis, `axes` must have the later ones that shard the same dim. Along the axes in
    `divided` the ranks will do different work, so their gradients add up.
    """
    mesh = x.device_mesh
    gradients = [
        p if isinstance(p, Shard) else Partial() if axis in divided else Replicate()
        for axis, p in enumerate(x.placements)
    ]
    local = to_local(x, gradients)
    for axis in sorted(axes, reverse=True):
        placement = x.placements[axis]
        assert isinstance(placement, Shard)
        dim, group = placement.dim, mesh.get_group(axis)
        joined = span_of(x.size(dim), mesh, axes_of(x.placements[:axis], dim))
        sizes = [len(part) for part in split(joined, mesh.size(axis))]
        if axis in divided:
            local = all_gather(local, dim, group=group, sizes=sizes)
        else:
            local = _GatherReplicas.apply(local, dim, sizes, group)  # type: ignore[no-untyped-call]
    return local


def replicated_along(placements: Sequence[Placement], axes: Collection[int]) -> list[Placement]:
    return [Replicate() if axis in axes else p for axis, p in enumerate(placements)]


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dims from outermost to innermost. An expanded one counts as outermost."""
    return sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim]))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= 1 if surely(shape[dim] == 0) else shape[dim]
    return tuple(strides)


def assembled(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    order: list[int],
) -> DTensor:
    """A dense DTensor whose dims lie in memory in that order. `local` is copied if its own differs.

    DTensor chooses views and even collectives by the global strides. So they must be true of every
    shard, and cannot be taken from one: an empty shard has no order.
    """
    back = [order.index(dim) for dim in range(len(order))]
    local = local.permute(order).contiguous().permute(back)
    strides = dense_strides(shape, order)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)
