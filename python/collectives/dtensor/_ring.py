"""The ring: which positions a rank works on, and how tensors move between ranks.

Under a causal mask, late rows see more keys than early ones. So each rank first swaps the second
half of its shards with the rank at the opposite end of the sequence. Every rank then has an early
and a late piece, and the same work in each step. That order is known as zigzag.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from collectives.dtensor import _shards

# The keys go round in this many slices, one after another. More would save more memory for blocks
# and their gradients, and cost more messages and smaller tiles.
LAPS = 2
# Keeps the ring's messages apart from those that the program has pending on the same group.
_TAG = 0x52494E47


def empty_as(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense tensor with adjacent features, whose other dims lie in memory as those of `x` do."""
    return torch.empty_permuted(shape, _order(x), dtype=dtype, device=x.device)


def _order(x: Tensor) -> list[int]:
    return [*_shards.memory_order(x.stride()[:-1]), x.dim() - 1]


class Ring:
    """The ranks that shard a sequence. Each group splits what the one before it leaves.

    A place is a rank in each group. With no group, this rank is alone.
    """

    def __init__(self, groups: Sequence[str], zigzag: bool) -> None:
        self.groups = [_resolve_process_group(name) for name in groups]  # type: ignore[arg-type]
        self.sizes = [group.size() for group in self.groups]
        self.place = [group.rank() for group in self.groups]
        self.zigzag = zigzag and bool(groups)
        self.laps = LAPS if groups else 1

    def steps(self) -> list[int | None]:
        """For each step, the axis along which blocks then move on. None is for the last step."""
        strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        moves = [
            next(axis for axis, stride in enumerate(strides) if step % stride == 0)
            for step in range(1, math.prod(self.sizes))
        ]
        return [*moves, None]

    def pieces(self, length: int, place: Sequence[int]) -> list[range]:
        """The positions that the rank at `place` works on."""
        own = self._shard(length, place)
        if not self.zigzag:
            return [own]
        opposite = [size - 1 - rank for size, rank in zip(self.sizes, place, strict=True)]
        return [_halves(own)[0], _halves(self._shard(length, opposite))[1]]

    def to_pieces(self, shards: Sequence[Tensor], length: int) -> list[list[Tensor]]:
        """For each of this rank's pieces, that part of every tensor."""
        if not self.zigzag:
            return [list(shards)]
        half = len(self.pieces(length, self.place)[0])
        leaving = [x[:, :, half:] for x in shards]
        return [[x[:, :, :half] for x in shards], self._swapped(leaving, length, back=False)]

    def to_shards(
        self, pieces: Sequence[Sequence[Tensor]], length: int, layouts: Sequence[Tensor]
    ) -> list[Tensor]:
        """The inverse. Each result is like one of `layouts`."""
        if self.zigzag:
            leaving = [x.to(like.dtype) for x, like in zip(pieces[1], layouts, strict=True)]
            pieces = [pieces[0], self._swapped(leaving, length, back=True)]
        return [joined(parts, like) for like, *parts in zip(layouts, *pieces, strict=True)]

    def _shard(self, length: int, place: Sequence[int]) -> range:
        span = range(length)
        for size, rank in zip(self.sizes, place, strict=True):
            span = _shards.split(span, size)[rank]
        return span

    def _swapped(self, halves: list[Tensor], length: int, back: bool) -> list[Tensor]:
        """The second halves of the opposite rank. They take one hop along each axis."""
        opposite = [size - 1 - rank for size, rank in zip(self.sizes, self.place, strict=True)]
        start, end = (opposite, self.place) if back else (self.place, opposite)
        for axis, (group, peer) in enumerate(zip(self.groups, opposite, strict=True)):
            if peer != group.rank():
                owner = end[: axis + 1] + start[axis + 1 :]
                arriving = len(_halves(self._shard(length, owner))[1])
                (halves,) = _Transfer(group, peer, peer, [halves], [arriving]).wait()
        return halves


@dataclass
class Block:
    """Tensors that go round the ring. They are for one lap's slice of the pieces at `origin`."""

    ring: Ring
    length: int
    lap: int
    origin: list[int]
    pieces: list[list[Tensor]]
    _pending: "tuple[list[int], _Transfer] | None" = field(default=None, init=False)

    @classmethod
    def first(cls, ring: Ring, length: int, lap: int, pieces: list[list[Tensor]]) -> "Block":
        """The one that starts here, given this rank's whole pieces."""
        cuts = [_shards.split(range(piece[0].size(2)), ring.laps)[lap] for piece in pieces]
        slices = [
            [x[:, :, cut.start : cut.stop] for x in piece]
            for cut, piece in zip(cuts, pieces, strict=True)
        ]
        return cls(ring, length, lap, ring.place, slices)

    def positions(self, origin: Sequence[int] | None = None) -> list[range]:
        pieces = self.ring.pieces(self.length, origin or self.origin)
        return [_shards.split(piece, self.ring.laps)[self.lap] for piece in pieces]

    def send_on(self, axis: int | None, distance: int = 1) -> None:
        """Starts to trade the block for an earlier rank's. It may be read until wait()."""
        if axis is None:
            return
        ring = self.ring
        rank, size = ring.place[axis], ring.sizes[axis]
        origin = list(self.origin)
        origin[axis] = (origin[axis] - distance) % size
        lengths = [len(piece) for piece in self.positions(origin)]
        to, source = (rank + distance) % size, (rank - distance) % size
        self._pending = origin, _Transfer(ring.groups[axis], to, source, self.pieces, lengths)

    def wait(self) -> None:
        if self._pending:
            self.origin, self.pieces = self._pending[0], self._pending[1].wait()
            self._pending = None

    def return_to_origin(self) -> None:
        for axis, (rank, size) in enumerate(zip(self.ring.place, self.ring.sizes, strict=True)):
            if distance := (self.origin[axis] - rank) % size:
                self.send_on(axis, distance)
                self.wait()


class _Transfer:
    """Sends pieces, and receives as many of the given lengths. Both ends skip the empty ones."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        to: int,
        source: int,
        leaving: Sequence[Sequence[Tensor]],
        lengths: Sequence[int],
    ) -> None:
        self._arriving = [
            [x.new_empty(*x.shape[:2], length, x.size(3)) for x in piece]
            for piece, length in zip(leaving, lengths, strict=True)
        ]
        directions = (dist.irecv, source, self._arriving), (dist.isend, to, leaving)
        self._messages = [
            dist.P2POp(call, x.detach(), group=group, tag=_TAG, group_peer=peer)
            for call, peer, pieces in directions
            for piece in pieces
            for x in piece
            if x.numel()
        ]
        self._works = dist.batch_isend_irecv(self._messages) if self._messages else []

    def wait(self) -> list[list[Tensor]]:
        for work in self._works:
            work.wait()
        return self._arriving


def _halves(span: range) -> list[range]:
    return _shards.split(span, 2)


def joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    """The parts, one after another. The result has the dtype and the order in memory of `like`."""
    lengths = [part.size(2) for part in parts]
    shape = *parts[0].shape[:2], sum(lengths), parts[0].size(3)
    strides = torch.empty_permuted(shape, _order(like), device="meta").stride()
    if len(parts) == 1 and (parts[0].dtype, parts[0].stride()) == (like.dtype, strides):
        return parts[0]
    whole = empty_as(like, shape, like.dtype)
    for target, part in zip(whole.split_with_sizes(lengths, 2), parts, strict=True):
        target.copy_(part)
    return whole
