"""`densecoll bench --dim`: collectives along a dimension, beside torch's functional ones.

Both run over densecoll, and both allocate their result.
"""

import functools
import itertools
from collections.abc import Callable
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
    Column("shape", "input", "(NxCxHxW)", 15),
    Column("dim", "dim", "", 3),
    Column("backend", "call", "", 10),
    *time_columns(),
    Column("wrong", "#wrong", "", 6),
    Column("peak_bytes", "peak", "(MiB)", 6, ".1f", 1 << 20),
    Column("time_over_densecoll", "time", "(ratio)", 7, ".2f"),
]

_Run = Callable[[], torch.Tensor]


def _ours(collective: str, x: torch.Tensor, dim: int, group: Any) -> _Run:
    dims = (dim, 0) if collective == "all_to_all" else (dim,)
    return functools.partial(getattr(collectives, collective), x, *dims, group=group)


def _functional(collective: str, x: torch.Tensor, dim: int, group: Any) -> _Run:
    from torch.distributed import _functional_collectives as module

    def call(name: str, *arguments: Any) -> Any:
        # torch 2.13 renamed them, and the old names warn.
        function = getattr(module, f"{name}_single", None) or getattr(module, f"{name}_tensor")
        result = function(*arguments, group)
        return result.wait() if hasattr(result, "wait") else result

    dim %= x.dim()
    if collective == "all_gather":
        return lambda: call(collective, x.contiguous(), dim)
    if collective == "reduce_scatter":
        # Along another dimension it makes a copy itself, which older versions may then refuse.
        takes_any = dim > 0 and hasattr(module, "reduce_scatter_single")
        return lambda: call(collective, x if takes_any else x.contiguous(), "sum", dim)
    return lambda: call(collective, torch.cat(x.chunk(group.size(), dim)).contiguous(), None, None)


def _input(
    collective: str,
    dtype: torch.dtype,
    layout: str,
    part: tensors.Shape,
    dim: int,
    device: Any,
) -> torch.Tensor:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shape = [*part]
    shape[dim] *= 1 if collective == "all_gather" else ranks
    if layout == "mixed":
        layout = ("channels_last", "contiguous")[rank % 2]
    x = tensors.blank(layout, tuple(shape), dtype, device)
    return x.copy_(tensors.values(tuple(shape), rank))


def _rows(plan: Plan, case: tuple[Any, ...], device: torch.device) -> list[dict[str, Any]]:
    collective, dtype, layout, part, dim = case
    x = _input(*case, device)  # type: ignore[call-arg]
    added_memory = measure.added_gpu_memory if x.is_cuda else measure.added_memory
    groups, runs, results, peaks = [], {}, {}, {}
    for name, bind in {"densecoll": _ours, "functional": _functional}.items():
        # A new group has not touched its workspace yet, so the first call shows all that it needs.
        groups.append(dist.new_group(timeout=plan.timeout))
        bind(collective, x.new_zeros([dist.get_world_size()] * 4), dim, groups[-1])()  # Warm-up.
        runs[name] = bind(collective, x, dim, groups[-1])
        results[name], peak = added_memory(runs[name])
        peaks[name] = over_ranks(-1 if peak is None else peak, dist.ReduceOp.MAX)
    differ = int((results["densecoll"] != results["functional"]).sum()) if plan.check else 0
    wrong = int(over_ranks(differ, dist.ReduceOp.SUM)) if plan.check else None
    size = max(x.nbytes, results["densecoll"].nbytes)
    del results
    timings = measure.timings(runs, plan, device)
    for group in groups:
        dist.destroy_process_group(group)
    return [
        {
            "collective": collective,
            "size": size,
            "channels": part[1],
            "shape": "x".join(map(str, x.shape)),
            "type": tensors.dtype_name(dtype),
            "layout": layout,
            "dim": dim,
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
    choices = itertools.product(plan.targets, plan.dtypes, plan.channels, plan.layouts)
    cases = [
        (collective, dtype, layout, part, dim)
        for collective, dtype, channels, layout in choices
        for part in shapes.of(
            dtype,
            channels,
            layout,
            dist.get_world_size(),
            plan.sizes_of_parts and collective != "reduce_scatter",
        )
        for dim in plan.dims
    ]
    setup = shapes.described(setup, cases)
    report = Report(_COLUMNS, setup, plan.json, device, visible=dist.get_rank() == 0)
    report.note(
        "The peak includes the result. reduce_scatter sums, and all_to_all splits along dim and "
        "concatenates along 0."
    )
    wrong = report.run_cases(
        cases,
        lambda case: (case[0], f"{case[2]} {'x'.join(map(str, case[3]))}"),
        lambda case: _rows(plan, case, device),
    )
    report.note(f"Elements that differ from torch's: {wrong if plan.check else 'not checked'}")
    report.save()
    return int(wrong > 0)
