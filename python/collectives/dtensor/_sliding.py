"""Convolution, pooling and padding: which range of the input each range of the result needs.

A rank runs torch's operator with the caller's own arguments, on a range that starts at a multiple
of the stride. So torch handles the true borders. Where it pads a cut, the outputs are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from collectives.dtensor._operand import Operand, Window, for_each, is_channels_last

_Function = Callable[..., Any]


def _window(shape: Sequence[int], dims: range, given: dict[str, Any]) -> Window:
    """`given` has a convolution's or a pooling's arguments, by torch's names."""
    defaults = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
    table = [for_each(given.get(name, default), dims) for name, default in defaults.items()]

    def window(dim: int, span: range) -> tuple[range, int]:
        kernel, stride, padding, dilation = (each[dim] for each in table)
        reach, size = dilation * (kernel - 1) + 1, shape[dim]
        padding = {"valid": 0, "same": (reach - 1) // 2}.get(padding, padding)
        if given.get("transposed"):
            # The inputs that touch the span, and enough of them for the output to cover it.
            start = min(span.start, span.start + padding - reach + stride) // stride
            start = max(0, min(start, size - 1))
            last = max(span[-1] + padding, span[-1] + 2 * padding - reach + stride) // stride
            return range(start, min(size, last + 1)), start * stride
        # No range is shorter than the kernel. One that ends with a whole stride is often the shard.
        first = max(0, min(span.start * stride - padding, size - reach)) // stride
        stop = max(span[-1] * stride - padding + reach, first * stride + reach, span.stop * stride)
        return range(first * stride, min(size, stop)), first

    return window


def convolution(
    names: Sequence[str],
    stock: _Function,
    input: DTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> DTensor:
    """`names` are those of the arguments after `bias`."""
    dims = range(input.dim() - weight.dim() + 2, input.dim())
    x = Operand(input, whole=[dims.start - 1])
    x.channels_last |= input.dim() == weight.dim() and is_channels_last(weight)
    given = {"kernel_size": weight.shape[2:], "transposed": "transpose" in stock.__name__}
    given |= dict(zip(names, args, strict=False)) | kwargs
    if isinstance(given.get("padding"), str):
        given["padding"] = [given["padding"]]
    filters, offsets = x.parameter(weight), x.parameter(bias)
    return x.apply(
        dims,
        lambda local: stock(local, filters, offsets, *args, **kwargs),
        _window(x.shape, dims, given),
    )


def pool(
    names: Sequence[str], count: int, stock: _Function, input: DTensor, *args: Any, **kwargs: Any
) -> DTensor:
    """Pooling of `count` dims. `names` are those of the first arguments after `input`."""
    dims, given = (
        range(input.dim() - count, input.dim()),
        dict(zip(names, args, strict=False)) | kwargs,
    )
    given["stride"] = given.get("stride") or given["kernel_size"]
    return Operand(input).apply(
        dims, lambda local: stock(local, *args, **kwargs), _window(input.shape, dims, given)
    )


def pixel_shuffle(stock: _Function, input: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    """Also pixel_unshuffle. torch's rules for them are wrong for uneven shards."""
    dims, (factor,) = range(input.dim() - 2, input.dim()), (*args, *kwargs.values())
    grows = "unshuffle" not in stock.__name__

    def whole(local: Tensor) -> Any:
        result = stock(local, factor)
        if grows or local.numel():
            return result
        channels, rows, columns = local.shape[-3:]  # torch leaves an empty tensor as it is.
        return local.reshape(0, channels * factor**2, rows // factor, columns // factor)

    given = {"kernel_size": factor, "stride": factor, "transposed": grows}
    return Operand(input, [dims.start - 1]).apply(dims, whole, _window(input.shape, dims, given))


def pad(
    stock: _Function, input: DTensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    dims, circular = range(input.dim() - len(pad) // 2, input.dim()), mode == "circular"
    if dims.start < 0 or not input.dim():
        return NotImplemented
    sides = {dim: (pad[2 * i], pad[2 * i + 1]) for i, dim in enumerate(reversed(dims))}
    # torch wraps around what it has left after cropping.
    x = Operand(input, whole=[dim for dim in dims if circular and min(sides[dim]) < 0])

    def beyond(dim: int, span: range) -> tuple[int, int]:
        """How far the span goes past the input's two ends."""
        start, stop = span.start - sides[dim][0], span.stop - sides[dim][0]
        return (0, 0) if circular else (max(0, -start), max(0, stop - x.shape[dim]))

    def window(dim: int, span: range) -> tuple[range, int]:
        shift, size, (before, after) = sides[dim][0], x.shape[dim], beyond(dim, span)
        start, stop = span.start - shift, span.stop - shift
        if not circular:
            mirrored = (before, after) if mode == "reflect" else (0, 0)
            start = max(0, min(start, size - 1 - mirrored[1]))
            stop = min(size, max(stop, 1 + mirrored[0]))
        return range(start, stop), start - before + shift

    def on_range(local: Tensor, spans: dict[int, range]) -> Any:
        own = sides | {dim: beyond(dim, span) for dim, span in spans.items()}
        return stock(local, [side for pair in own.values() for side in pair], mode, value)

    return x.apply(dims, lambda local: stock(local, pad, mode, value), window, on_range, circular)
