"""Times one of the package's functions beside torch's way to the same result, over densecoll.

Both allocate their result. dimension.py and redistribute.py supply the pairs.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist

from collectives.bench import measure, tensors
from collectives.bench.arguments import Plan
from collectives.bench.report import Column, Report, time_columns

Run = Callable[[], torch.Tensor]
Bind = Callable[[torch.Tensor, dist.ProcessGroup], Run]


@dataclass(frozen=True)
class Case:
    collective: str
    dtype: torch.dtype
    layout: str
    part: tensors.Shape
    split_dim: int | None  # The input holds a part for each rank along this, or else one part.
    keys: dict[str, int]  # The dimensions, as a row names them.
    contenders: dict[str, Bind]  # "densecoll", and then torch's.


def _rows(plan: Plan, case: Case, device: torch.device) -> list[dict[str, Any]]:
    ranks, shape = dist.get_world_size(), [*case.part]
    if case.split_dim is not None:
        shape[case.split_dim] *= ranks
    x = tensors.blank(case.layout, tuple(shape), case.dtype, device)
    x.copy_(tensors.values(tuple(shape), dist.get_rank()))
    groups, runs, results, peaks = [], {}, {}, {}
    for name, bind in case.contenders.items():
        # A new group has not touched its workspace yet, so the first call shows all that it needs.
        groups.append(dist.new_group(timeout=plan.timeout))
        bind(x.new_zeros([ranks] * 4), groups[-1])()  # Warm-up.
        runs[name] = bind(x, groups[-1])
        results[name], peaks[name] = measure.most_added_memory(runs[name], device)
    differ = int(torch.ne(*results.values()).sum()) if plan.check else 0
    wrong = int(measure.over_ranks(differ, dist.ReduceOp.SUM)) if plan.check else None
    size = max(x.nbytes, results["densecoll"].nbytes)
    del results
    timings = measure.timings(runs, plan, device)
    for group in groups:
        dist.destroy_process_group(group)
    return [
        {
            "collective": case.collective,
            "size": size,
            "channels": case.part[1],
            "shape": "x".join(map(str, shape)),
            "type": tensors.dtype_name(case.dtype),
            "layout": case.layout,
            **case.keys,
            "backend": name,
            **asdict(timing),
            "wrong": wrong if name == "densecoll" else None,
            "peak_bytes": peaks[name],
            "time_over_densecoll": timing.time_us / timings["densecoll"].time_us,
        }
        for name, timing in timings.items()
    ]


def run(
    plan: Plan,
    device: torch.device,
    setup: dict[str, Any],
    cases: Sequence[Case],
    own_columns: list[Column],
    note: str,
    heading: str | None = None,
) -> int:
    """Returns the exit status. Without a `heading`, each collective's name is one."""
    columns = [
        Column("size", "size", "(B)", 11),
        Column("type", "type", "", 8),
        Column("layout", "layout", "", 13),
        *own_columns,
        Column("backend", "call", "", 10),
        *time_columns(),
        Column("wrong", "#wrong", "", 6),
        Column("peak_bytes", "peak", "(MiB)", 6, ".1f", 1 << 20),
        Column("time_over_densecoll", "time", "(ratio)", 7, ".2f"),
    ]
    report = Report(columns, setup, plan.json, device, visible=dist.get_rank() == 0)
    report.note(note)
    wrong = report.run_cases(
        cases,
        lambda case: (heading or case.collective, f"{case.layout} {'x'.join(map(str, case.part))}"),
        lambda case: _rows(plan, case, device),
    )
    report.note(f"Elements that differ from torch's: {wrong if plan.check else 'not checked'}")
    report.save()
    return int(wrong > 0)
