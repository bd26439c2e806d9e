"""The ring: which positions a rank works on, and how tensors move between ranks.

Under a causal mask, late rows see more keys than early ones. So each rank first swaps the second
half of its shards with the rank at the opposite end of the sequence. Every rank then has an early
and a late piece, and the same work in each step. That order is known as zigzag.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from collectives._torch import group_named
from collectives.dtensor._shards import dense_strides, memory_order, split

# The keys go round in this many slices, one after another. More would save more memory for blocks
# and their gradients, and cost more messages and smaller tiles.
LAPS = 2
# Keeps the ring's messages apart from those that the program has pending on the same group.
_TAG = 0x52494E47

Visit = Callable[["Piece"], list[Tensor]]


class Piece(NamedTuple):
    """Tensors of shape (batch, heads, positions, features), for these positions of the sequence."""

    positions: range
    tensors: list[Tensor]

    def at(self, positions: range, batch: slice = slice(None)) -> list[Tensor]:
        start = positions.start - self.positions.start
        views = [x.narrow(2, start, len(positions)) for x in self.tensors]
        return views if batch == slice(None) else [x[batch] for x in views]


class Ring:
    """The ranks that shard a sequence of `length`. Each group splits what the one before it leaves.

    A place is a rank in each group. With no group, this rank is alone. `zigzag` is for causal
    attention, whose rows look back by at most `reach` positions. If that is no more than a shard,
    the work is even without a swap, and keys need only go to the next rank.
    """

    def __init__(self, groups: Sequence[str], zigzag: bool, reach: float, length: int) -> None:
        self.groups = [group_named(name) for name in groups]
        self.sizes = [group.size() for group in self.groups]
        self.place = [group.rank() for group in self.groups]
        self.opposite = self._opposite(self.place)
        near = zigzag and reach <= length // math.prod(self.sizes)
        self.steps = 2 if near and len(groups) == 1 else math.prod(self.sizes)
        self.zigzag, self.length, self.laps = zigzag and not near, length, LAPS if groups else 1

    def positions(self, place: Sequence[int]) -> list[range]:
        """Those of the pieces that the rank at `place` works on."""
        if not self.zigzag:
            return [self._shard(place)]
        return [split(self._shard(place), 2)[0], split(self._shard(self._opposite(place)), 2)[1]]

    def to_pieces(self, shards: Sequence[Tensor]) -> list[Piece]:
        own = Piece(self._shard(self.place), list(shards))
        if not self.zigzag:
            return [own]
        early, late = (Piece(half, own.at(half)) for half in split(own.positions, 2))
        return [early, self._swapped(late, self.place, self.opposite)]

    def to_shards(self, pieces: Sequence[Piece], layouts: Sequence[Tensor]) -> list[Tensor]:
        """The inverse, for as many tensors as there are `layouts`. Each result is like its own."""
        if self.zigzag:
            late = Piece(pieces[1].positions, _joined(pieces[1:], layouts))
            pieces = [pieces[0], self._swapped(late, self.opposite, self.place)]
        return _joined(pieces, layouts)

    def circulate(self, shards: Sequence[Tensor], visit: Visit) -> list[Tensor]:
        """Shows every rank's shards to `visit`, piece by piece, while the next pieces travel.

        `visit` returns a piece's gradients, or none. The result is their sum over the ranks.
        """
        pieces = self.to_pieces(shards)
        laps = [self._lap(pieces, lap, visit) for lap in range(self.laps)]
        layouts = shards[: len(laps[0][0].tensors)]
        pieces = [
            Piece(piece.positions, _joined(slices, layouts))
            for piece, *slices in zip(pieces, *laps, strict=True)
        ]
        del laps
        return self.to_shards(pieces, layouts)

    def _lap(self, pieces: Sequence[Piece], lap: int, visit: Visit) -> list[Piece]:
        """A block is a slice of each piece of one rank. Its sums follow it, one step behind."""
        origin = list(self.place)

        def slices() -> list[range]:
            return [split(positions, self.laps)[lap] for positions in self.positions(origin)]

        def passed_on(leaving: list[Piece], axis: int, distance: int = 1) -> _Transfer:
            to, source = ((self.place[axis] + d) % self.sizes[axis] for d in (distance, -distance))
            return _Transfer(self.groups[axis], to, source, leaving, slices())

        def visited(block: list[Piece], behind: _Transfer | None) -> list[Piece]:
            sums = [Piece(piece.positions, visit(piece)) for piece in block]
            for own, earlier in zip(sums, behind.wait() if behind else [], strict=False):
                for total, addend in zip(own.tensors, earlier.tensors, strict=True):
                    total += addend
            return sums

        block = [Piece(at, piece.at(at)) for piece, at in zip(pieces, slices(), strict=True)]
        behind = None
        strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        for step in range(1, self.steps):
            axis = next(axis for axis, stride in enumerate(strides) if step % stride == 0)
            origin[axis] = (origin[axis] - 1) % self.sizes[axis]
            ahead = passed_on(block, axis)
            sums, block = visited(block, behind), ahead.wait()
            behind = passed_on(sums, axis)
            del sums
        # The sums are complete, so the hops to their origin can carry them rounded.
        dtype = pieces[0].tensors[0].dtype
        block = [Piece(at, [x.to(dtype) for x in sums]) for at, sums in visited(block, behind)]
        for axis, rank in enumerate(self.place):
            distance, origin[axis] = origin[axis] - rank, rank
            if distance:
                block = passed_on(block, axis, distance).wait()
        return block

    def _opposite(self, place: Sequence[int]) -> list[int]:
        return [size - 1 - rank for size, rank in zip(self.sizes, place, strict=True)]

    def _shard(self, place: Sequence[int]) -> range:
        span = range(self.length)
        for size, rank in zip(self.sizes, place, strict=True):
            span = split(span, size)[rank]
        return span

    def _swapped(self, half: Piece, start: list[int], end: list[int]) -> Piece:
        """Trades the second half of the shard at `start` for that at `end`, a hop for each axis."""
        for axis, (group, peer) in enumerate(zip(self.groups, self.opposite, strict=True)):
            if peer != group.rank():
                arriving = split(self._shard(end[: axis + 1] + start[axis + 1 :]), 2)[1]
                (half,) = _Transfer(group, peer, peer, [half], [arriving]).wait()
        return half


class _Transfer:
    """Sends pieces, and receives as many `at` other positions. Empty ones are skipped."""

    def __init__(
        self, group: dist.ProcessGroup, to: int, source: int, leaving: list[Piece], at: list[range]
    ) -> None:
        self._arriving = [
            Piece(span, [x.new_empty(*x.shape[:2], len(span), x.size(3)) for x in piece.tensors])
            for piece, span in zip(leaving, at, strict=True)
        ]
        directions = (dist.irecv, source, self._arriving), (dist.isend, to, leaving)
        self._messages = [
            dist.P2POp(call, x.detach(), group=group, tag=_TAG, group_peer=peer)
            for call, peer, pieces in directions
            for piece in pieces
            for x in piece.tensors
            if x.numel()
        ]
        self._works = dist.batch_isend_irecv(self._messages) if self._messages else []

    def wait(self) -> list[Piece]:
        """What has arrived. The transfer then holds no memory."""
        for work in self._works:
            work.wait()
        arrived, self._arriving, self._messages, self._works = self._arriving, [], [], []
        return arrived


def empty_as(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A dense tensor with adjacent features, whose other dims lie in memory as those of `x` do."""
    return x.new_empty_strided(shape, _strides_as(x, shape), dtype=dtype)


def _strides_as(x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, [*memory_order(x.stride()[:-1]), x.dim() - 1])


def _joined(pieces: Sequence[Piece], layouts: Sequence[Tensor]) -> list[Tensor]:
    """The pieces, one after another. Each result has the dtype and memory order of its layout."""
    lengths, wholes = [len(piece.positions) for piece in pieces], []
    for like, *parts in zip(layouts, *(piece.tensors for piece in pieces), strict=False):
        shape, whole = (*parts[0].shape[:2], sum(lengths), parts[0].size(3)), parts[0]
        if (len(parts), whole.dtype, whole.stride()) != (1, like.dtype, _strides_as(like, shape)):
            whole = empty_as(like, shape)
            for target, part in zip(whole.split_with_sizes(lengths, 2), parts, strict=True):
                target.copy_(part)
        wholes.append(whole)
    return wholes
