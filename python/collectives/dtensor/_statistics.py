"""Norms and adaptive pooling. Only their statistics travel, in float32 or wider."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives._api._functional import all_reduce
from collectives.dtensor import _private, _shards
from collectives.dtensor._interpolate import interpolate
from collectives.dtensor._operand import Operand, for_each, wide

_Function = Callable[..., Any]


def _total(x: Operand, local: Tensor, dims: list[int]) -> Tensor:
    """The sum of `local` over the ranks that divide these dims."""
    for axis in x.axes(dims):
        local = all_reduce(local, group=x.mesh.get_group(axis))
    return local


class _Normalize(torch.autograd.Function):
    """Normalises dim 1 of a contiguous `x` by torch's kernels, which need few passes over it.

    `mean` and `variance` are those of all shards, and `average` gives such a mean from sums.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *statistics: Any) -> Tensor:
        mean, variance, ctx.eps, ctx.average = statistics
        ctx.save_for_backward(x, weight, mean, variance)
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0, ctx.eps)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("densecoll: a norm of a DTensor has no second derivative.")
        x, weight, mean, variance = ctx.saved_tensors
        gradient, scale = gradient.contiguous(), (variance + ctx.eps).rsqrt()
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, scale, True, ctx.eps, [False, True, True]
        )
        of_x = None
        if ctx.needs_input_grad[0]:
            slope, offset = ctx.average(torch.stack(sums) * weight) * -scale
            of_x = torch.native_batch_norm(x, slope, offset, mean, variance, False, 0, ctx.eps)[0]
            of_x.addcmul_(gradient, (weight * scale).view(-1, *[1] * (x.dim() - 2)))
        return of_x, *sums, None, None, None, None


def _normalized(
    x: Operand, groups: int | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[DTensor, Tensor, Tensor]:
    """The result, and the mean and the unbiased variance of each channel.

    With `groups`, each sample has its own statistics, and they count as further channels.
    """
    kept = [0, 1] if groups else [1]
    dims = [dim for dim in range(len(x.shape)) if dim not in kept]
    count, own = (math.prod(shape[dim] for dim in dims) for shape in (x.shape, x.local.shape))
    width = x.shape[1] // groups if groups else 1

    def average(sums: Tensor) -> Tensor:
        sums = _total(x, sums.unflatten(-1, (-1, width)).sum(-1), dims) / (count * width)
        return sums[..., None].expand(*sums.shape, width).flatten(-2).contiguous()

    # torch refuses an empty shard. Zeros stand in, so that this rank too takes part in backward.
    empty = [dim for dim, extent in enumerate(x.local.shape) if not extent]
    local = x.local.sum(empty, keepdim=True) if empty else x.local
    samples, places = local.size(0) if groups else 1, list(range(-len(kept), 0))
    channels = samples * x.shape[1]
    if x.channels_last:
        local = local.movedim(kept, places)
        flat = local.reshape(-1, channels).contiguous()
    else:
        flat = local.reshape(local.size(0) // samples, channels, -1).contiguous()

    means, variances = _moments(flat.detach())
    mean = average(own * means)
    variance = average(own * (variances + (means - mean).square()))
    weight, bias = (
        torch.full_like(mean, fill) if p is None else x.parameter(p).to(mean.dtype).repeat(samples)
        for p, fill in [(weight, 1), (bias, 0)]
    )
    flat = _Normalize.apply(flat, weight, bias, mean, variance, eps, average)  # type: ignore[no-untyped-call]
    local = flat.view(local.shape).movedim(places, kept) if x.channels_last else flat.view_as(local)
    for dim in empty:
        local = local.narrow(dim, 0, 0)
    return x.result(local, x.shape), mean, variance * count / (count - 1)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance for each index of dim 1."""
    if _private.is_fake(x):  # A compiler does not know the faster operator below.
        return torch.var_mean(x.to(wide(x)), [0, *range(2, x.dim())], correction=0)[::-1]
    # The dtype of the running statistics decides that of the results.
    mean, variance = x.new_zeros(2, x.size(1), dtype=wide(x))
    return torch.batch_norm_update_stats(x, mean, variance, 0)


def batch_norm(
    stock: _Function,
    input: DTensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    **mode: bool,
) -> DTensor:
    """Also instance norm. `mode` is `training` for the one, and `use_input_stats` for the other."""
    x, running, by_sample = (
        Operand(input, whole=[1]),
        (running_mean, running_var),
        "training" not in mode,
    )
    if not any(mode.values()):
        mean, variance, weight, bias = map(x.parameter, (*running, weight, bias))
        return x.result(F.batch_norm(x.local, mean, variance, weight, bias, eps=eps), x.shape)
    if math.prod(x.shape[2:]) * (1 if by_sample else x.shape[0]) == 1:
        raise ValueError(
            f"densecoll: a norm needs more than 1 value for each channel of {x.shape}."
        )
    result, *found = _normalized(x, x.shape[1] if by_sample else None, weight, bias, eps)
    for buffer, value in zip(running, found, strict=True):
        if buffer is not None and input.numel():
            if by_sample:
                value = value.view(-1, x.shape[1])[: x.local.size(0)].sum(0)
                value = _total(x, value, [0]) / x.shape[0]
            value = value.to(buffer.dtype)
            if isinstance(buffer, DTensor):
                value = _shards.distributed(value, x.mesh)
            buffer.lerp_(value, momentum)
    return result


def bare_batch_norm(stock: _Function, input: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """`torch.batch_norm` and `torch.instance_norm`, whose arguments have another order."""
    mode = "training" if "batch" in stock.__name__ else "use_input_stats"
    names = ["weight", "bias", "running_mean", "running_var", mode, "momentum", "eps"]
    given = dict(zip(names, args, strict=False)) | kwargs
    return batch_norm(stock, input, **{name: given[name] for name in names})


def group_norm(
    stock: _Function, input: DTensor, groups: int, weight: Any, bias: Any, eps: float
) -> DTensor:
    if input.dim() < 2 or input.size(1) % groups:
        raise ValueError(f"densecoll: {groups} groups do not divide the channels of {input.shape}.")
    x = Operand(input, whole=[1])
    if x.axes(range(2, input.dim())) or not x.local.numel():
        return _normalized(x, groups, weight, bias, eps)[0]
    return x.result(stock(x.local, groups, x.parameter(weight), x.parameter(bias), eps), x.shape)


def adaptive_pool(
    count: int, stock: _Function, input: DTensor, output_size: Any, **kwargs: Any
) -> Any:
    """Along a divided dim that shrinks to 1, each rank first pools its own shard."""
    if input.dim() == count + 1:
        return adaptive_pool(count, stock, input.unsqueeze(0), output_size, **kwargs)[0]  # type: ignore[arg-type]
    dims, averages, x = range(2, input.dim()), "avg" in stock.__name__, Operand(input)
    sizes = [size or x.shape[dim] for dim, size in for_each(output_size, dims).items()]
    if len(dims) != count:
        return NotImplemented
    ones, dtype = [dim for dim in dims if sizes[dim - 2] == 1], input.dtype
    if x.axes(ones):
        local, shape = x.local, list(x.shape)
        for dim in ones:
            shape[dim] = math.prod(x.mesh.size(axis) for axis in x.axes([dim]))
        if averages:
            local = local.sum(ones, True, dtype=wide(local)) * (math.prod(shape) / input.numel())
        for dim in [] if averages else reversed(ones):
            lowest = local.sum(dim, True) - math.inf if not local.size(dim) else None
            local = local.max(dim, True).values if lowest is None else lowest
        input = x.result(local, shape)
    # A maximum over windows of other sizes is taken on whole planes.
    x = Operand(input, whole=ones if averages else dims)
    if x.axes(dims):
        return interpolate(x.result(x.local, x.shape), sizes, mode="area").to(dtype)
    return x.apply(dims, lambda local: stock(local, sizes).to(dtype), lambda _, s: (s, 0))
