"""interpolate, on whole planes of local shards."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard

from collectives._torch import to_local
from collectives.dtensor import _shards
from collectives.dtensor._checks import checked
from collectives.dtensor._redistribute import redistributed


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

    Batch and channel shards stay, and need no communication. Where `x` is partial or sharded along
    a spatial dimension, it is first made replicated, and so is the result.
    """
    if not 3 <= checked(x, "x").dim() <= 5:
        raise ValueError(
            f"densecoll: x has {x.dim()} dimensions, but needs batch, channels and 1 to 3 more."
        )
    spatial = range(2, x.dim())
    channels_last = x.dim() > 3 and not x.is_contiguous() and x.stride(1) == 1
    placements = tuple(p if type(p) is Shard and p.dim < 2 else Replicate() for p in x.placements)
    local = to_local(x if placements == x.placements else redistributed(x, placements), placements)
    # torch refuses a shard with no channels. A plane of zeros stands in, so that this rank too
    # checks the arguments, learns the size and takes part in backward.
    planes = local if local.numel() else local.sum((0, 1), keepdim=True, dtype=local.dtype)
    planes = F.interpolate(
        planes, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    result = _shards.assembled(
        planes.expand(*local.shape[:2], *planes.shape[2:]),
        x.device_mesh,
        placements,
        [*x.shape[:2], *planes.shape[2:]],
        [0, *spatial, 1] if channels_last else [0, 1, *spatial],
    )
    # This moves only the gradient. from_local() would too, but would drop its second derivative.
    return redistributed(result, placements)


torch.compiler.allow_in_graph(interpolate)
