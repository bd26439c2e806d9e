"""The barrier of a group that uses NCCL, and the first calls that depend on it."""

import datetime
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives._torch import nccl_connects_at_once
from support import device, launch, nccl
from support.device import on_stream
from support.operands import Operand, backend_of
from support.tensors import ramp, ramp_sum

PATIENCE = datetime.timedelta(seconds=20)


def fresh_group():
    torch.zeros(1, device=device.here())
    return dist.new_group(timeout=PATIENCE)


def sums(group):
    total = ramp(dist.get_rank(), 20).to(device.here())
    dist.all_reduce(total, group=group)
    assert torch.equal(total.cpu(), ramp_sum(range(dist.get_world_size()), 20))


def swaps(rank, group):
    """Ranks 0 and 1 make a batch, and the others nothing."""
    if rank > 1:
        return
    sent, received = (ramp(rank, 20).to(device.here()) for _ in range(2))
    batch = [dist.P2POp(dist.isend, sent, 1 - rank, group)]
    batch.append(dist.P2POp(dist.irecv, received, 1 - rank, group))
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(received.cpu(), ramp(1 - rank, 20))


def first_barrier(rank, size):
    nccl.take_events()
    group = fresh_group()
    with on_stream() as stream:
        Operand(ramp(rank, 4, 5))
        dist.barrier(group)
        assert stream.query()
    made = [call.name for call in device.mock.take_nccl_calls()]
    swaps(rank, group)
    assert not nccl.take_events()
    return made, collectives.info(group).cuda.transport


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_the_first_barrier_waits_for_the_stream_and_makes_the_communicator(peers):
    assert peers.run(first_barrier) == [(["Init", "AllReduce"], "nccl")] * peers.size


def batch_comes_first(rank, size, then):
    group = fresh_group()
    nccl.take_calls()
    swaps(rank, group)
    sums(group) if then == "all_reduce" else dist.barrier(group)
    sums(group)
    return sorted({name for name, _ in nccl.take_calls()} - {"Send", "Recv"})


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("then", ["all_reduce", "barrier"])
def test_a_first_batch_of_some_ranks_makes_no_collective_of_its_own(peers, then):
    assert peers.run(batch_comes_first, then) == [["AllReduce"]] * peers.size


def after_a_call_on_the_cpu(rank, size):
    group, total = fresh_group(), ramp(rank, 20)
    sums(group)
    if rank == 0:
        time.sleep(0.2)
    work = dist.all_reduce.__wrapped__(total, group=group, async_op=True)
    dist.barrier(group)
    return work.is_completed() and torch.equal(total, ramp_sum(range(size), 20))


@pytest.mark.pools("nccl")
def test_a_barrier_waits_for_earlier_calls_on_the_cpu(peers):
    assert all(peers.run(after_a_call_on_the_cpu))


def is_in_the_cuda_order(rank, size):
    """Each rank takes the two orders in another sequence."""
    group, total = fresh_group(), ramp(rank, 20)
    sums(group)
    calls = [lambda: dist.barrier(group), lambda: dist.all_reduce.__wrapped__(total, group=group)]
    with ThreadPoolExecutor() as threads:
        first = threads.submit(calls[rank % 2])
        time.sleep(0.1)
        calls[1 - rank % 2]()
        first.result()
    return torch.equal(total, ramp_sum(range(size), 20))


@pytest.mark.pools("nccl")
def test_a_barrier_is_not_ordered_among_another_threads_calls_on_the_cpu(peers):
    assert all(peers.run(is_in_the_cuda_order))


def one_rank_stays_away(rank, size, is_first):
    group = fresh_group()
    if not is_first:
        sums(group)
    dist.all_gather_object([None] * size, None)
    backend_of(group).set_timeout(datetime.timedelta(seconds=2 if rank else 1))
    if rank < size - 1:
        expected = None if rank else f"timeout of 1 s.*rank {size - 1}"
        with pytest.raises(dist.DistBackendError, match=expected):
            dist.barrier(group)
    dist.all_gather_object([None] * size, None)
    backend_of(group).abort()


@pytest.mark.pools("nccl")
@pytest.mark.parametrize("is_first", [False, True])
def test_rank_0_names_the_rank_that_does_not_come(peers, is_first):
    if is_first and nccl_connects_at_once():
        pytest.skip("the barrier is then NCCL's first call, which blocks the host")
    peers.run(one_rank_stays_away, is_first)


def on_cpus_only():
    device.mock.allow_contexts()
    dist.init_process_group("densecoll")
    dist.barrier()
    dist.all_reduce(torch.ones(4))
    dist.barrier()
    assert collectives.info().cuda is None and not torch.cuda.is_initialized()
    dist.destroy_process_group()


def sets_its_device_after_a_barrier():
    """Under replacement the barrier guesses a GPU from the rank, as torch's does."""
    collectives.replace("nccl")
    dist.init_process_group("nccl", timeout=PATIENCE)
    dist.barrier()
    assert "Init" in nccl.take_events()
    if not nccl_connects_at_once():  # That backend stays on the GPU that it guessed.
        torch.cuda.set_device(device.here())
        sums(None)
    dist.barrier()
    dist.destroy_process_group()


def one_rank_has_no_gpu():
    dist.init_process_group("densecoll", timeout=PATIENCE)
    if dist.get_rank() == 0:
        torch.zeros(1, device=device.here())
    for _ in range(2):
        dist.barrier()
    assert not nccl.take_events()
    dist.destroy_process_group()


def first_message_leaves_out_the_third_rank():
    device.install()
    torch.cuda.set_device(device.here())
    dist.init_process_group("densecoll", timeout=PATIENCE)
    assert nccl.take_events() == ["Init"] * nccl_connects_at_once()
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    if rank < 2:
        message = ramp(rank, 20).to(device.here())
        (dist.recv if rank else dist.send)(message, 1 - rank)
        assert torch.equal(message.cpu(), ramp(0, 20))
        store.set("done", "")
    store.wait(["done"])
    sums(None)
    dist.destroy_process_group()


@pytest.mark.mock
@pytest.mark.parametrize(
    ("program", "size"),
    [
        (on_cpus_only, 2),
        (sets_its_device_after_a_barrier, 2),
        (one_rank_has_no_gpu, 2),
        (first_message_leaves_out_the_third_rank, 3),
    ],
)
def test_the_start_of_a_job(device_env, program, size):
    launch.Plain().run(size, *launch.job(program), env=device_env).check()
