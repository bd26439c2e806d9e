"""On NCCL, a call does what torch's own backend does with it, and no more."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives._torch import nccl2_factory
from support import device, nccl, tensors
from support.operands import synchronize
from support.tensors import all_gather_flat, ramp, reduce_scatter_flat

pytestmark = pytest.mark.pools("nccl")

ROWS = 6
DRIVER_WORK = (
    "cudaEventCreateWithFlags",
    "cudaEventRecord",
    "cudaEventRecordWithFlags",
    "cudaEventQuery",
    "cudaStreamWaitEvent",
    "cudaLaunchKernel",
    "cudaMemcpyAsync",
    "cudaMalloc",
    "host waits",
    "nccl launches",
)


@functools.cache
def groups(**variables):
    """torch's group and ours, whose workspace is smaller than any tensor here."""
    with mock.patch.dict(os.environ, variables, DENSECOLL_CUDA_WORKSPACE="512"):
        made = dist.new_group(backend="nccl", device_id=device.here()), dist.new_group()
        for group in made:
            dist.all_reduce(torch.ones(1, device=device.here()), group=group)
    return made


def on_the_gpu(function):
    """torch's backend needs the current device to be the tensors'."""

    @functools.wraps(function)
    def call(*arguments):
        with torch.cuda.device(device.here()):
            return function(*arguments)

    return call


def forms(rank, size, dtype=torch.float16, has_gaps=False):
    """By name: the call, given its keywords, and the tensors that it may write."""

    def new(rows, seed=0):
        values = (ramp(rank + seed, rows, 50) % 7).to(dtype)
        memory = torch.zeros(rows, 50 + has_gaps, dtype=dtype, device=device.here())
        return memory[:, :50].copy_(values)

    def ring(group, async_op):
        sides = (dist.isend, part, rank + 1), (dist.irecv, other, rank - 1)
        batch = [dist.P2POp(call, tensor, peer % size, group) for call, tensor, peer in sides]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    part, other, whole, wholes = new(ROWS), new(ROWS, 1), new(size * ROWS, 2), new(size * ROWS, 3)
    parts, others = ([new(ROWS, seed + r) for r in range(size)] for seed in (4, 5))
    uneven = [new(r + 1, 6) for r in range(size)]
    mine, received = new(rank + 1, 7), new(size * (rank + 1), 8)
    sent, splits = new(size * (size + 1) // 2, 9), [r + 1 for r in range(size)]
    at_root = parts if rank == 1 % size else None
    calls = {
        "all_reduce": (dist.all_reduce, part),
        "maximum": (dist.all_reduce, part, dist.ReduceOp.MAX),
        "broadcast": (dist.broadcast, part, 1 % size),
        "reduce": (dist.reduce, part, 1 % size),
        "flat all_gather": (all_gather_flat, whole, part),
        "flat reduce_scatter": (reduce_scatter_flat, part, whole),
        "uneven all_gather": (dist.all_gather, uneven, mine),
        "uneven reduce_scatter": (dist.reduce_scatter, mine, uneven),
        "all_to_all_single": (dist.all_to_all_single, whole, wholes),
        "uneven all_to_all": (dist.all_to_all_single, received, sent, [rank + 1] * size, splits),
        "all_to_all": (dist.all_to_all, parts, others),
        "gather": (dist.gather, part, at_root, 1 % size),
        "scatter": (dist.scatter, part, at_root, 1 % size),
        "batch": (ring,),
    }
    written = [part, other, whole, mine, received, *parts, *uneven]
    return {name: functools.partial(*call) for name, call in calls.items()}, written


def run(call, group, async_op):
    if work := call(group=group, async_op=async_op):
        work.wait()


def observed(rank, size, group, async_op, **layout):
    """For each form: NCCL's calls, the driver's work, and the tensors afterwards."""
    calls, written = forms(rank, size, **layout)
    found = {}
    for name, call in calls.items():
        run(call, group, async_op)  # Connects, and fills the caches of memory and events.
        synchronize()
        nccl.take_calls()
        before = device.mock.counts()
        run(call, group, async_op)
        work = device.mock.counts() - before
        made = [(c.name, c.count, c.dtype, c.peer) for c in nccl.take_full_calls()]
        found[name] = made, work, [tensor.cpu() for tensor in written]
    return found


@on_the_gpu
def compares(rank, size, async_op, dtype, has_gaps):
    stock, ours = groups()
    want = observed(rank, size, stock, async_op, dtype=dtype)
    got = observed(rank, size, ours, async_op, dtype=dtype, has_gaps=has_gaps)
    for name, (calls, work, results) in got.items():
        assert calls == want[name][0], name
        assert all(map(torch.equal, results, want[name][2])), name
        # torch's watchdog queries events and frees them for reuse when it likes.
        for counted in () if has_gaps else set(DRIVER_WORK) - {"cudaEventQuery", DRIVER_WORK[0]}:
            assert work[counted] <= want[name][1][counted], (name, counted)


@pytest.mark.mock
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bool], ids=str)
def test_nccl_gets_the_calls_that_torch_makes(peers, async_op, dtype, has_gaps):
    peers.run(compares, async_op, dtype, has_gaps)


@on_the_gpu
def profiled(rank, size, has_gaps):
    found = []
    for group, gaps in zip(groups(), (False, has_gaps), strict=True):
        calls, _ = forms(rank, size, has_gaps=gaps)
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            for call in calls.values():
                run(call, group, async_op=True)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        found.append([(e.name, e.input_shapes) for e in events if e.name.startswith("nccl:")])
    return found


@pytest.mark.parametrize("has_gaps", [False, True])
def test_the_profiler_shows_torchs_names_and_shapes(peers, has_gaps):
    for stock, ours in peers.run(profiled, has_gaps):
        assert ours == stock and (stock or nccl2_factory())


@on_the_gpu
def nan_checks(rank, size):
    """The mock cannot run torch's kernel for the check, and reports each launch of it."""
    found = []
    for group, gaps in zip(groups(TORCH_NCCL_NAN_CHECK="1"), (False, True), strict=True):
        device.mock.take_faults()
        found.append({})
        for name, call in forms(rank, size, has_gaps=gaps)[0].items():
            run(call, group, async_op=False)
            found[-1][name] = sum("checkForNaN" in fault for fault in device.mock.take_faults())
    return found


@pytest.mark.mock
@pytest.mark.skipif(nccl2_factory() is not None, reason="that class has no such check")
def test_torchs_check_for_nans_sees_the_same_tensors(peers):
    for stock, ours in peers.run(nan_checks):
        assert ours == stock and stock["flat all_gather"]


@on_the_gpu
def with_a_factor_on_the_gpu(rank, size):
    total = ramp(rank, 20, 30).to(device.here())
    op = dist._make_nccl_premul_sum(torch.tensor([rank + 2.0]).to(device.here()))
    for tensor in (total, total.t()):
        with device.stalled():
            work = dist.all_reduce(tensor, op, groups()[1], async_op=True)
            assert not work.is_completed()
        work.wait()
    once = sum((r + 2) * ramp(r, 20, 30) for r in range(size))
    assert torch.equal(total.cpu(), once * sum(range(2, size + 2)))


def test_the_host_does_not_wait_for_a_factor_on_the_gpu(peers):
    peers.run(with_a_factor_on_the_gpu)


@on_the_gpu
def moves_what_nccl_lacks(rank, size, dtype):
    def values(r):
        return tensors.noise((r + 2, 5), dtype, seed=r)

    group, root = groups()[1], size - 1
    parts = [torch.zeros_like(values(r), device=device.here()) for r in range(size)]
    mine = values(rank).to(device.here())
    dist.gather(mine, parts if rank == root else None, root, group)
    mine.zero_()
    dist.scatter(mine, parts if rank == root else None, root, group)
    dist.all_gather(parts, mine, group)
    dist.broadcast(mine[:2], root, group)
    for got, want in [
        *zip(parts, map(values, range(size)), strict=True),
        (mine[:2], values(root)[:2]),
    ]:
        tensors.assert_same_bytes(got.cpu().view(torch.uint8), want.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int16, torch.complex64, torch.float32], ids=str)
def test_uneven_parts_and_dtypes_that_torchs_backend_refuses(peers, dtype):
    peers.run(moves_what_nccl_lacks, dtype)


@on_the_gpu
def loads_during_calls(rank, size):
    before = device.mock.counts()["lazy loads"]
    for reduce in ("auto", "exact"):
        group = dist.new_group(pg_options=collectives.Options(reduce=reduce))
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int64):
            for call in forms(rank, size, dtype, has_gaps=True)[0].values():
                call(group=group, async_op=False)
    return device.mock.counts()["lazy loads"] - before


@pytest.mark.mock
def test_no_kernel_is_loaded_at_its_first_launch(peers):
    assert peers.run(loads_during_calls) == [0] * peers.size
