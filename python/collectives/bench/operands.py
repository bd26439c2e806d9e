"""The tensors of a collective that is timed, and the result that it should give."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from collectives.bench import tensors
from collectives.bench.contenders import Call

WITH_PARTS = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
WITH_ROOT = ("broadcast", "reduce", "gather", "scatter")
_FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


@dataclass(frozen=True)
class Case:
    collective: str
    dtype: torch.dtype
    op: str | None
    root: int | None
    layout: str
    shape: tensors.Shape  # Of the tensor, or of one rank's part of it.


class Operands:
    """One rank's tensors for a case, and what the output should become."""

    def __init__(self, case: Case, device: torch.device, lists: bool) -> None:
        self._case = case
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        splits = case.collective in WITH_PARTS
        parts = self._ranks if splits else 1
        self.shape = case.shape
        layout = case.layout
        piece = tensors.blank(layout, self.shape, case.dtype, device)
        whole = piece
        if splits:
            whole = tensors.blank(
                layout, (parts * self.shape[0], *self.shape[1:]), case.dtype, device
            )
        output, source = (whole, piece) if "gather" in case.collective else (piece, whole)
        if case.collective in ("all_to_all", "sendrecv"):
            output = tensors.blank(layout, tuple(source.shape), case.dtype, device)
        lists = splits and (lists or case.collective in WITH_ROOT)  # Those have no flat form.
        self.call = Call(case.collective, case.op, output, source, lists, case.root or 0)
        self.count, self.bytes = piece.numel(), whole.nbytes

    def _block(self, sender: int, index: int) -> torch.Tensor:
        block = tensors.values(self.shape, sender * self._ranks + index)
        # Only two ranks at a time have factors above 1, which keeps products small.
        return block.fill_(1) if self._case.op == "prod" and sender > 1 else block

    def reset(self) -> None:
        self.call.output.zero_()
        for index, block in enumerate(self.call.input.split(self.shape[0])):
            block.copy_(self._block(self._rank, index))

    def expected(self) -> torch.Tensor:
        case, senders = self._case, range(self._ranks)
        if case.collective == "all_to_all":
            return torch.cat([self._block(sender, self._rank) for sender in senders]).to(case.dtype)
        if case.collective == "sendrecv":
            return self._block((self._rank - 1) % self._ranks, 0).to(case.dtype)
        root = self.call.root
        if case.collective == "reduce" and self._rank != root:
            return self._block(self._rank, 0).to(case.dtype)
        if case.collective == "gather" and self._rank != root:
            return torch.zeros(self.call.output.shape, dtype=case.dtype)
        if case.collective == "scatter":
            return self._block(root, self._rank).to(case.dtype)
        if case.op is None:
            senders = senders if "gather" in case.collective else range(root, root + 1)
            return torch.cat([self._block(sender, 0) for sender in senders]).to(case.dtype)
        index = self._rank if case.collective == "reduce_scatter" else 0
        wide = torch.promote_types(case.dtype, torch.float32)
        total = functools.reduce(_FOLDS[case.op], (self._block(s, index).to(wide) for s in senders))
        if case.op == "avg":
            total /= self._ranks
        return (total if case.dtype.is_floating_point else total.long()).to(case.dtype)


def count_wrong(call: Call, expected: torch.Tensor) -> int:
    output = call.output.cpu()
    if call.op == "avg" and call.output.is_cuda and output.is_floating_point():
        # NCCL multiplies each operand by 1 / ranks.
        slack = dist.get_world_size() * torch.finfo(output.dtype).eps
        return int((~torch.isclose(output, expected, rtol=slack, atol=0)).sum())
    return int((output != expected).sum())
