"""Background progress, futures and threads."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.pool import Pool, eventually, group_with
from support.tensors import all_gather_flat, ramp, ramp_sum

pytestmark = pytest.mark.pools("host")


def own_threads():
    """Each thread of ours, and how often it has run."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text().startswith("densecoll"):
                status = (task / "status").read_text().splitlines()
                found[task.name] = [line for line in status if "ctxt_switches" in line]
        except OSError:  # It has ended.
            pass
    return found


def progresses_without_wait(rank, size):
    tensor = ramp(rank, 300, 1000).t()
    work = dist.all_reduce(tensor, async_op=True)
    eventually(work.is_completed)
    assert torch.equal(tensor.t(), ramp_sum(range(size), 300, 1000))


def runs_in_order_of_the_calls(rank, size):
    tensor, want = ramp(rank, 1000).double(), ramp_sum(range(size), 1000).double()
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(8)]
    dist.all_reduce(tensor)
    assert all(work.is_completed() for work in works)
    assert torch.equal(tensor, want * size**8)


def future_gives_the_outputs(rank, size):
    parts = [torch.empty(50) for _ in range(size)]
    work = dist.all_gather(parts, ramp(rank, 50), async_op=True)
    stacked = work.get_future().then(lambda future: torch.stack(future.value()))
    work.wait()
    assert work.get_future().done()
    assert torch.equal(stacked.wait(), torch.stack([ramp(r, 50) for r in range(size)]))


def callback_waits_for_another_collective(rank, size):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    time.sleep(0.05 * rank)  # So that on some rank the group's own thread runs the callback.
    result = dist.all_reduce(ramp(rank, 50), async_op=True).get_future().then(again).wait()
    assert torch.equal(result, size * ramp_sum(range(size), 50))


def keeps_dropped_inputs_alive(rank, size):
    whole = torch.zeros(size, 100_000)
    time.sleep(0.05 * rank)
    source = ramp(rank, 100_000)
    all_gather_flat(whole.view(-1), source, async_op=True)
    source.data = torch.empty(0)
    del source
    overwriters = [torch.full((100_000,), -1.0) for _ in range(8)]
    dist.barrier()
    del overwriters
    assert torch.equal(whole, torch.stack([ramp(r, 100_000) for r in range(size)]))


def synchronous_calls_start_no_thread(rank, size):
    group = dist.new_group()
    before = set(os.listdir("/proc/self/task"))  # A new thread may not have its name yet.
    dist.all_reduce(torch.ones(100_000), group=group)
    assert set(own_threads()) <= before
    dist.barrier(group, async_op=True).wait()
    (thread,) = set(own_threads()) - before
    dist.destroy_process_group(group)
    eventually(lambda: thread not in own_threads())


def idle_threads_never_run(rank, size):
    dist.all_reduce(torch.ones(100_000), async_op=True).wait()

    def stayed_asleep():
        before = own_threads()
        time.sleep(0.2)
        return before and before == own_threads()

    eventually(stayed_asleep)


def destroying_lets_queued_work_finish(rank, size):
    group = dist.new_group()
    tensor = ramp(rank, 1000)
    time.sleep(0.05 * rank)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    dist.destroy_process_group(group)
    work.wait()
    assert torch.equal(tensor, ramp_sum(range(size), 1000))
    with pytest.raises(dist.DistBackendError, match="the group was destroyed"):
        group.allreduce([tensor]).wait()


@pytest.mark.parametrize(
    "scenario",
    [
        progresses_without_wait,
        runs_in_order_of_the_calls,
        future_gives_the_outputs,
        callback_waits_for_another_collective,
        keeps_dropped_inputs_alive,
        synchronous_calls_start_no_thread,
        idle_threads_never_run,
        destroying_lets_queued_work_finish,
    ],
)
def test_scenario(ranks, scenario):
    ranks.run(scenario)


def waiting_releases_the_gil(rank, size):
    """Rank 0's peers join its collective only after another of its Python threads has run."""
    side, tensor = group_with(workspace="3K"), ramp(rank, 100)
    helper = threading.Timer(0.1, dist.barrier, [side])
    helper.start()
    if rank > 0:
        helper.join()
    dist.all_reduce(tensor)
    helper.join()
    assert torch.equal(tensor, ramp_sum(range(size), 100))


def callbacks_wait_across_groups(rank, size):
    groups = [group_with(workspace="1"), group_with(workspace="3K")]
    both_inside = threading.Barrier(2, timeout=20)

    def use(group):
        both_inside.wait()
        return dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()[0]

    if rank == 0:
        futures = [
            dist.barrier(own, async_op=True).get_future().then(lambda _, g=other: use(g))
            for own, other in (groups, groups[::-1])
        ]
    dist.barrier()  # So both callbacks are attached before their futures complete.
    if rank == 0:
        eventually(lambda: all(future.done() for future in futures))
        assert [future.value().item() for future in futures] == [size, size]
    else:
        for call in (dist.barrier, lambda group: dist.all_reduce(torch.ones(1), group=group)):
            for group in groups:
                call(group)


def callback_waits_for_a_future_that_is_queued_behind_it(rank, size):
    side = group_with(workspace="3K")
    if rank > 0:
        dist.barrier(side)  # So rank 0's callback is attached before its future completes.
    first, second = (dist.all_reduce(ramp(rank, 9), async_op=True).get_future() for _ in range(2))
    both = first.then(lambda done: done.value()[0] + second.wait()[0])
    if rank == 0:
        dist.barrier(side)
    eventually(both.done)
    assert torch.equal(both.value(), 2 * ramp_sum(range(size), 9))


def in_a_callback(rank, start, action):
    """Rank 0 runs the action in a callback, on a thread of ours, and the others after start()."""
    side = group_with(workspace="1")
    if rank > 0:
        dist.barrier(side)  # So the callback is attached before its future completes.
        start().wait()
        return action()
    threads = []
    future = start().get_future().then(lambda _: threads.append(threading.get_ident()) or action())
    dist.barrier(side)
    eventually(future.done)
    assert threads != [threading.get_ident()]
    return future.value()


def asynchronous_call_in_a_callback_returns_at_once(rank, size):
    """The peers join the collective only once rank 0 has gone on to send to them."""
    for group in (dist.group.WORLD, group_with(workspace="3K")):

        def action(group=group):
            total, word = ramp(rank, 50), torch.zeros(1)
            if rank > 0:
                dist.recv(word, 0)
            work = dist.all_reduce(total, group=group, async_op=True)
            for peer in range(1, size) if rank == 0 else ():
                dist.send(word, peer)
            return work.get_future().wait()[0]

        total = in_a_callback(rank, lambda: dist.barrier(async_op=True), action)
        assert torch.equal(total, ramp_sum(range(size), 50))


def callbacks_that_wait_still_run_one_at_a_time(rank, size):
    side, events = group_with(workspace="3K"), []

    def two_collectives(name):
        for _ in range(2):
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            dist.all_reduce(torch.ones(2))
            events.append(name)

    if rank > 0:
        dist.barrier(side)
    futures = [dist.barrier(async_op=True).get_future() for _ in range(3)]
    if rank == 0:
        futures = [f.then(lambda _, i=i: two_collectives(i)) for i, f in enumerate(futures)]
        dist.barrier(side)
    torch.futures.wait_all(futures)
    for i in range(3) if rank > 0 else ():
        two_collectives(i)
    assert events == [0, 0, 1, 1, 2, 2]


def callback_of_a_message_waits_for_other_futures(rank, size):
    side = group_with(workspace="1")
    if rank > 1:
        return dist.barrier(side)
    early, late = ramp(rank, 20), ramp(rank + 2, 30)
    move = dist.isend if rank else dist.irecv
    earlier = None if rank else move(early, 1, tag=1).get_future()

    def action():
        move(late, 1 - rank, tag=2).get_future().wait()
        time.sleep(0.1 * rank)  # So that the second thread has ended.
        (earlier or move(early, 0, tag=1)).wait()

    in_a_callback(rank, lambda: move(torch.zeros(1), 1 - rank), action)
    assert torch.equal(early, ramp(1, 20)) and torch.equal(late, ramp(3, 30))


def error_reaches_the_future(rank, size):
    future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
    with pytest.raises(dist.DistBackendError, match="rank 0 passed 1 x float32"):
        future.wait()


def more_groups_than_mpich_has_contexts(rank, size):
    """MPICH has 2,048. The program takes all but 20 of them, which is quicker than by groups."""
    from mpi4py import MPI

    taken = []
    with pytest.raises(MPI.Exception, match="Too many communicators"):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    for comm in taken[-20:]:
        comm.Free()
    for _ in range(100):
        group = dist.new_group()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, group)
        dist.destroy_process_group(group)
    dist.barrier()


def test_destroyed_groups_give_their_communicators_back(named_mpi):
    with Pool(named_mpi("mpich"), 2) as pool:
        pool.run(more_groups_than_mpich_has_contexts)


@pytest.mark.parametrize(
    "scenario",
    [
        waiting_releases_the_gil,
        error_reaches_the_future,
        callbacks_wait_across_groups,
        callback_waits_for_a_future_that_is_queued_behind_it,
        asynchronous_call_in_a_callback_returns_at_once,
        callbacks_that_wait_still_run_one_at_a_time,
        callback_of_a_message_waits_for_other_futures,
    ],
)
def test_scenario_with_peers(peers, scenario):
    peers.run(scenario)
