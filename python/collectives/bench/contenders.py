"""The ways to run a collective that the benchmark compares."""

import contextlib
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import collectives
from collectives._harness.operations import OPS, Case, Run, neighbours, through_torch
from collectives.bench import deepspeed_shm, job, oneccl
from collectives.bench.arguments import Plan

_DIRECT_DIMS = {"all_reduce": (), "all_gather": (0,), "reduce_scatter": (0,), "all_to_all": (0, 0)}


@dataclass(frozen=True)
class Contender:
    """The texts of a refusal continue a sentence that begins with `--compare NAME`."""

    bind: Callable[[Case, Tensor, Tensor, Any], Run]  # Takes the output, the input and a group.
    # Why this rank cannot run a case, or None if it can.
    omission: Callable[[Case], str | None] = lambda case: None
    # All ranks call it together. It returns keys for the setup, or raises Refused.
    start: Callable[[Plan, torch.device], dict[str, str]] = lambda plan, device: {}


def _directly(case: Case, output: Tensor, input: Tensor, group: Any) -> Run:
    """The function of that name in `collectives`, along dimension 0."""
    function, dims = getattr(collectives, case.collective), _DIRECT_DIMS[case.collective]
    op = {"op": OPS[case.op][0]} if case.op else {}
    return functools.partial(function, input, *dims, **op, group=group, out=output)


def _not_direct(case: Case) -> str | None:
    return None if case.collective in _DIRECT_DIMS and not case.lists else "it has no direct form"


def _not_native(case: Case) -> str | None:
    sums = case.op == "sum" and case.dtype in (torch.int32, torch.int64)
    if sums or (case.op in ("sum", "avg") and case.dtype.is_floating_point):
        return None
    return "MPI gets only reductions with -o sum or avg on floats, or -o sum on int32 or int64"


def _start_native(plan: Plan, device: torch.device) -> dict[str, str]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "densecoll: DENSECOLL_REDUCE=native acts as auto")
        group = dist.new_group(pg_options=collectives.Options(reduce="native"))
    native, ours = job.route(device, group), job.route(device)
    dist.destroy_process_group(group)
    if native.transport != "mpi":
        remedy = "set DENSECOLL_CUDA=mpi" if plan.device == "cuda" else "leave DENSECOLL_CPU unset"
        raise job.Refused(
            f"times MPI's own sums, but these tensors would go over {native.transport} "
            f"({native.reason}). Start the ranks with -N or mpirun, and {remedy}"
        )
    if ours.transport != "mpi":
        plan.notes.append(
            f"densecoll runs over {ours.transport}, and native over mpi. DENSECOLL_CPU=mpi puts "
            "both on MPI."
        )
    return {"native_transport": native.transport}


def _start_mpi4py(plan: Plan, device: torch.device) -> dict[str, str]:
    if not all(job.from_all(all(map(importlib.util.find_spec, ["mpi4py", "numpy"])))):
        raise job.Refused("needs: pip install mpi4py numpy")
    # Imported now, or it would count as extra memory.
    if importlib.import_module("mpi4py.MPI").COMM_WORLD.size != dist.get_world_size():
        raise job.Refused("needs ranks that mpirun started")
    return {}


def _through_mpi4py(case: Case, output: Tensor, input: Tensor, group: None) -> Run:
    from mpi4py import MPI

    world, name = MPI.COMM_WORLD, case.collective
    if name == "barrier":
        return world.Barrier
    flats = (tensor.view(-1) for tensor in (input, output))
    source, result = (t.numpy() if case.op else t.view(torch.uint8).numpy() for t in flats)
    if name == "broadcast":
        return functools.partial(world.Bcast, result, case.root or 0)
    if name == "sendrecv":
        left, right = neighbours()
        return functools.partial(world.Sendrecv, source, right, 0, result, left)
    sent = MPI.IN_PLACE if case.kind.in_place and case.receives else source
    arguments: list[Any] = [sent if case.sends else None, result if case.receives else None]
    arguments += [getattr(MPI, case.op.upper())] if case.op else []
    arguments += [case.root] * case.kind.has_root
    method = "Reduce_scatter_block" if name == "reduce_scatter" else name.replace("_", "").title()
    return functools.partial(getattr(world, method), *arguments)


def _by_hand(
    bind: Callable[..., Run], case: Case, output: Tensor, input: Tensor, group: Any
) -> Run:
    """What a careful user writes around a library that needs contiguous tensors.

    Buffers are allocated once, and a tensor that needs none is not copied.
    """
    wire = case.dtype
    if bind is _through_mpi4py and case.op and wire in (torch.float16, torch.bfloat16):
        wire = torch.float32  # MPI has no dependable arithmetic on half types.

    def staged(tensor: Tensor) -> Tensor:
        ready = tensor.is_contiguous() and tensor.dtype == wire
        return tensor if ready else tensor.new_empty(tensor.shape, dtype=wire)

    source = staged(input)
    result = source if output is input else staged(output)
    divides = case.op == "avg" and not (source.is_cuda and wire.is_floating_point)
    steps = [bind(replace(case, op="sum") if divides else case, result, source, group)]
    changes = case.receives and not (case.collective == "broadcast" and case.sends)
    if divides and changes:
        rounding = None if wire.is_floating_point else "trunc"
        steps.append(functools.partial(result.div_, dist.get_world_size(), rounding_mode=rounding))
    if source is not input and case.sends:
        steps.insert(0, functools.partial(source.copy_, input))
    if result is not output and changes:
        steps.append(functools.partial(output.copy_, result))
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps]


def _library(bind: Callable[..., Run], **more: Any) -> Contender:
    return Contender(functools.partial(_by_hand, bind), **more)


# They start in this order, so that oneCCL can share the libraries of an MPI.
CONTENDERS = {
    "densecoll": Contender(through_torch),
    "direct": Contender(_directly, _not_direct),
    "native": Contender(through_torch, _not_native, _start_native),
    "gloo": _library(through_torch),
    "nccl": _library(through_torch),
    "mpi4py": _library(_through_mpi4py, start=_start_mpi4py),
    "deepspeed": _library(
        deepspeed_shm.bind, omission=deepspeed_shm.omission, start=deepspeed_shm.start
    ),
    "oneccl": _library(oneccl.bind, omission=oneccl.omission, start=oneccl.start),
}


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The libraries log to stdout as they start, which would spoil the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def start(
    plan: Plan, device: torch.device, cases: Sequence[Case], setup: dict[str, Any]
) -> dict[str, set[Case]]:
    """Starts the plan's contenders, which add to `setup`. Returns the cases that each can run."""
    covered, chosen = {}, ["densecoll", *(["direct"] if plan.direct else []), *plan.peers]
    for name in filter(chosen.__contains__, CONTENDERS):
        # Ranks may have different processors, and one rank's omission holds for all.
        by_rank = job.from_all([CONTENDERS[name].omission(case) for case in cases])
        omissions = [next(filter(None, texts), None) for texts in zip(*by_rank, strict=True)]
        covered[name] = {case for case, text in zip(cases, omissions, strict=True) if not text}
        if name not in plan.peers:
            continue
        causes = list(dict.fromkeys(filter(None, omissions)))
        try:
            if not covered[name]:
                raise job.Refused(f"has nothing to time: {'; '.join(causes)}")
            with _stdout_to_stderr():
                setup |= CONTENDERS[name].start(plan, device)
        except job.Refused as refusal:
            raise job.Refused(f"--compare {name} {refusal}.") from None
        plan.notes.extend(f"Some cases have no {name} row: {cause}." for cause in causes)
    return covered
