"""`densecoll bench pack`: the kernels beside Tensor.copy_ and memcpy, on one thread or a GPU."""

import ctypes
import itertools
from dataclasses import asdict
from typing import Any

import torch

from collectives import _settings
from collectives._extension import _C, check_kernels, instruction_set
from collectives.bench import measure, noise, sweep, tensors
from collectives.bench.arguments import Plan
from collectives.bench.report import Column, Report, time_columns

_COLUMNS = [
    Column("size", "size", "(B)", 11),
    Column("shape", "shape", "(NxCxHxW)", 15),
    Column("type", "type", "", 8),
    Column("layout", "layout", "", 13),
    Column("kernel", "kernel", "", 6),
    *time_columns(),
    Column("algbw_gbps", "algbw", "(GB/s)", 6, ".2f"),
    Column("copy_us", "copy_", "(us)", 9, ".1f"),
    Column("memcpy_us", "memcpy", "(us)", 9, ".1f"),
    Column("time_over_copy", "/copy_", "", 6, ".2f"),
    Column("time_over_memcpy", "/memcpy", "", 7, ".2f"),
    Column("wrong", "#wrong", "", 6),
]


def _rows(
    plan: Plan,
    isa: str,
    device: torch.device,
    dtype: torch.dtype,
    layout: str,
    shape: tensors.Shape,
) -> list[dict[str, Any]]:
    view, flat, spare = (
        tensors.blank(name, shape, dtype, device) for name in (layout, *["contiguous"] * 2)
    )
    wrong: dict[str, int | None] = {"pack": None, "unpack": None}
    if plan.check:
        view.copy_(tensors.values(shape, 0))
        _C.pack(view, flat, isa)
        wrong["pack"] = int((flat != view).sum())
        flat.copy_(tensors.values(shape, 1))
        _C.unpack(flat, view, isa)
        wrong["unpack"] = int((flat != view).sum())
    runs = {
        "pack": lambda: _C.pack(view, flat, isa),
        "pack by copy_": lambda: flat.copy_(view),
        "unpack": lambda: _C.unpack(flat, view, isa),
        "unpack by copy_": lambda: view.copy_(flat),
        "memcpy": lambda: ctypes.memmove(spare.data_ptr(), flat.data_ptr(), flat.nbytes),
    }
    if device.type != "cpu":
        runs["memcpy"] = lambda: spare.copy_(flat)  # torch calls cudaMemcpyAsync for this.
    timings = measure.timings(runs, plan, device, alone=True)
    times = {name: timing.time_us for name, timing in timings.items()}
    return [
        {
            "size": flat.nbytes,
            "shape": "x".join(map(str, shape)),
            "type": tensors.dtype_name(dtype),
            "layout": layout,
            "kernel": kernel,
            **asdict(timings[kernel]),
            "algbw_gbps": flat.nbytes / times[kernel] / 1e3,
            "copy_us": times[f"{kernel} by copy_"],
            "memcpy_us": times["memcpy"],
            "time_over_copy": times[kernel] / times[f"{kernel} by copy_"],
            "time_over_memcpy": times[kernel] / times["memcpy"],
            "wrong": wrong[kernel],
        }
        for kernel in wrong
    ]


def run(plan: Plan) -> int:
    torch.set_num_threads(1)
    isa = instruction_set(_settings.resolve()["isa"])
    device = measure.choose_device(plan.device)
    on_cpu = device.type == "cpu"
    if not on_cpu:
        check_kernels(device)
    setup: dict[str, Any] = {"kernels": isa if on_cpu else "cuda", "iterations": plan.iterations}
    shapes = sweep.Sweep(plan, device, alone=True)
    cases = [
        (dtype, layout, shape)
        for dtype, channels, layout in itertools.product(plan.dtypes, plan.channels, plan.layouts)
        for shape in shapes.of(dtype, channels, layout)
    ]
    setup |= {"notes": plan.notes, **noise.load()}
    report = Report(_COLUMNS, shapes.described(setup, cases), plan.json, device)
    report.heading(
        f"pack and unpack{', on one thread' if on_cpu else ''}; a ratio under 1 is faster"
    )
    wrong = 0
    for case in cases:
        for row in _rows(plan, isa, device, *case):
            report.add(row)
            wrong += row["wrong"] or 0
    report.save()
    return int(wrong > 0)
