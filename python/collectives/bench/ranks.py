"""Finds or starts the ranks of the benchmarks of collectives and of training."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import DistError

import collectives
from collectives import _settings
from collectives._transports import _libmpi
from collectives.bench import (
    collective,
    dimension,
    job,
    libraries,
    measure,
    noise,
    redistribute,
    sweep,
    training,
)
from collectives.bench.arguments import NATIVE, Plan, unwritable
from collectives.bench.report import TERMINAL


def run(plan: Plan, argv: Sequence[str]) -> int:
    if job.size():
        return _take_part(plan)
    if lack := _lack(plan, writes=True):
        raise ValueError(f"densecoll: {lack}")
    if plan.ranks is None:
        raise ValueError(
            "densecoll: this benchmark needs ranks: densecoll bench -N 2 ..., or "
            "mpirun -n 2 densecoll bench ..."
        )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    asked = {*plan.peers, *_settings.resolve().values()}
    if asked & {"mpi", "mpi4py", NATIVE}:
        return _start_with_mpirun(plan.ranks, plan.device, argv)
    return _start_processes(plan, plan.ranks)


def _lack(plan: Plan, writes: bool) -> str | None:
    """What keeps this host from running the plan, if anything. Only one rank `writes` files."""
    needs = {"--compare mpi4py": ["mpi4py", "numpy"]} if "mpi4py" in plan.peers else {}
    needs |= {"--plot": ["matplotlib"]} if plan.plot and writes else {}
    for flag, packages in needs.items():
        if not all(map(importlib.util.find_spec, packages)):
            return f"{flag} needs: pip install {' '.join(packages)}"
    if lack := libraries.lack(plan):
        return lack
    if plan.device == "cuda" and torch.cuda.device_count() == 0:
        return "--device cuda needs a GPU, and torch finds none."
    return unwritable(plan.json, plan.plot) if writes else None


def _setup(plan: Plan, device: torch.device) -> dict[str, Any]:
    dist.all_reduce(torch.zeros(1, device=device))  # Chooses the transport.
    info, mpi = collectives.info(), _libmpi.already_loaded()
    setup: dict[str, Any] = {
        "transport": (info.cuda or info.cpu).transport,
        "mpi": mpi and mpi.version,
        "ranks": dist.get_world_size(),
        "iterations": plan.iterations,
        "warmups": plan.warmups,
        "time_of_rank": plan.average,
        "notes": [*plan.notes],
    }
    if (reduce := _settings.resolve()["reduce"]) != "auto":
        setup["reduce"] = reduce
    if plan.blocking:
        setup["blocking"] = plan.blocking
    if dist.get_world_size() == 1:
        setup["notes"].append(
            "There is one rank, so nothing is sent. -N or a launcher starts more."
        )
    dist.barrier()  # The ranks then sleep together, and so do not count as load.
    busiest: dict[str, Any] = max(
        sweep.from_all(noise.load()), key=lambda host: host["busy_cores"] / host["cores"]
    )
    return setup | busiest


def _measure(plan: Plan) -> int:
    for rank, lack in enumerate(sweep.from_all(_lack(plan, writes=dist.get_rank() == 0))):
        if lack:
            raise sweep.Refused(f"densecoll: {f'on rank {rank}, ' if rank else ''}{lack}")
    device = measure.choose_device(plan.device, int(os.environ.get("LOCAL_RANK", dist.get_rank())))
    benchmark = training if plan.trains else dimension if plan.dims else collective
    if plan.targets == ["redistribute"]:
        benchmark = redistribute
    return int(benchmark.run(plan, device, _setup(plan, device)))


def _take_part(plan: Plan, **rendezvous: Any) -> int:
    torch.set_num_threads(1)
    dist.init_process_group("densecoll", timeout=plan.timeout, **rendezvous)
    try:
        status = _measure(plan)
    except sweep.Refused as refusal:
        if dist.get_rank() == 0:
            print(refusal, file=sys.stderr, flush=True)
        status = int(dist.get_rank() == 0)  # Under MPI, each rank that fails adds a message.
    dist.barrier()  # A rank that left with an error would end the job before the report is saved.
    dist.destroy_process_group()
    return status


def _start_with_mpirun(count: int, device: str, argv: Sequence[str]) -> int:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    mpirun = shutil.which("mpirun", path=search)
    if mpirun is None:
        raise OSError("densecoll: timing MPI needs an mpirun on the PATH: pip install mpich")
    # mpirun gives its ranks pipes, so they cannot tell that this is a terminal.
    env = os.environ | ({TERMINAL: "1"} if sys.stdout.isatty() else {})
    command = [mpirun, "-n", str(count), sys.executable, "-m", "collectives", *argv]
    # The count includes -g and -t. These override them, since the last use of a flag counts.
    command += ["-N", str(count), "-g", "1", "-t", "1", "--device", device]
    return subprocess.call(command, env=env)


def _start_processes(plan: Plan, count: int) -> int:
    with tempfile.TemporaryDirectory(prefix="densecoll-") as folder:
        try:
            torch.multiprocessing.spawn(_rank, (plan, f"file://{folder}/store"), count)
        except torch.multiprocessing.ProcessExitedException as ended:
            if ended.signal_name:
                print(f"densecoll: {ended}.", file=sys.stderr)
            return 1
    return 0


def _rank(rank: int, plan: Plan, store: str) -> None:
    if plan.device == "cuda" and (plan.ranks or 0) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"densecoll-{rank}")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        status = _take_part(plan, init_method=store, rank=rank, world_size=plan.ranks)
    except (ImportError, OSError, ValueError, DistError) as error:
        print(error, file=sys.stderr)
        status = 1
    sys.exit(status)
