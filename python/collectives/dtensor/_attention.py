"""Attention on DTensors, and the strategies by which rows meet the keys of other ranks."""

from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor

from collectives.dtensor import _attention_arguments as arguments
from collectives.dtensor import _shards, _ulysses
from collectives.dtensor._attention_work import Work
from collectives.dtensor._checks import checked
from collectives.dtensor._dropout import Dropout
from collectives.dtensor._local_attention import Sequences, attend

Strategy = Literal["gather", "ring", "ulysses"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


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
    strategy: Strategy = "gather",
) -> DTensor:
    """`torch.nn.functional.scaled_dot_product_attention`, sharded by batch, heads or sequence.

    The result is sharded as `query` is. If the sequence is sharded, `strategy` says whether each
    rank gathers all keys and values, they go round a ring, or the ranks trade positions for heads.
    `attn_mask` is a DTensor or one of torch's causal biases. Dropout draws other numbers than one
    process would.
    """
    if strategy not in STRATEGIES:
        raise ValueError(
            f'densecoll: strategy is {strategy!r}, but must be "gather", "ring" or "ulysses".'
        )
    mask = arguments.causal_bias(attn_mask) or attn_mask
    result: DTensor = _attention(
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, strategy
    )
    return result


# Dynamo cannot follow all that is done with placements. The later stages trace the operators.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attention(
    query: DTensor,
    key: DTensor,
    value: DTensor,
    attn_mask: Tensor | tuple[int, int, int] | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    strategy: Strategy,
) -> DTensor:
    query = arguments.autocast(checked(query, "query"))
    key, value = arguments.operand(key, "key", query), arguments.operand(value, "value", query)
    shape = arguments.result_shape(query, key, value, enable_gqa)
    mask, diagonal = arguments.masking(attn_mask, is_causal, query, [*shape[:-1], key.size(-2)])
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"densecoll: dropout_p is {dropout_p}, but must be from 0 to 1.")

    rows = len(shape) - 2
    like_query = query.dim() == len(shape) and query.stride(-1) == 1
    order = _shards.memory_order(query.stride()[:-1]) if like_query else range(rows + 1)
    order = [*order, rows + 1]
    query = _shards.settled(query)
    work = Work.following(query, shape)
    if mask is not None:
        mask = _shards.settled(mask)
        _refuse_to_assemble(mask, work)
    key, value = _shards.settled(key), _shards.settled(value)
    _check_sizes({"query": query, "key": key, "value": value, "attn_mask": mask}, work)
    dropout = Dropout.agreed(dropout_p, work.mesh, work.placements, query.device)
    axes = work.sequence_axes()
    if not any(a in _shards.axes_of(x.placements, x.dim() - 2) for x in (key, value) for a in axes):
        strategy = "gather"  # Ranks with different rows have the same keys.

    if strategy == "ulysses":
        local = _ulysses.attention(work, order, query, key, value, mask, diagonal, scale, dropout)
        return _shards.assembled(local, work.mesh, work.placements, shape, order)
    ring, of_keys, follows = None, work, rows
    if strategy == "ring":
        groups = [work.mesh.get_group(axis).group_name for axis in axes]
        ring = Sequences(groups, shape[rows], key.size(-2))
        of_keys, follows = work.with_rows(key.size(-2)), rows + 1
    elif diagonal is not None:
        diagonal += work.span(rows).start
    local = attend(
        work.fetch(query, rows + 1),
        of_keys.fetch(key, follows),
        of_keys.fetch(value, follows),
        None if mask is None else work.fetch(mask, rows + 1),
        [len(work.span(dim)) for dim in range(len(shape))],
        diagonal,
        scale,
        dropout,
        ring,
    )
    return _shards.assembled(local, work.mesh, work.placements, shape, order)


def _check_sizes(named: dict[str, DTensor | None], work: Work) -> None:
    """Raises unless the shards are cut as Shard cuts them, also on the ranks that rely on that.

    A compiled graph checks only this rank's own, as it is traced.
    """
    operands, mesh = {name: x for name, x in named.items() if x is not None}, work.mesh
    faults = [
        f"{name} has a shard of shape {list(x._local_tensor.shape)}, but its placements need {want}"
        for name, x in operands.items()
        if (want := _shards.shape_if_wrong(x))
    ]
    # Beneath allow_in_graph, torch 2.11's is_compiling() is false.
    traced = is_fake(operands["query"]._local_tensor)
    axes = [
        axis
        for axis in range(0 if traced else mesh.ndim)
        if mesh.size(axis) > 1 and any(work.needs_peers_sizes(x, axis) for x in operands.values())
    ]
    advice = "Shards must have the sizes of torch.chunk."
    on_a_peer = f"densecoll: a peer's shard does not fit its placements. {advice}"
    if axes:
        fits = torch.full((), not faults, dtype=torch.uint8, device=operands["query"].device)
        for axis in axes:
            dist.all_reduce(fits, dist.ReduceOp.MIN, mesh.get_group(axis))
        if not faults and not fits.is_cpu:
            torch._assert_async(fits, on_a_peer)  # The host must not wait for the GPU.
        elif not faults and not fits:
            raise ValueError(on_a_peer)
    if faults:
        raise ValueError(f"densecoll: {faults[0]}. {advice}")


def _refuse_to_assemble(mask: DTensor, work: Work) -> None:
    if mask.dim() < 2 or 1 in mask.shape[-2:]:
        return
    axes = [axis for back in (1, 2) for axis in _shards.axes_of(mask.placements, mask.dim() - back)]
    if any(axis in axes for axis in work.missing(mask, len(work.shape) - 1)):
        raise arguments.UnsupportedMask(
            f"densecoll: attn_mask has the placements {mask.placements}, and gathering it would "
            "build a whole mask. Shard its rows as query's are, and leave its columns whole."
        )
