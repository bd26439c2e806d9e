"""The input of a spatial operator on one rank, and how such an operator runs on its shards."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from collectives._api._halo import Fetch
from collectives._torch import to_local
from collectives.dtensor import _shards
from collectives.dtensor._redistribute import can_move, redistributed

# For a dim and a range of the result: the range of the input that this needs, and the index in the
# result at which the operator's output on that range begins.
Window = Callable[[int, range], tuple[range, int]]


def for_each(value: Any, dims: Sequence[int]) -> dict[int, Any]:
    """An argument such as `stride`, by dim. torch takes one value for all."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return dict(zip(dims, values * len(dims), strict=False))


def wide(x: Tensor) -> torch.dtype:
    """The dtype in which to sum `x`."""
    return torch.promote_types(x.dtype, torch.float32)


def is_channels_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and x.stride(1) == 1 and (x.stride(-1) > 1 or x.stride(0) > x.size(1))


class Operand:
    """`x`, replicated where it was partial, and along the dims in `whole`."""

    def __init__(self, x: DTensor, whole: Collection[int] = ()) -> None:
        self.mesh, self.shape, self.channels_last = x.device_mesh, x.shape, is_channels_last(x)
        if not can_move(x._local_tensor, x._spec, x.placements):
            whole = range(x.dim())  # The shards may not follow each other as the ranks do.
        self.placements = tuple(
            p if type(p) is Shard and p.dim not in whole else Replicate() for p in x.placements
        )
        self.local = self.shard_of(x, self.placements)
        shape = self.extents(x.shape)
        if list(self.local.shape) != shape:
            if self.local.numel() or math.prod(shape):
                raise ValueError(
                    f"densecoll: this rank's shard has shape {list(self.local.shape)}, where the "
                    f"global shape and placements give {shape}. Cut shards as torch.chunk does."
                )
            self.local = self.local.reshape(shape)  # torch takes any empty tensor for an empty one.

    def axes(self, dims: Iterable[int]) -> list[int]:
        """The axes that divide these dims among several ranks."""
        axes = [axis for dim in dims for axis in _shards.axes_of(self.placements, dim)]
        return [axis for axis in axes if self.mesh.size(axis) > 1]

    def span(self, dim: int, size: int) -> range:
        return _shards.span_of(size, self.mesh, self.axes([dim]))

    def extents(self, shape: Sequence[int]) -> list[int]:
        """This rank's part of a global shape. A compiler's symbols stay, where a dim is whole."""
        return [len(self.span(d, size)) if self.axes([d]) else size for d, size in enumerate(shape)]

    def shard_of(self, x: Tensor, placements: tuple[Placement, ...]) -> Tensor:
        x = _shards.distributed(x, self.mesh)
        return to_local(
            x if x.placements == placements else redistributed(x, placements), placements
        )

    def parameter(self, x: Tensor | None) -> Any:
        """All of `x`. Its gradient is summed over the shards, and placed as `x` is."""
        everywhere = (Replicate(),) * self.mesh.ndim
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            whole = redistributed(_shards.distributed(x, self.mesh), everywhere)
            return to_local(whole, self.partial())
        return self.shard_of(x, everywhere) if isinstance(x, DTensor) else x

    def partial(self) -> tuple[Placement, ...]:
        """The placements of a sum over this rank's shard."""
        return tuple(Partial() if p.is_shard() else p for p in self.placements)

    def result(
        self, local: Tensor, shape: Sequence[int], placements: tuple[Placement, ...] | None = None
    ) -> DTensor:
        placements, order = placements or self.placements, list(range(len(shape)))
        if self.channels_last and len(shape) == len(self.shape):
            order.append(order.pop(1))
        result = _shards.assembled(local, self.mesh, placements, shape, order)
        # This moves only the gradient. from_local() would too, but drop its second derivative.
        return redistributed(result, placements)

    def fetch(self, local: Tensor, dim: int, size: int, window: Window, periodic: bool) -> Tensor:
        """What this rank's part of a result of that `size` needs along `dim`."""
        axes, held, parts = self.axes([dim]), [range(self.shape[dim])], [range(size)]
        index = 0
        for axis in axes:  # These list the ranks row-major.
            ranks = self.mesh.size(axis)
            held, parts = (
                [p for s in each for p in _shards.split(s, ranks)] for each in (held, parts)
            )
            index = index * ranks + self.mesh.get_local_rank(axis)
        pairs = zip(held, parts, strict=True)
        wanted = [window(dim, part)[0] if part else has[:0] for has, part in pairs]
        if all(a.start <= b.start and b.stop <= a.stop for a, b in zip(held, wanted, strict=True)):
            return _narrowed(
                local, dim, wanted[index].start - held[index].start, len(wanted[index])
            )
        # No group spans several axes, so the later ones first join what the first has left them.
        for axis in reversed(axes):
            ranks, group = self.mesh.size(axis), self.mesh.get_group(axis).group_name
            block = _shards.span_of(self.shape[dim], self.mesh, axes[: axes.index(axis)])
            edges = [part.start for part in _shards.split(block, ranks)] + [block.stop]
            first, step = axis == axes[0], len(wanted) // ranks
            ranges = wanted[index % step :: step] if first else [block] * ranks
            ends = [r.start for r in ranges], [r.stop for r in ranges]
            rank = self.mesh.get_local_rank(axis)
            local = Fetch(dim, edges, *ends, periodic and first, False, rank, group).of(local)
        return local

    def apply(
        self,
        dims: range,
        whole: Callable[[Tensor], Tensor],
        window: Window,
        on_range: Callable[[Tensor, dict[int, range]], Tensor] | None = None,
        periodic: bool = False,
    ) -> DTensor:
        """The operator `whole`, which slides along the last dims, `dims`.

        Each rank fetches what its shard of the result needs, runs the operator on that, and keeps
        its shard. `on_range` runs in the operator's place, and is told that shard's ranges.
        """
        # On a batch of no samples, torch checks the arguments and gives the result's shape.
        sample = self.shape[max(0, dims.start - 1) :]
        shape = [*self.shape[: -len(sample)], *whole(self.local.new_empty(0, *sample)).shape[1:]]
        local, spans = self.local, {d: self.span(d, shape[d]) for d in dims if self.axes([d])}
        for dim in spans:
            local = self.fetch(local, dim, shape[dim], window, periodic)
        if not local.numel() and 0 in self.extents(shape):
            # torch refuses an empty plane, but this rank too has to take part in backward.
            return self.result(whole(local.reshape(0, *sample)).reshape(self.extents(shape)), shape)
        local = on_range(local, spans) if on_range and spans else whole(local)
        for dim, span in spans.items():
            local = _narrowed(local, dim, span.start - window(dim, span)[1], len(span))
        return self.result(local, shape)


def _narrowed(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """narrow(), without the copy that its backward would make of all of `x`."""
    return x if length == x.size(dim) else x.narrow(dim, start, length)
