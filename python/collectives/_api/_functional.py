"""Collectives along any dimension. A plain call with `out` goes straight to the extension, through
_direct.py. Otherwise they check their arguments, and _ops.py does the rest.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp

from collectives._api import _arguments, _calls, _direct, _ops
from collectives._api._arguments import BAD_ARGUMENT, Group, Sizes
from collectives._api._collectives import AllGather, AllReduce, AllToAll, ReduceScatter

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
    members = _arguments.process_group(group)
    if (
        out is not None
        and sizes is None
        and memory_format is _PRESERVE
        and not (async_op or is_dynamo_compiling())
        and _direct.all_gather(members, out, x, 0, dim, None, dtype)
    ):
        return out
    rank, ranks, name = members.rank(), members.size(), members.group_name
    will_ask = _arguments.is_auto(sizes)
    try:
        dim = _arguments.dimension(x, dim, "dim")
        _arguments.check_conversion(x, dtype, "dtype")
        if will_ask:
            sizes, will_ask = _ops.extents_of_peers(x, [x.size(dim)], name), False
        if sizes is None:
            sizes = [x.size(dim)] * ranks
        else:
            sizes = _arguments.listed_sizes(sizes, ranks, "sizes")
        call = AllGather(dim, sizes, rank, dtype, name)
        order = _ops.check(call, x, out, memory_format)
    except BAD_ARGUMENT:
        _calls.tell_peers(members, "all_gather", x, on_cpu=will_ask)
        raise
    return _ops.call("all_gather", call, x, out, order, async_op)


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
    members = _arguments.process_group(group)
    if (
        out is not None
        and sizes is None
        and memory_format is _PRESERVE
        and not (async_op or is_dynamo_compiling())
        and _direct.reduce_scatter(members, out, x, dim, 0, op, dtype)
    ):
        return out
    rank, ranks, name = members.rank(), members.size(), members.group_name
    try:
        dim = _arguments.dimension(x, dim, "dim")
        _arguments.check_conversion(x, dtype, "dtype")
        sizes = _arguments.cut(x, dim, sizes, ranks)
        call = ReduceScatter(dim, sizes, rank, *_arguments.reduction(op), dtype, name)
        order = _ops.check(call, x, out, memory_format)
    except BAD_ARGUMENT:
        _calls.tell_peers(members, "reduce_scatter", x)
        raise
    return _ops.call("reduce_scatter", call, x, out, order, async_op)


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
    members = _arguments.process_group(group)
    if (
        out is not None
        and not (async_op or is_dynamo_compiling())
        and _direct.all_reduce(members, out, x, 0, 0, op, wire_dtype)
    ):
        return out
    try:
        _arguments.check_tensor(x)
        _arguments.check_conversion(x, wire_dtype, "wire_dtype")
        call = AllReduce(*_arguments.reduction(op), wire_dtype, members.group_name)
        order = _ops.check(call, x, out, _PRESERVE)
    except BAD_ARGUMENT:
        _calls.tell_peers(members, "all_reduce", x)
        raise
    return _ops.call("all_reduce", call, x, out, order, async_op)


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
    members = _arguments.process_group(group)
    if (
        out is not None
        and split_sizes is concat_sizes is None
        and memory_format is _PRESERVE
        and not (async_op or is_dynamo_compiling())
        and _direct.all_to_all(members, out, x, split_dim, concat_dim, None, None)
    ):
        return out
    rank, ranks, name = members.rank(), members.size(), members.group_name
    will_ask = _arguments.is_auto(concat_sizes)
    try:
        split_dim = _arguments.dimension(x, split_dim, "split_dim")
        concat_dim = _arguments.dimension(x, concat_dim, "concat_dim")
        leaving = _arguments.cut(x, split_dim, split_sizes, ranks, "split_")
        own = leaving[rank] if split_dim == concat_dim else x.size(concat_dim)
        if will_ask:
            told = leaving if split_dim == concat_dim else [own]
            concat_sizes, will_ask = _ops.extents_of_peers(x, told, name), False
        if concat_sizes is None:
            arriving = [own] * ranks
        else:
            arriving = _arguments.listed_sizes(concat_sizes, ranks, "concat_sizes")
        call = AllToAll(split_dim, concat_dim, leaving, arriving, rank, name)
        order = _ops.check(call, x, out, memory_format)
    except BAD_ARGUMENT:
        _calls.tell_peers(members, "all_to_all", x, on_cpu=will_ask)
        raise
    return _ops.call("all_to_all", call, x, out, order, async_op)
