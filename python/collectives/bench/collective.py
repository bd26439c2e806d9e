"""`densecoll bench`: the collectives, beside other libraries' in the same run."""

import functools
import importlib
import itertools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from collectives import Info, Options, Route, info
from collectives._transports import _libmpi
from collectives.bench import contenders, libraries, measure, plot, sweep, tensors
from collectives.bench.arguments import DIRECT, NATIVE, Plan, is_native_sum
from collectives.bench.contenders import Call
from collectives.bench.measure import Run, over_ranks
from collectives.bench.operands import WITH_PARTS, WITH_ROOT, Case, Operands, count_wrong
from collectives.bench.report import OURS, Column, Report, time_columns

_COLUMNS = [
    Column("message_size", "message", "(B)", 11),
    Column("size", "size", "(B)", 11),
    Column("count", "count", "(elements)", 10),
    Column("type", "type", "", 8),
    Column("redop", "redop", "", 5),
    Column("root", "root", "", 4),
    Column("layout", "layout", "", 13),
    Column("shape", "shape", "(NxCxHxW)", 15),
    Column("backend", "backend", "", 9),
    *time_columns(),
    Column("algbw_gbps", "algbw", "(GB/s)", 6, ".2f"),
    Column("busbw_gbps", "busbw", "(GB/s)", 6, ".2f"),
    Column("wrong", "#wrong", "", 6),
    Column("extra_bytes", "extra", "(MiB)", 6, ".1f", 1 << 20),
    Column("time_over_densecoll", "time", "(ratio)", 7, ".2f"),
]
# In these, a size of OSU's is one rank's part. In its reduce_scatter it is the whole input.
_SIZED_BY_PART = ("all_gather", "all_to_all", "gather", "scatter")


def _bus_factor(collective: str, ranks: int) -> float:
    """As in nccl-tests: the bytes that each rank must move, per byte of the size."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def _rows(
    plan: Plan, case: Case, device: torch.device, peers: dict[str, Callable[[Call], Run]]
) -> list[dict[str, Any]]:
    operands = Operands(case, device, plan.lists)
    call = operands.call
    expected = operands.expected() if plan.check else None
    # A new group has not touched its workspace yet, so the first call shows all that it needs.
    new_group = functools.partial(dist.new_group, timeout=plan.timeout)
    groups = {"densecoll": new_group()}
    if plan.direct and case.collective in contenders.WITH_DIRECT_FORM and not call.lists:
        groups[DIRECT] = new_group()
    if NATIVE in plan.peers and is_native_sum(case.collective, case.dtype, case.op):
        groups[NATIVE] = new_group(pg_options=Options(reduce="native"))
    ours: dict[str, Callable[[Call], Run]] = {
        name: functools.partial(
            contenders.directly if name == DIRECT else contenders.through_torch, group=group
        )
        for name, group in groups.items()
    }

    def first_call(bind: Callable[[Call], Run]) -> Run:
        run = bind(call)
        run()
        return run

    runs, findings = {}, {}
    for name, bind in (ours | peers).items():
        operands.reset()
        runs[name], extra = measure.most_added_memory(functools.partial(first_call, bind), device)
        # Only densecoll promises to leave the tensor alone off the root of a reduce.
        off_root = case.collective == "reduce" and dist.get_rank() != case.root
        wrong = 0
        for index in range(plan.check):
            if index > 0:
                operands.reset()
                runs[name]()
            if expected is not None and (name in OURS or not off_root):
                wrong += count_wrong(call, expected)
        findings[name] = {
            "wrong": int(over_ranks(wrong, dist.ReduceOp.SUM)) if plan.check else None,
            "extra_bytes": extra,
        }
    timings = measure.timings(runs, plan, device)
    for group in groups.values():
        dist.destroy_process_group(group)
    bus_factor = _bus_factor(case.collective, dist.get_world_size())
    parts = dist.get_world_size() if case.collective in _SIZED_BY_PART else 1
    return [
        {
            "collective": case.collective,
            "size": operands.bytes,
            "message_size": operands.bytes // parts,
            "count": operands.count,
            "channels": case.shape[1],
            "shape": "x".join(map(str, operands.shape)),
            "type": tensors.dtype_name(case.dtype),
            "redop": case.op or "none",
            "root": case.root,
            "layout": case.layout,
            "list": call.lists,
            "backend": name,
            **asdict(timing),
            "algbw_gbps": operands.bytes / timing.time_us / 1e3,
            "busbw_gbps": operands.bytes / timing.time_us / 1e3 * bus_factor,
            "time_over_densecoll": timing.time_us / timings["densecoll"].time_us,
            **findings[name],
        }
        for name, timing in timings.items()
    ]


def _peers(plan: Plan) -> dict[str, Callable[[Call], Run]]:
    peers: dict[str, Callable[[Call], Run]] = {}
    for name in ("gloo", "nccl"):
        if name in plan.peers:
            group = dist.new_group(backend=name, timeout=plan.timeout)
            peers[name] = functools.partial(contenders.through_stock_backend, group=group)
    if "mpi4py" in plan.peers:
        # Imported now, or it would count as extra memory.
        if importlib.import_module("mpi4py.MPI").COMM_WORLD.size != dist.get_world_size():
            raise sweep.Refused("densecoll: --compare mpi4py needs ranks that mpirun started.")
        peers["mpi4py"] = contenders.through_mpi4py
    return peers


def _carrier(routes: Info) -> Route:
    """The route that moves the benchmark's bytes. Staged CUDA tensors take that of CPU tensors."""
    return routes.cuda if routes.cuda and routes.cuda.transport != "host" else routes.cpu


def _native_routes(device: torch.device) -> Info:
    """The routes of the rows named native. Raises unless their sums would reach MPI."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "densecoll: DENSECOLL_REDUCE=native acts as auto")
        group = dist.new_group(pg_options=Options(reduce="native"))
    dist.all_reduce(torch.zeros(1, device=device), group=group)  # Chooses the transport.
    routes = info(group)
    dist.destroy_process_group(group)
    carrier = _carrier(routes)
    if carrier.transport == "mpi":
        return routes
    remedy = "set DENSECOLL_CUDA=mpi" if routes.cuda else "leave DENSECOLL_CPU unset"
    raise sweep.Refused(
        "densecoll: --compare native times MPI's own sums, but these tensors would go over "
        f"{carrier.transport} ({carrier.reason}). Start the ranks with -N or mpirun, and {remedy}."
    )


def _cases(plan: Plan, collective: str, shapes: sweep.Sweep) -> list[Case]:
    if collective == "barrier":
        return [Case(collective, plan.dtypes[0], None, None, "contiguous", (1, 1, 1, 0))]
    ranks = dist.get_world_size()
    ops: list[str | None] = [*plan.ops] if "reduce" in collective else [None]
    roots: list[int | None] = [*range(ranks)] if plan.root == -1 else [plan.root or 0]
    roots = roots if collective in WITH_ROOT else [None]
    parts = ranks if collective in WITH_PARTS else 1
    of_part = plan.sizes_of_parts and collective in _SIZED_BY_PART
    choices = itertools.product(plan.dtypes, ops, roots, plan.channels, plan.layouts)
    return [
        Case(collective, dtype, op, root, layout, shape)
        for dtype, op, root, channels, layout in choices
        for shape in shapes.of(dtype, channels, layout, parts, of_part)
    ]


def _columns(plan: Plan) -> list[Column]:
    shown = {
        "message_size": plan.sizes_of_parts and any(t in _SIZED_BY_PART for t in plan.targets),
        "root": plan.root is not None and any(t in WITH_ROOT for t in plan.targets),
        "shape": plan.layouts != ["contiguous"] or plan.channels != [None],
    }
    return [column for column in _COLUMNS if shown.get(column.key, True)]


def _mean_bandwidths(rows: list[dict[str, Any]]) -> list[str]:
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
    """Runs this rank's part of the benchmark, and returns the exit status."""
    shapes = sweep.Sweep(plan, device)
    cases = [case for collective in plan.targets for case in _cases(plan, collective, shapes)]
    setup = shapes.described(setup, cases)
    peers = _peers(plan)
    if NATIVE in plan.peers:
        routes = _native_routes(device)
        setup = setup | {"native_transport": (routes.cuda or routes.cpu).transport}
    # After MPI has started, so that oneCCL can share its libraries.
    covered, versions, notes = libraries.start(plan, cases)
    setup = setup | versions | {"notes": [*setup["notes"], *notes]}

    def rows_of(case: Case) -> list[dict[str, Any]]:
        others = {name: libraries.LIBRARIES[name].bind for name in covered if case in covered[name]}
        return _rows(plan, case, device, peers | others)

    mpi = _libmpi.already_loaded()  # Perhaps only now, by mpi4py.
    setup = setup | {"mpi": mpi and mpi.version}
    report = Report(_columns(plan), setup, plan.json, device, visible=dist.get_rank() == 0)
    if NATIVE in plan.peers and (ours := _carrier(info()).transport) != "mpi":
        report.note(
            f"densecoll runs over {ours}, and native over mpi. DENSECOLL_CPU=mpi puts both on MPI."
        )
    wrong = report.run_cases(
        cases,
        lambda case: (case.collective, f"{case.layout} {'x'.join(map(str, case.shape))}"),
        rows_of,
    )
    for line in _mean_bandwidths(report.rows):
        report.note(line)
    report.note(f"Wrong elements from densecoll: {wrong if plan.check else 'not checked'}")
    report.save()
    if plan.plot and dist.get_rank() == 0:
        plot.draw(report.rows, report.setup, plan.plot)
        report.note(f"Drew {plan.plot}")
    return int(wrong > 0)
