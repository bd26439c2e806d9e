"""`densecoll bench ddp fsdp2`: whole training steps, beside gloo or NCCL in the same run."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from collectives._harness.operations import Run
from collectives.bench import job, measure
from collectives.bench.arguments import Plan
from collectives.bench.noise import Row
from collectives.bench.report import TIMES, Report
from collectives.bench.trainer import BF16_HOOK, EXPANSION, FSDP_ENABLE, TORCHS_HOOK, Case, Trainer

_CHECKED_STEPS = 3
_MEANINGS = {
    "ddp_bf16": "ddp_bf16 computes in float32, and its hooks send the gradients as bfloat16.",
    "fsdp2_bf16": "fsdp2_bf16 gathers the parameters as bfloat16, and reduces in float32. On a CPU "
    "its matrix products are taken in float32 and rounded.",
}


def compared(
    steps: Sequence[tuple[Row, Run]], share: float, plan: Plan, device: torch.device
) -> list[Row]:
    """Checks and times steps that return their loss. Each row names its backend.

    The first that is not densecoll's is the reference. A loss may differ from that one's by a
    `share` of how far training has moved it, since only that shows the gradients.
    """
    losses = [[float(step()) for _ in range(_CHECKED_STEPS)] for _, step in steps]
    reference = losses[[row["backend"] == "densecoll" for row, _ in steps].index(False)]
    slack = share * abs(reference[0] - reference[-1]) + 1e-6 * reference[0]
    rows = measure.compared(steps, plan, device)
    for row, own in zip(rows, losses, strict=True):
        differences = [abs(a - b) for a, b in zip(own, reference, strict=True)]
        wrong = sum(job.from_all(not all(difference <= slack for difference in differences)))
        row["loss"] = statistics.fmean(job.from_all(own[-1]))
        row["loss_difference"] = max(job.from_all(max(differences)))
        row["wrong"] = wrong if plan.check and row["backend"] == "densecoll" else None
        row["steps_per_second"] = 1e6 / row["time_us"]
    return rows


def _rows(plan: Plan, case: Case, device: torch.device, groups: dict[str, Any]) -> list[Row]:
    contenders = [(backend, "none") for backend in groups]
    if case.parallelism == "fsdp2_bf16":
        contenders = [("densecoll", FSDP_ENABLE), *contenders]
    if case.parallelism == "ddp_bf16":
        contenders = [("densecoll", BF16_HOOK), *contenders, (plan.peers[0], TORCHS_HOOK)]
    steps = []
    for backend, hook in contenders:
        trainer = Trainer(case, groups[backend], hook, device)
        row = {
            "parallelism": case.parallelism,
            "size": trainer.parameters * case.dtype.itemsize,
            "parameters": trainer.parameters,
            "width": case.width,
            "type": str(case.dtype).removeprefix("torch."),
            "batch": case.batch,
        }
        steps.append((row | {"backend": backend, "hook": hook}, trainer.step))
    share = max(8 * torch.finfo(case.dtype).eps, 1e-2 if "bf16" in case.parallelism else 1e-3)
    return compared(steps, share, plan, device)


def run(plan: Plan, device: torch.device, setup: dict[str, Any]) -> int:
    (peer,), layers = plan.peers, plan.layers or 8
    batches = plan.batches or ([8] if all("bf16" in name for name in plan.targets) else [8, 64])
    groups = {
        "densecoll": dist.group.WORLD,
        peer: dist.new_group(backend=peer, timeout=plan.timeout),
    }
    model = f"{layers} residual feed-forward blocks of a transformer"
    setup = setup | {"model": f"{model} (width, {EXPANSION} x width, width)", "optimizer": "SGD"}
    meanings = [_MEANINGS[name] for name in plan.targets if name in _MEANINGS]
    keys = f"size parameters width type batch backend {'hook' if meanings else ''} loss "
    keys += f"loss_difference wrong {TIMES} steps_per_second time_over_densecoll"
    report = Report(plan, device, setup, keys, unit="(ms)")
    report.note(
        f"The loss is that of step {_CHECKED_STEPS}, and #wrong counts the ranks where it is not "
        f"{peer}'s. A smaller batch spends more of its step on communication.",
        *meanings,
    )
    for choice in itertools.product(plan.targets, plan.dtypes, plan.sizes, batches, [layers]):
        report.add(choice[0], _rows(plan, Case(*choice), device, groups))
    dist.destroy_process_group(groups[peer])
    return report.end(f"Losses that differ from {peer}'s")
