"""Which scores are visible, as tiles that a kernel takes. Tiles that are hidden are left out.

A document is a rectangle, and a causal boundary is covered by rectangles and a square, so neither
needs a mask. Where a tile has one, or its kernel builds the scores, the rows go in blocks, which
keeps memory linear in the sequence.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from collectives.dtensor._attention_kernels import CUDNN, UNFUSED

# By device, the most rows in a block, and the most elements in its mask or scores.
BLOCK_LIMITS = {"cpu": (256, 1 << 21), "cuda": (4096, 1 << 26)}
_PADDING = torch.iinfo(torch.int64).min  # The document of a key that no row sees.


class Call(NamedTuple):
    """Attention on one rank, or round the ring of `groups`. Tensors have four dims.

    `rows` and `keys` are lengths over the whole ring. Row i sees key j if the mask shows it, if
    j <= i + diagonal, and if `documents` is the same at start + i and at j. The mask has this
    rank's rows and all keys. The caller chooses `kernels`, for tiles without and with a mask, since
    backward must draw the same dropout under any sdpa_kernel.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    documents: Tensor | None
    seed: Tensor | None
    rows: int
    keys: int
    start: int
    diagonal: int | None
    scale: float
    dropout: float
    kernels: Sequence[str]
    groups: Sequence[str]
    zigzag: bool


class Tile(NamedTuple):
    batch: slice
    rows: range
    keys: range
    mask: Tensor | None
    causal: bool
    kernel: str


class _Region(NamedTuple):
    """Rows and the span of their documents' keys. A `mixed` region has several documents."""

    batch: slice
    rows: range
    keys: range
    mixed: bool


def is_padding(mask: Tensor | None) -> bool:
    """Whether the mask only says which keys of each sequence exist."""
    return mask is not None and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1)


def lengths_of(documents: Tensor) -> list[int]:
    """Empty, unless all sequences have the same unbroken documents, too long to share tiles."""
    found, lengths = documents.flatten().unique_consecutive(return_counts=True)
    few = len(found) * BLOCK_LIMITS["cpu"][0] // 4 <= documents.size(3)
    unbroken = len(documents) == 1 and len(found.unique()) == len(found)
    return lengths.tolist() if few and unbroken else []


class Tiling:
    """The tiles of a call. The host reads the documents and the padding to find them."""

    def __init__(self, call: Call, of_mask: bool = False) -> None:
        self.call, self.mask = call, None if is_padding(call.mask) else call.mask
        self.most_rows, self.most_elements = BLOCK_LIMITS["cpu" if call.query.is_cpu else "cuda"]
        # A mask's gradient comes as large as the scores. Dropout needs one tiling in both passes.
        self.builds_scores = self.mask is not None and (of_mask or call.dropout > 0)
        self.regions = [_Region(slice(None), range(call.rows), range(call.keys), False)]
        if 0 in (*call.query.shape[:2], call.value.size(3), call.rows, call.keys):
            self.regions = []
        elif call.documents is not None or is_padding(call.mask):
            self.of_rows, self.of_keys = _documents(call)
            count = len(self.of_keys)
            batches = [slice(b, b + 1) for b in range(count)] if count > 1 else [slice(None)]
            self.regions = [region for batch in batches for region in self._regions(batch)]
        # With documents, how far before itself a row may look.
        spans = [rows.stop - keys.start for _, rows, keys, _ in self.regions]
        self.reach = math.inf if call.documents is None else max(spans, default=0)

    def tiles(self, rows: range, keys: range) -> Iterator[Tile]:
        """Those that cover the visible scores of these rows and keys."""
        diagonal = self.call.keys if self.call.diagonal is None else self.call.diagonal
        for region in self.regions:
            own, seen = _common(region.rows, rows), _common(region.keys, keys)
            if not own or not seen:
                continue
            masked = region.mixed or self.mask is not None
            kernel = self.call.kernels[masked]
            step = self._block_rows(region, kernel, len(seen))
            for first in range(0, len(own), step):
                for i, j, causal in below_diagonal(own[first : first + step], seen, diagonal):
                    # cuDNN refuses a single row or key, whose scores are few.
                    name = UNFUSED if kernel == CUDNN and 1 in (len(i), len(j)) else kernel
                    tile = Tile(region.batch, i, j, None, causal, name)
                    if not masked:
                        yield tile
                    elif not _hides_all(mask := self._mask(tile, region.mixed, rows)):
                        yield tile._replace(mask=mask, causal=False)

    def _regions(self, batch: slice) -> Iterator[_Region]:
        spans: dict[int, range] = {}
        broken = set()  # The documents that have other keys among theirs.
        for document, run in _runs(self.of_keys[batch][0]):
            if document in spans:
                broken.add(document)
            spans[document] = range(spans.get(document, run).start, run.stop)
        # Short documents share a tile and a mask, since a tile each would cost more.
        packs: list[list[tuple[int, range]]] = []
        for document, run in _runs(self.of_rows[batch][0]):
            if not packs or run.stop - packs[-1][0][1].start > self.most_rows // 4:
                packs.append([])
            packs[-1].append((document, run))
        for pack in packs:
            if seen := [spans[document] for document, _ in pack if document in spans]:
                keys = range(min(span.start for span in seen), max(span.stop for span in seen))
                mixed = len(pack) > 1 or pack[0][0] in broken
                yield _Region(batch, range(pack[0][1].start, pack[-1][1].stop), keys, mixed)

    def _block_rows(self, region: _Region, kernel: str, keys: int) -> int:
        if kernel == UNFUSED or self.builds_scores:
            planes = math.prod(self.call.query[region.batch].shape[:2])
        elif self.mask is not None or region.mixed:
            planes = 1 if self.mask is None else math.prod(self.mask.shape[:2])
        else:
            return len(region.rows)
        return max(1, min(self.most_rows, self.most_elements // (planes * keys)))

    def _mask(self, tile: Tile, mixed: bool, rows: range) -> Tensor:
        """All that hides scores of the tile, in one mask."""
        device, shown = self.call.query.device, []
        if mixed:
            of_rows, of_keys = (
                documents[tile.batch, span.start : span.stop].to(device, non_blocking=True)
                for documents, span in [(self.of_rows, tile.rows), (self.of_keys, tile.keys)]
            )
            shown.append(of_rows[:, None, :, None] == of_keys[:, None, None, :])
        if tile.causal:
            shape = len(tile.rows), len(tile.keys)
            shown.append(torch.ones(shape, dtype=torch.bool, device=device).tril_())
        mask = shown.pop(0) if self.mask is None else part_of(self.mask, tile, rows)
        for each in shown:
            mask = mask & each if mask.dtype == torch.bool else mask.where(each, -math.inf)
        return mask


def part_of(mask: Tensor, tile: Tile, rows: range) -> Tensor:
    """A view of a mask that is for `rows`. The dims that it broadcasts stay whole."""
    own = slice(tile.rows.start - rows.start, tile.rows.stop - rows.start)
    parts = tile.batch, slice(None), own, slice(tile.keys.start, tile.keys.stop)
    return mask[tuple(p if n > 1 else slice(None) for p, n in zip(parts, mask.shape, strict=True))]


def below_diagonal(rows: range, keys: range, diagonal: int) -> list[tuple[range, range, bool]]:
    """The rows and keys of tiles that cover j <= i + diagonal, and whether each is causal."""
    rows = _common(rows, range(keys.start - diagonal, rows.stop))
    square = _common(keys, range(rows.start + diagonal, rows.stop + diagonal))
    left = _common(keys, range(rows.start + diagonal + (len(square) == 1)))
    square = square if len(square) > 1 else range(0)  # All rows see a single key.
    side = len(square)
    tiles = [(rows, left, False), (rows[:side], square, True), (rows[side:], square, False)]
    return [tile for tile in tiles if tile[0] and tile[1]]


def _documents(call: Call) -> tuple[Tensor, Tensor]:
    """Those of the rows and of the keys, for each sequence of the batch or for all."""
    of_keys = torch.zeros(1, call.keys, dtype=torch.int64, device="cpu")
    of_rows = of_keys.new_zeros(1, call.rows)
    if call.documents is not None:
        of_keys = call.documents[:, 0, 0].to("cpu", torch.int64)
        of_rows = of_keys[:, call.start : call.start + call.rows]
    if call.mask is not None and is_padding(call.mask):
        of_keys = of_keys.where(call.mask[:, 0, 0].cpu(), _PADDING)
    return of_rows.expand(len(of_keys), -1), of_keys


def _runs(documents: Tensor) -> Iterator[tuple[int, range]]:
    values, lengths = documents.unique_consecutive(return_counts=True)
    bounds = itertools.pairwise([0, *lengths.cumsum(0).tolist()])
    return zip(values.tolist(), itertools.starmap(range, bounds), strict=True)


def _hides_all(mask: Tensor) -> bool:
    """Asking a GPU would cost more than the tile."""
    return mask.is_cpu and bool(mask.max() == (-math.inf if mask.is_floating_point() else False))


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
