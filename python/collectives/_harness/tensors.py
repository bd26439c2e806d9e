"""Tensors of N x C x H x W in a named layout, and how their values are checked.

Values are made and compared on the CPU. A device only copies whole buffers, so a wrong value is
never the work of torch's own kernels.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

Shape = tuple[int, ...]

LAYOUTS: dict[str, Callable[[Callable[..., Tensor], int, int, int, int], Tensor]] = {
    "contiguous": lambda new, n, c, h, w: new(n, c, h, w),
    "channels_last": lambda new, n, c, h, w: new(n, h, w, c).permute(0, 3, 1, 2),
    "transposed": lambda new, n, c, h, w: new(n, c, w, h).transpose(2, 3),
    "reversed": lambda new, n, c, h, w: new(w, h, c, n).permute(3, 2, 1, 0),
    "stepped": lambda new, n, c, h, w: new(n, c, h, 2 * w)[..., ::2],
    "narrowed": lambda new, n, c, h, w: new(n, c, h, w + 3)[..., 1:-2],
    "channel_slice": lambda new, n, c, h, w: new(n, h, w, c + 2).permute(0, 3, 1, 2)[:, 1:-1],
}
_FILLER = 127


def values(shape: Shape, seed: int) -> Tensor:
    """Numbers from 1 to 7 that differ by position and seed, and that any rank can make again."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 8, shape, generator=generator, dtype=torch.int8)


class Operand:
    """A tensor, and the buffer that it lies in. A filler stands wherever no values are given."""

    def __init__(self, layout: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        if layout == "mixed":
            layout = ("channels_last", "contiguous")[dist.get_rank() % 2]
        self.tensor = LAYOUTS[layout](lambda *s: torch.empty(s, dtype=dtype, device=device), *shape)
        self._buffer = self.tensor.new_empty(0).set_(self.tensor.untyped_storage())

    def _image(self, values: Tensor | None) -> Tensor:
        image, view = torch.full_like(self._buffer, _FILLER, device="cpu"), self.tensor
        if values is not None:
            image.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(values)
        return image

    def fill(self, values: Tensor | None = None) -> Tensor:
        self._buffer.copy_(self._image(values))
        return self.tensor

    def count_wrong(self, expected: Tensor | None, rtol: float = 0) -> int:
        """Compares the whole buffer, since what lies between the elements must not change."""
        found, image = self._buffer.cpu(), self._image(expected)
        wrong = ~torch.isclose(found, image, rtol, atol=0) if rtol else found != image
        return int(wrong.count_nonzero())
