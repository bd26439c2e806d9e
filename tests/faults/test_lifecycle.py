"""Calls that outlive a profiler or the program, and calls for which no thread can start."""

import contextlib
import datetime
import threading
import time

import pytest
import torch
import torch.distributed as dist

from collectives import Options
from support import launch, programs
from support.tensors import ramp, ramp_sum
from support.threads import no_new_threads

pytestmark = pytest.mark.pools("host")


def names_in(profile):
    return [event.name for event in profile.events() if event.name.startswith("densecoll:")]


def outlives_its_profiler():
    """Each call ends under a later profiler, when the first one's records have been freed."""
    rank = programs.start()
    side = dist.new_group()
    starts = [
        lambda tensor: dist.all_reduce(tensor, async_op=True),
        lambda tensor: (dist.isend if rank else dist.irecv)(tensor, 1 - rank),
    ]
    for start in starts * 3:
        tensor = ramp(rank, 9)
        with torch.profiler.profile() as first:
            work = None if rank else start(tensor)
        assert len(names_in(first)) == (rank == 0)
        del first
        with torch.profiler.profile():
            dist.barrier(side)
            (work or start(tensor)).wait()
    for _ in range(50):
        with torch.profiler.profile() as profile:
            dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert names_in(profile) == ["densecoll:all_reduce"]


def test_the_profiler_may_stop_at_any_time():
    # Each of the profiler's blocks is then unmapped when it is freed, so a late write faults.
    env = {"MALLOC_MMAP_THRESHOLD_": "4096"}
    launch.Plain("shm").run(2, *launch.job(outlives_its_profiler), env=env).check()


def refused_calls_never_run(rank, size):
    group = dist.new_group()
    refused, message, total = torch.zeros(3000), ramp(rank, 3000), ramp(rank, 3000)
    calls = [
        lambda: dist.irecv(refused, 1, group),
        lambda: dist.isend(refused, 1, group),
        lambda: dist.all_reduce(refused, group=group, async_op=True),
    ]
    for call in calls if rank == 0 else ():
        expected = r"rank 0 could not start a thread.*ulimit -u"
        with no_new_threads(), pytest.raises(dist.DistBackendError, match=expected):
            call()
    dist.all_reduce(total, group=group, async_op=True).wait()
    if rank < 2:
        (dist.send if rank else dist.recv)(message, 1 - rank, group)
        assert torch.equal(message, ramp(1, 3000))
        message += rank == 0
        (dist.recv if rank else dist.send)(message, 1 - rank, group)
        assert torch.equal(message, ramp(1, 3000) + 1)
    assert torch.equal(total, ramp_sum(range(size), 3000)) and not refused.any()


def test_a_call_that_gets_no_thread_raises_and_never_runs(peers):
    peers.run(refused_calls_never_run)


def thread_is_kept_through_a_long_wait(rank, size):
    group, first, second = dist.new_group(), ramp(rank, 10), ramp(rank, 100_000)
    if rank == 0:
        pending = dist.irecv(second, 1, group, tag=1).get_future()
        with no_new_threads():
            dist.recv(first, 1, group)
            dist.barrier(group)
            pending.wait()
        assert torch.equal(second, ramp(1, 100_000))
        return
    if rank == 1:
        time.sleep(0.2)
        dist.send(first, 0, group)
    dist.barrier(group)
    if rank == 1:
        dist.send(second, 0, group, tag=1)


def test_a_pending_message_needs_no_further_thread(peers):
    peers.run(thread_is_kept_through_a_long_wait)


def makes_gloo_without_threads(rank, size):
    expected = "could not start a thread.*ulimit -u"
    with no_new_threads(), pytest.raises(dist.DistBackendError, match=expected) as raised:
        dist.new_group(pg_options=Options(cpu="gloo"), timeout=datetime.timedelta(seconds=20))
    assert "network" not in str(raised.value)


@pytest.mark.pools("shm")
def test_gloos_set_up_names_a_shortage_of_threads(peers):
    peers.run(makes_gloo_without_threads)


def ends_with_daemon_threads():
    rank = programs.start()
    groups = [dist.new_group() for _ in range(4)]
    alone = [dist.new_group([r]) for r in range(2)][rank]

    def busy():
        while True:
            dist.all_reduce(torch.ones(1), group=alone)

    # Each rank's collectives are in groups where the other rank makes none.
    waits = [
        lambda: dist.recv(torch.empty(3)),
        lambda: dist.irecv(torch.empty(3), 1 - rank).get_future().wait(),
        lambda: dist.barrier(groups[rank]),
        lambda: dist.barrier(groups[2 + rank], async_op=True).wait(),
        busy,
    ]

    def listen(wait):
        with contextlib.suppress(RuntimeError):
            wait()

    for wait in waits:
        threading.Thread(target=listen, args=[wait], daemon=True).start()
    time.sleep(0.2)
    programs.check_sum()


@pytest.mark.parametrize("transport", ["shm", "gloo", "mpi"])
def test_daemon_threads_in_calls_do_not_abort_the_exit(transport, request):
    launcher = request.getfixturevalue("any_mpi") if transport == "mpi" else launch.Plain(transport)
    assert launcher.run(2, *launch.job(ends_with_daemon_threads)).check() == ""
