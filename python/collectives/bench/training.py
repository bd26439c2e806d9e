"""`densecoll bench ddp fsdp2`: whole training steps, beside gloo or NCCL in the same run."""

import itertools
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from collectives.bench import measure, tensors
from collectives.bench.arguments import Plan
from collectives.bench.measure import over_ranks
from collectives.bench.report import Column, Report, time_columns
from collectives.bench.trainer import BF16_HOOK, EXPANSION, FSDP_ENABLE, TORCHS_HOOK, Case, Trainer

_COLUMNS = [
    Column("size", "size", "(B)", 11),
    Column("parameters", "parameters", "", 10),
    Column("width", "width", "", 5),
    Column("type", "type", "", 8),
    Column("batch", "batch", "(a rank)", 8),
    Column("backend", "backend", "", 9),
    Column("hook", "with", "", 18),
    Column("loss", "loss", "", 9, ".6f"),
    Column("loss_difference", "off by", "", 7, ".1g"),
    Column("wrong", "#wrong", "", 6),
    *time_columns("ms"),
    Column("steps_per_second", "steps", "(/s)", 8, ".2f"),
    Column("time_over_densecoll", "time", "(ratio)", 7, ".2f"),
]
_CHECKED_STEPS = 3
_NO_HOOK = "none"
_MEANINGS = {
    "ddp_bf16": "ddp_bf16 computes in float32, and its hooks send the gradients as bfloat16.",
    "fsdp2_bf16": "fsdp2_bf16 gathers the parameters as bfloat16, and reduces in float32. On a CPU "
    "its matrix products are taken in float32 and rounded.",
}


def _contenders(parallelism: str, peer: str) -> list[tuple[str, str]]:
    """Each one's backend and hook. Times are compared with the first's."""
    stock = [("densecoll", _NO_HOOK), (peer, _NO_HOOK)]
    if parallelism == "fsdp2_bf16":
        return [("densecoll", FSDP_ENABLE), *stock]
    if parallelism == "ddp_bf16":
        return [("densecoll", BF16_HOOK), *stock, (peer, TORCHS_HOOK)]
    return stock


def _slack(losses: list[float], case: Case) -> float:
    """Judged against how far training moved the loss, since only that shows the gradients."""
    share = max(8 * torch.finfo(case.dtype).eps, 1e-2 if "bf16" in case.parallelism else 1e-3)
    return share * abs(losses[0] - losses[-1]) + 1e-6 * losses[0]


def _rows(
    plan: Plan, case: Case, device: torch.device, groups: dict[str, Any]
) -> list[dict[str, Any]]:
    contenders = _contenders(case.parallelism, plan.peers[0])
    trainers = [Trainer(case, groups[backend], hook, device) for backend, hook in contenders]
    losses = [[float(trainer.step()) for _ in range(_CHECKED_STEPS)] for trainer in trainers]
    reference = losses[contenders.index((plan.peers[0], _NO_HOOK))]
    runs = {" ".join(name): each.step for name, each in zip(contenders, trainers, strict=True)}
    timings = list(measure.timings(runs, plan, device).values())
    rows = []
    for (backend, hook), own, timing in zip(contenders, losses, timings, strict=True):
        differences = [abs(a - b) for a, b in zip(own, reference, strict=True)]
        differs = not all(difference <= _slack(reference, case) for difference in differences)
        checked = plan.check and backend == "densecoll"
        rows.append(
            {
                "parallelism": case.parallelism,
                "size": trainers[0].parameters * case.dtype.itemsize,
                "parameters": trainers[0].parameters,
                "width": case.width,
                "type": tensors.dtype_name(case.dtype),
                "batch": case.batch,
                "backend": backend,
                "hook": hook,
                "loss": over_ranks(own[-1], dist.ReduceOp.AVG),
                "loss_difference": over_ranks(max(differences), dist.ReduceOp.MAX),
                "wrong": int(over_ranks(differs, dist.ReduceOp.SUM)) if checked else None,
                **asdict(timing),
                "steps_per_second": 1e6 / timing.time_us,
                "time_over_densecoll": timing.time_us / timings[0].time_us,
            }
        )
    return rows


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    """Runs this rank's part of the benchmark, and returns the exit status."""
    (peer,) = plan.peers
    groups = {"densecoll": dist.group.WORLD}
    groups[peer] = dist.new_group(backend=peer, timeout=plan.timeout)
    model = f"{plan.layers} residual feed-forward blocks of a transformer"
    setup = setup | {"model": f"{model} (width, {EXPANSION} x width, width)", "optimizer": "SGD"}
    meanings = [_MEANINGS[name] for name in plan.targets if name in _MEANINGS]
    columns = [column for column in _COLUMNS if meanings or column.key != "hook"]
    report = Report(columns, setup, plan.json, device, visible=dist.get_rank() == 0)
    report.note(
        f"The loss is that of step {_CHECKED_STEPS}, and #wrong counts the ranks where it is not "
        f"{peer}'s. A smaller batch spends more of its step on communication."
    )
    for meaning in meanings:
        report.note(meaning)
    choices = itertools.product(plan.targets, plan.dtypes, plan.sizes, plan.batches, [plan.layers])
    wrong = report.run_cases(
        list(itertools.starmap(Case, choices)),
        lambda case: (case.parallelism, f"batch {case.batch}"),
        lambda case: _rows(plan, case, device, groups),
    )
    report.note(f"Losses that differ from {peer}'s: {wrong if plan.check else 'not checked'}")
    report.save()
    dist.destroy_process_group(groups[peer])
    return int(wrong > 0)
