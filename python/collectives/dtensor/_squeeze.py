"""squeeze, decided by the global shape."""

import operator
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from collectives.dtensor import _shards
from collectives.dtensor._checks import checked
from collectives.dtensor._redistribute import redistributed


def squeeze(x: DTensor, dim: int | Sequence[int] | None = None) -> DTensor:
    """`torch.squeeze`: drops the dimensions of global size 1, or those of them that `dim` names.

    The result is a view, unless a sharded dimension goes. Then the rank that holds it sends it to
    the others, and the result is replicated there.
    """
    dropped = [d for d in _dimensions(checked(x, "x"), dim) if x.size(d) == 1]
    x = _shards.settled(x, keep_partial=True)
    if axes := [axis for d in dropped for axis in _shards.axes_of(x.placements, d)]:
        x = redistributed(x, tuple(_shards.replicated_along(x.placements, axes)))
    # torch is right about one unsharded dim, and autograd knows that its result is a view. Under
    # enable(), x.squeeze() would come back here.
    for d in reversed(dropped):
        x = torch.ops.aten.squeeze.dim(x, d)
    return x if dropped else torch.ops.aten.alias.default(x)


torch.compiler.allow_in_graph(squeeze)


def _dimensions(x: DTensor, dim: int | Sequence[int] | None) -> list[int]:
    if dim is None:
        return list(range(x.dim()))
    named = list(dim) if isinstance(dim, Sequence) else [dim]
    if any(isinstance(d, bool) or not hasattr(d, "__index__") for d in named):
        raise TypeError(f"densecoll: dim must be an int or a sequence of ints, not {dim!r}.")
    count = max(x.dim(), 1)  # As in torch, a scalar takes 0 and -1.
    if not all(-count <= d < count for d in named):
        raise IndexError(f"densecoll: dim is {dim}, but x has {x.dim()} dimensions.")
    found = {operator.index(d) % count for d in named}
    if len(found) != len(named):
        raise ValueError(f"densecoll: dim is {dim}, which names a dimension twice.")
    return sorted(found) if x.dim() else []
