"""The operator `torch.ops.densecoll.reshard`, which runs a plan of _plan.py on this rank's shard.

All of a plan is one operator. Its steps write into views of the result, which compiled code could
not do, and a rank that runs compiled code makes the same calls as one that does not.
"""

import hashlib
import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from collectives._api import _calls, _shapes
from collectives._api._functional import all_gather, all_reduce, all_to_all, reduce_scatter
from collectives._api._info import backend_of
from collectives._api._ops import define_ordered
from collectives._torch import group_named, subgroup
from collectives.dtensor import _plan
from collectives.dtensor._plan import PARTIAL, REPLICATED, State
from collectives.dtensor._shards import split

_Block: TypeAlias = list[range]  # The global indices that a shard holds, for each dim.
# What _spanning_group() has made under each default group, by the names of the mesh's groups.
_spanning: weakref.WeakKeyDictionary[Any, dict[tuple[str, ...], str]] = weakref.WeakKeyDictionary()


def _extents(block: _Block) -> list[int]:
    return [len(span) for span in block]


def _view(x: Tensor, held: _Block, wanted: _Block) -> Tensor:
    """Of `x`, which holds the block `held`, the part `wanted`."""
    for dim, (has, wants) in enumerate(zip(held, wanted, strict=True)):
        if len(wants) != len(has):
            x = x.narrow(dim, wants.start - has.start if wants else 0, len(wants))
    return x


def _shared(x: Tensor, held: _Block, other: _Block) -> Tensor:
    pairs = zip(held, other, strict=True)
    return _view(x, held, [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs])


@dataclass(frozen=True)
class _Call:
    """The operator's arguments after x."""

    shape: Sequence[int]
    source: Sequence[int]
    target: Sequence[int]
    op: str  # The name of the ReduceOp, for the axes that are partial.
    sizes: Sequence[int]
    coordinate: Sequence[int]
    groups: Sequence[str]  # One for each axis.
    is_whole_job: bool  # The mesh has all ranks of the default group, row-major.
    order: list[int]  # The result's dims, from the outermost in memory.

    def block(self, state: Sequence[int], coordinate: Sequence[int]) -> _Block:
        block = [range(extent) for extent in self.shape]
        for dim, size, index in zip(state, self.sizes, coordinate, strict=True):
            if dim >= 0:
                block[dim] = split(block[dim], size)[index]
        return block

    def new(self, like: Tensor, extents: Sequence[int]) -> Tensor:
        return _shapes.allocated(extents, self.order, like.dtype, like)


def _step(call: _Call, x: Tensor, out: Tensor, axis: int, before: int, after: int) -> None:
    group = group_named(call.groups[axis])

    def parts(whole: Tensor, dim: int) -> list[int] | None:
        """None for equal parts, which allow a direct call."""
        length, ranks = whole.size(dim), call.sizes[axis]
        return _extents(split(range(length), ranks)) if length % ranks else None

    if before == PARTIAL:
        op = getattr(dist.ReduceOp, call.op)
        if after == REPLICATED:
            all_reduce(x, op=op, group=group, out=out)
        else:
            reduce_scatter(x, after, op=op, group=group, out=out, sizes=parts(x, after))
    elif after == REPLICATED:
        all_gather(x, before, group=group, out=out, sizes=parts(out, before))
    else:
        leaving, arriving = parts(x, after), parts(out, before)
        all_to_all(
            x, after, before, group=group, out=out, split_sizes=leaving, concat_sizes=arriving
        )


def _axis_by_axis(call: _Call, x: Tensor, result: Tensor, held: _Block, wanted: _Block) -> None:
    state: State = tuple(call.source)
    target, in_result = tuple(call.target), False
    for axis, following in _plan.steps(state, target, tuple(call.sizes)):
        block = call.block(following, call.coordinate)
        if state[axis] == REPLICATED:
            x = _view(x, held, block)
        else:
            # Once a shard lies within the result, only all_gather and all_reduce remain, and both
            # work in place.
            in_result = _plan.lies_within(following, target)
            out = _view(result, wanted, block) if in_result else call.new(x, _extents(block))
            _step(call, x, out, axis, state[axis], following[axis])
            x = out
        state, held = following, block
    if not in_result:
        result.copy_(x)


def _spanning_group(call: _Call, x: Tensor) -> dist.ProcessGroup:
    """A group of all ranks that serves this mesh alone, since other threads may be using the
    program's. All ranks make it at the first call.
    """
    made = _spanning.setdefault(dist.group.WORLD, {})
    axes: tuple[Any, ...] = tuple(call.groups)
    if axes not in made:
        # Each rank knows only the names of its own groups, so all take the greatest digest.
        digest = int.from_bytes(hashlib.sha256(repr(axes).encode()).digest()[:7], "little")
        for axis in axes:
            digest = max(_calls.exchange_extents(x, [digest], axis).tolist())
        timeout = backend_of(group_named(axes[0]), x.device).options._timeout  # type: ignore[attr-defined]
        ranks = list(range(dist.get_world_size()))
        made[axes] = subgroup(f"redistribute-{digest:x}", ranks, timeout).group_name
    return group_named(made[axes])


def _at_once(call: _Call, x: Tensor, result: Tensor, held: _Block, wanted: _Block) -> None:
    """One collective among all the ranks of the mesh."""
    group = _spanning_group(call, x)
    peers = list(itertools.product(*map(range, call.sizes)))
    if PARTIAL in call.source:
        parts = [_view(x, held, call.block(call.target, peer)) for peer in peers]
        dist.reduce_scatter(result, parts, getattr(dist.ReduceOp, call.op), group)
        return
    # Of the replicas of a shard, each serves the ranks that have its own index along that axis.
    replicated = [axis for axis, entry in enumerate(call.source) if entry == REPLICATED]
    leaving, arriving = ([x.new_empty(0)] * len(peers) for _ in range(2))
    for rank, peer in enumerate(peers):
        if all(peer[axis] == call.coordinate[axis] for axis in replicated):
            leaving[rank] = _shared(x, held, call.block(call.target, peer))
            arriving[rank] = _shared(result, wanted, call.block(call.source, peer))
    dist.all_to_all(arriving, leaving, group)


def _goes_at_once(call: _Call) -> bool:
    if not call.is_whole_job:
        return False
    if not _plan.has_intermediates(tuple(call.source), tuple(call.target), tuple(call.sizes)):
        return False
    axes = zip(call.source, call.target, call.sizes, strict=True)
    return PARTIAL not in call.source or all(
        before == PARTIAL and after >= 0 for before, after, size in axes if size > 1
    )


def _refuse(call: _Call, x: Tensor, held: _Block) -> None:
    source, target = tuple(call.source), tuple(call.target)
    moves = _plan.steps(source, target, tuple(call.sizes))
    axes = [axis for axis, _ in moves if source[axis] != REPLICATED]
    if _goes_at_once(call):
        _calls.tell_peers(_spanning_group(call, x), "all_to_all", x)
    elif axes:
        _calls.tell_peers(group_named(call.groups[axes[0]]), "all_to_all", x)
    raise ValueError(
        f"densecoll: cannot redistribute a DTensor whose shard on this rank has shape "
        f"{list(x.shape)}, where its global shape and placements give {_extents(held)}. Cut shards "
        "as torch.chunk does, and if they are uneven, pass shape and stride to DTensor.from_local."
    )


def _run(x: Tensor, *arguments: Any) -> Tensor:
    call = _Call(*arguments)
    held, wanted = (call.block(state, call.coordinate) for state in (call.source, call.target))
    if list(x.shape) != _extents(held):
        if x.numel() or math.prod(_extents(held)):
            _refuse(call, x, held)
        x = x.new_empty(_extents(held))  # torch takes any empty tensor for an empty shard.
    result = call.new(x, _extents(wanted))
    (_at_once if _goes_at_once(call) else _axis_by_axis)(
        call, _calls.resolved(x), result, held, wanted
    )
    return result


def _traced(x: Tensor, *arguments: Any) -> Tensor:
    call = _Call(*arguments)
    extents: list[Any] = list(call.shape)  # They may be symbols, which range() would fix.
    for dim, size, index in zip(call.target, call.sizes, call.coordinate, strict=True):
        if dim >= 0:
            full = (extents[dim] + size - 1) // size
            left = extents[dim] - index * full
            extents[dim] = full if left >= full else left if left > 0 else 0
    return call.new(x, extents)


define_ordered(
    "reshard(Tensor x, SymInt[] shape, int[] source, int[] target, str op, int[] sizes, "
    "int[] coordinate, str[] groups, bool is_whole_job, int[] order) -> Tensor",
    _run,
    _traced,
    (torch.Tag.needs_exact_strides,),
)
