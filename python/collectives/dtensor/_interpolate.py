"""interpolate. Every mode is a weighted sum along each dim in turn.

torch's kernels cannot begin in the middle of a dim. So a rank asks them for the weights of each
divided dim, applies those itself, and leaves the other dims to them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives.dtensor._checks import checked
from collectives.dtensor._operand import Operand, for_each, wide

_RADII = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2, "lanczos": 3}
_LARGEST_COMB = 1 << 24  # In elements. A dim that shrinks so much is gathered instead.


def interpolate(
    x: DTensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> DTensor:
    """`torch.nn.functional.interpolate`, with `size` as the global size.

    The result is sharded as `x` is, and replicated where `x` is partial.
    """
    if not 3 <= checked(x, "x").dim() <= 5:
        raise ValueError(
            f"densecoll: x has {x.dim()} dimensions, but needs batch, channels and 1 to 3 more."
        )
    dims, options = range(2, x.dim()), (mode, align_corners, recompute_scale_factor, antialias)

    def whole(local: Tensor) -> Tensor:
        return F.interpolate(local, size, scale_factor, *options)

    def along(local: Tensor, chosen: Collection[int]) -> Any:
        if size is None:
            some = [factors[d] if d in chosen else 1.0 for d in dims]
            return F.interpolate(local, None, some, *options)
        sizes = [like.size(d) if d in chosen else local.size(d) for d in dims]
        return F.interpolate(local, sizes, None, *options)

    like, factors = whole(x._local_tensor.new_empty(0, *x.shape[1:])), for_each(scale_factor, dims)

    def steps(dim: int) -> list[float]:
        """The distances between outputs, in inputs, that torch may go by."""
        before, after = int(x.size(dim)), max(1, int(like.size(dim)))
        corners = [(before - 1) / (after - 1)] if align_corners and after > 1 else []
        return [before / after, *corners, *([1 / factors[dim]] if size is None else [])]

    def taps(dim: int) -> int:
        """The most inputs that one output reads."""
        if mode == "area":
            return math.ceil(max(steps(dim))) + 1
        if antialias:
            return 2 * math.ceil(_RADII[mode] * max(1, *steps(dim))) + 1
        return 2 * _RADII[mode] if mode in _RADII else 1

    def window(dim: int, span: range) -> tuple[range, int]:
        # The second term is for the rounding of torch's coordinates in float32.
        margin = (1 if mode == "area" else (taps(dim) + 1) // 2) + (x.size(dim) >> 22)
        start = math.floor(span.start * min(steps(dim))) - margin
        stop = math.ceil(span.stop * max(steps(dim))) + margin
        return range(max(0, start), min(x.size(dim), stop)), span.start

    def on_range(local: Tensor, spans: dict[int, range]) -> Tensor:
        local, others = local.to(wide(local)), [dim for dim in dims if dim not in spans]
        if others and antialias:  # torch's is wrong where a shard has a width of 1.
            local, others = along(local, others), []
        channels = -1 if operand.channels_last else 1  # index_select() gives a contiguous tensor.
        local = local.movedim(1, channels)
        for dim, span in spans.items():
            indices, weights = _weights(along, local, dim, x.size(dim), span, taps(dim))
            needed, at = window(dim, span)[0], dim - operand.channels_last
            indices = (indices - needed.start).clamp(0, len(needed) - 1)
            local = local.index_select(at, indices.flatten())
            if taps(dim) > 1:
                weights = weights.reshape(*weights.shape, *[1] * (local.dim() - at - 1))
                local = (local.unflatten(at, indices.shape) * weights).sum(at + 1)
        local = local.movedim(channels, 1)
        return (along(local, others) if others else local).to(like.dtype)

    rounds = mode in _RADII and not x.is_floating_point()  # torch does, after each dim.
    divided = [dim for dim in dims if any(p.is_shard(dim) for p in x.placements)]
    operand = Operand(x, [d for d in divided if rounds or taps(d) * x.size(d) > _LARGEST_COMB])
    return operand.apply(dims, whole, window, on_range)


torch.compiler.allow_in_graph(interpolate)


def _weights(
    along: Callable[..., Tensor], like: Tensor, dim: int, size: int, span: range, taps: int
) -> tuple[Tensor, Tensor]:
    """For each output in the span, the indices of its inputs and their weights.

    Comb t is 1 at every input t + k * taps, so an output meets one tooth at most, and is that
    tooth's weight. A second comb, whose teeth have the heights k, tells which tooth it was.
    """
    inputs, combs = (torch.arange(count, device=like.device) for count in (size, taps))
    teeth = (inputs % taps == combs[:, None]).to(like.dtype)
    both = torch.stack([teeth, teeth * (inputs // taps)])
    # The other dims have two places, since torch's antialiasing is wrong for a width of 1.
    others = [2] * (like.dim() - 3)
    both = both.view(*both.shape, *[1] * len(others)).expand(*both.shape, *others)
    found = along(both.movedim(2, dim), [dim]).movedim(dim, 2)
    weights, heights = found[..., None].flatten(3)[:, :, span.start : span.stop, 0].mT
    indices = (heights / weights).nan_to_num().round().long() * taps + combs
    # A weight of 0 must not bring in a distant NaN.
    return indices.where(weights != 0, indices.gather(1, weights.argmax(1, True))), weights
