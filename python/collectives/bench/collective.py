"""`densecoll bench`: the collectives, beside other libraries' in the same run."""

import functools
import math
import statistics
from typing import Any

import torch
import torch.distributed as dist

from collectives import Options
from collectives._harness.operations import COLLECTIVES, Case, Operands, Run
from collectives.bench import contenders, job, measure, plot
from collectives.bench.arguments import Plan
from collectives.bench.noise import Row
from collectives.bench.report import OURS, TIMES, Report, tensor_keys
from collectives.bench.sweep import Sweep

# In these, a size of OSU's is one rank's part. In its reduce_scatter it is the whole input.
_SIZED_BY_PART = ("all_gather", "all_to_all", "gather", "scatter")
_DIRECT = (
    "The direct rows time collectives.all_reduce(x, out=x) and the like, which skip "
    "torch.distributed."
)


def _bus_factor(collective: str, ranks: int) -> float:
    """As in nccl-tests: the bytes that each rank must move, per byte of the size."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def _rows(plan: Plan, case: Case, device: torch.device, groups: dict[str, Any]) -> list[Row]:
    """`groups` has each contender's group, or None if it needs none."""
    operands, ranks = Operands(case, device), dist.get_world_size()
    size = max(tensor.nbytes for tensor in operands.tensors)
    row = {
        "collective": case.collective,
        "size": size,
        "message_size": size // ranks if case.collective in _SIZED_BY_PART else size,
        "count": math.prod(case.shape),
        "channels": case.shape[1],
        **tensor_keys(case.dtype, case.layout, case.shape),
        "redop": case.op or "none",
        "root": case.root,
        "list": case.lists,
    }

    def first_call(name: str) -> Run:
        run = contenders.CONTENDERS[name].bind(case, *operands.tensors, groups[name])
        run()
        return run

    entries = []
    for name in groups:
        operands.reset()
        run, extra = measure.most_added_memory(functools.partial(first_call, name), device)
        wrong = 0
        for index in range(plan.check):
            if index > 0:
                operands.reset()
                run()
            # Only densecoll promises to leave the tensor alone off the root.
            wrong += operands.count_wrong() if name in OURS or case.receives else 0
        total = sum(job.from_all(wrong)) if plan.check else None
        entries.append((row | {"backend": name, "wrong": total, "extra_bytes": extra}, run))
    rows = measure.compared(entries, plan, device)
    for row in rows:
        row["algbw_gbps"] = size / row["time_us"] / 1e3
        row["busbw_gbps"] = row["algbw_gbps"] * _bus_factor(case.collective, ranks)
    return rows


def _cases(plan: Plan, name: str, sweep: Sweep) -> list[Case]:
    if name == "barrier":
        return [Case(name, plan.dtypes[0], "contiguous", (1, 1, 1, 0))]
    kind, ranks = COLLECTIVES[name], dist.get_world_size()
    has_parts = kind.scatters or kind.gathers
    roots = range(ranks) if plan.root == -1 else [plan.root or 0]
    return [
        Case(name, dtype, layout, shape, op, root, has_parts and (plan.lists or not kind.flat))
        for dtype in plan.dtypes
        for op in (plan.ops if kind.reduces else [None])
        for root in (roots if kind.has_root else [None])
        for layout, shape in sweep.of(dtype, ranks if has_parts else 1, name in _SIZED_BY_PART)
    ]


def _keys(plan: Plan) -> str:
    shown = {
        "message_size": plan.message_sizes and any(t in _SIZED_BY_PART for t in plan.targets),
        "root": plan.root is not None and any(COLLECTIVES[t].has_root for t in plan.targets),
        "shape": plan.layouts != ["contiguous"] or plan.channels,
    }
    keys = f"message_size size count type redop root layout shape backend {TIMES} algbw_gbps "
    keys += "busbw_gbps wrong extra_bytes time_over_densecoll"
    return " ".join(key for key in keys.split() if shown.get(key, True))


def _mean_bandwidths(rows: list[Row]) -> list[str]:
    """Scripts that wrap nccl-tests look for these words, and take the number after the colon."""
    series: dict[str, list[float]] = {}
    for row in rows:
        if row["size"] > 0:
            name = f"{row['collective']}, {row['backend']}"
            series.setdefault(name, []).append(row["busbw_gbps"])
    return [
        f"Avg bus bandwidth    : {statistics.fmean(values):.4f} GB/s ({name})"
        for name, values in series.items()
    ]


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    sweep = Sweep(plan, device)
    cases = [case for name in plan.targets for case in _cases(plan, name, sweep)]
    setup = setup | sweep.described(cases)
    covered = contenders.start(plan, device, cases, setup)
    new_group = functools.partial(dist.new_group, timeout=plan.timeout)
    stock: dict[str, Any] = {
        name: new_group(backend=name) for name in {"gloo", "nccl"} & {*covered}
    }
    report = Report(plan, device, setup, _keys(plan))
    for case in cases:
        groups = {name: stock.get(name) for name in covered if case in covered[name]}
        # A new group has not touched its workspace yet, so the first call shows all that it needs.
        ours = {
            name: new_group(pg_options=Options(reduce="native") if name == "native" else None)
            for name in OURS
            if name in groups
        }
        report.add(case.collective, _rows(plan, case, device, groups | ours))
        for group in ours.values():
            dist.destroy_process_group(group)
    notes = [_DIRECT] * bool(covered.get("direct")) + _mean_bandwidths(report.rows)
    status = report.end("Wrong elements from densecoll", *notes)
    if plan.plot and job.is_first():
        plot.draw(report.rows, report.setup, plan.plot)
        report.note(f"Drew {plan.plot}")
    return status
