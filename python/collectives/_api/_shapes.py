"""The shapes and layouts of the results of the collectives along a dimension.

Under torch.compile an extent may depend on a tensor's values, as after `.tolist()`. The compiler
cannot branch on such an extent, so every comparison here goes through surely().
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

CHANNELS_LAST_DIMS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def surely(condition: bool | torch.SymBool) -> bool:
    """The condition's value, or False if that will not be known until compiled code runs."""
    if condition is True or condition is False:
        return condition
    # Imported late, since it brings sympy with it.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if d == dim else extent for d, extent in enumerate(shape)]


def _lies_outside(shape: Sequence[int], strides: Sequence[int], a: int, b: int) -> bool:
    """Whether the earlier dimension a is farther out in memory than the later dimension b."""
    first, second = strides[a], strides[b]
    if surely(first == second):  # Of two with one stride, a dimension of size 1 is the inner one.
        return surely(shape[b] <= 1) or not surely(shape[a] <= 1)
    if surely(first >= second):
        return True
    if surely(first <= second):
        return False
    # A stride that is not known yet is a multiple of the strides inside it.
    return not (surely(first != 0) and surely(second % first == 0))


def memory_order(x: Tensor) -> list[int]:
    """x's dimensions, from the outermost in memory to the innermost."""
    return _order_of(x.shape, x.stride())


@functools.lru_cache(256)
def known_memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """memory_order() of a real tensor. Working it out would be much of a small call's time."""
    return tuple(_order_of(shape, strides))


def _order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    dims = list(range(len(shape)))
    order: list[int] = []
    for d in dims:
        order.insert(len([other for other in order if _lies_outside(shape, strides, other, d)]), d)
    empty = any(surely(extent == 0) for extent in shape)
    if len(dims) in (4, 5):
        channels_last = [0, *dims[2:], 1]
        # torch gives an empty channels-last tensor strides of 0.
        if order == channels_last or (
            empty and surely(strides[0] == 0) and surely(strides[1] == 1)
        ):
            return channels_last
    if order == dims or empty:
        return dims
    # The strides of a contiguous or an expanded tensor can suggest an order that nobody meant.
    long = [d for d in dims if not surely(shape[d] == 1)]
    if any(surely(strides[d] == 0) for d in long):
        return dims
    step = 1
    for d in reversed(long):
        if not surely(strides[d] == step):
            return order
        step *= shape[d]
    return dims


def allocated(
    shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, like: Tensor
) -> Tensor:
    """A dense tensor on the device of `like`, whose dimensions lie in memory in that order."""
    for memory_format, dims in CHANNELS_LAST_DIMS.items():
        # torch takes an empty tensor for channels-last only if it has the strides that torch gives.
        if list(order) == [0, *range(2, dims), 1]:
            return torch.empty(shape, dtype=dtype, device=like.device, memory_format=memory_format)
    return torch.empty_permuted(shape, list(order), dtype=dtype, device=like.device)
