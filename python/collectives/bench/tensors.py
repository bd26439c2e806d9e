"""The tensors of the benchmark and of the doctor: N x C x H x W, in a named layout."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

Shape = tuple[int, ...]
Allocate = Callable[..., torch.Tensor]

LAYOUTS: dict[str, Callable[[Allocate, int, int, int, int], torch.Tensor]] = {
    "contiguous": lambda new, n, c, h, w: new(n, c, h, w),
    "channels_last": lambda new, n, c, h, w: new(n, h, w, c).permute(0, 3, 1, 2),
    "transposed": lambda new, n, c, h, w: new(n, c, w, h).transpose(2, 3),
    "reversed": lambda new, n, c, h, w: new(w, h, c, n).permute(3, 2, 1, 0),
    "stepped": lambda new, n, c, h, w: new(n, c, h, 2 * w)[..., ::2],
    "narrowed": lambda new, n, c, h, w: new(n, c, h, w + 3)[..., 1:-2],
    "channel_slice": lambda new, n, c, h, w: new(n, h, w, c + 2).permute(0, 3, 1, 2)[:, 1:-1],
}
# The extents that a layout needs above 1, or its strides would be those of a simpler layout.
_NEEDS: dict[str, Callable[[int, int, int], tuple[int, ...]]] = {
    "contiguous": lambda c, h, w: (),
    "channels_last": lambda c, h, w: (c, h * w),
    "mixed": lambda c, h, w: (c, h * w),
    "transposed": lambda c, h, w: (h, w),
    "reversed": lambda c, h, w: (c, h, w),
    "stepped": lambda c, h, w: (w,),
    "narrowed": lambda c, h, w: (c * h, w),
    "channel_slice": lambda c, h, w: (c, h * w),
}
_USUAL_CHANNELS = 64
_SIDE = 64


def _rounded(pixels: int) -> tuple[int, int, int]:
    """N, H and W of images of at most 64 x 64, whose width is a power of two."""
    images = math.ceil(pixels / _SIDE**2)
    width = 1 << ((pixels // images).bit_length() // 2)
    return images, pixels // images // width, width


def _factored(pixels: int) -> tuple[int, int, int]:
    """N, H and W with exactly that product, in images as near to 64 x 64 as it allows."""
    if math.prod(usual := _rounded(pixels)) == pixels:
        return usual
    divisors = {d for d in range(1, math.isqrt(pixels) + 1) if pixels % d == 0}
    divisors |= {pixels // d for d in divisors}
    area = min(divisors, key=lambda d: abs(math.log(d / _SIDE**2)) if d > 1 else math.inf)
    height = max(d for d in divisors if area % d == 0 and d * d <= area)
    return pixels // area, height, area // height


def _shapes(count: int, channels: int | None) -> Iterator[Shape]:
    """Shapes of at most `count` elements, from the best to the worst."""
    if channels is None:
        for total in range(count, 0, -1):
            for divisor in (c for c in range(_USUAL_CHANNELS, 0, -1) if total % c == 0):
                images, height, width = _factored(total // divisor)
                yield images, divisor, height, width
        return
    for pixels in range(count // channels, 0, -1):
        near = math.prod(_rounded(pixels)) >= 0.95 * pixels
        images, height, width = _rounded(pixels) if near else _factored(pixels)
        yield images, channels, height, width


def shape_for(count: int, channels: int | None, layout: str = "contiguous") -> Shape | None:
    """A shape of `count` elements, or of a few less, in which a tensor really has the layout.

    Returns None if there is none, as for a channels-last tensor of one pixel.
    """
    # A shape that fits comes among the first few, unless the channels rule the layout out.
    shapes = itertools.islice(_shapes(count, channels), 100)
    return next((s for s in shapes if min(_NEEDS[layout](*s[1:]), default=2) > 1), None)


def values(shape: Shape, seed: int) -> torch.Tensor:
    """Small numbers that differ by position and seed, so that results are exact in any dtype."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 8, shape, generator=generator, dtype=torch.int8)


def blank(layout: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros, in pages that are already resident."""
    if layout == "mixed":
        layout = ("channels_last", "contiguous")[dist.get_rank() % 2]
    return LAYOUTS[layout](
        lambda *sizes: torch.empty(sizes, dtype=dtype, device=device).fill_(0), *shape
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
