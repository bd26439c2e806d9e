"""Which of torch's calls enable() takes.

A rule gets torch's function and the call's arguments. If it returns NotImplemented, the call goes
on to torch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from collectives._api._shapes import surely
from collectives.dtensor import _losses, _private, _redistribute, _shards, _sliding, _statistics
from collectives.dtensor._attention import Strategy, scaled_dot_product_attention
from collectives.dtensor._checks import is_supported
from collectives.dtensor._interpolate import interpolate
from collectives.dtensor._private import DTensorSpec
from collectives.dtensor._squeeze import squeeze

_Function = Callable[..., Any]


def _if_supported(rule: _Function, *first: Any) -> _Function:
    """`rule`, for an input that we can take. It gets the arguments `first` before all others."""

    def guarded(stock: _Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            rule(*first, stock, input, *args, **kwargs) if is_supported(input) else NotImplemented
        )

    return guarded


def _convolution(names: str) -> _Function:
    def rule(stock: _Function, input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if is_supported(input):
            return _sliding.convolution(names.split(), stock, input, weight, *args, **kwargs)
        # torch's own rule is right only for shards of the batch.
        placements = [p for p in getattr(input, "placements", ()) if p != Shard(0)]
        if all(p.is_replicate() for p in (*placements, *getattr(weight, "placements", ()))):
            return NotImplemented
        raise ValueError(
            "densecoll: torch's convolution would be wrong for these placements, and ours needs an "
            "input that is a DTensor, on the device of a mesh whose groups are densecoll's."
        )

    return rule


def _interpolate(stock: _Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    return interpolate(input, *args, **kwargs) if 3 <= input.dim() <= 5 else NotImplemented


def _squeeze(stock: _Function, input: Any, *dims: Any, **kwargs: Any) -> Any:
    if not kwargs.keys() <= {"dim", "axis"}:
        return NotImplemented
    if not all(type(p) in (Shard, Replicate, Partial) for p in input.placements):
        return NotImplemented  # Ours would replicate, where torch gives a view.
    dims = (*dims, *kwargs.values())
    return squeeze(input, dims if len(dims) > 1 else dims[0] if dims else None)


def attention(
    stock: _Function,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *args: Any,
    strategy: Strategy,
    **kwargs: Any,
) -> Any:
    # torch's context_parallel reorders the sequence, and only its own handlers know how.
    if not is_supported(query) or _private.in_context_parallel():
        return NotImplemented
    if any(isinstance(x, DTensor) and not is_supported(x) for x in (key, value, attn_mask)):
        return NotImplemented
    key, value = (_shards.distributed(x, query.device_mesh) for x in (key, value))
    return scaled_dot_product_attention(
        query, key, value, attn_mask, *args, **kwargs, strategy=strategy
    )


def _spellings(name: str) -> list[_Function]:
    """The functions of that name, which take the same arguments. Exported models call aten's."""
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, each) for each in packet.overloads() if each != "out"]
    return [packet, *overloads, *(getattr(m, name, packet) for m in (torch, F, torch._C._nn))]


def _rules() -> Iterator[tuple[list[Any], _Function]]:
    yield [torch.squeeze, Tensor.squeeze], _if_supported(_squeeze)
    yield [torch._C._nn.scaled_dot_product_attention], attention
    yield [F.interpolate], _if_supported(_interpolate)
    yield [F.batch_norm, F.instance_norm], _if_supported(_statistics.batch_norm)
    yield [torch.batch_norm, torch.instance_norm], _if_supported(_statistics.bare_batch_norm)
    yield [F.group_norm], _if_supported(_statistics.group_norm)
    yield [F.cross_entropy, F.nll_loss], _if_supported(_losses.of_classes)
    regression = [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss]
    binary = [F.binary_cross_entropy, F.binary_cross_entropy_with_logits]
    yield [*regression, *binary], _if_supported(_losses.of_elements)
    yield _spellings("pad"), _if_supported(_sliding.pad)
    yield [F.pixel_shuffle, F.pixel_unshuffle], _if_supported(_sliding.pixel_shuffle)
    general = _spellings("convolution") + _spellings("_convolution")
    yield general, _convolution("stride padding dilation transposed")
    window, transposed = ["kernel_size", "stride", "padding"], "stride padding _ groups dilation"
    for n in 1, 2, 3:
        yield _spellings(f"conv{n}d"), _convolution("stride padding dilation")
        yield _spellings(f"conv_transpose{n}d"), _convolution(transposed)
        yield _spellings(f"max_pool{n}d"), _if_supported(_sliding.pool, [*window, "dilation"], n)
        yield _spellings(f"avg_pool{n}d"), _if_supported(_sliding.pool, window, n)
        adaptive = [getattr(F, f"adaptive_{kind}_pool{n}d") for kind in ("avg", "max")]
        yield adaptive, _if_supported(_statistics.adaptive_pool, n)


RULES = {function: rule for functions, rule in _rules() for function in functions}


def redistributing(stock: _Function) -> _Function:
    """For `DTensor.redistribute`, whose backward must be ours even once enable() has ended."""

    def redistribute(
        self: DTensor, device_mesh: Any = None, placements: Any = None, **options: Any
    ) -> Any:
        plain = all(value is None for name, value in options.items() if name != "async_op")
        if plain and placements is not None and type(self) is DTensor:
            placements, spec = tuple(placements), self._spec
            target = tuple(
                Shard(p.dim + self.dim()) if type(p) is Shard and p.dim < 0 else p
                for p in placements
            )
            if (
                device_mesh in (None, spec.mesh)
                and _redistribute.can_move(self._local_tensor, spec, target)
                and not (options.get("async_op") and _torch_overlaps(spec, target))
            ):
                return _redistribute.redistributed(self, target, _communicates(spec, target))
        return stock(self, device_mesh, placements, **options)

    return redistribute


def moving_shards(stock: _Function) -> _Function:
    """For the function through which DTensor's operators and their gradients move shards."""

    def redistribute(
        local_tensor: Tensor, current_spec: DTensorSpec, target_spec: DTensorSpec, **options: Any
    ) -> Any:
        target = target_spec.placements
        if (
            current_spec.mesh == target_spec.mesh
            and _redistribute.can_move(local_tensor, current_spec, target)
            and _shards.in_mesh_order(target_spec)
            and _communicates(current_spec, target)
            and not (options.get("async_op") and _torch_overlaps(current_spec, target))
        ):
            order = range(len(current_spec.shape))
            return _redistribute.moved(local_tensor, current_spec, target, order)
        return stock(local_tensor, current_spec, target_spec, **options)

    return redistribute


def _communicates(source: DTensorSpec, target: Sequence[Placement]) -> bool:
    changes = zip(source.placements, target, strict=True)
    return any(before != after and not before.is_replicate() for before, after in changes)


def _torch_overlaps(source: DTensorSpec, target: Sequence[Placement]) -> bool:
    """With `async_op` torch overlaps a collective with compute. But it copies for an inner dim, and
    pads uneven shards, which it gets wrong if several axes split one dim.
    """
    return not any(
        isinstance(p, Shard) and (p.dim > 0 or _is_nested_unevenly(source, side))
        for change in zip(source.placements, target, strict=True)
        if change[0] != change[1]
        for p, side in zip(change, (source.placements, target), strict=True)
    )


def _is_nested_unevenly(spec: DTensorSpec, placements: Sequence[Placement]) -> bool:
    parts = [spec.mesh.size(axis) for axis in _shards.axes_of(placements, 0)]
    return len(parts) > 1 and not surely(spec.shape[0] % math.prod(parts) == 0)
