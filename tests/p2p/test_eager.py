"""Eager messages: their sizes, the window that bounds them, and a sender that has left."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

from collectives._torch import default_store
from support.pool import eventually
from support.tensors import ramp
from test_messages import empty, full, neighbours

pytestmark = pytest.mark.pools("host", "staging")


def eager_sizes_from_all_peers_at_once(rank, size):
    """Around MPI's fragments and the eager limit, with short messages in between."""
    counts = [n for edge in (2048, 4128, 8192, 16384) for n in (edge - 1, 1, edge, edge + 1, 2)]
    peers = [peer for peer in range(size) if peer != rank]
    sends = [dist.isend(full(rank + n, n).tensor, peer) for n in counts for peer in peers]
    for count in counts:
        for peer in peers:
            dist.recv((slot := empty(count)).tensor, peer)
            assert slot.holds(ramp(peer + count, count))
    assert all(work.wait() for work in sends)


def test_sizes_around_the_limits_arrive_in_order(peers):
    peers.run(eager_sizes_from_all_peers_at_once)


def halo_needs_no_receive(rank, size):
    (left, right), group = neighbours(rank, size), dist.new_group()
    dist.send(ramp(rank, 8192), right, group)
    dist.barrier()
    dist.recv(got := torch.zeros(8192), left, group)
    assert torch.equal(got, ramp(left, 8192))
    dist.destroy_process_group(group)


@pytest.mark.pools("gloo", "mpi")
def test_32_kib_are_sent_eagerly_over_a_network(peers):
    peers.run(halo_needs_no_receive)


def completed_unasked(rank, size):
    (left, right), kibibyte = neighbours(rank, size), torch.ones(256)
    works = [dist.isend(kibibyte, right) for _ in range(1000)]
    eventually(works[0].is_completed)
    time.sleep(0.1)
    completed = sum(work.is_completed() for work in works)
    dist.barrier()
    for _ in works:
        dist.irecv(torch.ones(256), left).wait()
    assert all(work.wait() for work in works)
    return completed


@pytest.mark.pools("host")
def test_a_receiver_holds_only_so_many_small_messages(ranks):
    assert max(ranks.run(completed_unasked)) <= 256


def tiny_messages_beyond_the_window(rank, size):
    """They are received in reverse, and the last is of another size than its receive."""
    count, (left, right) = 600, neighbours(rank, size)
    rows, got = ramp(rank, count, 128), torch.zeros(count, 128)
    group = dist.new_group()  # Late credits for another test's messages would reopen the window.
    sends = []
    for tag, row in enumerate(rows):
        sends.append(dist.isend(row, right, group, tag))
        if tag % 16 == 0:  # A send that finds the transport full leaves the window open.
            dist.barrier()
    odd = sends.pop()
    dist.barrier()
    assert not sends[-1].is_completed()
    dist.barrier()
    for work in dist.irecv(torch.zeros(5), left, group, count - 1), odd:
        with pytest.raises(dist.DistBackendError, match="sent 128 x float32, but rank"):
            work.wait()
    receives = [dist.irecv(got[tag], left, group, tag) for tag in reversed(range(count - 1))]
    assert all(work.wait() for work in sends + receives)
    assert torch.equal(got[:-1], ramp(left, count, 128)[:-1])
    dist.destroy_process_group(group)


@pytest.mark.pools("host")
def test_tiny_sends_beyond_the_window_await_their_receives(ranks):
    ranks.run(tiny_messages_beyond_the_window)


def sender_leaves_and_makes_no_more_calls(rank, size, shape, tells_others):
    group, rows = dist.new_group(), ramp(0, *shape)
    store = dist.PrefixStore(group.group_name, default_store())
    dist.barrier(group)
    if rank == 0:
        for row in rows:
            dist.isend(row, 1, group)
        dist.destroy_process_group(group)
        store.set("sent", "")
    if rank == 2 and tells_others:
        with pytest.raises(dist.DistBackendError, match="rank 0 destroyed the group or exited"):
            dist.recv(torch.zeros(4), 0, group)
        store.set("told", "")
    if rank == 1:
        store.wait(["sent", "told"] if tells_others and size > 2 else ["sent"])
        for row in rows:
            dist.recv(got := torch.zeros_like(row), 0, group)
            assert torch.equal(got, row)
        store.set("received", "")
    store.wait(["received"], datetime.timedelta(seconds=20))
    if rank > 0:
        dist.destroy_process_group(group)


# Until the receiver polls, the first fill MPICH's one queue for all peers, and the second are too
# long for Open MPI to complete.
@pytest.mark.parametrize(("shape", "tells_others"), [((100, 4), False), ((2, 1500), True)])
@pytest.mark.pools("host")
def test_messages_arrive_after_their_sender_has_left(peers, shape, tells_others):
    peers.run(sender_leaves_and_makes_no_more_calls, shape, tells_others)
