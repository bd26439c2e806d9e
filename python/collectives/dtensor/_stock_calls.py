"""What enable() puts in the place of torch's code. A call that we do not take goes on to torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from _densecoll_torch_versions import redispatch_function
from collectives._api._shapes import surely
from collectives.dtensor import _redistribute, _shards
from collectives.dtensor._attention import Strategy, scaled_dot_product_attention
from collectives.dtensor._checks import runs_on_densecoll
from collectives.dtensor._interpolate import interpolate
from collectives.dtensor._squeeze import squeeze

_Function = Callable[..., Any]


def _is_supported(x: object) -> bool:
    return (
        type(x) is DTensor
        and x._local_tensor.device.type == x.device_mesh.device_type
        and runs_on_densecoll(x.device_mesh, x._local_tensor.device)
        and _redistribute.shards_in_mesh_order(x._spec)
    )


def _interpolate(input: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_supported(input) or not 3 <= input.dim() <= 5:
        return NotImplemented
    return interpolate(input, *args, **kwargs)


def _squeeze(input: Any, *dims: Any, **kwargs: Any) -> Any:
    if not _is_supported(input) or not kwargs.keys() <= {"dim", "axis"}:
        return NotImplemented
    if not all(type(p) in (Shard, Replicate, Partial) for p in input.placements):
        return NotImplemented  # Ours would replicate, where torch gives a view.
    dims = (*dims, *kwargs.values())
    return squeeze(input, dims if len(dims) > 1 else dims[0] if dims else None)


def _attention(
    strategy: Strategy,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_bias = type(attn_mask).__module__ == "torch.nn.attention.bias"
    operands = [query, key, value] + ([] if attn_mask is None or is_bias else [attn_mask])
    # torch's context_parallel reorders the sequence, and only its own handlers know how.
    handlers = DTensor._op_dispatcher._custom_op_handlers
    reordered = torch.ops.aten._scaled_dot_product_flash_attention.default in handlers
    if reordered or not all(map(_is_supported, operands)):
        return NotImplemented
    return scaled_dot_product_attention(
        query, key, value, attn_mask, *args, **kwargs, strategy=strategy
    )


_SQUEEZES = (torch.squeeze, Tensor.squeeze)
_INTERPOLATE, _ATTENTION = F.interpolate, torch._C._nn.scaled_dot_product_attention
# These run the program's own code, or call a function that we take, so `__torch_function__` has to
# stay on inside them. Otherwise it would be off in every hook and recomputation of a backward.
_OUTER = {
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    F.multi_head_attention_forward,
}


def torch_function(strategy: Callable[[], Strategy]) -> Any:
    """A `__torch_function__` for DTensor, which has none. Plain tensors never reach it."""

    def dispatch(
        cls: type, func: _Function, kinds: Sequence[Any], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = NotImplemented
        if func in _SQUEEZES:
            result = _squeeze(*args, **kwargs)
        elif func is _INTERPOLATE:
            result = _interpolate(*args, **kwargs)
        elif func is _ATTENTION:
            result = _attention(strategy(), *args, **kwargs)
        if result is not NotImplemented:
            return result
        if len(kinds) > 1:  # Another subclass gets the call as if DTensor had no say.
            others = tuple(kind for kind in kinds if not issubclass(kind, cls))
            for kind in others:
                if kind is not Tensor:
                    return kind.__torch_function__(func, others, args, kwargs)
        if func in _OUTER:
            return redispatch_function(func, kinds, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    # Dynamo would otherwise compile this frame, wherever a graph break leaves a DTensor to Python.
    return classmethod(torch.compiler.disable(dispatch))


def _takes(source: DTensorSpec, target: Sequence[Placement], async_op: bool) -> bool:
    """With `async_op` torch overlaps a collective with compute. But it copies for an inner dim, and
    pads uneven shards, which it gets wrong if several axes split one dim.
    """
    return not async_op or any(
        isinstance(p, Shard) and (p.dim > 0 or _is_nested_unevenly(source, side))
        for change in zip(source.placements, target, strict=False)
        if change[0] != change[1]
        for p, side in zip(change, (source.placements, target), strict=True)
    )


def _is_nested_unevenly(spec: DTensorSpec, placements: Sequence[Placement]) -> bool:
    parts = [spec.mesh.size(axis) for axis in _shards.axes_of(placements, 0)]
    return len(parts) > 1 and not surely(spec.shape[0] % math.prod(parts) == 0)


def redistribute_method(stock: _Function) -> _Function:
    """For `DTensor.redistribute`. Its backward is ours too, even once enable() has ended."""

    def redistribute(
        self: DTensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> Any:
        plain = all(value is None for name, value in options.items() if name != "async_op")
        if plain and placements is not None and type(self) is DTensor:
            placements = tuple(placements)
            target = tuple(
                Shard(p.dim + self.dim()) if type(p) is Shard and p.dim < 0 else p
                for p in placements
            )
            if (
                device_mesh in (None, self.device_mesh)
                and _redistribute.can_move(self._local_tensor, self._spec, target)
                and _takes(self._spec, target, options.get("async_op", False))
            ):
                return _redistribute.redistributed(self, target, contiguous=True)
        return stock(self, device_mesh, placements, **options)

    return redistribute


def redistribute_local_tensor(stock: _Function) -> _Function:
    """For the function through which DTensor's operators and their gradients move shards."""

    def redistribute(
        local_tensor: Tensor, current_spec: DTensorSpec, target_spec: DTensorSpec, **options: Any
    ) -> Any:
        source, target = current_spec.placements, target_spec.placements
        if (
            current_spec.mesh == target_spec.mesh
            and _redistribute.can_move(local_tensor, current_spec, target)
            and _redistribute.shards_in_mesh_order(target_spec)
            and _redistribute.communicates(source, target)
            and _takes(current_spec, target, options.get("async_op", False))
        ):
            order = range(len(current_spec.shape))
            return _redistribute.moved(local_tensor, current_spec, target, order)
        return stock(local_tensor, current_spec, target_spec, **options)

    return redistribute
