"""Which part of attention's result a rank computes, and what it needs of each operand."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from collectives.dtensor import _shards


@dataclass(frozen=True)
class Work:
    """How the result is sharded. Its dims and an operand's are matched from the last one back.

    Of an operand's dims, the first `follows` are cut as the result's are, and the rest are needed
    whole: the features, and the positions of keys.
    """

    mesh: DeviceMesh
    placements: Sequence[Placement]
    shape: Sequence[int]

    @classmethod
    def following(cls, query: DTensor, shape: Sequence[int]) -> "Work":
        added = len(shape) - query.dim()
        free = [d for d in range(query.dim() - 1) if query.size(d) == shape[added + d]]
        placements = [
            Shard(added + p.dim) if isinstance(p, Shard) and p.dim in free else Replicate()
            for p in query.placements
        ]
        return cls(query.device_mesh, placements, shape)

    @functools.cached_property
    def spans(self) -> list[range]:
        """This rank's indices along each dim."""
        axes = [_shards.axes_of(self.placements, dim) for dim in range(len(self.shape))]
        return [_shards.span_of(n, self.mesh, a) for n, a in zip(self.shape, axes, strict=True)]

    def with_rows(self, rows: int) -> "Work":
        return Work(self.mesh, self.placements, [*self.shape[:-2], rows, self.shape[-1]])

    def sequence_axes(self) -> list[int]:
        """The axes of several ranks that shard the rows."""
        axes = _shards.axes_of(self.placements, len(self.shape) - 2)
        return [axis for axis in axes if self.mesh.size(axis) > 1]

    def missing(self, x: DTensor, follows: int) -> list[int]:
        """The axes along which some rank needs more of `x` than it has."""
        added = len(self.shape) - x.dim()
        found = []
        for dim in range(x.dim()):
            axes = _shards.axes_of(x.placements, dim)
            aligned = self._aligned(x.size(dim), axes, added + dim) if added + dim < follows else 0
            found += axes[aligned:]
        return found

    def needs_peers_sizes(self, x: DTensor, axis: int) -> bool:
        """Whether this rank's result would be wrong if a peer's shard had another size."""
        ours, dims = self.placements[axis], len(self.shape)
        if not isinstance(ours, Shard):
            return x.placements[axis].is_shard()
        if ours.dim == dims - 2 or axis in self.missing(x, dims - 2):
            return True
        dim = ours.dim - dims + x.dim()
        return not x.placements[axis].is_shard() and dim >= 0 and x.size(dim) > 1

    def fetch(self, x: DTensor, follows: int) -> Tensor:
        """What this rank needs of `x`, with as many dims as the result."""
        missing = self.missing(x, follows)
        divided = [axis for axis, p in enumerate(self.placements) if isinstance(p, Shard)]
        added = len(self.shape) - x.dim()
        local = _shards.gathered(x, missing, divided)[(None,) * added]
        placements = _shards.replicated_along(x.placements, missing)
        for dim in range(added, follows):
            size, span = x.size(dim - added), self.spans[dim]
            held = _shards.span_of(size, self.mesh, _shards.axes_of(placements, dim - added))
            needed = sources(span, self.shape[dim], size)
            if needed != held:
                local = local.narrow(dim, needed.start - held.start if needed else 0, len(needed))
            local = in_equal_groups(local, dim, span, self.shape[dim], size)
        return local

    def batch_of(self, whole: Tensor) -> Tensor:
        """This rank's sequences, of a plain tensor."""
        for dim in range(-whole.dim(), -3):
            if whole.size(dim) > 1:
                span = self.spans[dim]
                whole = whole.narrow(dim, span.start, len(span))
        return whole

    def _aligned(self, size: int, axes: list[int], dim: int) -> int:
        """How many of an operand's `axes`, from the first, leave every rank what it needs."""
        pairs = [(range(self.shape[dim]), range(size))]
        count = 0
        for axis, ours in zip(axes, _shards.axes_of(self.placements, dim), strict=False):
            parts = self.mesh.size(axis)
            pairs = [
                pair
                for span, held in pairs
                for pair in zip(_shards.split(span, parts), _shards.split(held, parts), strict=True)
            ]
            if axis != ours or any(sources(s, self.shape[dim], size) != h for s, h in pairs):
                break
            count += 1
        return count


def sources(span: range, total: int, size: int) -> range:
    """The indices of an operand's dim of `size` that serve `span` of the result's `total`.

    Each serves an equal run: of one, of a group of heads, or of all if the dim is broadcast.
    """
    if not span:
        return range(0)
    return range(span.start * size // total, (span.stop - 1) * size // total + 1)


def in_equal_groups(x: Tensor, dim: int, span: range, total: int, size: int) -> Tensor:
    """`x` has the sources of `span`. If that starts or ends inside a group, they are repeated."""
    needed = sources(span, total, size)
    if len(needed) <= 1 or len(needed) * total == len(span) * size:
        return x
    heads = torch.arange(span.start, span.stop, device=x.device)
    return x.index_select(dim, heads * size // total - needed.start)
