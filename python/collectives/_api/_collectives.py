"""A collective along a dimension, as the arguments of its operator describe it.

All four have one form. x may be cut into a part for each rank, and the parts that arrive are either
concatenated or reduced. So all_gather has no split_sizes, reduce_scatter has no concat_sizes, and
all_reduce has neither. The gradient of each is the collective with those two exchanged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from collectives._api import _calls
from collectives._api._arguments import HALF_TYPES, check_sizes, check_total_size
from collectives._api._shapes import memory_order, resized, surely

REVERSE = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
}


class Collective(NamedTuple):
    name: str  # The operator's. The other fields are its arguments after x.
    split_dim: int
    split_sizes: list[int]
    concat_dim: int
    concat_sizes: list[int]
    rank: int
    op: str
    factor: float
    dtype: torch.dtype | None  # The result's, but in all_reduce that on the wire.
    group: str

    def check(self, x: Tensor) -> None:
        """Runs again in the operator, since a compiler may not have known the sizes."""
        split, concat = ("split_", "concat_") if self.name == "all_to_all" else ("", "")
        if self.split_sizes:
            check_sizes(self.split_sizes, len(self.split_sizes), f"{split}sizes")
            check_total_size(x, self.split_dim, self.split_sizes, split)
        if self.concat_sizes:
            check_sizes(self.concat_sizes, len(self.concat_sizes), f"{concat}sizes")
            stated, own = self.concat_sizes[self.rank], self._kept(x)[self.concat_dim]
            if surely(stated != own):
                part = "the part which that rank keeps" if split else "on that rank x"
                raise ValueError(
                    f"densecoll: {concat}sizes[{self.rank}] is {stated}, but {part} has {own} "
                    f"along {concat}dim {self.concat_dim}."
                )

    def _kept(self, x: Tensor) -> list[int]:
        """The shape of the part of x that stays on this rank."""
        if not self.split_sizes:
            return list(x.shape)
        return resized(x.shape, self.split_dim, self.split_sizes[self.rank])

    def result(self, x: Tensor) -> tuple[list[int], torch.dtype]:
        """The result's shape and dtype."""
        shape = self._kept(x)
        if self.concat_sizes:
            shape = resized(shape, self.concat_dim, sum(self.concat_sizes))
        return shape, x.dtype if self.name == "all_reduce" else self.dtype or x.dtype

    def fill(self, out: Tensor, x: Tensor, async_op: bool) -> Work | None:
        """Calls the backend, and returns the work of an asynchronous call."""
        half = self.dtype and next((t for t in (self.dtype, x.dtype) if t in HALF_TYPES), None)
        split, concat = (self.split_dim, self.split_sizes), (self.concat_dim, self.concat_sizes)
        how = {"split": split, "concat": concat, "op": self.op, "factor": self.factor, "half": half}
        return _calls.run(self.name, self.group, out, x, async_op, **how)

    def call_operator(self, x: Tensor, order: list[int] | None) -> Tensor:
        name, *arguments = self
        result: Tensor = getattr(torch.ops.densecoll, name)(x, *arguments, order)
        return result

    def gradient(self, gradient: Tensor, shape: Sequence[int], x_dtype: torch.dtype) -> Tensor:
        """x's gradient. Its extents come from x's `shape` rather than from the sizes, since a
        compiler that does not know the sizes cannot tell them equal.
        """
        name, split_dim, split_sizes, concat_dim, concat_sizes, rank, op, _, dtype, group = self
        if op not in ("SUM", "AVG", "PREMUL_SUM"):
            raise RuntimeError(f"densecoll: {name} has no gradient when op is {op}.")
        if concat_sizes and not (split_sizes and split_dim == concat_dim):
            concat_sizes = resized(concat_sizes, rank, shape[concat_dim])
        if split_sizes:
            split_sizes = [*split_sizes[:-1], shape[split_dim] - sum(split_sizes[:-1])]
        # An all_gather cannot average. So that is done here, in the wider of the two types.
        divides = op == "AVG" and name == "reduce_scatter"
        widens = x_dtype.itemsize > gradient.dtype.itemsize
        if divides and not widens:
            gradient = gradient / len(split_sizes)
        cuts = concat_dim, concat_sizes, split_dim, split_sizes
        back_op = "AVG" if op == "AVG" and not divides else "SUM"
        back_dtype = dtype if name == "all_reduce" else dtype and x_dtype
        reverse = Collective(REVERSE[name], *cuts, rank, back_op, 1.0, back_dtype, group)
        back = reverse.call_operator(gradient, memory_order(gradient))
        if divides and widens:
            return back.div_(len(split_sizes))
        return back.mul_(self.factor) if op == "PREMUL_SUM" else back
