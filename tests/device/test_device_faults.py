"""Kernels that fail or never end, NCCL's blocking mode, and aborts."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from collectives._extension import _C
from collectives._torch import nccl2_factory
from support import device, launch, nccl
from support.device import Twin, stalled
from support.operands import Operand, backend_of, on_a_stalled_stream, small_group
from support.pool import eventually
from support.tensors import ramp, ramp_sum

MOMENT = datetime.timedelta(milliseconds=200)


def impatient_group(**options):
    group = small_group(**options)
    dist.barrier(group)
    backend_of(group).set_timeout(MOMENT)
    return group


def blocking_group():
    with mock.patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
        return small_group()


def blocking_all_to_all(rank, size):
    group = blocking_group()
    output, source = Operand(torch.zeros(size * 20, 30)), Operand(ramp(rank, size * 20, 30))
    with stalled():
        work = dist.all_to_all_single(output.tensor, source.tensor, group=group, async_op=True)
        assert not work.is_completed()
    work.wait()
    assert work.is_completed()
    want = torch.cat([ramp(r, size * 20, 30).chunk(size)[rank] for r in range(size)])
    assert torch.equal(output.read(), want)
    graph = device.captured(lambda: dist.all_reduce(source.tensor, group=group))
    with torch.cuda.device(device.here()):
        graph.replay()
    assert torch.equal(source.read(), ramp_sum(range(size), size * 20, 30))


@pytest.mark.pools("nccl")
def test_in_blocking_mode_only_wait_blocks(peers):
    peers.run(blocking_all_to_all)


def blocking_call_times_out(rank, size, form):
    group, operand = blocking_group(), Operand(ramp(rank, 4, 5))
    peer, nothing = rank ^ 1, torch.empty(1, device=device.here())
    if form == "message" and peer < size:  # A pair's first message blocks until both have come.
        (dist.recv if rank % 2 else dist.send)(nothing, peer, group)
    dist.barrier(group)
    if form == "message" and peer == size:
        return
    backend_of(group).set_timeout(MOMENT)
    calls = {
        "plain": lambda: dist.all_reduce(operand.tensor, group=group),
        "async": lambda: dist.all_reduce(operand.tensor, group=group, async_op=True).wait(),
        "message": lambda: (dist.recv if rank % 2 else dist.send)(operand.tensor, peer, group),
    }
    expected = "reached the timeout of 200 ms.*The group was aborted"
    with on_a_stalled_stream(), pytest.raises(dist.DistBackendError, match=expected):
        calls[form]()


@pytest.mark.pools("nccl")
@pytest.mark.parametrize("form", ["plain", "async", "message"])
def test_blocking_mode_keeps_the_timeout(peers, form):
    peers.run(blocking_call_times_out, form)


def nccl_fails_under_a_wait(rank, size):
    group, operand = blocking_group(), Operand(ramp(rank, 4, 5))
    with on_a_stalled_stream():
        work = dist.all_reduce(operand.tensor, group=group, async_op=True)
        device.mock.fail_nccl(newest_only=True)
        with pytest.raises(
            dist.DistBackendError, match=r"(?s)remote process exited.*The group was aborted"
        ):
            work.wait()


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.skipif(nccl2_factory() is not None, reason="that class then sees only the timeout")
def test_a_blocking_wait_raises_nccls_error(peers):
    peers.run(nccl_fails_under_a_wait)


def nccls_watchdog_ends_a_call(rank, size, polled, contiguous):
    """NCCL's kernel exits when the communicator is aborted, so the stream goes on."""
    group = small_group()
    tensor = ramp(rank, 4, 5).to(device.here())
    dist.barrier(group)
    device.mock.hang_nccl(newest_only=True)
    work = dist.all_reduce(tensor if contiguous else tensor.t(), group=group, async_op=True)
    dist.all_gather_object([None] * size, None)
    device.mock.fail_nccl(newest_only=True)
    eventually(work.is_completed if polled else lambda: backend_of(group).get_error().value)
    cause = "NCCL operation failed" if nccl2_factory() else "remote process exited"
    with pytest.raises(dist.DistBackendError, match=f"(?s){cause}.*The group was aborted"):
        work.wait()
    tensor.cpu()


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize(("polled", "contiguous"), [(False, False), (False, True), (True, True)])
def test_a_call_that_nccl_gave_up_on_raises(peers, polled, contiguous):
    peers.run(nccls_watchdog_ends_a_call, polled, contiguous)


def destroys_a_stuck_group(rank, size):
    group, operand = blocking_group(), Operand(ramp(rank, 4, 5))
    dist.barrier(group)
    backend_of(group).set_timeout(MOMENT)
    nccl.take_events()
    with on_a_stalled_stream():
        dist.all_reduce(operand.tensor, group=group, async_op=True)
        dist.destroy_process_group(group)
    return nccl.take_events()


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_in_blocking_mode_destroying_a_stuck_group_aborts_it(peers):
    assert peers.run(destroys_a_stuck_group) == [["Abort"]] * peers.size


def waits_after_an_abort(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 4, 5))
    ended = dist.all_reduce(operand.tensor, group=group, async_op=True)
    ended.wait(datetime.timedelta(seconds=30))
    with on_a_stalled_stream():
        pending = dist.all_reduce(operand.tensor, group=group, async_op=True)
        dist.group.WORLD.monitored_barrier()  # A peer's abort would fail the call above.
        backend_of(group).abort()
        assert ended.wait()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            pending.wait()


@pytest.mark.pools("nccl")
def test_a_call_that_an_abort_cut_short_raises(peers):
    peers.run(waits_after_an_abort)


def aborts_stuck_groups():
    device.install()
    torch.cuda.set_device(device.here())
    dist.init_process_group("densecoll")
    groups, size = [dist.new_group() for _ in range(2)], dist.get_world_size()
    for group in groups:
        dist.barrier(group)
    dist.all_gather_object([None] * size, None)
    before, tensors = nccl.aborts(), torch.ones(2, 4).to(device.here())
    device.mock.hang_nccl()
    for group, tensor in zip(groups, tensors, strict=True):
        dist.all_reduce(tensor, group=group, async_op=True)
    dist.all_gather_object([None] * size, None)
    for group in groups:
        dist.distributed_c10d._abort_process_group(group)
    torch.cuda.synchronize()
    assert nccl.aborts() == before + 2
    dist.destroy_process_group()


@pytest.mark.mock
def test_aborting_one_stuck_group_after_another_does_not_deadlock(device_env):
    launch.Plain().run(2, *launch.job(aborts_stuck_groups), env=device_env).check()


def kernel_never_ends(rank, size, message):
    group, operand = impatient_group(), Operand(ramp(rank, 40, 50))
    device.mock.fail_launch("endless")
    expected = f"timeout of 200 ms.*work on {device.here()} has not ended"
    try:
        with pytest.raises(dist.DistBackendError, match=expected):
            if message:
                arriving = dist.irecv(torch.empty(40, 50, device=device.here()), rank, group)
                dist.isend(operand.tensor, rank, group).wait()
                arriving.wait()
            else:
                dist.all_reduce(operand.tensor, group=group)
    finally:
        device.mock.fail_launch(None)
        device.mock.release_holds()


@pytest.mark.mock
@pytest.mark.pools("staged", "aware")
@pytest.mark.parametrize("message", [False, True])
def test_the_wait_for_our_own_kernels_has_a_deadline(ranks, message):
    ranks.run(kernel_never_ends, message)


def launch_never_returns(rank, size):
    group, operand = impatient_group(), Operand(ramp(rank, 40, 50))
    before = _C.cuda_launches()
    device.mock.fail_launch("blocks")
    work = dist.all_reduce(operand.tensor, group=group, async_op=True)
    eventually(lambda: _C.cuda_launches() > before)
    try:
        with pytest.raises(dist.DistBackendError, match=r"wait\(\) reached.*has not stopped"):
            work.wait(MOMENT)
    finally:
        device.mock.release_holds()
    eventually(work.is_completed)


@pytest.mark.mock
@pytest.mark.pools("staged")
def test_a_wait_gives_up_on_a_call_that_will_not_stop(peers):
    peers.run(launch_never_returns)


def launch_fails_with_a_transfer_under_way(rank, size):
    """The first launch packs for the peers, and the second copies this rank's own block."""
    group, host = small_group("8M"), torch.zeros(size * 256, 256)
    output, source = Twin(host), Operand(ramp(rank, size * 256, 256))
    device.mock.take_mpi_requests()
    device.mock.fail_launch("error", after=1)
    with pytest.raises(dist.DistBackendError, match="cudaLaunchKernel failed"):
        dist.all_to_all_single(output.view_like(host), source.tensor, group=group)
    return device.mock.take_mpi_requests()


@pytest.mark.mock
@pytest.mark.pools("aware")
def test_mpi_holds_no_memory_after_an_error_from_the_gpu(peers):
    assert peers.run(launch_fails_with_a_transfer_under_way) == [0] * peers.size


def launch_fails_while_nccl_has_the_staging(rank, size):
    """The second chunk is packed while NCCL's own stream has the first."""
    group, operand = small_group(), Operand(ramp(rank, 40, 50))
    parts = [Operand(ramp(rank, 40, 50)).tensor for _ in range(size)]
    nccl.take_calls()
    device.mock.fail_launch("error", after=1)
    with pytest.raises(dist.DistBackendError, match="cudaLaunchKernel failed"):
        dist.reduce_scatter(operand.tensor, parts, group=group)
    torch.zeros(1024, device=device.here()).cpu()  # It gets the staging. A race would be a fault.
    return [name for name, _ in nccl.take_calls()]


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_staging_outlives_nccls_transfer_after_an_error(peers):
    assert peers.run(launch_fails_while_nccl_has_the_staging) == [["ReduceScatter"]] * peers.size
