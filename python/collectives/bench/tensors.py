"""The benchmark's tensors: N x C x H x W, in a named layout."""

import math
from collections.abc import Callable

import torch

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


def shape_for(count: int, channels: int) -> Shape:
    """A batch of images of at most 64 x 64, with close to `count` elements."""
    count = max(count, 1)
    channels = min(channels, count)
    pixels = count // channels
    images = math.ceil(pixels / 4096)
    width = 1 << ((pixels // images).bit_length() // 2)
    return images, channels, pixels // images // width, width


def values(shape: Shape, seed: int) -> torch.Tensor:
    """Small numbers that differ by position and seed, so that results are exact in any dtype."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 8, shape, generator=generator, dtype=torch.int8)


def blank(layout: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros, in pages that are already resident."""
    return LAYOUTS[layout](
        lambda *sizes: torch.empty(sizes, dtype=dtype, device=device).fill_(0), *shape
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
