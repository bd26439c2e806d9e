"""The collectives along a dimension. A class's fields are its operator's arguments after x.

check() compares the sizes with x. It runs when the function is called, and again in the operator,
since a compiler may not have known them. result() gives the result's shape and dtype. fill() calls
the backend, and returns the work of an asynchronous call.

gradient() takes the result's gradient, and x's shape and dtype. Its extent comes from that shape
rather than from the sizes, since a compiler that does not know the sizes cannot tell them equal.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import Work

from collectives._api import _calls
from collectives._api._arguments import HALF_TYPES, check_sizes, check_total_size
from collectives._api._shapes import memory_order, resized, surely

_operators = torch.ops.densecoll


class AllGather(NamedTuple):
    dim: int
    sizes: list[int]
    rank: int
    dtype: torch.dtype | None
    group: str

    def check(self, x: Tensor) -> None:
        check_sizes(self.sizes, len(self.sizes), "sizes")
        if surely(self.sizes[self.rank] != x.size(self.dim)):
            raise ValueError(
                f"densecoll: sizes[{self.rank}] is {self.sizes[self.rank]}, but on that rank x has "
                f"{x.size(self.dim)} along dim {self.dim}."
            )

    def result(self, x: Tensor) -> tuple[list[int], torch.dtype]:
        return resized(x.shape, self.dim, sum(self.sizes)), self.dtype or x.dtype

    def fill(self, out: Tensor, x: Tensor, async_op: bool) -> Work | None:
        concat, half = (self.dim, self.sizes), _half_type(x, self.dtype)
        return _calls.run("all_gather", self.group, out, x, async_op, concat=concat, half=half)

    def gradient(self, gradient: Tensor, shape: Sequence[int], x_dtype: torch.dtype) -> Tensor:
        sizes, back = resized(self.sizes, self.rank, shape[self.dim]), self.dtype and x_dtype
        reverse = ReduceScatter(self.dim, sizes, self.rank, "SUM", 1.0, back, self.group)
        part: Tensor = _operators.reduce_scatter(gradient, *reverse, memory_order(gradient))
        return part


class ReduceScatter(NamedTuple):
    dim: int
    sizes: list[int]
    rank: int
    op: str
    factor: float
    dtype: torch.dtype | None
    group: str

    def check(self, x: Tensor) -> None:
        check_sizes(self.sizes, len(self.sizes), "sizes")
        check_total_size(x, self.dim, self.sizes)

    def result(self, x: Tensor) -> tuple[list[int], torch.dtype]:
        return resized(x.shape, self.dim, self.sizes[self.rank]), self.dtype or x.dtype

    def fill(self, out: Tensor, x: Tensor, async_op: bool) -> Work | None:
        how = {"op": self.op, "factor": self.factor, "half": _half_type(x, self.dtype)}
        split = self.dim, self.sizes
        return _calls.run("reduce_scatter", self.group, out, x, async_op, split=split, **how)

    def gradient(self, gradient: Tensor, shape: Sequence[int], x_dtype: torch.dtype) -> Tensor:
        _check_linear("reduce_scatter", self.op)
        # An average is divided in the wider of the two types.
        widens = x_dtype.itemsize > gradient.dtype.itemsize
        if self.op == "AVG" and not widens:
            gradient = gradient / len(self.sizes)
        sizes, back = _adding_up_to(shape[self.dim], self.sizes), self.dtype and x_dtype
        reverse = AllGather(self.dim, sizes, self.rank, back, self.group)
        whole: Tensor = _operators.all_gather(gradient, *reverse, memory_order(gradient))
        if self.op == "AVG" and widens:
            return whole.div_(len(sizes))
        return whole.mul_(self.factor) if self.op == "PREMUL_SUM" else whole


class AllReduce(NamedTuple):
    op: str
    factor: float
    wire_dtype: torch.dtype | None
    group: str

    def check(self, x: Tensor) -> None:
        """An all_reduce has no sizes."""

    def result(self, x: Tensor) -> tuple[list[int], torch.dtype]:
        return list(x.shape), x.dtype

    def fill(self, out: Tensor, x: Tensor, async_op: bool) -> Work | None:
        how = {"op": self.op, "factor": self.factor, "half": _half_type(x, self.wire_dtype)}
        return _calls.run("all_reduce", self.group, out, x, async_op, **how)

    def gradient(self, gradient: Tensor, shape: Sequence[int], x_dtype: torch.dtype) -> Tensor:
        _check_linear("all_reduce", self.op)
        reverse = AllReduce("AVG" if self.op == "AVG" else "SUM", 1.0, self.wire_dtype, self.group)
        total: Tensor = _operators.all_reduce(gradient, *reverse, memory_order(gradient))
        return total.mul_(self.factor) if self.op == "PREMUL_SUM" else total


class AllToAll(NamedTuple):
    split_dim: int
    concat_dim: int
    split_sizes: list[int]
    concat_sizes: list[int]
    rank: int
    group: str

    def check(self, x: Tensor) -> None:
        split_dim, concat_dim, split_sizes, concat_sizes, rank, _ = self
        check_sizes(split_sizes, len(split_sizes), "split_sizes")
        check_sizes(concat_sizes, len(split_sizes), "concat_sizes")
        check_total_size(x, split_dim, split_sizes, "split_")
        own = split_sizes[rank] if split_dim == concat_dim else x.size(concat_dim)
        if surely(concat_sizes[rank] != own):
            raise ValueError(
                f"densecoll: concat_sizes[{rank}] is {concat_sizes[rank]}, but the part which that "
                f"rank keeps has {own} along concat_dim {concat_dim}."
            )

    def result(self, x: Tensor) -> tuple[list[int], torch.dtype]:
        part = resized(x.shape, self.split_dim, self.split_sizes[self.rank])
        return resized(part, self.concat_dim, sum(self.concat_sizes)), x.dtype

    def fill(self, out: Tensor, x: Tensor, async_op: bool) -> Work | None:
        split, concat = (self.split_dim, self.split_sizes), (self.concat_dim, self.concat_sizes)
        return _calls.run("all_to_all", self.group, out, x, async_op, split=split, concat=concat)

    def gradient(self, gradient: Tensor, shape: Sequence[int], x_dtype: torch.dtype) -> Tensor:
        split_dim, concat_dim, split_sizes, concat_sizes, rank, group = self
        if split_dim != concat_dim:
            concat_sizes = resized(concat_sizes, rank, shape[concat_dim])
        split_sizes = _adding_up_to(shape[split_dim], split_sizes)
        reverse = AllToAll(concat_dim, split_dim, concat_sizes, split_sizes, rank, group)
        back: Tensor = _operators.all_to_all(gradient, *reverse, memory_order(gradient))
        return back


Collective: TypeAlias = AllGather | ReduceScatter | AllReduce | AllToAll


def _half_type(x: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is None or dtype in HALF_TYPES:
        return dtype
    return x.dtype if x.dtype in HALF_TYPES else None


def _check_linear(operation: str, op: str) -> None:
    if op not in ("SUM", "AVG", "PREMUL_SUM"):
        raise RuntimeError(f"densecoll: {operation} has no gradient when op is {op}.")


def _adding_up_to(total: int, sizes: list[int]) -> list[int]:
    return [*sizes[:-1], total - sum(sizes[:-1])]
