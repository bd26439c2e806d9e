"""`densecoll bench --dim` and `redistribute`: the package's functions beside torch's own.

Both run over densecoll, and both allocate their result.
"""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist

import collectives
from collectives._harness.operations import Case, Run
from collectives._harness.tensors import Operand, values
from collectives.bench import job, measure
from collectives.bench.arguments import Plan
from collectives.bench.noise import Row
from collectives.bench.report import TIMES, Report, tensor_keys
from collectives.bench.sweep import Sweep

_ALONG_A_DIM = "reduce_scatter sums, and all_to_all splits along dim and concatenates along 0."
_REDISTRIBUTE = "The size is that of one rank's shard, which goes from Shard to Shard."


def _functional(collective: str, x: torch.Tensor, dim: int, group: Any) -> Run:
    from torch.distributed import _functional_collectives as module

    def call(*arguments: Any) -> Any:
        # torch 2.13 renamed them, and the old names warn.
        function = getattr(module, f"{collective}_single", None)
        result = (function or getattr(module, f"{collective}_tensor"))(*arguments, group)
        return result.wait() if hasattr(result, "wait") else result

    if collective == "all_gather":
        return lambda: call(x.contiguous(), dim)
    if collective == "reduce_scatter":
        # Along another dimension it makes a copy itself, which older versions may then refuse.
        takes_any = dim > 0 and hasattr(module, "reduce_scatter_single")
        return lambda: call(x if takes_any else x.contiguous(), "sum", dim)
    return lambda: call(torch.cat(x.chunk(group.size(), dim)).contiguous(), None, None)


def _bind(backend: str, collective: str, dims: dict[str, int], x: torch.Tensor, group: Any) -> Run:
    if backend == "functional":
        return _functional(collective, x, dims["dim"] % x.dim(), group)
    if collective != "redistribute":
        both = (dims["dim"], 0) if collective == "all_to_all" else (dims["dim"],)
        return functools.partial(getattr(collectives, collective), x, *both, group=group)
    # DTensor takes a second to import, which the other benchmarks need not wait for.
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    move = DTensor.redistribute if backend == "dtensor" else collectives.dtensor.redistribute
    mesh = DeviceMesh.from_group(group, x.device.type)
    whole, after = DTensor.from_local(x, mesh, [Shard(dims["from_dim"])]), [Shard(dims["to_dim"])]
    return lambda: move(whole, placements=after).to_local()


def _rows(plan: Plan, case: Case, dims: dict[str, int], device: torch.device) -> list[Row]:
    ranks, shape = dist.get_world_size(), [*case.shape]
    if case.collective != "all_gather":
        shape[dims["dim" if "dim" in dims else "to_dim"]] *= ranks
    operand = Operand(case.layout, tuple(shape), case.dtype, device)
    x = operand.fill(values(tuple(shape), dist.get_rank()))
    row = {"collective": case.collective, "channels": case.shape[1], **dims, "wrong": None}
    row |= tensor_keys(case.dtype, case.layout, shape)
    groups, results, contenders = [], [], []
    for backend in ("densecoll", "functional" if "dim" in dims else "dtensor"):
        # A new group has not touched its workspace yet, so the first call shows all that it needs.
        groups.append(dist.new_group(timeout=plan.timeout))
        bind = functools.partial(_bind, backend, case.collective, dims, group=groups[-1])
        bind(x.new_zeros([ranks] * 4))()  # Warm-up.
        result, peak = measure.most_added_memory(run := bind(x), device)
        results.append(result)
        keys = {"size": max(x.nbytes, result.nbytes), "backend": backend, "peak_bytes": peak}
        contenders.append((row | keys, run))
    if plan.check:
        contenders[0][0]["wrong"] = sum(job.from_all(int(torch.ne(*results).sum())))
    del result, results
    rows = measure.compared(contenders, plan, device)
    for group in groups:
        dist.destroy_process_group(group)
    return rows


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    sweep, ranks = Sweep(plan, device), dist.get_world_size()
    choices, note = [{"dim": dim} for dim in plan.dims or []], _ALONG_A_DIM
    if plan.targets == ["redistribute"]:
        pairs = itertools.permutations(dict.fromkeys(dim % 4 for dim in plan.dims or [1, 2]), 2)
        choices, note = [{"from_dim": a, "to_dim": b} for a, b in pairs], _REDISTRIBUTE
    cases = [
        Case(target, dtype, *each)
        for target, dtype in itertools.product(plan.targets, plan.dtypes)
        for each in sweep.of(dtype, ranks, of_part=target.startswith("all_"))
    ]
    keys = f"size type layout shape {' '.join(choices[0])} backend {TIMES} wrong peak_bytes"
    report = Report(plan, device, setup | sweep.described(cases), f"{keys} time_over_densecoll")
    report.note(f"The shape is the input's, and the peak includes the result. {note}")
    for case, dims in itertools.product(cases, choices):
        report.add(case.collective, _rows(plan, case, dims, device))
    return report.end("Elements that differ from torch's")
