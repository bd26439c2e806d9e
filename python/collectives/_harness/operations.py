"""The table of collectives, and what follows from it: the operands, the call and the result."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collectives._harness.tensors import Operand, Shape, values

Run = Callable[..., Any]


@dataclass(frozen=True)
class Kind:
    scatters: bool = False  # The input has a part for each rank.
    gathers: bool = False  # The output has a part from each rank.
    reduces: bool = False
    in_place: bool = False
    from_root: bool = False
    to_root: bool = False
    flat: tuple[str, ...] = ()  # torch's form without lists. 2.13 renamed it, and old names warn.

    @property
    def has_root(self) -> bool:
        return self.from_root or self.to_root


COLLECTIVES = {
    "all_gather": Kind(gathers=True, flat=("all_gather_single", "all_gather_into_tensor")),
    "reduce_scatter": Kind(
        scatters=True, reduces=True, flat=("reduce_scatter_single", "reduce_scatter_tensor")
    ),
    "all_reduce": Kind(reduces=True, in_place=True),
    "broadcast": Kind(in_place=True, from_root=True),
    "barrier": Kind(in_place=True),
    "reduce": Kind(reduces=True, in_place=True, to_root=True),
    "all_to_all": Kind(scatters=True, gathers=True, flat=("all_to_all_single",)),
    "sendrecv": Kind(),  # Each rank sends to the next.
    "gather": Kind(gathers=True, to_root=True),
    "scatter": Kind(scatters=True, from_root=True),
}
OPS: dict[str, tuple[Any, Callable[[Tensor, Tensor], Tensor]]] = {
    "sum": (dist.ReduceOp.SUM, torch.add),
    "prod": (dist.ReduceOp.PRODUCT, torch.mul),
    "min": (dist.ReduceOp.MIN, torch.minimum),
    "max": (dist.ReduceOp.MAX, torch.maximum),
    "avg": (dist.ReduceOp.AVG, torch.add),
}
# For an operator, its identity and how many values of up to 7 it can take and stay exact in int8.
_EXACT = {"sum": (0, 16), "avg": (0, 16), "prod": (1, 2)}


@dataclass(frozen=True)
class Case:
    """A collective on a group of all ranks."""

    collective: str
    dtype: torch.dtype
    layout: str
    shape: Shape  # Of the tensor, or of one rank's part of it.
    op: str | None = None
    root: int | None = None
    lists: bool = False  # Whether torch is given a tensor's parts as a list.

    @property
    def kind(self) -> Kind:
        return COLLECTIVES[self.collective]

    @property
    def sends(self) -> bool:
        return not self.kind.from_root or dist.get_rank() == self.root

    @property
    def receives(self) -> bool:
        return not self.kind.to_root or dist.get_rank() == self.root


def neighbours() -> tuple[int, int]:
    rank, size = dist.get_rank(), dist.get_world_size()
    return (rank - 1) % size, (rank + 1) % size


def through_torch(case: Case, output: Tensor, input: Tensor, group: Any) -> Run:
    """Binds the call of torch.distributed."""
    kind, name = case.kind, case.collective
    if name == "barrier":
        return functools.partial(dist.barrier, group)
    if name == "sendrecv":
        left, right = neighbours()
        batch = [dist.P2POp(dist.irecv, output, left, group)]
        batch.append(dist.P2POp(dist.isend, input, right, group))
        return lambda: [work.wait() for work in dist.batch_isend_irecv(batch)]
    arguments: list[Any] = [output] if kind.in_place else [output, input]
    if not case.lists:
        name = next((flat for flat in kind.flat if hasattr(dist, flat)), name)
    if case.lists and kind.gathers:
        arguments[0] = list(output.chunk(dist.get_world_size())) if case.receives else None
    if case.lists and kind.scatters:
        arguments[1] = list(input.chunk(dist.get_world_size())) if case.sends else None
    if name == "gather":
        arguments.reverse()
    arguments += [case.root] * kind.has_root + ([OPS[case.op][0]] if case.op else [])
    return functools.partial(getattr(dist, name), *arguments, group=group)


class Operands:
    """One rank's tensors for a case. They hold nothing before reset()."""

    def __init__(self, case: Case, device: torch.device, seed: int = 0) -> None:
        self._case, self._seed = case, seed
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

        def operand(has_parts: bool) -> Operand:
            shape = (case.shape[0] * (self._size if has_parts else 1), *case.shape[1:])
            return Operand(case.layout, shape, case.dtype, device)

        self._input = operand(case.kind.scatters)
        self._output = self._input if case.kind.in_place else operand(case.kind.gathers)
        self.tensors = self._output.tensor, self._input.tensor

    def _part(self, sender: int, index: int) -> Tensor:
        part = values(self._case.shape, (self._seed * self._size + sender) * self._size + index)
        # Ranks take turns by position to give other than the identity, which keeps results small.
        identity, most = _EXACT.get(self._case.op or "", (0, self._size))
        turns, thinned = math.ceil(self._size / most), torch.full_like(part, identity)
        thinned.view(-1)[sender % turns :: turns] = part.view(-1)[sender % turns :: turns]
        return thinned

    def reset(self) -> None:
        parts = range(self._size if self._case.kind.scatters else 1)
        self._input.fill(torch.cat([self._part(self._rank, index) for index in parts]))
        if self._output is not self._input:
            self._output.fill()

    @functools.cached_property
    def _expected(self) -> Tensor | None:
        case, kind = self._case, self._case.kind
        if not case.receives:
            return self._part(self._rank, 0) if kind.in_place else None
        sender = neighbours()[0] if case.root is None else case.root
        senders = range(self._size) if kind.gathers or kind.reduces else [sender]
        parts = (self._part(each, self._rank if kind.scatters else 0) for each in senders)
        if case.op is None:
            return torch.cat([*parts])
        total = functools.reduce(OPS[case.op][1], parts)
        wide = torch.promote_types(case.dtype, torch.float32)
        return total.to(wide) / self._size if case.op == "avg" else total

    def count_wrong(self) -> int:
        """Checks the output, after reset() and one call."""
        output = self._output.tensor
        # NCCL multiplies each operand by 1 / ranks.
        inexact = self._case.op == "avg" and output.is_cuda and output.is_floating_point()
        rtol = self._size * torch.finfo(output.dtype).eps if inexact else 0
        return self._output.count_wrong(self._expected, rtol)
