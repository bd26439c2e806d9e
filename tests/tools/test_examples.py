"""The examples, and `make demo`. Those that train print their loss beside a single process's."""

import contextlib
import functools
import io
import re
import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import cli
from collectives.bench import ranks as bench_ranks
from support import device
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


def channels_last_on_the_device(rank, size):
    """Runs the example in a pool. Where it says cuda, it gets the lazy device."""

    def copied(tensor, target):
        """The lazy device copies only contiguous tensors."""
        flat = to(tensor.as_strided([tensor.numel()], [1]), target)
        return flat.as_strided(tensor.shape, tensor.stride())

    def make_group(backend, pg_options):
        groups.append(dist.new_group(backend=backend, pg_options=pg_options))
        patch(dist, "all_gather", functools.partial(dist.all_gather, group=groups[0]))
        patch(dist, "all_reduce", functools.partial(dist.all_reduce, group=groups[0]))

    def moved(tensor, *target, **options):
        is_cuda = target and getattr(target[0], "type", None) == "cuda"
        return copied(tensor, device.here()) if is_cuda else to(tensor, *target, **options)

    to, groups = torch.Tensor.to, []
    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        patch(sys, "argv", ["channels_last.py", "cuda"])
        patch(dist, "init_process_group", make_group)
        patch(dist, "destroy_process_group", lambda: None)
        patch(torch.cuda, "is_available", lambda: True)
        patch(torch.cuda, "device_count", lambda: 1)
        patch(torch.cuda, "set_device", lambda _: None)
        patch(torch.Tensor, "to", moved)
        patch(torch.Tensor, "cpu", lambda t: t if t.is_cpu else copied(t, "cpu"))
        patch(
            torch.Tensor, "contiguous", lambda t: copied(t.cpu().flatten().view(t.shape), t.device)
        )
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        runpy.run_path(str(ROOT / "examples" / "channels_last.py"))
    return output.getvalue(), collectives.info(groups[0]).cuda.packed_bytes


@pytest.mark.mock
@pytest.mark.pools("nccl", "staged")
def test_channels_last_on_cuda_tensors(peers):
    output, packed = peers.run(channels_last_on_the_device)[0]
    assert output.count(": 0 wrong of") == 2 and packed > 0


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
    monkeypatch.setattr(bench_ranks, "run", lambda plan, argv: plans.append(plan))
    assert runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"]("mpirun") == 0
    assert words in capsys.readouterr().out
    example, bench = commands
    assert example[:3] == bench[:3] == ["mpirun", "-n", "2"] and example[-1] == kind
    cli.main(bench[bench.index("bench") :])
    assert (plans[0].device, plans[0].peers) == (kind, compared)
