"""The gradients of the operators. Each takes the result's gradient, x's shape and dtype, and then
the operator's other arguments.

A gradient's extent comes from x's shape rather than from the sizes. The forward call has checked
that the two are equal, but a compiler that does not know the sizes cannot tell.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from collectives._api._shapes import memory_order, resized

_operators = torch.ops.densecoll


def _check_linear(operation: str, op: str) -> None:
    if op not in ("SUM", "AVG", "PREMUL_SUM"):
        raise RuntimeError(f"densecoll: {operation} has no gradient when op is {op}.")


def _adding_up_to(total: int, sizes: list[int]) -> list[int]:
    return [*sizes[:-1], total - sum(sizes[:-1])]


def all_gather(
    gradient: Tensor,
    shape: Sequence[int],
    x_dtype: torch.dtype,
    dim: int,
    sizes: list[int],
    rank: int,
    dtype: torch.dtype | None,
    group: str,
) -> Tensor:
    sizes, back = resized(sizes, rank, shape[dim]), dtype and x_dtype
    part: Tensor = _operators.reduce_scatter(
        gradient, dim, sizes, rank, "SUM", 1.0, back, group, memory_order(gradient)
    )
    return part


def reduce_scatter(
    gradient: Tensor,
    shape: Sequence[int],
    x_dtype: torch.dtype,
    dim: int,
    sizes: list[int],
    rank: int,
    op: str,
    factor: float,
    dtype: torch.dtype | None,
    group: str,
) -> Tensor:
    _check_linear("reduce_scatter", op)
    # An average is divided in the wider of the two types.
    widens = x_dtype.itemsize > gradient.dtype.itemsize
    if op == "AVG" and not widens:
        gradient = gradient / len(sizes)
    sizes, back = _adding_up_to(shape[dim], sizes), dtype and x_dtype
    whole: Tensor = _operators.all_gather(
        gradient, dim, sizes, rank, back, group, memory_order(gradient)
    )
    if op == "AVG" and widens:
        return whole.div_(len(sizes))
    return whole.mul_(factor) if op == "PREMUL_SUM" else whole


def all_reduce(
    gradient: Tensor,
    shape: Sequence[int],
    x_dtype: torch.dtype,
    op: str,
    factor: float,
    wire_dtype: torch.dtype | None,
    group: str,
) -> Tensor:
    _check_linear("all_reduce", op)
    total: Tensor = _operators.all_reduce(
        gradient, "AVG" if op == "AVG" else "SUM", 1.0, wire_dtype, group, memory_order(gradient)
    )
    return total.mul_(factor) if op == "PREMUL_SUM" else total


def all_to_all(
    gradient: Tensor,
    shape: Sequence[int],
    x_dtype: torch.dtype,
    split_dim: int,
    concat_dim: int,
    split_sizes: list[int],
    concat_sizes: list[int],
    rank: int,
    group: str,
) -> Tensor:
    if split_dim != concat_dim:
        concat_sizes = resized(concat_sizes, rank, shape[concat_dim])
    how = concat_dim, split_dim, concat_sizes, _adding_up_to(shape[split_dim], split_sizes), rank
    back: Tensor = _operators.all_to_all(gradient, *how, group, memory_order(gradient))
    return back
