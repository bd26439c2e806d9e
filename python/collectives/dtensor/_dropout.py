"""Random numbers that replicas share and shards do not, however each rank was seeded."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from collectives._api._functional import all_gather
from collectives._api._ops import define_ordered

# As an ordered operator, the draw is saved by a compiled activation checkpoint. Repeating it would
# fail: see tracing_a_checkpoint().
define_ordered(
    "draw_seed() -> Tensor",
    lambda: torch.randint(1 << 62, (1,), device="cpu"),
    lambda: torch.empty(1, dtype=torch.int64, device="cpu"),
)


def agreed_seed(mesh: DeviceMesh, placements: Sequence[Placement], like: Tensor) -> Tensor:
    """Takes one number from the CPU's generator, which activation checkpointing restores."""
    seed: Tensor = torch.ops.densecoll.draw_seed()
    shard = 0
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            seed = all_gather(seed.to(like.device), group=mesh.get_group(axis))[:1]
        else:
            shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
    return seed + shard


@contextlib.contextmanager
def drawing(seed: Tensor | None, like: Tensor) -> Iterator[None]:
    """Inside, the device's generator starts from the seed. Afterwards it is as it was."""
    if seed is None:
        yield
        return
    gpus = torch.cuda.default_generators
    generator = torch.default_generator if like.is_cpu else gpus[like.device.index]
    before = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(before)
