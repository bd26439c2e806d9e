"""Attention on DTensors: what each rank computes, and how its operands reach it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from collectives.dtensor import _attention_arguments as arguments
from collectives.dtensor import _shards
from collectives.dtensor._checks import checked
from collectives.dtensor._dropout import Dropout
from collectives.dtensor._local_attention import attend


def scaled_dot_product_attention(
    query: DTensor,
    key: DTensor,
    value: DTensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> DTensor:
    """`torch.nn.functional.scaled_dot_product_attention`, sharded by batch, heads or sequence.

    The result is sharded as `query` is, and each rank gathers the keys and values that it lacks.
    `attn_mask` is a DTensor or one of torch's causal biases. Dropout draws other numbers than one
    process would.
    """
    query = arguments.autocast(checked(query, "query"))
    key, value = arguments.operand(key, "key", query), arguments.operand(value, "value", query)
    shape = arguments.result_shape(query, key, value, enable_gqa)
    mask, diagonal = arguments.masking(attn_mask, is_causal, query, [*shape[:-1], key.size(-2)])
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"densecoll: dropout_p is {dropout_p}, but must be from 0 to 1.")

    like_query = query.dim() == len(shape) and query.stride(-1) == 1
    order = _shards.memory_order(query.stride()[:-1]) if like_query else range(len(shape) - 1)
    query = _shards.settled(query)
    work = _Work.following(query, shape)
    rows = len(shape) - 2
    if mask is not None:
        mask = _shards.settled(mask)
        _refuse_to_assemble(mask, work)
    local = attend(
        work.fetch(query, rows + 1),
        work.fetch(_shards.settled(key), rows),
        work.fetch(_shards.settled(value), rows),
        None if mask is None else work.fetch(mask, rows + 1),
        [len(work.span(dim)) for dim in range(len(shape))],
        None if diagonal is None else diagonal + work.span(rows).start,
        scale,
        Dropout.agreed(dropout_p, work.mesh, work.placements, query.device),
    )
    return _shards.assembled(local, work.mesh, work.placements, shape, [*order, rows + 1])


@dataclass(frozen=True)
class _Work:
    """How the result is sharded. Its dims and an operand's are matched from the last one back.

    Of an operand's dims, the first `follows` are cut as the result's are, and the rest are needed
    whole: the features, and the positions of keys.
    """

    mesh: DeviceMesh
    placements: Sequence[Placement]
    shape: Sequence[int]

    @classmethod
    def following(cls, query: DTensor, shape: Sequence[int]) -> "_Work":
        added = len(shape) - query.dim()
        free = [d for d in range(query.dim() - 1) if query.size(d) == shape[added + d]]
        placements = [
            Shard(added + p.dim) if isinstance(p, Shard) and p.dim in free else Replicate()
            for p in query.placements
        ]
        return cls(query.device_mesh, placements, shape)

    def span(self, dim: int) -> range:
        return _shards.span_of(self.shape[dim], self.mesh, _shards.axes_of(self.placements, dim))

    def missing(self, x: DTensor, follows: int) -> list[int]:
        """The axes along which some rank needs more of `x` than it has."""
        added = len(self.shape) - x.dim()
        found = []
        for dim in range(x.dim()):
            axes = _shards.axes_of(x.placements, dim)
            aligned = self._aligned(x.size(dim), axes, added + dim) if added + dim < follows else 0
            found += axes[aligned:]
        return found

    def fetch(self, x: DTensor, follows: int) -> Tensor:
        """What this rank needs of `x`, with as many dims as the result."""
        missing = self.missing(x, follows)
        divided = [axis for axis, p in enumerate(self.placements) if isinstance(p, Shard)]
        added = len(self.shape) - x.dim()
        local = _shards.gathered(x, missing, divided)[(None,) * added]
        placements = _shards.replicated_along(x.placements, missing)
        for dim in range(added, follows):
            size, span = x.size(dim - added), self.span(dim)
            held = _shards.span_of(size, self.mesh, _shards.axes_of(placements, dim - added))
            needed = _sources(span, self.shape[dim], size)
            if needed != held:
                local = local.narrow(dim, needed.start - held.start if needed else 0, len(needed))
            if len(needed) > 1 and len(needed) * self.shape[dim] != len(span) * size:
                # The query's heads here start or end inside a group, so the groups are unequal.
                heads = torch.arange(span.start, span.stop, device=local.device)
                local = local.index_select(dim, heads * size // self.shape[dim] - needed.start)
        return local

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
            if axis != ours or any(_sources(s, self.shape[dim], size) != h for s, h in pairs):
                break
            count += 1
        return count


def _sources(span: range, total: int, size: int) -> range:
    """The indices of an operand's dim of `size` that serve `span` of the result's `total`.

    Each serves an equal run: of one, of a group of heads, or of all if the dim is broadcast.
    """
    if not span:
        return range(0)
    return range(span.start * size // total, (span.stop - 1) * size // total + 1)


def _refuse_to_assemble(mask: DTensor, work: _Work) -> None:
    if mask.dim() < 2 or 1 in mask.shape[-2:]:
        return
    axes = [axis for back in (1, 2) for axis in _shards.axes_of(mask.placements, mask.dim() - back)]
    if any(axis in axes for axis in work.missing(mask, len(work.shape) - 1)):
        raise ValueError(
            f"densecoll: attn_mask has the placements {mask.placements}, and gathering it would "
            "build a whole mask. Shard its rows as query's are, and leave its columns whole."
        )
