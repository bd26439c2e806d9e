"""Turns the sizes that were asked for into shapes, and says which could not be had."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import torch

from collectives._harness.tensors import Shape
from collectives.bench import job, measure
from collectives.bench.arguments import Plan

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


def _free_memory(device: torch.device) -> float:
    """The bytes that this rank can still allocate."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    try:
        return measure.proc_bytes("meminfo", "MemAvailable") / max(job.hosts(), default=1)
    except OSError:
        return math.inf


class Sweep:
    """All ranks make one together, and get the same shapes."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        # An input, an output, the image that fills either, the check's, and the peers' copies.
        copies = 3 + bool(plan.check) + len(plan.peers)
        self._most_bytes = min(job.from_all(_free_memory(device))) / copies
        self._left_out: dict[str, set[int]] = {}
        self._rounded = False

    def of(
        self, dtype: torch.dtype, parts: int = 1, of_part: bool = False
    ) -> list[tuple[str, Shape]]:
        """For each case that can be timed, the layout, and the shape of one of the equal `parts`.

        With `of_part`, a size of OSU's counts one part, and not the whole.
        """
        plan, found = self._plan, []
        choices: Sequence[int | None] = plan.channels or [None]
        for channels, layout, size in itertools.product(choices, plan.layouts, plan.sizes):
            whole = size * parts if of_part and plan.message_sizes else size
            count = whole // dtype.itemsize // parts
            if whole > self._most_bytes:
                cause = "too large for the free memory"
            elif count == 0:
                cause = f"less than one element{' for each rank' if parts > 1 else ''}"
            elif shape := shape_for(count, channels, layout):
                self._rounded |= math.prod(shape) * parts * dtype.itemsize != whole
                found.append((layout, shape))
                continue
            else:
                cause = f"no tensor of that size{f' with C={channels}' if channels else ''}"
                cause += f" is {layout}"
            self._left_out.setdefault(cause, set()).add(size)
        return list(dict.fromkeys(found))

    def described(self, cases: Sized) -> dict[str, Any]:
        """Adds to the plan's notes, and returns keys for the setup. Raises if there is no case."""
        notes = self._plan.notes
        for cause, sizes in self._left_out.items():
            span = f"{min(sizes)} to {max(sizes)}" if len(sizes) > 1 else min(sizes)
            notes.append(f"Left out {span} B: {cause}.")
        if len(cases) == 0:
            raise job.Refused(f"there is nothing to time. {' '.join(notes)}")
        if self._rounded:
            notes.append("Sizes are rounded down to fit a shape. Each row has the size it timed.")
        return {} if self._plan.channels else {"channels": "up to 64"}
