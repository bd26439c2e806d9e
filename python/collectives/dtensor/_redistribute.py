"""redistribute: which changes of placements are ours, and their gradient."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from collectives._api import _shapes
from collectives._api._ops import _opaque
from collectives.dtensor import _private, _reshard, _shards  # noqa: F401 (_reshard defines the operator.)
from collectives.dtensor._checks import checked, runs_on_densecoll
from collectives.dtensor._plan import PARTIAL, REPLICATED
from collectives.dtensor._private import DTensorSpec, TensorMeta

_OPS = ("sum", "avg", "min", "max", "product")
_numberings: weakref.WeakKeyDictionary[DeviceMesh, tuple[bool, bool]] = weakref.WeakKeyDictionary()


def redistribute(x: DTensor, placements: Sequence[Placement]) -> DTensor:
    """`x.redistribute(placements=placements)`, sent from `x`'s shard straight into the result.

    The result is dense, and its dimensions lie in memory in the order of `x`'s.
    """
    checked(x, "x")
    if not isinstance(placements, (list, tuple)) or not all(
        isinstance(p, Placement) for p in placements
    ):
        raise TypeError(
            f"densecoll: placements must be a list of Shard, Replicate or Partial, not "
            f"{placements!r}."
        )
    if len(placements) != x.device_mesh.ndim:
        raise ValueError(
            f"densecoll: placements has {len(placements)} entries, but needs one for each of the "
            f"{x.device_mesh.ndim} dimensions of the mesh of x."
        )
    for p in placements:
        if isinstance(p, Shard) and not -x.dim() <= p.dim < x.dim():
            raise IndexError(f"densecoll: placements has {p!r}, but x has {x.dim()} dimensions.")
    if not all(type(p) in (Shard, Replicate, Partial) for p in placements):
        return x.redistribute(placements=placements)
    words = [
        p.dim % x.dim() if isinstance(p, Shard) else p.reduce_op if isinstance(p, Partial) else None
        for p in placements
    ]
    return _in_one_node(x, words)


def _in_one_node(x: DTensor, words: Sequence[int | str | None]) -> DTensor:
    """Hidden from dynamo, which would trace backward before the gradient's placements are known.

    A node's arguments must be plain, so each placement comes as its dim, its op or None.
    """
    placements = [
        Replicate() if word is None else Partial(word) if isinstance(word, str) else Shard(word)
        for word in words
    ]
    return redistributed(x, tuple(placements))


torch.compiler.allow_in_graph(_in_one_node)


def redistributed(x: DTensor, target: tuple[Placement, ...], contiguous: bool = False) -> DTensor:
    """redistribute() without its checks."""
    if not can_move(x._local_tensor, x._spec, target):
        return x.redistribute(placements=target)
    order = range(x.dim()) if contiguous else _order_of(x)
    return _Redistribute.apply(x, target, order)  # type: ignore[no-untyped-call, no-any-return]


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: DTensor, target: tuple[Placement, ...], order: Sequence[int]
    ) -> DTensor:
        spec, shape = x._spec, x.shape
        ctx.source, ctx.order = spec.placements, order
        local = moved(x._local_tensor, spec, target, order)
        strides = x.stride() if local is x._local_tensor else _shards.dense_strides(shape, order)
        # from_local() would move a shard that is offloaded to the CPU back to the mesh's device.
        placed = DTensorSpec(spec.mesh, target, TensorMeta(shape, strides, local.dtype))
        return DTensor(local, placed, requires_grad=x.requires_grad)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor | None, ...]:
        # As in torch, a whole gradient is not made partial again, only to be summed once more.
        target = tuple(
            Replicate() if wanted.is_partial() and has != wanted else wanted
            for has, wanted in zip(gradient.placements, ctx.source, strict=True)
        )
        if can_move(gradient._local_tensor, gradient._spec, target):
            return _Redistribute.apply(gradient, target, ctx.order), None, None  # type: ignore[no-untyped-call]
        return gradient.redistribute(placements=target), None, None


def _order_of(x: DTensor) -> Sequence[int]:
    shape, strides = x.shape, x.stride()
    if all(type(number) is int for number in (*shape, *strides)):
        return _shapes.known_memory_order(shape, strides)
    return _shapes.memory_order(x)


def _numbering(mesh: DeviceMesh) -> tuple[bool, bool]:
    """Whether the ranks ascend along every axis, and whether they are 0, 1, 2... row-major."""
    if mesh not in _numberings:
        with _private.untraced():  # A compiler must not trace this.
            ranks = mesh.mesh
            ascend = all(bool((ranks.diff(dim=axis) > 0).all()) for axis in range(ranks.dim()))
            _numberings[mesh] = ascend, ranks.flatten().tolist() == list(range(ranks.numel()))
    return _numberings[mesh]


def can_move(local: Tensor, spec: DTensorSpec, target: Sequence[Placement]) -> bool:
    """Whether moved() takes this change. All ranks of the mesh give the same answer."""
    source, mesh = spec.placements, spec.mesh
    if spec.tensor_meta is None or len(source) != len(target):
        return False
    for p in (*source, *target):
        if type(p) not in (Shard, Replicate, Partial):
            return False
        if isinstance(p, Shard) and not 0 <= p.dim < len(spec.shape):
            return False
    if any(p.is_partial() and p != before for before, p in zip(source, target, strict=True)):
        return False
    # Reductions of two kinds do not commute.
    ops = {p.reduce_op for p in source if isinstance(p, Partial)}
    if len(ops) > 1 or not ops.issubset(_OPS):
        return False
    return (
        _private.is_plain(local)
        and _shards.in_mesh_order(spec)
        and runs_on_densecoll(mesh, local.device)
        and _numbering(mesh)[0]  # Otherwise a rank's index in a group is not its coordinate.
    )


def moved(
    local: Tensor, spec: DTensorSpec, target: Sequence[Placement], order: Sequence[int]
) -> Tensor:
    """This rank's shard under `target`. It is `local` itself if no rank's shard changes."""
    mesh, shape = spec.mesh, list(spec.shape)
    sizes = [mesh.size(axis) for axis in range(mesh.ndim)]
    before, after = _state(spec.placements, sizes), _state(target, sizes)
    # Axes that take no part count as replicated, and a dim that they shard as this rank's part.
    for entry in set(before):
        axes = [axis for axis, found in enumerate(before) if found == entry]
        kept = [axis for axis in axes if after[axis] == entry]
        if entry >= 0:
            if kept != axes or after.count(entry) != len(axes):
                continue
            if local.dim() == len(shape):
                shape[entry] = local.size(entry)
            else:  # An empty shard may have any shape.
                shape[entry] = len(_shards.span_of(shape[entry], mesh, axes))
        for axis in kept:
            before[axis] = after[axis] = REPLICATED
    if before == after:
        return local
    ops = [p.reduce_op.upper() for p in spec.placements if isinstance(p, Partial)]
    return torch.ops.densecoll.reshard(  # type: ignore[no-any-return]
        _opaque(local.detach()),
        shape,
        before,
        after,
        ops[0] if ops else "",
        sizes,
        mesh.get_coordinate(),
        [mesh.get_group(axis).group_name for axis in range(mesh.ndim)],
        _numbering(mesh)[1] and mesh.size() == dist.get_world_size(),
        list(order),
    )


def _state(placements: Sequence[Placement], sizes: Sequence[int]) -> list[int]:
    return [
        REPLICATED if size == 1 or p.is_replicate() else p.dim if isinstance(p, Shard) else PARTIAL
        for p, size in zip(placements, sizes, strict=True)
    ]
