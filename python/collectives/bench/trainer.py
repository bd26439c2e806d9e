"""The model that the training benchmark times, under DDP or FSDP2."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import collectives

EXPANSION = 4
FSDP_ENABLE = "fsdp.enable"
BF16_HOOK = "ddp.bf16_hook"
TORCHS_HOOK = "bf16_compress_hook"


@dataclass(frozen=True)
class Case:
    parallelism: str
    dtype: torch.dtype
    size: int
    batch: int
    layers: int

    @property
    def width(self) -> int:
        """The multiple of 16 that comes nearest to `size` bytes of parameters."""
        squared = self.size / self.dtype.itemsize / (self.layers * 2 * EXPANSION)
        return 16 * max(round(math.sqrt(squared) / 16), 1)


class _WidenedLinear(nn.Linear):
    """Multiplies in float32 and rounds the result, as hardware with bfloat16 units does.

    On a CPU without such units torch's own bfloat16 products are many times slower, and the step
    would measure little else.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x.float(), self.weight.float(), self.bias.float()).to(x.dtype)


class _Block(nn.Module):
    def __init__(self, width: int, linear: type[nn.Linear]) -> None:
        super().__init__()
        hidden = EXPANSION * width
        self.layers = nn.Sequential(
            nn.LayerNorm(width), linear(width, hidden), nn.GELU(), linear(hidden, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, self.layers(x))


def _torchs_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Under its own name, DDP accepts this hook only where torch has NCCL."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    return bf16_compress_hook(group, bucket)


def _replicated(model: nn.Sequential, group: Any, hook: str) -> nn.Module:
    parallel = nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )
    if hook == BF16_HOOK:
        parallel.register_comm_hook(group, collectives.ddp.bf16_hook)
    elif hook == TORCHS_HOOK:
        parallel.register_comm_hook(group, _torchs_hook)
    return parallel


def _fully_sharded(
    model: nn.Sequential, group: Any, hook: str, mixed: bool, device: torch.device
) -> nn.Module:
    # These take seconds to import, which the other benchmarks need not wait for.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # DTensor's caches tell meshes apart by their names, and not by their groups.
    mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(group.group_name,))
    policy = MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if mixed else ()))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if hook == FSDP_ENABLE:
        collectives.fsdp.enable(model)
    return model


class Trainer:
    """One rank's share of a model, which every backend starts from the same weights and data."""

    def __init__(self, case: Case, group: Any, hook: str, device: torch.device) -> None:
        torch.manual_seed(0)
        mixed = case.parallelism == "fsdp2_bf16"
        linear = _WidenedLinear if mixed and device.type == "cpu" else nn.Linear
        model = nn.Sequential(*(_Block(case.width, linear) for _ in range(case.layers)))
        model.to(device, case.dtype)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        if case.parallelism.startswith("ddp"):
            self._model = _replicated(model, group, hook)
        else:
            self._model = _fully_sharded(model, group, hook, mixed, device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1)
        torch.manual_seed(1 + dist.get_rank())
        self._inputs, self._targets = torch.randn(2, case.batch, case.width).to(device, case.dtype)

    def step(self) -> torch.Tensor:
        """Returns this rank's loss from before the update."""
        self._optimizer.zero_grad()
        loss = nn.functional.mse_loss(self._model(self._inputs).float(), self._targets.float())
        loss.backward()
        self._optimizer.step()
        return loss.detach()
