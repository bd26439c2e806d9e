"""`densecoll bench resnet50`: forward and backward on one image, split by rows and whole."""

import copy
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor

from collectives import dtensor
from collectives.bench import job, measure
from collectives.bench.arguments import Plan
from collectives.bench.noise import Row
from collectives.bench.report import TIMES, Report, tensor_keys


def _layer(before: int, after: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = _layer(before, width, 1), _layer(width, width, 3, stride)
        last = _layer(width, 4 * width, 1)
        self.layers = nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU(), *last)
        self.skip = nn.Sequential(*_layer(before, 4 * width, 1, stride) * (before != 4 * width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.layers(x) + self.skip(x))


def _resnet50() -> nn.Module:
    layers, before = [*_layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            layers.append(_Bottleneck(before, width, 1 if block else stride))
            before = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))


def _step(model: nn.Module, image: Tensor) -> tuple[float, int]:
    """Returns the loss, and the bytes that this rank kept for backward, without the parameters."""
    kept: dict[int, int] = {}

    def storage(x: Tensor) -> torch.UntypedStorage:
        return (x._local_tensor if isinstance(x, DTensor) else x).untyped_storage()

    def count(x: Tensor) -> Tensor:
        kept[storage(x).data_ptr()] = storage(x).nbytes()
        return x

    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        loss = model(image).float().square().mean()
    loss.backward()
    parameters = {storage(parameter).data_ptr() for parameter in model.parameters()}
    return loss.item(), sum(size for place, size in kept.items() if place not in parameters)


def _rows(plan: Plan, dtype: torch.dtype, side: int, device: torch.device) -> list[Row]:
    torch.manual_seed(0)
    form: dict[str, Any] = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    alone, image = _resnet50().to(**form), torch.randn(1, 3, side, side).to(**form)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = distribute_module(copy.deepcopy(alone), mesh)
    shards = distribute_tensor(image, mesh, [Shard(2)])

    def sharded() -> tuple[float, int]:
        with dtensor.enable():
            return _step(model, shards)

    def whole() -> tuple[float, int]:
        result = _step(alone, image) if job.is_first() else (0, 0)
        job.barrier()
        return result

    (losses, sizes), (want, size) = (
        zip(*job.from_all(sharded()), strict=True),
        job.from_all(whole())[0],
    )
    slack = max(1e-4, 8 * torch.finfo(dtype).eps) * want
    wrong = sum(not abs(loss - want) <= slack for loss in losses) if plan.check else None
    keys = tensor_keys(dtype, "channels_last", image.shape) | {"size": image.nbytes}
    ours = {"backend": "densecoll", "loss": losses[0], "wrong": wrong, "kept_bytes": max(sizes)}
    theirs = {"backend": "alone", "loss": want, "wrong": None, "kept_bytes": size}
    rows = measure.compared([(keys | ours, sharded), (keys | theirs, whole)], plan, device)
    for row, ranks in zip(rows, (mesh.size(), 1), strict=True):
        row["kept_over_share"] = row["kept_bytes"] * ranks / size
        row["time_over_alone"] = row["time_us"] / rows[1]["time_us"]
    return rows


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    keys = f"type shape backend loss wrong kept_bytes kept_over_share {TIMES} time_over_alone"
    report = Report(plan, device, setup, keys, unit="(ms)")
    report.note(
        "alone is the first rank on the whole image, while the others wait. kept is the most that "
        "a rank saves for backward, and /share divides that by an equal share of what alone saves."
    )
    for dtype, side in itertools.product(plan.dtypes, plan.images or [1024]):
        report.add("resnet50", _rows(plan, dtype, side, device))
    return report.end("Losses that differ from one process's")
