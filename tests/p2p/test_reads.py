"""Messages and blocks that the receiver reads from the sender's own memory."""

import ctypes
import datetime
import errno
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import collectives
from support.pool import eventually, group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Scene, ramp, ramp_sum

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


def forbid_reads():
    """Makes process_vm_readv fail with EPERM on this thread, and on those that it starts."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load, jump_if_equal, answer, with_errno, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(answer, 0, 0, with_errno | errno.EPERM), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, set_no_new_privs, set_seccomp, by_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(set_no_new_privs, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(set_seccomp, ctypes.c_long(by_filter), program) == 0


LONG = 300_001  # Elements: several chunks, of which the last is short.


def gathers(rank, size, group):
    got = collectives.all_gather(ramp(rank, LONG), group=group)
    assert torch.equal(got, torch.cat([ramp(r, LONG) for r in range(size)]))


def reduces_to_the_last(rank, size, group):
    dist.reduce(total := ramp(rank, LONG), size - 1, group=group)
    assert torch.equal(total, ramp_sum(range(size) if rank == size - 1 else [rank], LONG))


def exchanges_uneven_blocks(rank, size, group):
    def block(sender, receiver):
        return ramp(5 * sender + receiver, LONG * ((sender + 2 * receiver) % 4) // 2)

    got = [torch.zeros_like(block(peer, rank)) for peer in range(size)]
    dist.all_to_all(got, [block(rank, peer) for peer in range(size)], group)
    assert all(torch.equal(got[peer], block(peer, rank)) for peer in range(size))


def sends_to_the_last(rank, size, group):
    """Its own send is pending, so it would read."""
    peer = next(host for host in collectives.info(group).hosts if size - 1 in host)[0]
    if rank == size - 1:
        pending = dist.isend(ramp(rank, LONG), peer, group)
        dist.recv(got := torch.zeros(LONG), peer, group)
        assert pending.wait() and torch.equal(got, ramp(peer, LONG))
    elif rank == peer:
        dist.send(ramp(rank, LONG), size - 1, group)
        dist.recv(torch.zeros(LONG), size - 1, group)


def last_rank_may_no_longer_read(rank, size, call):
    """Returns whether reads were permitted at first, and the bytes that two calls staged."""
    group, staged = dist.new_group(pg_options=collectives.Options(shm_read="on")), []
    with ThreadPoolExecutor(1, initializer=forbid_reads if rank == size - 1 else None) as thread:
        for _ in range(2):
            before = collectives.info(group).cpu.staged_bytes
            thread.submit(call, rank, size, group).result()
            staged.append(collectives.info(group).cpu.staged_bytes - before)
    permitted = "not permitted" not in collectives.info(group).cpu.reason
    dist.barrier(group)
    dist.destroy_process_group(group)
    return permitted, staged


@pytest.mark.parametrize(
    "call", [gathers, reduces_to_the_last, exchanges_uneven_blocks, sends_to_the_last]
)
def test_a_rank_that_may_no_longer_read_gets_its_data(peers, call):
    permitted, (first, second) = peers.run(last_rank_may_no_longer_read, call)[0]
    if call is gathers and peers.name == "shm" and permitted:
        assert first == 0 and second >= 4 * LONG  # The group has stopped offering its tensors.
