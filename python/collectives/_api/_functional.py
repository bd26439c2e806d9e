"""Collectives along any dimension. A plain call with `out` goes straight to the extension, through
_direct.py. Otherwise _run() checks the arguments, and _ops.py does the rest.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp

from collectives._api import _arguments, _calls, _direct, _ops
from collectives._api._arguments import BAD_ARGUMENT, Group, Sizes
from collectives._api._collectives import Collective
from collectives._torch import world

_PRESERVE = torch.preserve_format


def all_gather(
    x: Tensor,
    dim: int = 0,
    *,
    group: Group = None,
    out: Tensor | None = None,
    sizes: Sizes = None,
    memory_format: torch.memory_format = torch.preserve_format,
    dtype: torch.dtype | None = None,
    async_op: bool = False,
) -> Any:
    """Every rank's `x`, concatenated along `dim` in rank order.

    `sizes` gives each rank's extent along `dim`, if those differ, and "auto" asks the ranks. With
    `dtype` the result has that type, and the narrower of the two travels. A new result has the
    layout of this rank's `x`, unless `memory_format` names one. With `async_op`, the result comes
    from the wait() of what is returned.

    The gradient is the sum of every rank's gradient for this rank's part.
    """
    if (
        out is not None
        and sizes is None
        and memory_format is _PRESERVE
        and not (async_op or is_dynamo_compiling())
    ):
        members = world.default_pg if group is None else _arguments.process_group(group)
        if _direct.all_gather(members, out, x, 0, dim, None, dtype):
            return out
    concat = dim, sizes
    return _run("all_gather", x, group, out, async_op, memory_format, None, concat, dtype)


def reduce_scatter(
    x: Tensor,
    dim: int = 0,
    *,
    op: ReduceOp | ReduceOp.RedOpType = ReduceOp.SUM,
    group: Group = None,
    out: Tensor | None = None,
    sizes: Sizes = None,
    memory_format: torch.memory_format = torch.preserve_format,
    dtype: torch.dtype | None = None,
    async_op: bool = False,
) -> Any:
    """This rank's part, along `dim`, of the reduction of every rank's `x`.

    The parts are equal unless `sizes` gives their extents, and "auto" cuts as tensor_split() does.
    With `dtype` the result has that type, the narrower of the two travels, and sums are in float32.
    SUM, AVG and PREMUL_SUM have gradients.
    """
    if (
        out is not None
        and sizes is None
        and memory_format is _PRESERVE
        and not (async_op or is_dynamo_compiling())
    ):
        members = world.default_pg if group is None else _arguments.process_group(group)
        if _direct.reduce_scatter(members, out, x, dim, 0, op, dtype):
            return out
    split = dim, sizes
    return _run("reduce_scatter", x, group, out, async_op, memory_format, split, None, dtype, op)


def all_reduce(
    x: Tensor,
    *,
    op: ReduceOp | ReduceOp.RedOpType = ReduceOp.SUM,
    group: Group = None,
    out: Tensor | None = None,
    wire_dtype: torch.dtype | None = None,
    async_op: bool = False,
) -> Any:
    """The reduction of every rank's `x`. With `out=x` it is in place.

    With a `wire_dtype` of bfloat16 or float16, the inputs are rounded to that, summed in float32,
    and the sum is rounded to it once. SUM, AVG and PREMUL_SUM have gradients.
    """
    if out is not None and not (async_op or is_dynamo_compiling()):
        members = world.default_pg if group is None else _arguments.process_group(group)
        if _direct.all_reduce(members, out, x, 0, 0, op, wire_dtype):
            return out
    return _run("all_reduce", x, group, out, async_op, _PRESERVE, None, None, wire_dtype, op)


def all_to_all(
    x: Tensor,
    split_dim: int,
    concat_dim: int,
    *,
    group: Group = None,
    out: Tensor | None = None,
    memory_format: torch.memory_format = torch.preserve_format,
    split_sizes: Sizes = None,
    concat_sizes: Sizes = None,
    async_op: bool = False,
) -> Any:
    """Cuts `x` along `split_dim` into a part for each rank, and concatenates the parts that arrive
    along `concat_dim`, in rank order.

    `split_sizes` gives the extents along `split_dim` of the parts that leave, and "auto" cuts as
    tensor_split() does. `concat_sizes` gives the extents along `concat_dim` of the parts that
    arrive, and "auto" asks the ranks. By default the parts of each kind are equal.
    """
    if (
        out is not None
        and split_sizes is concat_sizes is None
        and memory_format is _PRESERVE
        and not (async_op or is_dynamo_compiling())
    ):
        members = world.default_pg if group is None else _arguments.process_group(group)
        if _direct.all_to_all(members, out, x, split_dim, concat_dim, None, None):
            return out
    split, concat = (split_dim, split_sizes), (concat_dim, concat_sizes)
    return _run("all_to_all", x, group, out, async_op, memory_format, split, concat)


def _run(
    name: str,
    x: Tensor,
    given: Group,
    out: Tensor | None,
    async_op: bool,
    memory_format: torch.memory_format,
    split: tuple[int, Sizes] | None,
    concat: tuple[int, Sizes] | None,
    dtype: torch.dtype | None = None,
    op: Any = None,
) -> Any:
    """`split` and `concat` each have a dimension and its sizes, as the caller passed them."""
    members = _arguments.process_group(given)
    rank, ranks, group = members.rank(), members.size(), members.group_name
    of_split, of_concat = ("split_", "concat_") if name == "all_to_all" else ("", "")
    leaving, arriving = [], []
    will_ask = concat is not None and _arguments.is_auto(concat[1])
    try:
        _arguments.check_tensor(x)
        _arguments.check_conversion(x, dtype, "wire_dtype" if name == "all_reduce" else "dtype")
        split_dim = 0 if split is None else _arguments.dimension(x, split[0], f"{of_split}dim")
        concat_dim = 0 if concat is None else _arguments.dimension(x, concat[0], f"{of_concat}dim")
        if split is not None:
            leaving = _arguments.cut(x, split_dim, split[1], ranks, of_split)
        if concat is not None:
            sizes, is_cut = concat[1], split is not None and split_dim == concat_dim
            own = leaving[rank] if is_cut else x.size(concat_dim)
            if will_ask:
                sizes = _ops.extents_of_peers(x, leaving if is_cut else [own], group)
                will_ask = False
            if sizes is None:
                arriving = [own] * ranks
            else:
                arriving = _arguments.listed_sizes(sizes, ranks, f"{of_concat}sizes")
        op, factor = _arguments.reduction(op) if concat is None else ("SUM", 1.0)
        cuts = split_dim, leaving, concat_dim, arriving
        call = Collective(name, *cuts, rank, op, factor, dtype, group)
        call.check(x)
        order = _arguments.check_result(x, out, *call.result(x), memory_format)
    except BAD_ARGUMENT:
        _calls.tell_peers(members, name, x, on_cpu=will_ask)
        raise
    return _ops.call(call, x, out, order, async_op)
