"""Trains a vision transformer: mpirun -n 2 python examples/vision_transformer.py

It runs with tensor parallel, and then with context parallel, on 1, 2 or 4 ranks. The position
embedding is for 3 x 3 patches, and is interpolated to the images' 4 x 4.
"""

import copy
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import collectives.dtensor

WIDTH, HEADS, GRID, PATCH = 32, 4, 4, 4


def functional(x: Tensor) -> Any:
    """The two modules take the same arguments."""
    return collectives.dtensor if isinstance(x, DTensor) else F


class Block(nn.Module):
    """Takes (tokens, batch, width): a linear layer can flatten that while tokens are sharded."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(2, (HEADS, -1)).permute(1, 2, 0, 3)
            for project in (self.query, self.key, self.value)
        )
        mixed = functional(x).scaled_dot_product_attention(query, key, value)
        x = x + self.out(mixed.permute(2, 0, 1, 3).flatten(2))
        result: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return result


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(3 * PATCH * PATCH, WIDTH)
        self.positions = nn.Parameter(torch.randn(1, WIDTH, 3, 3))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, patches: Tensor) -> Tensor:
        positions = functional(patches).interpolate(self.positions, (GRID, GRID), mode="bilinear")
        positions = positions.flatten(2).permute(2, 0, 1)
        if isinstance(patches, DTensor):
            positions = positions.redistribute(placements=patches.placements)
        pooled = self.blocks(self.embed(patches) + positions).sum(0) / GRID**2
        if isinstance(pooled, DTensor):
            pooled = pooled.redistribute(placements=[Replicate()])
        scores: Tensor = self.head(pooled)
        return scores


def train(model: nn.Module, patches: Tensor, labels: Tensor) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    losses = []
    for _ in range(5):
        scores = model(patches)
        loss = F.cross_entropy(scores.to_local() if isinstance(scores, DTensor) else scores, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


dist.init_process_group(backend="densecoll")
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)
alone = VisionTransformer().to(device)
images = torch.randn(8, 3, GRID * PATCH, GRID * PATCH).to(device)
patches = F.unfold(images, PATCH, stride=PATCH).permute(2, 0, 1).contiguous()
labels = torch.randint(10, (8,)).to(device)

# Tensor parallel: each rank has some heads, and some channels of the position embedding.
by_heads = copy.deepcopy(alone)
by_heads.positions = nn.Parameter(distribute_tensor(by_heads.positions.detach(), mesh, [Shard(1)]))
columns, rows = ColwiseParallel(use_local_output=False), RowwiseParallel(use_local_output=False)
plan = {
    "query": columns,
    "key": columns,
    "value": columns,
    "out": rows,
    "up": columns,
    "down": rows,
}
for block in by_heads.blocks:
    parallelize_module(block, mesh, plan)

# Context parallel: each rank has the whole model, and some patches of every image.
by_tokens = copy.deepcopy(alone)

wanted = train(alone, patches, labels)
for name, model, placement in [("tensor", by_heads, Replicate()), ("context", by_tokens, Shard(0))]:
    distribute_module(model, mesh)  # Replicates the parameters that are not yet DTensors.
    losses = train(model, distribute_tensor(patches, mesh, [placement]), labels)
    if dist.get_rank() == 0:
        for step, (loss, want) in enumerate(zip(losses, wanted, strict=True)):
            print(f"{name} parallel, step {step}: loss {loss:.5f}, in one process {want:.5f}")

dist.destroy_process_group()
