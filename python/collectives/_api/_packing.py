"""The kernels alone, for programs that call mpi4py or NCCL themselves. They need no group."""

import functools

import torch
from torch import Tensor

from collectives import _settings
from collectives._api._arguments import check_out, check_tensor
from collectives._api._calls import resolved
from collectives._bootstrap import _cores


def pack(x: Tensor, out: Tensor | None = None) -> Tensor:
    """A copy of x's elements in row-major order: in a contiguous `out`, or a new 1-d tensor.

    It has no gradient. On a GPU it runs on the current stream.
    """
    from collectives._extension import _C

    source = _source(x, "x")
    if out is None:
        out = source.new_empty(source.numel())
    isa = _prepare(out, source)
    _check_flat(out, "out", source, "x")
    _C.pack(source, out, isa, _cores.spare())
    return out


def unpack(flat: Tensor, out: Tensor) -> Tensor:
    """The reverse of pack(): fills `out`, which has any layout, from the contiguous `flat`."""
    from collectives._extension import _C

    source = _source(flat, "flat")
    isa = _prepare(out, source)
    _check_flat(source, "flat", out, "out")
    _C.unpack(source, out, isa, _cores.spare())
    return out


def _source(tensor: Tensor, name: str) -> Tensor:
    check_tensor(tensor, name)
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    return resolved(tensor.detach())


def _check_flat(flat: Tensor, name: str, other: Tensor, others_name: str) -> None:
    if not flat.is_contiguous() or flat.numel() != other.numel():
        raise ValueError(
            f"densecoll: {name} must be contiguous, with the {other.numel()} elements of "
            f"{others_name}, but has shape {list(flat.shape)} and strides {list(flat.stride())}."
        )


def _prepare(out: Tensor, source: Tensor) -> str:
    """Checks `out`, marks it as written, and returns the instruction set to use."""
    from collectives._extension import check_kernels

    check_out(out, source)
    if out.is_cuda:
        check_kernels(out.device)
    torch.autograd.graph.increment_version(out)
    return _instruction_set()


@functools.cache
def _instruction_set() -> str:
    from collectives._extension import instruction_set

    return instruction_set(_settings.resolve()["isa"])
