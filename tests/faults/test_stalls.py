"""The stall warning. The late rank stays away until every other has said that it is waiting."""

import time

import pytest
import torch
import torch.distributed as dist

from collectives import Options
from support import log
from support.pool import eventually, reduces_by_nccl

WARN_AFTER = 0.6


def meet(rank, size, name):
    """Without a collective, which would be the group's next call."""
    store = dist.distributed_c10d._get_default_store()
    arrivals = store.add(name, 1)
    eventually(lambda: store.add(name, 0) >= (arrivals + size - 1) // size * size)


def said_once_by_each_waiting_rank(rank, size, start):
    """start(group) returns a work. The last rank calls it late."""
    group = dist.new_group(group_desc="tp", pg_options=Options(warn_after=WARN_AFTER))
    dist.all_reduce(torch.ones(1), group=group)
    meet(rank, size, "stalls")
    with log.captured() as written:
        work = start(rank, size, group) if rank < size - 1 else None
        if work:
            eventually(written.lines)
            time.sleep(WARN_AFTER)
        meet(rank, size, "stalls")
        work = work or start(rank, size, group)
        work and work.wait()
        lines = written.lines()
    dist.barrier(group)
    dist.destroy_process_group(group)
    return lines


def all_reduce(rank, size, group):
    return dist.all_reduce(torch.ones(3), group=group, async_op=True)


def assert_blames_the_last_rank(everyones, subject):
    """A rank that the machine delays may be named as well."""
    for rank, lines in enumerate(everyones[:-1]):
        (line,) = lines
        words, _, late = line.partition(" for ")
        assert words == f"rank {rank}: {subject} has waited {WARN_AFTER} s"
        assert late.endswith(f" {len(everyones) - 1}.") and str(rank) not in late
    return [lines[0].endswith(f" for rank {len(everyones) - 1}.") for lines in everyones[:-1]]


@pytest.mark.pools("shm", "gloo", "mpich", "cluster", "staged")
def test_a_collective_names_the_rank_that_has_not_arrived(peers):
    everyones = peers.run(said_once_by_each_waiting_rank, all_reduce)
    assert any(assert_blames_the_last_rank(everyones, 'all_reduce #2 in group "tp"'))


def on_nccl(rank, size):
    """NCCL's call is only queued, so the rank does not wait on the host."""
    assert reduces_by_nccl()
    from support import device

    x = device.Twin(torch.ones(3)).view_like(torch.ones(3))

    def start(rank, size, group):
        return dist.all_reduce(x, group=group, async_op=True)

    return said_once_by_each_waiting_rank(rank, size, start)


@pytest.mark.pools("nccl")
def test_a_call_on_nccl_names_the_rank_that_has_not_made_it(peers):
    subject = 'all_reduce #2 on NCCL in group "tp"'
    assert any(assert_blames_the_last_rank(peers.run(on_nccl), subject))


def message(rank, size, group):
    if rank == 0:
        work = dist.irecv(torch.ones(3), size - 1, group, tag=4)
        work.get_future()  # A receive that nobody waits for may be pending for any time.
        return work
    return dist.isend(torch.ones(3), 0, group, tag=4) if rank == size - 1 else None


@pytest.mark.pools("shm", "gloo", "mpich")
def test_a_message_names_its_peer(peers):
    first, *others = peers.run(said_once_by_each_waiting_rank, message)
    subject = f'recv from rank {peers.size - 1} with tag 4 in group "tp"'
    assert first == [f"rank 0: {subject} has waited {WARN_AFTER} s."] and not any(others)


def late_for_a_new_group(rank, size, warn_after):
    with log.captured() as written:
        if rank == size - 1:
            time.sleep(1.5)
        group = dist.new_group(group_desc="dp", pg_options=Options(warn_after=warn_after))
        if rank == size - 1:
            time.sleep(1.5 * (warn_after == "off"))
        dist.barrier(group)
        dist.destroy_process_group(group)
        return written.lines()


@pytest.mark.pools("shm")
def test_making_a_group_warns_too_unless_the_setting_is_off(peers):
    first = peers.run(late_for_a_new_group, "500ms")[0][0]
    assert first.startswith('rank 0: creating group "dp" has waited 0.5 s for rank')
    assert first.endswith(f" {peers.size - 1}.")
    assert not any(peers.run(late_for_a_new_group, "off"))
