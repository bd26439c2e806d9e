"""The operator `torch.ops.densecoll.fetch`, which gives each rank a range of a sharded dimension,
and the halo exchange on it.

Rank r holds the indices from `edges[r]` to `edges[r + 1]`, and wants those from `starts[r]` to
`stops[r]`. Beyond the edges lie zeros, or with `periodic` the same indices again. The gradient is
the same operator in `reverse`: each range goes back to its owners, which add up what they get.

The ranges travel as views in one batch of messages, so a rank deals only with its neighbours.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from collectives._api import _arguments, _calls, _shapes
from collectives._api._arguments import Group, Sizes
from collectives._api._collectives import Collective
from collectives._api._ops import _opaque, define_ordered, extents_of_peers
from collectives._torch import group_named

_TAG = 0x48414C4F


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
    dim = _arguments.dimension(x, dim, "dim")
    widths = width if isinstance(width, (tuple, list)) else (width, width)
    if len(widths) != 2 or not all(isinstance(each, int) and each >= 0 for each in widths):
        raise ValueError(f"densecoll: width is {width!r}, but must be one or two ints from 0.")
    if _arguments.is_auto(sizes):
        sizes = extents_of_peers(x, [x.size(dim)], name)
    extents = [x.size(dim)] * ranks if sizes is None else sizes
    extents = _arguments.listed_sizes(extents, ranks, "sizes")
    Collective("all_gather", 0, [], dim, extents, rank, "SUM", 1.0, None, name).check(x)
    edges = [0, *itertools.accumulate(extents)]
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
        result: Tensor = torch.ops.densecoll.fetch(_opaque(x), *self, _shapes.memory_order(x))
        return result


def _allocate(x: Tensor, *arguments: Any) -> Tensor:
    call = Fetch(*arguments[:-1])
    starts, stops = (call.edges, call.edges[1:]) if call.reverse else (call.starts, call.stops)
    shape = _shapes.resized(x.shape, call.dim, stops[call.rank] - starts[call.rank])
    return _shapes.allocated(shape, arguments[-1], x.dtype, x)


def _run(x: Tensor, *arguments: Any) -> Tensor:
    call, x, out = Fetch(*arguments[:-1]), _calls.resolved(x.detach()), _allocate(x, *arguments)
    dim, rank, period = call.dim, call.rank, call.edges[-1] - call.edges[0]
    held = list(itertools.pairwise(call.edges))
    wanted = list(zip(call.starts, call.stops, strict=True))
    sources, targets = (wanted, held) if call.reverse else (held, wanted)

    def overlap(tensor: Tensor, own: Sequence[int], other: Sequence[int], shift: int = 0) -> Tensor:
        """Of `tensor`, which has the range `own`, the view that also lies in `other`."""
        start, stop = (max(0, end + shift - own[0]) for end in other)
        return tensor[(*[slice(None)] * dim, slice(start, stop))]

    source, target = sources[rank], targets[rank]
    kept = overlap(out, target, source).copy_(overlap(x, source, target))
    before = min(max(0, source[0] - target[0]), out.size(dim))
    for margin in out.tensor_split([before, before + kept.size(dim)], dim)[::2]:
        margin.zero_()

    laps = range(1)
    if call.periodic and period:
        laps = range(min(call.starts) // period, max(call.stops) // period + 1)
    leaving, places = [], []
    for lap, peer in itertools.product(laps, range(len(held))):
        shift = -lap * period if call.reverse else lap * period
        if lap or peer != rank:
            leaving.append((peer, overlap(x, source, targets[peer], -shift)))
            places.append((peer, overlap(out, target, sources[peer], shift)))
    leaving, places = ([m for m in each if m[1].numel()] for each in (leaving, places))
    if not leaving and not places:  # On NCCL, the peers' first batch would wait for this rank.
        leaving, places = [(rank, x.new_zeros(1))], [(rank, x.new_zeros(1))]
    arriving = [(peer, torch.empty_like(p) if call.reverse else p) for peer, p in places]
    group = group_named(call.group)
    messages = [
        dist.P2POp(move, part, group=group, tag=_TAG, group_peer=peer)
        for move, parts in [(dist.irecv, arriving), (dist.isend, leaving)]
        for peer, part in parts
    ]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    if call.reverse:
        for (_, place), (_, part) in zip(places, arriving, strict=True):
            place.add_(part)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, dim, edges, starts, stops, periodic, reverse, rank, group, _ = inputs
    ctx.back = Fetch(dim, edges, starts, stops, periodic, not reverse, rank, group)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.back.of(gradient), *[None] * (len(ctx.back) + 1)


define_ordered(
    "fetch(Tensor x, int dim, SymInt[] edges, SymInt[] starts, SymInt[] stops, bool periodic, "
    "bool reverse, int rank, str group, int[] order) -> Tensor",
    _run,
    _allocate,
    (torch.Tag.needs_exact_strides,),
)
torch.library.register_autograd("densecoll::fetch", _gradients, setup_context=_save)
