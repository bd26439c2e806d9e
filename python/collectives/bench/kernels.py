"""`densecoll bench pack`: the kernels beside Tensor.copy_ and memcpy, on one thread or a GPU."""

import ctypes
from typing import Any

import torch

from collectives import _settings
from collectives._extension import _C, check_kernels, instruction_set
from collectives._harness import kernels
from collectives._harness.operations import Run
from collectives._harness.tensors import Operand, values
from collectives.bench import measure
from collectives.bench.arguments import Plan
from collectives.bench.noise import Row
from collectives.bench.report import TIMES, Report, tensor_keys
from collectives.bench.sweep import Sweep

_KEYS = f"size shape type layout kernel {TIMES} algbw_gbps copy_us memcpy_us time_over_copy"
_KEYS += " time_over_memcpy wrong"


def _rows(plan: Plan, isa: str, layout: str, operand: Operand) -> list[Row]:
    checks = {"pack": kernels.pack, "unpack": kernels.unpack}
    wrong = {name: check(operand, isa) if plan.check else None for name, check in checks.items()}
    view = operand.fill(values(operand.tensor.shape, 0))
    flat, spare = view.new_ones(view.shape), view.new_ones(view.shape)
    runs: list[Run] = [
        lambda: _C.pack(view, flat, isa),
        lambda: flat.copy_(view),
        lambda: _C.unpack(flat, view, isa),
        lambda: view.copy_(flat),
        lambda: ctypes.memmove(spare.data_ptr(), flat.data_ptr(), flat.nbytes),
    ]
    if view.is_cuda:
        runs[-1] = lambda: spare.copy_(flat)  # torch calls cudaMemcpyAsync for this.
    *timed, memcpy = measure.timings(runs, plan, view.device)
    return [
        {
            "size": flat.nbytes,
            **tensor_keys(view.dtype, layout, view.shape),
            "kernel": kernel,
            **ours,
            "algbw_gbps": flat.nbytes / ours["time_us"] / 1e3,
            "copy_us": copy["time_us"],
            "memcpy_us": memcpy["time_us"],
            "time_over_copy": ours["time_us"] / copy["time_us"],
            "time_over_memcpy": ours["time_us"] / memcpy["time_us"],
            "wrong": wrong[kernel],
        }
        for kernel, ours, copy in zip(wrong, timed[::2], timed[1::2], strict=True)
    ]


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    isa, on_cpu = instruction_set(_settings.resolve()["isa"]), device.type == "cpu"
    check_kernels(device)
    sweep = Sweep(plan, device)
    cases = [(dtype, *each) for dtype in plan.dtypes for each in sweep.of(dtype)]
    setup = {"kernels": isa if on_cpu else "cuda"} | setup | sweep.described(cases)
    report = Report(plan, device, setup, _KEYS)
    heading = f"pack and unpack{', on one thread' if on_cpu else ''}; a ratio under 1 is faster"
    for dtype, layout, shape in cases:
        report.add(heading, _rows(plan, isa, layout, Operand(layout, shape, dtype, device)))
    return report.end("Wrong elements from densecoll")
