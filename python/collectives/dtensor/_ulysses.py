"""Ulysses: ranks that share a sequence trade positions for heads, attend, and trade back.

The all_to_all reads and writes the tensors where they lie, so nothing is permuted for it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from collectives._api._functional import all_to_all
from collectives.dtensor import _shards
from collectives.dtensor._attention_ops import attend
from collectives.dtensor._attention_work import Work, in_equal_groups, sources
from collectives.dtensor._tiles import Call

_HEADS, _POSITIONS = -3, -2


def attention(
    call: Call, work: Work, shard: list[int], order: list[int], mask_travels: bool
) -> Tensor:
    """This rank's `shard` of the result, with its dims in memory in that order."""
    fetched = [call.query.expand(*shard[:-1], -1), call.key, call.value, call.mask]
    operands, of_keys = [x for x in fetched if x is not None], work.with_rows(call.keys)
    mesh, trades = work.mesh, []
    for axis in reversed(work.sequence_axes()):
        group = mesh.get_group(axis)
        heads = _shares(operands[0].size(_HEADS), operands[1].size(_HEADS), group.size())
        of_query, of_key = _lengths(work, axis), _lengths(of_keys, axis)
        lengths = [of_query, of_key, of_key, of_query if mask_travels else None]
        operands = [_by_heads(x, heads, lengths[i], group) for i, x in enumerate(operands)]
        trades.append((group, of_query, [len(share) for share in heads]))

    traded = dict(zip(Call._fields, operands, strict=False))
    result = attend(call._replace(**traded), [*operands[0].shape[:-1], shard[-1]])  # type: ignore[arg-type]
    # The strides of a result with one head or none do not tell the order, so it is stated.
    result = result.permute(order)
    for group, leaving, arriving in reversed(trades):
        result = all_to_all(
            result,
            order.index(len(order) + _POSITIONS),
            order.index(len(order) + _HEADS),
            group=group,
            split_sizes=leaving,
            concat_sizes=arriving,
            memory_format=torch.contiguous_format,
        )
    return result.permute([order.index(dim) for dim in range(len(order))])


def travels(mask: DTensor | None) -> bool:
    """Whether the mask has heads, and rows that are sharded."""
    if mask is None or mask.dim() < 3 or 1 in mask.shape[_HEADS:-1]:
        return False
    return bool(_shards.axes_of(mask.placements, mask.dim() + _POSITIONS))


def _lengths(work: Work, axis: int) -> list[int]:
    """The lengths of the parts that `axis` cuts this rank's share of the sequence into."""
    rows = len(work.shape) - 2
    earlier = _shards.axes_of(work.placements[:axis], rows)
    joined = _shards.span_of(work.shape[rows], work.mesh, earlier)
    return [len(part) for part in _shards.split(joined, work.mesh.size(axis))]


def _shares(heads: int, key_heads: int, ranks: int) -> list[range]:
    """Each rank's heads. Groups stay whole, unless that would give the busiest rank more."""
    group = heads // key_heads if key_heads and heads else 1
    if -(-key_heads // ranks) * group > -(-heads // ranks):
        group = 1
    bounds = [-(-rank * (heads // group) // ranks) * group for rank in range(ranks + 1)]
    return [range(bounds[rank], bounds[rank + 1]) for rank in range(ranks)]


def _by_heads(
    x: Tensor, shares: Sequence[range], lengths: Sequence[int] | None, group: ProcessGroup
) -> Tensor:
    """The heads of `x` that serve this rank's share, over the positions of all ranks.

    With no `lengths`, `x` has those positions already.
    """
    total, size, rank = shares[-1].stop, x.size(_HEADS), group.rank()
    needed = [sources(share, total, size) for share in shares]
    if lengths is None:
        x = x.narrow(_HEADS, needed[rank].start, len(needed[rank]))
    else:
        counts = [len(heads) for heads in needed]
        if sum(counts) != size:  # A head of keys goes to each rank with some of its group.
            x = torch.cat([x.narrow(_HEADS, heads.start, len(heads)) for heads in needed], _HEADS)
        x = all_to_all(x, _HEADS, _POSITIONS, group=group, split_sizes=counts, concat_sizes=lengths)
    return in_equal_groups(x, _HEADS, shares[rank], total, size)
