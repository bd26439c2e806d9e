"""Runs a program that never names densecoll, on gloo and under DENSECOLL_REPLACE."""

import functools
import importlib
import json
import os
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import launch
from support.ports import free_port
from support.programs import say

REPLACE = "nccl,gloo"
under_each_launcher = pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(21, 47), nn.Tanh(), nn.Linear(47, 3))


def loss_of(model):
    """On a batch that differs by rank."""
    batch = torch.randn(6, 21, generator=torch.Generator().manual_seed(dist.get_rank()))
    return (model(batch) - batch[:, :3]).square().mean()


def losses_in_training(model, backward=torch.Tensor.backward):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.2), []
    for _ in range(4):
        optimizer.zero_grad()
        backward(loss := loss_of(model))
        optimizer.step()
        losses.append(loss.item())
    return losses


def _rank(module, name, folder, replaced):
    """Prints the program's numbers, and the backends whose calls the profiler saw."""
    if replaced:  # Both runs are forks of a server, which imported torch before there was a job.
        replacing = importlib.import_module("collectives._bootstrap._replace")
        replacing.follow_variable(os.environ["DENSECOLL_REPLACE"])
    else:
        importlib.import_module("collectives").replace([])
    program = getattr(importlib.import_module(module), name)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        numbers = program(folder)
    names = {event.name().split(":")[0] for event in profile.kineto_results.events()}
    say("\nresult", json.dumps([dist.get_rank(), sorted(names & {"gloo", "densecoll"}), numbers]))
    dist.barrier()
    dist.destroy_process_group()


def _outcome(program, launcher, imports, replaced):
    """The backends, and each rank's numbers in turn."""
    python = launch.forked_python(*launch.SLOW_IMPORTS, *imports)
    env = {"DENSECOLL_REPLACE": REPLACE}
    if launcher == "torchrun":
        command = [*launch.forked_python(), *launch.torchrun(2, python)]
    else:
        command = [*launch.installed()["mpich"].command(2), *python]
        env["MASTER_PORT"] = str(free_port())  # Frameworks would all take 29500.
    with tempfile.TemporaryDirectory() as folder:
        arguments = launch.job(_rank, program.__module__, program.__name__, folder, replaced)
        output = launch.run([*command, *arguments], env, timeout=300, cwd=folder).check()
    assert output.count("densecoll: replacing nccl, gloo (DENSECOLL_REPLACE)\n") == replaced, output
    results = sorted(map(json.loads, re.findall(r"^result (.*)", output, re.MULTILINE)))
    ranks, backends, numbers = zip(*results, strict=True)
    assert ranks == (0, 1), output
    return {name for each in backends for name in each}, [n for each in numbers for n in each]


@functools.cache
def _on_gloo(program, imports):
    return _outcome(program, "torchrun", imports, replaced=False)


def check_beside_gloo(program, launcher, imports=(), tolerance=1e-5):
    """`program(folder)` returns a list of numbers. Its ranks start with `imports` imported."""
    stock, wanted = _on_gloo(program, imports)
    ours, numbers = _outcome(program, launcher, imports, replaced=True)
    assert (stock, ours) == ({"gloo"}, {"densecoll"})
    assert len(set(wanted)) > 1 and numbers == pytest.approx(wanted, rel=tolerance)
