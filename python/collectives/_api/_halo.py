"""The operator `torch.ops.densecoll.fetch`, which gives each rank a range of a sharded dimension,
and the halo exchange on it.

Rank r holds the indices from `edges[r]` to `edges[r + 1]`, and wants those from `starts[r]` to
`stops[r]`. Beyond the edges lie zeros, or with `periodic` the same indices again. The gradient is
the same operator in `reverse`: each range goes back to its owners, which add up what they get.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from collectives._api import _arguments, _calls, _ops, _shapes
from collectives._api._arguments import BAD_ARGUMENT, Group, Sizes
from collectives._api._collectives import AllGather


def halo_exchange(
    x: Tensor,
    dim: int,
    width: int | tuple[int, int],
    *,
    group: Group = None,
    sizes: Sizes = None,
    periodic: bool = False,
) -> Tensor:
    """`x`, between the `width` slices that come before and after it along `dim` on other ranks.

    `width` may be a pair, for before and after. Past the first and the last rank lie zeros, or with
    `periodic` the other end. `sizes` is as in all_gather(). The result has the layout of `x`.
    """
    members = _arguments.process_group(group)
    rank, ranks, name = members.rank(), members.size(), members.group_name
    will_ask = _arguments.is_auto(sizes)
    try:
        dim = _arguments.dimension(x, dim, "dim")
        widths = width if isinstance(width, (tuple, list)) else (width, width)
        if len(widths) != 2 or not all(isinstance(each, int) and each >= 0 for each in widths):
            raise ValueError(f"densecoll: width is {width!r}, but must be one or two ints from 0.")
        if will_ask:
            sizes, will_ask = _ops.extents_of_peers(x, [x.size(dim)], name), False
        extents = [x.size(dim)] * ranks if sizes is None else sizes
        extents = _arguments.listed_sizes(extents, ranks, "sizes")
        AllGather(dim, extents, rank, None, name).check(x)
    except BAD_ARGUMENT:
        _calls.tell_peers(members, "all_to_all", x, on_cpu=will_ask)
        raise
    edges = [sum(extents[:peer]) for peer in range(ranks + 1)]
    starts, stops = [e - widths[0] for e in edges[:-1]], [e + widths[1] for e in edges[1:]]
    return Fetch(dim, edges, starts, stops, periodic, False, rank, name).of(x)


class Fetch(NamedTuple):
    """The operator's arguments after x, but for the order in memory of its result."""

    dim: int
    edges: list[int]
    starts: list[int]
    stops: list[int]
    periodic: bool
    reverse: bool
    rank: int
    group: str

    def of(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.densecoll.fetch(_ops._opaque(x), *self, _shapes.memory_order(x))
        return result


def _allocate(x: Tensor, *arguments: Any) -> Tensor:
    call = Fetch(*arguments[:-1])
    starts, stops = (call.edges, call.edges[1:]) if call.reverse else (call.starts, call.stops)
    shape = _shapes.resized(x.shape, call.dim, stops[call.rank] - starts[call.rank])
    return _shapes.allocated(shape, arguments[-1], x.dtype, x)


def _run(x: Tensor, *arguments: Any) -> Tensor:
    call, x, out = Fetch(*arguments[:-1]), _calls.resolved(x), _allocate(x, *arguments)
    dim, rank, period = call.dim, call.rank, call.edges[-1] - call.edges[0]
    held, wanted = (
        list(itertools.pairwise(call.edges)),
        list(zip(call.starts, call.stops, strict=True)),
    )
    sources, targets = (wanted, held) if call.reverse else (held, wanted)

    def overlap(tensor: Tensor, own: Sequence[int], other: Sequence[int], shift: int = 0) -> Tensor:
        """Of `tensor`, which has the range `own`, the view that also lies in `other`."""
        start, stop = (max(0, end + shift - own[0]) for end in other)
        return tensor[(*[slice(None)] * dim, slice(start, stop))]

    kept = overlap(out, targets[rank], sources[rank]).copy_(
        overlap(x, sources[rank], targets[rank])
    )
    before = min(max(0, sources[rank][0] - targets[rank][0]), out.size(dim))
    for margin in out.tensor_split([before, before + kept.size(dim)], dim)[::2]:
        margin.zero_()

    # An all_to_all has one view for each peer, so each lap of a periodic dimension takes its own.
    laps = range(1)
    if call.periodic and period:
        laps = range(min(0, min(call.starts) // period), max(1, -(-max(call.stops) // period)))
    for lap in laps:
        shift = -lap * period if call.reverse else lap * period
        leaving = [overlap(x, sources[rank], target, -shift) for target in targets]
        places = [overlap(out, targets[rank], source, shift) for source in sources]
        if lap == 0:
            leaving[rank] = places[rank] = x.new_empty(0)
        arriving = list(map(torch.empty_like, places)) if call.reverse else places
        dist.all_to_all(arriving, leaving, _resolve_process_group(call.group))  # type: ignore[arg-type]
        for place, part in zip(places, arriving, strict=True):
            if call.reverse and part.numel():
                place.add_(part)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.call = Fetch(*inputs[1:-1])


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    back = ctx.call._replace(reverse=not ctx.call.reverse)
    return back.of(gradient), *[None] * (len(back) + 1)


_ops.define_ordered(
    "fetch(Tensor x, int dim, SymInt[] edges, SymInt[] starts, SymInt[] stops, bool periodic, "
    "bool reverse, int rank, str group, int[] order) -> Tensor",
    _run,
    _allocate,
    (torch.Tag.needs_exact_strides,),
)
torch.library.register_autograd("densecoll::fetch", _gradients, setup_context=_save)
