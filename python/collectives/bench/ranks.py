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
from collectives._bootstrap import _launchers
from collectives._transports import _libmpi
from collectives.bench import collective, dimension, measure, redistribute, training
from collectives.bench.arguments import NATIVE, Plan
from collectives.bench.report import TERMINAL


def run(plan: Plan, argv: Sequence[str]) -> int:
    if "mpi4py" in plan.peers:
        _require("--compare mpi4py", "mpi4py", "numpy")
    if plan.plot:
        _require("--plot", "matplotlib")
    if plan.device == "cuda" and torch.cuda.device_count() == 0:
        measure.choose_device(plan.device)  # Says so once, and not on each rank.
    launcher = _launchers.detect()
    launched = launcher.size if launcher else int(os.environ.get("WORLD_SIZE") or 0)
    if launched and plan.ranks not in (None, launched):
        raise ValueError(f"densecoll: -N is {plan.ranks}, but a launcher started {launched} ranks.")
    if launched:
        return _take_part(plan)
    if plan.ranks is None:
        raise ValueError(
            "densecoll: this benchmark needs ranks: densecoll bench -N 2 ..., or "
            "mpirun -n 2 densecoll bench ..."
        )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    asked = {*plan.peers, *_settings.resolve().values()}
    if asked & {"mpi", "mpi4py", NATIVE}:
        return _start_with_mpirun(plan.ranks, argv)
    return _start_processes(plan, plan.ranks)


def _take_part(plan: Plan, **rendezvous: Any) -> int:
    torch.set_num_threads(1)
    dist.init_process_group("densecoll", **rendezvous)
    device = measure.choose_device(plan.device, int(os.environ.get("LOCAL_RANK", dist.get_rank())))
    dist.all_reduce(torch.zeros(1, device=device))  # Chooses the transport.
    info, mpi = collectives.info(), _libmpi.already_loaded()
    setup = {
        "transport": (info.cuda or info.cpu).transport,
        "mpi": mpi and mpi.version,
        "ranks": dist.get_world_size(),
        "iterations": plan.iterations,
    }
    if (reduce := _settings.resolve()["reduce"]) != "auto":
        setup["reduce"] = reduce
    benchmark = training if plan.trains else dimension if plan.dims else collective
    if plan.targets == ["redistribute"]:
        benchmark = redistribute
    status = benchmark.run(plan, device, setup)
    dist.barrier()  # A rank that left with an error would end the job before the report is saved.
    dist.destroy_process_group()
    return int(status)


def _require(flag: str, *packages: str) -> None:
    if not all(map(importlib.util.find_spec, packages)):
        raise ImportError(f"densecoll: {flag} needs: pip install {' '.join(packages)}")


def _start_with_mpirun(count: int, argv: Sequence[str]) -> int:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    mpirun = shutil.which("mpirun", path=search)
    if mpirun is None:
        raise OSError("densecoll: timing MPI needs an mpirun on the PATH: pip install mpich")
    # mpirun gives its ranks pipes, so they cannot tell that this is a terminal.
    env = os.environ | ({TERMINAL: "1"} if sys.stdout.isatty() else {})
    command = [mpirun, "-n", str(count), sys.executable, "-m", "collectives", *argv]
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
