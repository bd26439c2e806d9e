"""The ring: which positions a rank works on, and how tensors move between ranks.

Under a causal mask, late rows see more keys than early ones. So each rank first swaps the second
half of its shards with the rank at the opposite end of the sequence. Every rank then has an early
and a late piece, and the same work in each step. That order is known as zigzag.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from collectives.dtensor import _shards


def empty_as(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense tensor with adjacent features, whose other dims lie in memory as those of `x` do."""
    order = [*_shards.memory_order(x.stride()[:-1]), x.dim() - 1]
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


class Ring:
    """The ranks that shard a sequence. Each group splits what the one before it leaves.

    A place is a rank in each group. With no group, this rank is alone.
    """

    def __init__(self, groups: Sequence[str], zigzag: bool) -> None:
        self.groups = [_resolve_process_group(name) for name in groups]  # type: ignore[arg-type]
        self.sizes = [group.size() for group in self.groups]
        self.place = [group.rank() for group in self.groups]
        self.zigzag = zigzag and bool(groups)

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
        """The inverse. Each result has the dtype of one of `layouts`, and its order in memory."""
        if self.zigzag:
            leaving = [x.to(like.dtype) for x, like in zip(pieces[1], layouts, strict=True)]
            pieces = [pieces[0], self._swapped(leaving, length, back=True)]
        return [_joined(parts, like) for like, *parts in zip(layouts, *pieces, strict=True)]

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


class Block:
    """Tensors that go round the ring. They are for the pieces of the rank at `origin`."""

    def __init__(
        self, ring: Ring, length: int, origin: Sequence[int], pieces: list[list[Tensor]]
    ) -> None:
        self.origin, self.pieces = list(origin), pieces
        self._ring, self._length = ring, length
        self._pending: tuple[list[int], _Transfer] | None = None

    def positions(self) -> list[range]:
        return self._ring.pieces(self._length, self.origin)

    def send_on(self, axis: int | None, distance: int = 1) -> None:
        """Starts to trade the block for an earlier rank's. It may be read until wait()."""
        if axis is None:
            return
        ring = self._ring
        rank, size = ring.place[axis], ring.sizes[axis]
        origin = list(self.origin)
        origin[axis] = (origin[axis] - distance) % size
        lengths = [len(piece) for piece in ring.pieces(self._length, origin)]
        to, source = (rank + distance) % size, (rank - distance) % size
        self._pending = origin, _Transfer(ring.groups[axis], to, source, self.pieces, lengths)

    def wait(self) -> None:
        if self._pending:
            self.origin, self.pieces = self._pending[0], self._pending[1].wait()
            self._pending = None

    def return_to_origin(self) -> None:
        for axis, (rank, size) in enumerate(zip(self._ring.place, self._ring.sizes, strict=True)):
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
            dist.P2POp(call, x.detach(), group=group, group_peer=peer)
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


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    lengths = [part.size(2) for part in parts]
    shape = *parts[0].shape[:2], sum(lengths), parts[0].size(3)
    whole = empty_as(like, shape, like.dtype)
    if len(parts) == 1 and (parts[0].dtype, parts[0].stride()) == (whole.dtype, whole.stride()):
        return parts[0]
    for target, part in zip(whole.split_with_sizes(lengths, 2), parts, strict=True):
        target.copy_(part)
    return whole
