"""Attention on DTensors, and the strategies by which rows meet the keys of other ranks."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives.dtensor import _attention_arguments as arguments
from collectives.dtensor import _shards, _ulysses
from collectives.dtensor._attention_ops import attend
from collectives.dtensor._attention_work import Work
from collectives.dtensor._dropout import agreed_seed
from collectives.dtensor._tiles import Call

Strategy = Literal["gather", "ring", "ulysses"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


def check_strategy(strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(
            f'densecoll: strategy is {strategy!r}, but must be "gather", "ring" or "ulysses".'
        )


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
    documents: Tensor | None = None,
    strategy: Strategy = "gather",
) -> DTensor:
    """`torch.nn.functional.scaled_dot_product_attention`, sharded by batch, heads or sequence.

    The result is sharded as `query` is. If the sequence is sharded, `strategy` says whether each
    rank gathers all keys and values, they go round a ring, or the ranks trade positions for heads.
    A plain `attn_mask` counts as replicated, and any mask may come with `is_causal`. `documents`,
    of shape (batch, length), numbers each position of a packed batch, which then sees only those
    with its own number. Dropout draws other numbers than one process would.
    """
    check_strategy(strategy)
    mask = arguments.causal_bias(attn_mask) or attn_mask
    result: DTensor = _attention(
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, documents, strategy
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
    documents: Tensor | None,
    strategy: Strategy,
) -> DTensor:
    query = arguments.operand(query, "query", query)
    key, value = arguments.operand(key, "key", query), arguments.operand(value, "value", query)
    shape = arguments.result_shape(query, key, value, enable_gqa)
    scores = [*shape[:-1], key.size(-2)]
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"densecoll: dropout_p is {dropout_p}, but must be from 0 to 1.")
    mask, diagonal = arguments.masking(attn_mask, is_causal, query, scores)
    documents = None if documents is None else arguments.whole_documents(documents, scores)

    rows = len(shape) - 2
    like_query = query.dim() == len(shape) and query.stride(-1) == 1
    order = _shards.memory_order(query.stride()[:-1]) if like_query else range(rows + 1)
    order = [*order, rows + 1]
    query, key, value = (_shards.settled(x) for x in (query, key, value))
    work = Work.following(query, shape)
    arguments.check_sizes({"query": query, "key": key, "value": value, "attn_mask": mask}, work)
    axes = work.sequence_axes()
    if not any(a in _shards.axes_of(x.placements, x.dim() - 2) for x in (key, value) for a in axes):
        strategy = "gather"  # Ranks with different rows have the same keys.
    elif strategy == "ulysses" and not rows:
        strategy = "gather"  # There are no heads to trade.

    # Ulysses gives every rank all rows. A mask that differs by head trades its own as query does.
    mask_has_rows = mask is not None and mask.dim() > 1 and mask.size(-2) > 1
    cuts_mask = _ulysses.travels(mask) if strategy == "ulysses" else mask_has_rows
    own = work.spans[rows] if strategy == "gather" else range(shape[rows])
    of_keys = work if strategy == "gather" else work.with_rows(scores[-1])
    call = Call(
        work.fetch(query, rows + 1),
        of_keys.fetch(key, rows + (strategy != "gather")),
        of_keys.fetch(value, rows + (strategy != "gather")),
        mask=None if mask is None else work.fetch(mask, rows + cuts_mask),
        documents=None if documents is None else work.batch_of(documents),
        seed=agreed_seed(work.mesh, work.placements, query) if dropout_p else None,
        rows=len(own),
        keys=scores[-1],
        start=own.start,
        diagonal=None if diagonal is None else diagonal + own.start,
        scale=max(query.size(-1), 1) ** -0.5 if scale is None else scale,
        dropout=dropout_p,
        kernels=[],
        groups=[work.mesh.get_group(axis).group_name for axis in axes if strategy == "ring"],
        # The rows of a mask would have to move with those of the query.
        zigzag=strategy == "ring" and diagonal is not None and not mask_has_rows,
    )
    shard = [len(span) for span in work.spans]
    if strategy == "ulysses":
        local = _ulysses.attention(call, work, shard, order, cuts_mask)
    else:
        local = attend(call, shard)
    return _shards.assembled(local, work.mesh, work.placements, shape, order)
