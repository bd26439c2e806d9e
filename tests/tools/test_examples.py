"""The examples, and `make demo`. Those that train print their loss beside a single process's."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import cli
from collectives.bench import ranks as bench_ranks
from support import device, launch
from support.launch import ROOT, SLOW_IMPORTS


def assert_same_losses(output, prefix, tolerance):
    found = re.findall(rf"^{prefix}step \d: loss (\S+), in one process (\S+)$", output, re.M)
    assert len(found) == 5, output
    losses, wanted = ([float(text) for text in column] for column in zip(*found, strict=True))
    assert losses == pytest.approx(wanted, rel=tolerance)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("example", "transport", "tolerance"),
    # Of bfloat16 beside float32, and of the TF32 that GPUs use for convolutions.
    [("fsdp.py", "mpi", 5e-3), ("pipeline.py", "auto", 1e-3)],
)
def test_example_trains_as_one_process_does(any_mpi, example, transport, tolerance):
    env = {"DENSECOLL_CPU": transport}
    ended = any_mpi.run(2, ROOT / "examples" / example, env=env, preload=SLOW_IMPORTS)
    assert_same_losses(ended.check(), "", tolerance)


def test_vision_transformer_trains_as_one_process_does(any_mpi):
    example = ROOT / "examples" / "vision_transformer.py"
    output = any_mpi.run(2, example, env={"DENSECOLL_CPU": "auto"}, preload=SLOW_IMPORTS).check()
    for kind in ("tensor", "context"):
        assert_same_losses(output, f"{kind} parallel, ", 1e-4)


@pytest.mark.parametrize(
    ("size", "options", "tolerance"),
    [(4, ["--replicas", "2"], 1e-4), (2, ["--strategy", "ulysses", "--bfloat16"], 5e-3)],
)
def test_context_parallel_trains_as_one_process_does(any_mpi, size, options, tolerance):
    example, env = ROOT / "examples" / "context_parallel.py", {"DENSECOLL_CPU": "auto"}
    ended = any_mpi.run(size, example, *options, env=env, preload=SLOW_IMPORTS)
    assert_same_losses(ended.check(), "", tolerance)


def test_pencil_fft_agrees_with_numpy(any_mpi):
    example, env = ROOT / "examples" / "pencil_fft.py", {"DENSECOLL_CPU": "auto"}
    output = any_mpi.run(4, example, "--size", "24", env=env).check()
    assert "A 24^3 FFT on a 2 x 2 grid agrees with numpy" in output


# The demo gives it `-n 2` and a rank's command.
MPIRUN = """#!/bin/sh
shift 2
case "$*" in *bench*) set -- "$@" {bench_flags} ;; esac
exec {mpirun} -n 2 sh -c '{variables} exec "$@"' sh "$@"
"""
# NCCL lets ranks share a GPU if it takes them for different hosts.
SHARING = "NCCL_HOSTID=rank-$$ NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1"


@pytest.mark.device
@pytest.mark.parametrize("transport", ["nccl", "mpi"])
def test_demo_on_cuda_tensors(request, tmp_path, transport):
    mpi = request.getfixturevalue("aware_mpi" if transport == "mpi" else "any_mpi")
    shares = transport == "nccl" and torch.cuda.device_count() == 1
    script = MPIRUN.format(
        mpirun=mpi.mpirun,
        variables=SHARING if shares else "",
        bench_flags="-e 1M" if device.IS_MOCK else "",  # 16M would take minutes to interpret.
    )
    (tmp_path / "mpirun").write_text(script)
    (tmp_path / "mpirun").chmod(0o755)
    demo = [sys.executable, ROOT / "examples" / "demo.py", tmp_path / "mpirun"]
    output = launch.run(demo, {"DENSECOLL_CUDA": transport}, timeout=240).check()
    assert "== CUDA tensors" in output and output.count(": 0 wrong of") == 2, output
    assert f"{torch.cuda.get_device_name(0)}, transport {transport}," in output, output
    assert "Wrong elements from densecoll: 0" in output and "staged through" not in output, output


@pytest.mark.parametrize(
    ("gpus", "kernels", "words", "kind", "compared"),
    [
        (0, False, "finds no GPU", "cpu", ["mpi4py"]),
        (2, False, "without nvcc", "cpu", ["mpi4py"]),
        (1, True, "share the only GPU", "cuda", []),
        (2, True, "a GPU for each rank", "cuda", ["nccl"]),
    ],
)
def test_demo_takes_the_device_that_works(
    monkeypatch, capsys, gpus, kernels, words, kind, compared
):
    def pack(tensor):
        if not kernels:
            raise dist.DistBackendError("densecoll: it was made without nvcc.")

    commands, plans = [], []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(collectives, "pack", pack)
    monkeypatch.setattr(subprocess, "call", commands.append)
    monkeypatch.setattr(bench_ranks, "run", lambda plan: plans.append(plan))
    assert runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"]("mpirun") == 0
    assert words in capsys.readouterr().out
    example, bench = commands
    assert example[:3] == bench[:3] == ["mpirun", "-n", "2"] and example[-1] == kind
    cli.main(bench[bench.index("bench") :])
    assert (plans[0].device, plans[0].peers) == (kind, compared)
