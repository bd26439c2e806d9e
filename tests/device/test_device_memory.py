"""What a GPU's collectives allocate, and when the allocator gets it back."""

import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
from support import device, nccl, tensors
from support.device import Twin, on_stream, stalled
from support.operands import Operand, small_group, synchronize
from support.pool import eventually
from support.tensors import CHANNELS_LAST, Layout, all_gather_flat, guarded, ramp, ramp_sum

WORKSPACE = 8 << 10


def gathers_into(rank, size, shape, layouts, source):
    """Returns the memory added, and NCCL's calls. `shape` is that of the output's rows."""
    group, layout = small_group(WORKSPACE), layouts[rank % len(layouts)]
    want = tensors.noise((size * shape[0], *shape[1:]), torch.float16, seed=1)
    mine = want.chunk(size)[rank]
    output = guarded(want.shape, want.dtype, layout)
    if source == "in place":
        part = output.chunk(size)[rank].copy_(mine)
    else:
        part = guarded(mine.shape, mine.dtype, source, mine)
    expected, before = tensors.memory_if(output, want), tensors.memory_of(part).clone()
    whole = Twin(output)
    own = whole if source == "in place" else Twin(part)
    arguments = whole.view_like(output), own.view_like(part)
    if device.mock:
        nccl.take_calls()
    added = device.added_memory(lambda: all_gather_flat(*arguments, group=group))
    whole.download(), own.download()
    tensors.assert_same_bytes(tensors.memory_of(output), expected)
    if source != "in place":
        tensors.assert_same_bytes(tensors.memory_of(part), before)
    return added, nccl.take_calls() if device.mock else None


@pytest.mark.pools("nccl")
@pytest.mark.parametrize(
    "source", [tensors.CONTIGUOUS, CHANNELS_LAST, tensors.NARROWED, "in place"]
)
def test_flat_gather_into_a_dense_output_stays_within_the_workspace(peers, source):
    layouts = [CHANNELS_LAST, tensors.CONTIGUOUS, Layout.dense(0, 1, 3, 2)]
    # Several slabs at a time, with some left over; one at a time; and one that needs both lanes.
    for shape in [(23, 3, 11, 13), (5, 7, 15, 17), (2, 5, 27, 29)]:
        bytes_in_all = peers.size * torch.Size(shape).numel() * 2
        for added, calls in peers.run(gathers_into, shape, layouts, source):
            assert added <= WORKSPACE < bytes_in_all
            assert calls in (None, [("AllGather", bytes_in_all // peers.size)])


@pytest.mark.pools("nccl")
def test_a_slab_beyond_the_workspace_is_all_that_is_staged(peers):
    for added, _ in peers.run(gathers_into, (1, 8, 32, 32), [CHANNELS_LAST], "in place"):
        assert added == 2 * WORKSPACE


def gathers_from_a_flat_input(rank, size):
    """No rank's part is a whole number of images."""
    want = ramp(0, 8 * size + 1, 2 * size, 9, 10)
    output = torch.zeros_like(want, memory_format=torch.channels_last)
    whole, part = Twin(output), want.view(size, -1)[rank].clone()
    arguments, group = (whole.view_like(output), Twin(part).view_like(part)), small_group("16K")
    added = device.added_memory(lambda: group._allgather_base(*arguments).wait())
    whole.download()
    return torch.equal(output, want) and added < output.nbytes / 2


@pytest.mark.pools("nccl")
def test_flat_gather_whose_parts_end_inside_a_slab(peers):
    assert all(peers.run(gathers_from_a_flat_input))


def reduces_in_place(rank, size, async_op):
    """One rank is contiguous. Returns the memory added."""
    group, shape = small_group(WORKSPACE), (23, 3, 11, 13)
    layout = [CHANNELS_LAST, tensors.CONTIGUOUS, Layout.dense(0, 1, 3, 2)][rank % 3]
    host = guarded(shape, torch.float32, layout, ramp(rank, *shape))
    expected, twin = tensors.memory_if(host, ramp_sum(range(size), *shape)), Twin(host)

    def call():
        if work := dist.all_reduce(twin.view_like(host), group=group, async_op=async_op):
            work.wait()

    added = device.added_memory(call)
    twin.download()
    tensors.assert_same_bytes(tensors.memory_of(host), expected)
    return added


@pytest.mark.pools("nccl")
@pytest.mark.parametrize("async_op", [False, True])
def test_all_reduce_of_a_dense_tensor_stays_within_the_workspace(peers, async_op):
    assert 0 < max(peers.run(reduces_in_place, async_op)) <= WORKSPACE


def gather_runs_out_of_memory(rank, size):
    group, want = small_group(), ramp(0, 4 * size, 5, 6, 7)
    output = torch.zeros_like(want, memory_format=torch.channels_last)
    part = output.chunk(size)[rank].copy_(want.chunk(size)[rank])
    twin = Twin(output)
    arguments = twin.view_like(output), twin.view_like(part)
    if rank == 0:
        with nccl.out_of_memory(), pytest.raises(torch.OutOfMemoryError):
            all_gather_flat(*arguments, group=group)
    all_gather_flat(*arguments, group=group)
    twin.download()
    return torch.equal(output, want)


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_flat_gather_in_place_can_be_made_again_after_memory_ran_out(peers):
    assert all(peers.run(gather_runs_out_of_memory))


def unavailable_bytes():
    """What is allocated, is awaiting record_stream's events, or is cached for another stream."""
    torch.empty(1, device=device.here())  # The allocator looks at its events only now.
    stream = torch.cuda.current_stream().cuda_stream
    return sum(
        segment["active_size" if segment["stream"] == stream else "total_size"]
        for segment in torch.cuda.memory_snapshot()
    )


def unavailable_after(steps):
    """The memory that the steps keep from the caller's stream, while the GPU is behind the host."""
    gc.collect()
    with torch.cuda.device(device.here()), stalled():
        before = unavailable_bytes()
        kept = steps()
        after = unavailable_bytes()
    del kept
    return after - before


def with_gaps(rows, columns):
    """It copies nothing from the host, which would wait for the stream."""
    return torch.zeros(columns, rows + 1, device=device.here())[:, :rows].t()


def waited_steps(rank, size, async_op):
    groups = [small_group() for _ in range(3)]

    def steps():
        for group in groups * 4:
            output, source = with_gaps(size * 20, 30), with_gaps(20, 30)
            work = dist.all_gather(list(output.chunk(size)), source, group, async_op)
            if async_op:
                work.wait()
            # This one is staged whole.
            work = tensors.reduce_scatter_flat(source, output, group=group, async_op=async_op)
            if async_op:
                work.wait()

    kept = unavailable_after(steps)
    synchronize()
    return kept


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("async_op", [False, True])
def test_tensors_and_staging_are_reusable_once_a_call_is_waited_for(peers, async_op):
    assert max(peers.run(waited_steps, async_op)) <= 0


def calls_in_flight(rank, size, keep_works):
    group, operand = small_group(), Operand(ramp(rank, 40, 50))

    def steps():
        works = (dist.all_reduce(operand.tensor, group=group, async_op=True) for _ in range(8))
        return [work if keep_works else work.get_future() for work in works]

    kept = unavailable_after(steps)
    dist.all_reduce(operand.tensor, group=group, async_op=True).wait()
    assert torch.equal(operand.read(), size**8 * ramp_sum(range(size), 40, 50))
    return kept


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("keep_works", [False, True])
def test_calls_in_flight_share_one_workspace(peers, keep_works):
    """It holds the one tensor of 8,000 bytes that each call packs."""
    assert all(8000 <= kept < 16_000 for kept in peers.run(calls_in_flight, keep_works))


def small_call(rank, size):
    group, operand = small_group("64M"), Operand(ramp(rank, 40, 50))
    added = device.added_memory(lambda: dist.all_reduce(operand.tensor, group=group))
    assert torch.equal(operand.read(), ramp_sum(range(size), 40, 50))
    return added


@pytest.mark.pools("nccl")
def test_a_small_call_takes_little_of_the_workspace(peers):
    assert max(peers.run(small_call)) < 12 << 10


def groups_in_turn(rank, size):
    small_group("96K")
    operand = Operand(ramp(rank, 40, 50))
    return device.added_memory(
        lambda: [dist.all_reduce(operand.tensor, group=small_group("96K")) for _ in range(3)]
    )


def one_group_waits_for_a_peer(rank, size):
    """Rank 0 has a call pending in one group, while all make a call in the other."""
    slow, quick = small_group(), small_group()
    first, second = Operand(ramp(rank, 40, 50)), Operand(ramp(rank + 1, 40, 50))
    with on_stream():
        work = dist.all_reduce(first.tensor, group=slow, async_op=True) if rank == 0 else None
    dist.all_reduce(second.tensor, group=quick)
    assert torch.equal(second.read(), ramp_sum(range(1, size + 1), 40, 50))
    (work or dist.all_reduce(first.tensor, group=slow, async_op=True)).wait()
    assert torch.equal(first.read(), ramp_sum(range(size), 40, 50))


@pytest.mark.mock
@pytest.mark.pools("nccl", "aware")
def test_groups_share_the_workspace_and_never_wait_for_it(peers):
    assert max(peers.run(groups_in_turn)) < 16 << 10
    peers.run(one_group_waits_for_a_peer)


def warms_up(rank, size, async_op):
    group, operand = small_group("20K"), Operand(ramp(rank, 40, 50))
    with torch.cuda.device(device.here()):
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            if work := dist.all_reduce(operand.tensor, group=group, async_op=async_op):
                work.wait()
        left = sum(segment["allocated_size"] for segment in pool.snapshot())
        del pool
    assert torch.equal(operand.read(), ramp_sum(range(size), 40, 50))
    return left


@pytest.mark.pools("nccl", "staging")
@pytest.mark.parametrize("async_op", [False, True])
def test_nothing_outlives_the_warm_up_of_reduce_overhead(peers, async_op):
    assert peers.run(warms_up, async_op) == [0] * peers.size


def compiled_with_graphs(rank, size):
    group = small_group("1M")
    step = torch.compile(
        lambda x: collectives.all_gather(x + 1, 1, group=group) * 2, mode="reduce-overhead"
    )
    for offset in range(4):
        with torch.cuda.device(device.here()):
            result = step(ramp(rank + offset, 20, 30).to(device.here())).cpu()
        want = torch.cat([ramp(r + offset, 20, 30) for r in range(size)], 1)
        assert torch.equal(result, (want + 1) * 2)


@pytest.mark.pools("nccl")
@pytest.mark.skipif(device.IS_MOCK, reason="the mock GPU cannot run Triton's kernels")
def test_reduce_overhead(peers):
    peers.run(compiled_with_graphs)


def with_expandable_segments(rank, size, who, reduce):
    """Returns the bytes that MPI took from the tensors. It would abort on the wrong ones."""
    # torch caches blocks by stream, so a new one gets none that were made under another setting.
    stream = torch.cuda.Stream(device.here(), priority=-1 - (rank in who))
    with device.expandable_segments(rank in who), on_stream(stream):
        group = small_group("36K", reduce=reduce)
        totals = [ramp(rank + i, 50, 60) for i in range(3)]
        whole, other = torch.zeros(size * 50, 60), torch.zeros(size * 50, 60)
        before = collectives.info(group).cuda.passed_through_bytes
        device.mirrored(all_gather_flat)(whole, totals[0], group=group)
        assert torch.equal(whole, torch.cat([ramp(r, 50, 60) for r in range(size)]))
        dist.all_to_all_single(other, whole, group=group)
        assert torch.equal(other, ramp(rank, 50, 60).repeat(size, 1))
        dist.broadcast(other, 0, group)
        assert torch.equal(other, ramp(0, 50, 60).repeat(size, 1))
        device.mirrored(lambda list_: group.allreduce_coalesced(list_).wait() and None)(totals[1:])
        assert torch.equal(totals[2], ramp_sum(range(2, size + 2), 50, 60))
        passed = collectives.info(group).cuda.passed_through_bytes - before
        for sender, receiver in itertools.permutations(range(2)):
            message = ramp(rank, 50, 60)
            if rank == sender:
                device.mirrored(dist.send)(message, receiver, group)
            elif rank == receiver:
                device.mirrored(lambda *a: dist.recv(*a) and None)(message, sender, group)
                assert torch.equal(message, ramp(sender, 50, 60))
    return passed


@pytest.mark.pools("aware")
@pytest.mark.parametrize("reduce", ["auto", "native"])
def test_mpi_is_given_only_memory_that_cuda_ipc_can_export(peers, reduce):
    for who in (range(peers.size), [1]):
        assert peers.run(with_expandable_segments, who, reduce) == [0] * peers.size
    assert all(peers.run(with_expandable_segments, [], reduce))


def gathers_into_neighbours(rank, size):
    """Each part is an allocation of its own, and their addresses touch."""
    group, count = small_group("64M"), 3 << 20
    with torch.cuda.device(device.here()):
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            parts = [torch.empty(count, device=device.here()) for _ in range(size)]
        assert {b.data_ptr() - a.data_ptr() for a, b in itertools.pairwise(parts)} == {4 * count}
        dist.all_gather(parts, ramp(rank, count).to(device.here()), group)
        assert all(torch.equal(part.cpu(), ramp(r, count)) for r, part in enumerate(parts))
        del parts, pool


@pytest.mark.mock
@pytest.mark.pools("aware", "agreeing")
def test_two_allocations_are_never_passed_on_as_one_buffer(peers):
    peers.run(gathers_into_neighbours)


def message_on_the_first_gpu(rank, size):
    """Nobody waits for it, so a new thread of ours hands it to MPI."""
    first = torch.device("cuda", 0)
    device.mock.allow_contexts(0, device.here().index)
    with mock.patch.object(device, "here", lambda: first):
        group, host = small_group(), ramp(rank, 50, 60)
        twin = Twin(host)
        if rank < 2:
            work = (dist.irecv if rank else dist.isend)(twin.view_like(host), 1 - rank, group)
            eventually(work.is_completed)
            twin.download()
            assert torch.equal(host, ramp(0, 50, 60))


@pytest.mark.mock
@pytest.mark.pools("aware")
def test_the_thread_for_messages_has_a_context_on_the_first_gpu(peers):
    peers.run(message_on_the_first_gpu)
