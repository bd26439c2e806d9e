"""Messages that the receiver reads from the sender's own memory."""

import datetime

import pytest
import torch
import torch.distributed as dist

import collectives
from support.pool import eventually, group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Scene, ramp

pytestmark = pytest.mark.pools("shm", "cluster")

SHAPE = (2, 9, 50, 70)


def exchanging(rank, size, sent_as, received_as, shm_read):
    """A ring, and then one message that rank 0 receives while a send of its own is pending.

    Its sender returns whether it was read, and rank 0 whether the kernel permits that.
    """
    group, scene = group_with(shm_read=shm_read), Scene(torch.float32)
    left, right = (rank - 1) % size, (rank + 1) % size
    x = scene.input(ramp(rank, *SHAPE), sent_as)
    out = scene.output(ramp(left, *SHAPE), received_as)
    for work in dist.isend(x, right, group), dist.irecv(out, left, group):
        work.wait()
    result = "not permitted" not in collectives.info(group).cpu.reason
    peer = next(host for host in collectives.info(group).hosts if 0 in host)[1]
    if rank == 0:
        pending = dist.isend(x, peer, group)
        dist.recv(scene.output(ramp(peer, *SHAPE), received_as), peer, group)
        pending.wait()
    elif rank == peer:
        before = collectives.info(group).cpu.staged_bytes
        dist.send(x, 0, group)
        result = collectives.info(group).cpu.staged_bytes == before
        dist.recv(scene.output(ramp(0, *SHAPE), received_as), 0, group)
    scene.check()
    return result if rank in (0, peer) else None


@pytest.mark.parametrize(
    ("sent_as", "received_as", "shm_read", "is_read"),
    [
        (CONTIGUOUS, CONTIGUOUS, "auto", True),
        (CHANNELS_LAST, CHANNELS_LAST, "auto", True),
        (CHANNELS_LAST, CONTIGUOUS, "on", False),
        (CONTIGUOUS, CHANNELS_LAST, "on", False),
        (NARROWED, NARROWED, "on", False),
        (CONTIGUOUS, CONTIGUOUS, "off", False),
    ],
)
def test_dense_tensors_of_one_order_are_read(peers, sent_as, received_as, shm_read, is_read):
    results = peers.run(exchanging, sent_as, received_as, shm_read)
    permitted, was_read = (result for result in results if result is not None)
    assert was_read == (is_read and permitted)


def sender_gives_up(rank, size):
    group, x = dist.new_group(), ramp(rank, *SHAPE)
    store = dist.distributed_c10d._get_default_store()
    key = f"reused/{group.group_name}"
    if rank == 1:
        with pytest.raises(dist.DistBackendError):
            dist.isend(x, 0, group).wait(datetime.timedelta(seconds=0.3))
        x.zero_()
        store.set(key, "1")
    elif rank == 0:
        pending = dist.isend(x, 1, group)
        eventually(lambda: store.check([key]))
        for work in dist.irecv(torch.empty(SHAPE), 1, group), pending:
            with pytest.raises(dist.DistBackendError, match="gave this group up"):
                work.wait()
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_send_that_was_given_up_is_not_received(peers):
    peers.run(sender_gives_up)
