"""Checks the kernels, which needs no other rank. Each function counts the wrong values."""

import torch
import torch.distributed as dist

from collectives._extension import _C
from collectives._harness.tensors import Operand, values


def pack(view: Operand, isa: str) -> int:
    like = view.tensor
    flat, expected = (
        Operand("contiguous", like.shape, like.dtype, like.device),
        values(like.shape, 0),
    )
    _C.pack(view.fill(expected), flat.fill(), isa)
    return flat.count_wrong(expected)


def unpack(view: Operand, isa: str) -> int:
    expected = values(view.tensor.shape, 1).to(view.tensor.dtype)
    _C.unpack(expected.to(view.tensor.device), view.fill(), isa)
    return view.count_wrong(expected)


def reduce(view: Operand, isa: str) -> int:
    """Half types hold each term, but not the partial sums, which must therefore be float32."""
    like = view.tensor
    terms = [values(like.shape, i).to(like.dtype) * scale for i, scale in enumerate((1024, 1, 1))]
    summing = dist.ReduceOp(dist.ReduceOp.SUM)
    _C.reduce([term.to(like.device) for term in terms], view.fill(), summing, isa)
    return view.count_wrong(torch.stack(terms).float().sum(0))
