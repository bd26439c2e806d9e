"""`densecoll bench redistribute`: Shard to Shard, beside DTensor's own redistribute."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist

import collectives
from collectives.bench import beside_torch, sweep
from collectives.bench.arguments import Plan
from collectives.bench.beside_torch import Bind, Case, Run
from collectives.bench.report import Column
from collectives.bench.tensors import Shape

_COLUMNS = [
    Column("shape", "shard", "(NxCxHxW)", 15),
    Column("from_dim", "from", "(dim)", 5),
    Column("to_dim", "to", "(dim)", 5),
]
_NOTE = "The size is that of one rank's shard. The peak includes the result."


def _case(dtype: torch.dtype, layout: str, part: Shape, before: int, after: int) -> Case:
    # DTensor takes a second to import, which the other benchmarks need not wait for.
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    def bind(move: Any, local: torch.Tensor, group: dist.ProcessGroup) -> Run:
        mesh = DeviceMesh.from_group(group, local.device.type)
        x, placements = DTensor.from_local(local, mesh, [Shard(before)]), [Shard(after)]
        return lambda: move(x, placements=placements).to_local()

    contenders: dict[str, Bind] = {
        "densecoll": functools.partial(bind, collectives.dtensor.redistribute),
        "dtensor": functools.partial(bind, DTensor.redistribute),
    }
    keys = {"from_dim": before, "to_dim": after}
    return Case("redistribute", dtype, layout, part, after, keys, contenders)


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    """Runs this rank's part of the benchmark, and returns the exit status."""
    shapes = sweep.Sweep(plan, device)
    dims = dict.fromkeys(dim % 4 for dim in plan.dims or [1, 2])
    cases = [
        _case(dtype, layout, part, *pair)
        for dtype, channels, layout in itertools.product(plan.dtypes, plan.channels, plan.layouts)
        for part in shapes.of(dtype, channels, layout, dist.get_world_size())
        for pair in itertools.permutations(dims, 2)
    ]
    setup, heading = shapes.described(setup, cases), "redistribute, Shard to Shard"
    return beside_torch.run(plan, device, setup, cases, _COLUMNS, _NOTE, heading)
