"""Attention of some rows to some keys, cut into tiles whose results are added up.

A causal boundary is covered by rectangles and a square, so it needs no mask. Where a kernel builds
scores or converts a mask, the rows also go in blocks, which keeps memory linear in the sequence.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.dtensor._attention_kernels import Kernel, Softmax, Tile

# By device, the most rows in a block, and the most elements in its mask or scores.
BLOCK_LIMITS = {"cpu": (256, 1 << 21), "cuda": (4096, 1 << 26)}


def flat_mask(mask: Tensor, batch: Sequence[int]) -> Tensor:
    """With one batch dim, as the other operands have."""
    if math.prod(mask.shape[:-3]) > 1:
        mask = mask.expand(*batch, -1, -1, -1)
    return mask.flatten(0, -4)


@dataclass(frozen=True)
class Tiling:
    """With a `diagonal`, the row at position i sees the keys up to position i + diagonal.

    The mask has this rank's rows, all keys, and still the dims of `batch`.
    """

    kernel: Kernel
    builds_scores: bool
    diagonal: int | None
    mask: Tensor | None
    batch: Sequence[int]

    def forward(
        self, rows: range, keys: range, operands: Sequence[Tensor], running: Softmax
    ) -> None:
        """Adds to `running`. `operands` are the query at `rows`, and key and value at `keys`."""
        for own, _, tile in self._tiles(rows, keys, operands):
            _add(_rows_of(running, own), self.kernel.forward(tile))

    def backward(
        self,
        rows: range,
        keys: range,
        operands: Sequence[Tensor],
        result: Softmax,
        gradient: Tensor,
        totals: Sequence[Tensor],
    ) -> None:
        """Adds to `totals`, which are for the operands and, if there are four, for the mask."""
        for own, seen, tile in self._tiles(rows, keys, operands):
            found = self.kernel.backward(
                tile, _rows_of(result, own), gradient[:, :, own], len(totals) > 3
            )
            for total, part in zip(totals, (own, seen, seen), strict=False):
                total[:, :, part].add_(found.pop(0))
            if found:
                total = _mask_at(totals[3], own, keys[seen])
                total += found.pop().unflatten(0, self.batch).sum_to_size(total.shape)

    def _tiles(
        self, rows: range, keys: range, operands: Sequence[Tensor]
    ) -> Iterator[tuple[slice, slice, Tile]]:
        """Each tile, with its part of the rows and of the keys."""
        if not rows or not keys:
            return
        query, key, value = operands
        diagonal = len(keys) if self.diagonal is None else self.diagonal + rows.start - keys.start
        step = self._block_rows(query, len(keys))
        for first in range(0, len(rows), step):
            last = min(first + step, len(rows))
            for own, seen, causal in _visible(first, last, len(keys), diagonal):
                mask = self.mask
                if mask is not None:
                    mask = flat_mask(_mask_at(mask, own, keys[seen]), self.batch)
                tile = Tile(query[:, :, own], key[:, :, seen], value[:, :, seen], mask, causal)
                yield own, seen, tile

    def _block_rows(self, query: Tensor, keys: int) -> int:
        mask = self.mask
        if self.builds_scores or (mask is not None and mask.size(-2) > 1):
            most_rows, most_elements = BLOCK_LIMITS.get(query.device.type, BLOCK_LIMITS["cuda"])
            return max(1, min(most_rows, most_elements // (query.size(0) * query.size(1) * keys)))
        return query.size(2)


def _visible(first: int, last: int, keys: int, diagonal: int) -> list[tuple[slice, slice, bool]]:
    """What the rows from `first` to before `last` see: rows, keys, and whether a tile is causal."""
    first = max(first, -diagonal)
    if first >= last:
        return []
    corner, end = first + diagonal, min(keys, last + diagonal)
    if corner >= end - 1:
        return [(slice(first, last), slice(0, end), False)]
    below = first + end - corner
    tiles = [
        (slice(first, last), slice(0, corner), False),
        (slice(first, below), slice(corner, end), True),
        (slice(below, last), slice(corner, end), False),
    ]
    return [tile for tile in tiles if all(part.start < part.stop for part in tile[:2])]


def _mask_at(mask: Tensor, rows: slice, keys: range) -> Tensor:
    mask = mask[..., rows, :] if mask.size(-2) > 1 else mask
    return mask[..., keys.start : keys.stop] if mask.size(-1) > 1 else mask


def _rows_of(x: Softmax, rows: slice) -> Softmax:
    return Softmax(x.weighted[:, :, rows], x.shift[:, :, rows], x.total[:, :, rows])


def started(zeros: Tensor) -> Softmax:
    """Rows that have seen no key. Their shift is finite, so that no difference of two is NaN."""
    shape = *zeros.shape[:-1], 1
    return Softmax(
        zeros, zeros.new_full(shape, torch.finfo(zeros.dtype).min), zeros.new_zeros(shape)
    )


def _add(running: Softmax, tile: Softmax) -> None:
    shift = torch.maximum(running.shift, tile.shift)
    old, new = (running.shift - shift).exp_(), (tile.shift - shift).exp_()
    running.weighted.mul_(old).addcmul_(tile.weighted, new)
    running.total.mul_(old).addcmul_(tile.total, new)
    running.shift.copy_(shift)


def finish(running: Softmax) -> None:
    """Divides. A row that has seen no key gives 0, as in torch."""
    hidden = running.total == 0
    running.shift.masked_fill_(hidden, 0)
    running.weighted.div_(running.total.masked_fill_(hidden, 1))
