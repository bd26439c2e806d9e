"""`densecoll bench redistribute`: Shard to Shard, beside DTensor's own redistribute.

Both run over densecoll, and both allocate their result.
"""

import functools
import itertools
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

import collectives
from collectives.bench import measure, sweep, tensors
from collectives.bench.arguments import Plan
from collectives.bench.measure import over_ranks
from collectives.bench.report import Column, Report, time_columns

_COLUMNS = [
    Column("size", "size", "(B)", 11),
    Column("type", "type", "", 8),
    Column("layout", "layout", "", 13),
    Column("shape", "shard", "(NxCxHxW)", 15),
    Column("from_dim", "from", "(dim)", 5),
    Column("to_dim", "to", "(dim)", 5),
    Column("backend", "call", "", 10),
    *time_columns(),
    Column("wrong", "#wrong", "", 6),
    Column("peak_bytes", "peak", "(MiB)", 6, ".1f", 1 << 20),
    Column("time_over_densecoll", "time", "(ratio)", 7, ".2f"),
]


def _ours(x: Any, placement: Any) -> torch.Tensor:
    local: torch.Tensor = collectives.dtensor.redistribute(x, [placement]).to_local()
    return local


def _stock(x: Any, placement: Any) -> torch.Tensor:
    local: torch.Tensor = x.redistribute(placements=[placement]).to_local()
    return local


def _shard(
    dtype: torch.dtype,
    layout: str,
    part: tensors.Shape,
    dims: tuple[int, int],
    device: torch.device,
) -> torch.Tensor:
    """This rank's shard, which holds a `part` for each rank along the second of the dims."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shape = [*part]
    shape[dims[1]] *= ranks
    if layout == "mixed":
        layout = ("channels_last", "contiguous")[rank % 2]
    x = tensors.blank(layout, tuple(shape), dtype, device)
    return x.copy_(tensors.values(tuple(shape), rank))


def _rows(plan: Plan, case: tuple[Any, ...], device: torch.device) -> list[dict[str, Any]]:
    # DTensor takes a second to import, which the other benchmarks need not wait for.
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    dtype, layout, part, (before, after) = case
    local = _shard(*case, device)  # type: ignore[call-arg]
    added_memory = measure.added_gpu_memory if local.is_cuda else measure.added_memory
    groups, runs, results, peaks = [], {}, {}, {}
    for name, call in {"densecoll": _ours, "dtensor": _stock}.items():
        # A new group has not touched its workspace yet, so the first call shows all that it needs.
        groups.append(dist.new_group(timeout=plan.timeout))
        mesh = DeviceMesh.from_group(groups[-1], device.type)
        small = local.new_zeros([dist.get_world_size()] * 4)
        call(DTensor.from_local(small, mesh, [Shard(before)]), Shard(after))  # Warm-up.
        x = DTensor.from_local(local, mesh, [Shard(before)])
        runs[name] = functools.partial(call, x, Shard(after))
        results[name], peak = added_memory(runs[name])
        peaks[name] = over_ranks(-1 if peak is None else peak, dist.ReduceOp.MAX)
    differ = int((results["densecoll"] != results["dtensor"]).sum()) if plan.check else 0
    wrong = int(over_ranks(differ, dist.ReduceOp.SUM)) if plan.check else None
    del results
    timings = measure.timings(runs, plan, device)
    for group in groups:
        dist.destroy_process_group(group)
    return [
        {
            "collective": "redistribute",
            "size": local.nbytes,
            "channels": part[1],
            "shape": "x".join(map(str, local.shape)),
            "type": tensors.dtype_name(dtype),
            "layout": layout,
            "from_dim": before,
            "to_dim": after,
            "backend": name,
            **asdict(timing),
            "wrong": wrong if name == "densecoll" else None,
            "peak_bytes": None if peaks[name] < 0 else int(peaks[name]),
            "time_over_densecoll": timing.time_us / timings["densecoll"].time_us,
        }
        for name, timing in timings.items()
    ]


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    """Runs this rank's part of the benchmark, and returns the exit status."""
    shapes = sweep.Sweep(plan, device)
    dims = dict.fromkeys(dim % 4 for dim in plan.dims or [1, 2])
    cases = [
        (dtype, layout, part, pair)
        for dtype, channels, layout in itertools.product(plan.dtypes, plan.channels, plan.layouts)
        for part in shapes.of(dtype, channels, layout, dist.get_world_size())
        for pair in itertools.permutations(dims, 2)
    ]
    setup = shapes.described(setup, cases)
    report = Report(_COLUMNS, setup, plan.json, device, visible=dist.get_rank() == 0)
    report.note("The size is that of one rank's shard. The peak includes the result.")
    wrong = report.run_cases(
        cases,
        lambda case: ("redistribute, Shard to Shard", f"{case[1]} {'x'.join(map(str, case[2]))}"),
        lambda case: _rows(plan, case, device),
    )
    report.note(f"Elements that differ from torch's: {wrong if plan.check else 'not checked'}")
    report.save()
    return int(wrong > 0)
