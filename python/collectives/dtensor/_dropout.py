"""Random numbers that replicas share and shards do not, however each rank was seeded."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Dropout:
    """A probability, and the seed of this rank's draws for one call, which a graph can compute."""

    probability: float
    seed: Tensor | None = None

    @classmethod
    def agreed(
        cls,
        probability: float,
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        device: torch.device,
    ) -> "Dropout":
        """Takes one number from the CPU's generator, which activation checkpointing restores."""
        if probability == 0:
            return cls(0.0)
        seed = torch.ops.densecoll.draw_seed()
        shard = 0
        for axis, placement in enumerate(placements):
            if placement.is_replicate():
                seed = all_gather(seed.to(device), group=mesh.get_group(axis))[:1]
            else:
                shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
        return cls(probability, seed + shard)

    @contextlib.contextmanager
    def drawing(self, device: torch.device) -> Iterator[None]:
        """Inside, the device's generator starts from the seed. Afterwards it is as it was."""
        if self.seed is None:
            yield
            return
        on_cpu = device.type == "cpu"
        generator = (
            torch.default_generator if on_cpu else torch.cuda.default_generators[device.index]
        )
        before = generator.get_state()
        generator.manual_seed(int(self.seed))
        try:
            yield
        finally:
            generator.set_state(before)
