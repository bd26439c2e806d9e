"""Streams, futures, memory and graphs on a device. Functions before a test run on every rank."""

import datetime
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import collectives
from support import device, nccl
from support.device import Twin, on_stream, stalled
from support.operands import Operand, backend_of, on_a_stalled_stream, small_group, synchronize
from support.tensors import all_gather_flat, ramp, ramp_sum, reduce_op

pytestmark = pytest.mark.pools("nccl", "staging")


# These return whether the result is right. One that raised would leave its peers behind.


def produced_and_used_on_other_streams(rank, size, group=None):
    group = group or small_group()
    with on_stream():
        operand = Operand(ramp(rank, 40, 50))
        work = dist.all_reduce(operand.tensor, group=group, async_op=True)
    with on_stream():
        work.wait()
        return torch.equal(operand.read(), ramp_sum(range(size), 40, 50))


def synchronous_on_the_callers_stream(rank, size):
    group = small_group()
    with on_stream():
        operand = Operand(ramp(rank, 40, 50))
        dist.all_reduce(operand.tensor, group=group)
        return torch.equal(operand.read(), ramp_sum(range(size), 40, 50))


def used_through_the_future(rank, size):
    group, result = small_group(), torch.zeros(50, 40)
    copy = torch.empty(50, 40, device=device.here())
    with on_stream():
        operand = Operand(ramp(rank, 40, 50), gap=0)
        future = dist.all_reduce(operand.tensor, group=group, async_op=True).get_future()
    with on_stream():
        result.copy_(future.then(lambda done: copy.copy_(done.value()[0].t())).wait())
    return torch.equal(result.t(), ramp_sum(range(size), 40, 50))


def input_freed_at_once(rank, size):
    group, output = small_group(), Operand(torch.zeros(size * 20, 30))
    source = Operand(ramp(rank, 20, 30))
    with stalled():
        work = all_gather_flat(output.tensor, source.tensor, group=group, async_op=True)
        del source
        newcomers = [torch.full((630,), -1.0, device=device.here()) for _ in range(4)]
    work.wait()
    del newcomers
    return torch.equal(output.read(), torch.cat([ramp(r, 20, 30) for r in range(size)]))


def two_streams_use_one_group(rank, size):
    group, operands = small_group(), []
    for offset in range(2):
        with on_stream() as stream:
            operands.append((stream, offset, Operand(ramp(rank + offset, 10, 20))))
            dist.all_reduce(operands[-1][2].tensor, group=group)
    right = []
    for stream, offset, operand in reversed(operands):
        with on_stream(stream):
            right.append(
                torch.equal(operand.read(), ramp_sum(range(offset, size + offset), 10, 20))
            )
    return all(right)


def group_destroyed_while_work_is_queued(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 10, 20))
    future = dist.all_reduce(operand.tensor, group=group, async_op=True).get_future()
    dist.destroy_process_group(group)
    del group
    gc.collect()
    Operand(ramp(rank, 10, 20)).read()
    future.wait()
    return torch.equal(operand.read(), ramp_sum(range(size), 10, 20))


def only_the_first_of_two_is_waited_for(rank, size):
    group, operands = small_group(), [Operand(ramp(rank, 10, 20)) for _ in range(2)]
    first, second = (dist.all_reduce(o.tensor, group=group, async_op=True) for o in operands)
    first.wait()
    operands[0].read()
    second.wait()
    return torch.equal(operands[1].read(), ramp_sum(range(size), 10, 20))


def input_freed_after_another_stream_waited(rank, size):
    group, output = small_group(), Operand(torch.zeros(size * 20, 30))
    source = Operand(ramp(rank, 20, 30))
    work = all_gather_flat(output.tensor, source.tensor, group=group, async_op=True)
    with on_stream() as waiter:
        work.wait()
    del source, work
    Operand(ramp(rank, 20, 30)).read()
    with on_stream(waiter):
        return torch.equal(output.read(), torch.cat([ramp(r, 20, 30) for r in range(size)]))


def contiguous_input_freed_after_another_stream_waited(rank, size):
    """torch's own backend would let the allocator reuse it at once."""
    group, source = small_group(), ramp(rank, 600).to(device.here())
    output = torch.zeros(size * 600, device=device.here())
    work = all_gather_flat(output, source, group=group, async_op=True)
    with on_stream() as waiter:
        work.wait()
    del source, work
    torch.zeros(600, device=device.here())
    with on_stream(waiter):
        return torch.equal(output.cpu(), torch.cat([ramp(r, 600) for r in range(size)]))


def barrier_waits_for_the_stream(rank, size):
    group = small_group()
    with on_stream() as stream:
        Operand(ramp(rank, 4, 5))
        dist.barrier(group)
        return stream.query()


def message_between_other_streams(rank, size):
    group = small_group()
    with on_stream():
        operand = Operand(ramp(rank, 40, 50))
        works = [dist.irecv(operand.tensor, 0, group)] if rank else []
        works += [dist.isend(operand.tensor, r, group) for r in range(1, size) if rank == 0]
    with on_stream():
        for work in works:
            work.wait()
        return not works or torch.equal(operand.read(), ramp(0, 40, 50))


def batch_with_a_tensor_freed_at_once(rank, size):
    group, output, source = small_group(), Operand(torch.zeros(20, 30)), Operand(ramp(rank, 20, 30))
    with stalled():
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, source.tensor, (rank + 1) % size, group),
                dist.P2POp(dist.irecv, output.tensor, (rank - 1) % size, group),
            ]
        )
        if collectives.info(group).cuda.transport == "nccl":
            works.clear()  # They hold the tensors. A later call on the stream stands for them.
        del source
        newcomers = [torch.full((630,), -1.0, device=device.here()) for _ in range(4)]
    while works:
        works.pop().wait()
    dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    del newcomers
    return torch.equal(output.read(), ramp((rank - 1) % size, 20, 30))


def follows_an_unwaited_call(rank, size, gaps, wait_elsewhere=False):
    """torch's backend runs asynchronous calls in order. Each is on a part of one tensor."""
    group, want = small_group(), ramp_sum(range(size), 40, 50)
    with on_stream():
        tensor = Twin(ramp(rank, 40, 50)).view_like(want)
        device.produce_slowly(tensor)
        for gap in gaps:
            work = dist.all_reduce(tensor[:, : 50 - gap], group=group, async_op=True)
            if wait_elsewhere:
                with on_stream():
                    work.wait()
        work.wait()
        return torch.equal(tensor.cpu()[:, :49], size ** (len(gaps) - 1) * want[:, :49])


def kinds_of_call_alternate(rank, size):
    return all(
        [
            follows_an_unwaited_call(rank, size, gaps, wait_elsewhere)
            for gaps in ([0, 1], [1, 0], [0, 0, 1, 1, 0, 1])
            for wait_elsewhere in (False, True)
        ]
    )


def packs_what_an_unwaited_batch_receives(rank, size):
    """The batch's own tensors are dropped at once."""
    group, received = small_group(), torch.zeros(40, 50, device=device.here())
    dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, ramp(rank, 40, 50).to(device.here()), (rank + 1) % size, group),
            dist.P2POp(dist.irecv, received, (rank - 1) % size, group),
        ]
    )
    work = dist.all_reduce(received[:, :49], group=group, async_op=True)
    torch.zeros(40, 50, device=device.here())
    work.wait()
    return torch.equal(received.cpu()[:, :49], ramp_sum(range(size), 40, 50)[:, :49])


def contiguous_future_has_the_outputs(rank, size):
    """torch's own future of an uneven list has no tensors."""
    group = small_group()
    parts = [torch.zeros(3 + r, device=device.here()) for r in range(size)]
    work = dist.all_gather(parts, ramp(rank, 3 + rank).to(device.here()), group, async_op=True)
    with torch.cuda.device(device.here()), on_stream():
        got = [part.cpu() for part in work.get_future().wait()]
    return len(got) == size and all(map(torch.equal, got, (ramp(r, 3 + r) for r in range(size))))


def many_in_flight(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 40, 50))
    works = [dist.all_reduce(operand.tensor, group=group, async_op=True) for _ in range(5)]
    works[-1].wait()
    return torch.equal(operand.read(), size**4 * ramp_sum(range(size), 40, 50))


def callback_starts_another_collective(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 40, 50))

    def again(future):
        return dist.all_reduce(future.value()[0], group=group, async_op=True).get_future().wait()[0]

    dist.all_reduce(operand.tensor, group=group, async_op=True).get_future().then(again).wait()
    return torch.equal(operand.read(), size * ramp_sum(range(size), 40, 50))


def called_from_a_new_thread(rank, size):
    with ThreadPoolExecutor() as threads:
        return threads.submit(
            produced_and_used_on_other_streams, rank, size, small_group()
        ).result()


@pytest.mark.parametrize(
    "scenario",
    [
        produced_and_used_on_other_streams,
        synchronous_on_the_callers_stream,
        used_through_the_future,
        input_freed_at_once,
        group_destroyed_while_work_is_queued,
        only_the_first_of_two_is_waited_for,
        input_freed_after_another_stream_waited,
        contiguous_input_freed_after_another_stream_waited,
        barrier_waits_for_the_stream,
        message_between_other_streams,
        batch_with_a_tensor_freed_at_once,
        kinds_of_call_alternate,
        contiguous_future_has_the_outputs,
        two_streams_use_one_group,
        many_in_flight,
        callback_starts_another_collective,
        called_from_a_new_thread,
    ],
)
def test_scenario(ranks, scenario):
    assert all(ranks.run(scenario))


@pytest.mark.pools("nccl")
def test_a_strided_call_follows_an_unwaited_batch(ranks):
    assert all(ranks.run(packs_what_an_unwaited_batch_receives))


def without_waits(rank, size, call, scenario):
    with device.mock.ignoring(call):
        is_right = scenario(rank, size)
    with torch.cuda.device(device.here()):
        torch.cuda.synchronize()
    return not device.mock.take_faults() and is_right


@pytest.mark.mock
@pytest.mark.parametrize(
    ("call", "scenario"),
    [
        pytest.param(call, scenario, marks=pytest.mark.pools(pool))
        for call, pool, scenarios in [
            ("cudaStreamWaitEvent", "nccl", [used_through_the_future, kinds_of_call_alternate]),
            ("cudaEventQuery", "staged", [barrier_waits_for_the_stream]),
        ]
        for scenario in [
            produced_and_used_on_other_streams,
            message_between_other_streams,
            *scenarios,
        ]
    ],
)
def test_the_scenarios_go_wrong_without_their_waits(peers, call, scenario):
    assert not all(peers.run(without_waits, call, scenario))


def host_runs_ahead(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 40, 50))
    for turn in range(size):
        if turn == rank:  # The later ranks have not even made the call.
            with stalled():
                work = dist.all_reduce(operand.tensor, group=group, async_op=True)
                work.wait()
                dist.all_reduce(operand.tensor, group=group)
                assert not any(work.is_completed() for _ in range(3))
        dist.all_gather_object([None] * size, None)  # Unlike a barrier, it ignores the device.
    assert torch.equal(operand.read(), size * ramp_sum(range(size), 40, 50))
    assert any(work.is_completed() for _ in range(3))


@pytest.mark.pools("nccl")
def test_host_waits_for_neither_the_stream_nor_a_peer(ranks):
    ranks.run(host_runs_ahead)


def graph_of_collectives(rank, size, async_op):
    group = small_group()
    total, whole = Operand(ramp(rank, 40, 50)), Operand(torch.zeros(size * 40, 50))
    parts = [Operand(torch.zeros(40, 50)) for _ in range(size)]

    def step():
        for call in (
            lambda **how: dist.all_reduce(total.tensor, **how),
            lambda **how: all_gather_flat(whole.tensor, total.tensor, **how),
            lambda **how: dist.all_gather([part.tensor for part in parts], total.tensor, **how),
            lambda **how: dist.all_to_all([p.tensor for p in parts], [total.tensor] * size, **how),
        ):
            if work := call(group=group, async_op=async_op):
                work.wait()

    step()  # NCCL connects outside the capture.
    total.read()
    graph = device.captured(step)
    for offset in (1, 2):
        total.write(ramp(rank + offset, 40, 50))
        with torch.cuda.device(device.here()):
            graph.replay()
        want = ramp_sum(range(offset, size + offset), 40, 50)
        assert torch.equal(whole.read(), want.repeat(size, 1))
        assert all(torch.equal(part.read(), want) for part in parts)
        step()
        assert torch.equal(total.read(), size * want)


@pytest.mark.pools("nccl")
@pytest.mark.parametrize("async_op", [False, True])
def test_graph_capture(ranks, async_op):
    ranks.run(graph_of_collectives, async_op)


def capture_is_refused(rank, size):
    operand = Operand(ramp(rank, 4, 5))
    dist.all_reduce(operand.tensor)
    with pytest.raises(dist.DistBackendError, match="capturing a CUDA graph, which only NCCL"):
        device.captured(lambda: dist.all_reduce(operand.tensor))
    dist.all_reduce(operand.tensor)
    assert torch.equal(operand.read(), size * ramp_sum(range(size), 4, 5))


@pytest.mark.pools("staging")
def test_graph_capture_needs_nccl(ranks):
    ranks.run(capture_is_refused)


def unrelated_capture(rank, size, message):
    group = small_group()
    operand = Operand(ramp(rank, 40, 50))
    synchronize()
    with on_stream(), stalled():
        if not message:
            work = dist.all_reduce(operand.tensor, group=group, async_op=True)
        elif rank < 2:
            work = (dist.irecv if rank else dist.isend)(operand.tensor, 1 - rank, group)
        with on_stream():
            device.captured(lambda: time.sleep(0.1))  # Meanwhile a thread of ours polls the stream.
    if not message or rank < 2:
        work.wait()
        assert torch.equal(operand.read(), ramp_sum([0] if message else range(size), 40, 50))


@pytest.mark.pools("staging")
@pytest.mark.parametrize("message", [False, True])
def test_a_pending_call_leaves_an_unrelated_capture_alone(peers, message):
    peers.run(unrelated_capture, message)


def wait_times_out(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 4, 5))
    with on_a_stalled_stream():
        work = dist.all_reduce(operand.tensor, group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"wait\(\) reached its timeout of 50 ms"):
            work.wait(datetime.timedelta(milliseconds=50))
    with pytest.raises(dist.DistBackendError, match=r"the group was aborted|earlier error"):
        dist.all_reduce(operand.tensor, group=group)


def test_wait_with_a_timeout_ends_the_group(ranks):
    ranks.run(wait_times_out)


def retries_after_running_out_of_memory(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 40, 50))
    if rank == 0:
        with nccl.out_of_memory(), pytest.raises(torch.OutOfMemoryError):
            dist.all_reduce(operand.tensor, group=group)
    dist.all_reduce(operand.tensor, group=group)
    assert torch.equal(operand.read(), ramp_sum(range(size), 40, 50))
    assert backend_of(group)._get_sequence_number_for_group() == 2


def retries_a_premultiplied_list(rank, size):
    group, hosts = small_group(), [ramp(rank, 3, 4).bfloat16(), ramp(rank, 4, 3).bfloat16().t()]
    want, twins = (
        [2 * ramp_sum(range(size), 3, 4), 2 * ramp_sum(range(size), 4, 3).t()],
        [*map(Twin, hosts)],
    )
    operands, options = [*map(Twin.view_like, twins, hosts)], dist.AllreduceCoalescedOptions()
    options.reduceOp = reduce_op("PREMUL_SUM", 2.0)
    if rank == 0:
        with nccl.out_of_memory(), pytest.raises(torch.OutOfMemoryError):
            group.allreduce_coalesced(operands, options)
    group.allreduce_coalesced(operands, options).wait()
    for twin, host, total in zip(twins, hosts, want, strict=True):
        twin.download()
        torch.testing.assert_close(host, total.bfloat16())


def captures_premul_sum(rank, size, agree):
    group, operand = small_group(reduce="exact", agree=agree), Operand(ramp(rank, 4, 5))

    def step():
        dist.all_reduce(operand.tensor, reduce_op("PREMUL_SUM", rank + 1.0), group)

    if agree == "auto":
        with pytest.raises(dist.DistBackendError, match="cannot be captured"):
            device.captured(step)
        step()
    else:
        graph = device.captured(step)
        with torch.cuda.device(device.here()):
            graph.replay()
    assert torch.equal(operand.read(), sum((r + 1) * ramp(r, 4, 5) for r in range(size)))


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_errors_that_leave_an_nccl_group_usable(peers):
    peers.run(retries_after_running_out_of_memory)
    peers.run(retries_a_premultiplied_list)
    for agree in ("auto", "always"):
        peers.run(captures_premul_sum, agree)
