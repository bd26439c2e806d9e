"""Finds or starts the benchmark's ranks, and has them run the module of the plan's targets."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import _densecoll_replace
from collectives import _settings
from collectives._harness import launch
from collectives.bench import arguments, job, noise
from collectives.bench.arguments import STDOUT, Plan
from collectives.bench.measure import AVERAGES


def main(words: Sequence[str]) -> int:
    _densecoll_replace.turn_off()  # The benchmark compares with torch's own gloo and NCCL.
    return run(arguments.read(words))


def run(plan: Plan) -> int:
    if plan.module == "kernels":
        return measure(plan)
    if plan.ranks is None:
        if launch.place():
            return _take_part(plan)
        raise ValueError(
            "densecoll: this benchmark needs ranks: densecoll bench -N 2 ..., or "
            "mpirun -n 2 densecoll bench ..."
        )
    needs_mpi = {*plan.peers, *_settings.resolve().values()} & {"mpi", "mpi4py", "native"}
    mpirun = launch.mpirun([Path(sys.executable).parent], plan.ranks) if needs_mpi else []
    if needs_mpi and not mpirun:
        raise OSError("densecoll: timing MPI needs an mpirun on the PATH: pip install mpich")
    status, how = launch.run(functools.partial(_take_part, plan), plan.ranks, mpirun)
    if status < 0:  # Otherwise a rank has said why.
        print(f"densecoll: {how}", file=sys.stderr)
    return int(status != 0)


def _take_part(plan: Plan) -> int:
    dist.init_process_group("densecoll", timeout=plan.timeout)
    status = measure(plan)
    dist.barrier()  # A rank that left with an error would end the job before the report is saved.
    dist.destroy_process_group()
    return status


def measure(plan: Plan) -> int:
    """Runs this rank's part of the benchmark, and returns its exit status."""
    torch.set_num_threads(1)
    module = importlib.import_module(f"collectives.bench.{plan.module}")
    try:
        device = job.on_all_ranks(lambda: _prepare(plan))
        return int(module.run(plan, device, _setup(plan, device)))
    except job.Refused as refusal:
        if job.is_first():
            print(f"densecoll: {refusal}", file=sys.stderr, flush=True)
        return int(job.is_first())  # Under MPI, each rank that fails adds a message.


def _prepare(plan: Plan) -> torch.device:
    """Returns this rank's device, or raises what keeps the rank from running the plan."""
    for path in (plan.json, plan.plot) if job.is_first() else ():
        if path and path != STDOUT and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise OSError(f"cannot write {path}")
    if plan.plot and job.is_first() and not importlib.util.find_spec("matplotlib"):
        raise OSError("--plot needs: pip install matplotlib")
    if plan.device == "cuda" and not torch.cuda.is_available():
        raise OSError("--device cuda needs a GPU, and torch finds none.")
    return launch.claim_gpu() if plan.device == "cuda" else torch.device("cpu")


def _setup(plan: Plan, device: torch.device) -> dict[str, Any]:
    setup: dict[str, Any] = {}
    if dist.is_initialized():
        setup = {"transport": job.route(device).transport, "ranks": dist.get_world_size()}
        if setup["ranks"] == 1:
            plan.notes.append(
                "There is one rank, so nothing is sent. -N or a launcher starts more."
            )
    setup |= {"iterations": plan.iterations, "warmups": plan.warmups}
    setup["time_of_rank"] = [*AVERAGES][plan.average]
    if (reduce := _settings.resolve()["reduce"]) != "auto":
        setup["reduce"] = reduce
    if plan.blocking:
        setup["blocking"] = plan.blocking
    job.barrier()  # The ranks then sleep together, and so do not count as load.
    loads: list[dict[str, Any]] = job.from_all(noise.load())
    return setup | max(loads, key=lambda host: host["busy_cores"] / host["cores"])
