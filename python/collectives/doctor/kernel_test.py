"""The self-test of the CUDA kernels, which needs no other rank."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from collectives._extension import _C
from collectives.doctor.outcomes import Cases, Operand, Outcome, data

# The rows of "narrowed" have gaps between them, and start at no multiple of 16 bytes.
_LAYOUTS = ("channels_last", "transposed", "stepped", "narrowed")
_SHAPES = ((2, 64, 16, 16), (3, 3, 37, 29))  # Whole tiles, and three channels with odd extents.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_WIDTHS = (torch.int8, torch.float16, torch.float32, torch.int64)
_ISA = "portable"  # Only CPU tensors use it.


def cases(device: torch.device) -> Cases:
    kernels = {"pack": (_pack, _WIDTHS), "unpack": (_unpack, _WIDTHS), "reduce": (_reduce, _FLOATS)}
    return {
        name: functools.partial(_on_every_layout, check, dtypes, device)
        for name, (check, dtypes) in kernels.items()
    }


def _on_every_layout(
    check: Callable[[Tensor, str, torch.device], Outcome],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> Outcome:
    choices = enumerate(itertools.product(_SHAPES, dtypes, _LAYOUTS))
    outcomes = (
        check(data(i, shape, dtype), layout, device) for i, (shape, dtype, layout) in choices
    )
    return sum(outcomes, Outcome())


def _pack(values: Tensor, layout: str, device: torch.device) -> Outcome:
    source, flat = Operand(values, layout, device), Operand.output(values, "contiguous", device)
    _C.pack(source.tensor, flat.tensor, _ISA)
    return flat.against(values)


def _unpack(values: Tensor, layout: str, device: torch.device) -> Outcome:
    output = Operand.output(values, layout, device)
    _C.unpack(values.to(device), output.tensor, _ISA)
    return output.against(values)


def _reduce(values: Tensor, layout: str, device: torch.device) -> Outcome:
    """Half types hold each term, but not the partial sums, which must therefore be float32."""
    terms = [values * 128, values.flip(-1), values.flip(1)]
    output = Operand.output(values, layout, device)
    summing = dist.ReduceOp(dist.ReduceOp.SUM)
    _C.reduce([term.to(device) for term in terms], output.tensor, summing, _ISA)
    return output.against(torch.stack(terms).float().sum(0))
