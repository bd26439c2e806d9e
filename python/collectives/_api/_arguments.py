"""Checks of the arguments of the package's collectives. Each raises one of BAD_ARGUMENT."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.device_mesh import DeviceMesh

from collectives._api._shapes import CHANNELS_LAST_DIMS, memory_order, surely
from collectives._torch import assume, default_group

Group: TypeAlias = ProcessGroup | DeviceMesh | None
Sizes: TypeAlias = Sequence[int] | Literal["auto"] | None

BAD_ARGUMENT = (TypeError, ValueError, IndexError)
HALF_TYPES = (torch.bfloat16, torch.float16)

_OPS = tuple(ReduceOp.RedOpType.__members__.items())


def process_group(group: Group) -> ProcessGroup:
    if group is None:
        return default_group()
    if type(group) is ProcessGroup:
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"densecoll: group is a DeviceMesh of {group.ndim} dimensions. Pass one of them, "
                'as in mesh["tp"].'
            )
        return group.get_group()
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            "densecoll: group must be a process group that this rank belongs to, or a DeviceMesh, "
            f"not {group!r}."
        )
    return group


def check_tensor(x: Tensor, name: str = "x") -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"densecoll: {name} must be a tensor, not {type(x).__name__}.")
    if hasattr(type(x), "to_local"):
        raise TypeError(
            f"densecoll: {name} is a DTensor. Pass {name}.to_local(), or use redistribute()."
        )


def dimension(x: Tensor, dim: int, name: str) -> int:
    if not _is_integer(dim) or isinstance(dim, bool):
        raise TypeError(f"densecoll: {name} must be an int, not {type(dim).__name__}.")
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"densecoll: {name} is {dim}, but x has {x.dim()} dimensions.")
    return int(dim) % x.dim()


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")


def is_auto(sizes: Sizes) -> bool:
    return isinstance(sizes, str) and sizes == "auto"


def listed_sizes(sizes: Any, ranks: int, name: str) -> list[int]:
    if isinstance(sizes, str) or not hasattr(sizes, "__iter__") or not all(map(_is_integer, sizes)):
        raise TypeError(f'densecoll: {name} must be a sequence of ints or "auto", not {sizes!r}.')
    found: Any = [size if isinstance(size, (int, torch.SymInt)) else int(size) for size in sizes]
    check_sizes(found, ranks, name)
    return list(found)


def check_sizes(sizes: Sequence[int], ranks: int, name: str) -> None:
    if len(sizes) != ranks or any(surely(size < 0) for size in sizes):
        raise ValueError(
            f"densecoll: {name} is {sizes}, but must have one entry for each of the {ranks} ranks, "
            "and none negative."
        )


def cut(x: Tensor, dim: int, sizes: Sizes, ranks: int, prefix: str = "") -> list[int]:
    """The extents of the parts that x is cut into. `prefix` begins the names of the arguments."""
    if sizes is None:
        if surely(x.size(dim) % ranks != 0):
            raise ValueError(
                f"densecoll: x has {x.size(dim)} along {prefix}dim {dim}, which {ranks} ranks "
                f'cannot share equally. Pass {prefix}sizes, or {prefix}sizes="auto".'
            )
        return [x.size(dim) // ranks] * ranks
    if is_auto(sizes):
        return [(x.size(dim) + ranks - 1 - rank) // ranks for rank in range(ranks)]
    found = listed_sizes(sizes, ranks, f"{prefix}sizes")
    check_total_size(x, dim, found, prefix)
    return found


def check_total_size(x: Tensor, dim: int, sizes: Sequence[int], prefix: str = "") -> None:
    if surely(sum(sizes) != x.size(dim)):
        raise ValueError(
            f"densecoll: {prefix}sizes add up to {sum(sizes)}, but x has {x.size(dim)} along "
            f"{prefix}dim {dim}."
        )


def check_conversion(x: Tensor, dtype: torch.dtype | None, name: str) -> None:
    if dtype is None or dtype == x.dtype:
        return
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"densecoll: {name} must be a torch.dtype, not {dtype!r}.")
    if x.dtype == torch.float32 and dtype in HALF_TYPES:
        return
    if name == "wire_dtype":
        raise ValueError(
            f"densecoll: wire_dtype is {dtype}, but x is {x.dtype}. Only float32 can travel as "
            "another type, which is bfloat16 or float16."
        )
    if x.dtype not in HALF_TYPES or dtype != torch.float32:
        raise ValueError(
            f"densecoll: dtype is {dtype}, but x is {x.dtype}. The kernels convert only between "
            "float32 and bfloat16 or float16. Convert x or the result with .to()."
        )


def reduction(op: Any) -> tuple[str, float]:
    # isinstance() would take the plain kinds for a ReduceOp too.
    state: Any = op.__getstate__() if type(op) is ReduceOp else (op, None)
    kind, factor = state
    if not isinstance(kind, ReduceOp.RedOpType):
        raise TypeError(f"densecoll: op must be a torch.distributed.ReduceOp, not {op!r}.")
    # torch's compiler cannot always hash one, or ask it for its name.
    names = [name for name, known in _OPS if kind is known]
    name = names[0] if names else kind.name
    if name == "PREMUL_SUM" and factor is None:
        raise ValueError("densecoll: op is PREMUL_SUM without a factor.")
    return name, 1.0 if factor is None else float(factor)


def check_result(
    x: Tensor,
    out: Tensor | None,
    shape: list[int],
    dtype: torch.dtype,
    memory_format: torch.memory_format,
) -> list[int] | None:
    """Returns the order in memory of a new result's dimensions, or None for the operator's own.

    A compiler is always given the order, since it may know less of x than the operator will.
    """
    if out is None:
        if memory_format is torch.preserve_format and not torch.compiler.is_compiling():
            return None
        return _order_for(x, memory_format)
    check_out(out, x, dtype)
    if memory_format != torch.preserve_format:
        raise ValueError("densecoll: out has a layout of its own. Leave memory_format unset.")
    if not torch.compiler.is_compiling() and list(out.shape) == shape:
        return None
    extents = list(zip(out.shape, shape, strict=False))
    if out.dim() != len(shape) or any(surely(has != needs) for has, needs in extents):
        raise ValueError(f"densecoll: out has shape {list(out.shape)}, but the result has {shape}.")
    for has, needs in extents:
        assume(has == needs)
    return memory_order(x)


def _order_for(x: Tensor, memory_format: torch.memory_format) -> list[int]:
    """The order in memory of the dimensions of a new result."""
    if not isinstance(memory_format, torch.memory_format):
        raise TypeError(
            f"densecoll: memory_format must be a torch.memory_format, not {memory_format!r}."
        )
    if memory_format == torch.preserve_format:
        return memory_order(x)
    dims = list(range(x.dim()))
    if memory_format == torch.contiguous_format:
        return dims
    if x.dim() != CHANNELS_LAST_DIMS[memory_format]:
        raise ValueError(
            f"densecoll: memory_format is {memory_format}, which needs "
            f"{CHANNELS_LAST_DIMS[memory_format]} dimensions, but x has {x.dim()}."
        )
    return [0, *dims[2:], 1]


def check_out(out: Tensor, source: Tensor, dtype: torch.dtype | None = None) -> None:
    check_tensor(out, "out")
    dtype = source.dtype if dtype is None else dtype
    if out.dtype != dtype or out.device != source.device:
        raise ValueError(
            f"densecoll: out is {out.dtype} on {out.device}, but must be {dtype} on "
            f"{source.device}."
        )
    if torch.is_grad_enabled() and (out.requires_grad or source.requires_grad):
        raise ValueError(
            "densecoll: a call with out has no gradient, but one of its tensors requires one. "
            "Leave out unset, or use torch.no_grad()."
        )
    if not torch.compiler.is_compiling() and (out.is_conj() or out.is_neg()):
        raise ValueError("densecoll: out is lazily conjugated or negated, and cannot be written.")
