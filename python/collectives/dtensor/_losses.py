"""Losses. torch's mean, or its gradient, goes by the size of each rank's own shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from collectives.dtensor import _shards
from collectives.dtensor._operand import Operand, wide

_Function = Callable[..., Any]


def _reduction(options: dict[str, Any]) -> Any:
    """Takes the arguments that choose it out of `options`. None if they are invalid."""
    average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    reduction = options.pop("reduction")
    if average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if average is False else "mean"
    return reduction if reduction in ("none", "sum", "mean") else None


def _reduced(x: Operand, losses: Tensor, counted: Tensor, reduction: str) -> DTensor:
    sums = torch.stack([each.sum(dtype=wide(losses)) for each in (losses, counted)])
    everywhere = (Replicate(),) * x.mesh.ndim
    total, count = x.shard_of(x.result(sums, [2], x.partial()), everywhere)
    loss = total / count if reduction == "mean" else total
    return x.result(loss.to(losses.dtype), [], everywhere)


def of_classes(stock: _Function, input: DTensor, target: Tensor, **options: Any) -> Any:
    """cross_entropy and nll_loss, whose mean counts the labels that are not ignored."""
    reduction, sharded = (
        _reduction(options),
        {p.dim for p in input.placements if isinstance(p, Shard)},
    )
    shape, soft = input.shape[:1] + input.shape[2:], target.shape == input.shape
    if not reduction or input.dim() < 2 or not (soft or target.shape == shape):
        return NotImplemented
    if sharded <= {1} or (1 in sharded and reduction != "mean"):
        return NotImplemented  # Shards of the classes are for torch's loss_parallel.
    x = Operand(input, whole=[1])
    placements: tuple[Placement, ...] = tuple(
        Shard(max(0, p.dim - 1)) if isinstance(p, Shard) else p for p in x.placements
    )
    labels = x.shard_of(target, x.placements if soft else placements)
    weight = x.parameter(options.pop("weight"))
    losses = stock(x.local, labels, weight, reduction="none", **options)
    if reduction == "none":
        return x.result(losses, shape, placements)
    counted = torch.ones_like(losses) if soft else labels != options["ignore_index"]
    if weight is not None and not soft:
        counted = weight[labels.long() * counted] * counted
    return _reduced(x, losses, counted, reduction)


def of_elements(stock: _Function, input: DTensor, target: Tensor, **options: Any) -> Any:
    """Those that compare element by element, and have a kernel for their gradient."""
    reduction = _reduction(options)
    if not reduction or not any(p.is_shard() for p in input.placements):
        return NotImplemented
    if options.get("weight") is not None and "entropy" not in stock.__name__:
        return NotImplemented  # torch makes that of operators which it gets right.
    x = Operand(input)

    def shard(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return x.shard_of(_shards.distributed(value, x.mesh).expand(x.shape), x.placements)

    options = {name: shard(value) for name, value in options.items()}
    losses = stock(x.local, shard(target), reduction="none", **options)
    if reduction == "none":
        return x.result(losses, x.shape)
    return _reduced(x, losses, losses.new_full((), losses.numel(), dtype=wide(losses)), reduction)
