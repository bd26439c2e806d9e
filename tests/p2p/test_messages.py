"""Point to point where the host sees a message to its end. Layouts are in test_pairwise.py."""

import datetime
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from collectives.bench.measure import added_memory
from support import device
from support.pool import eventually
from support.tensors import ramp, ramp_sum

pytestmark = pytest.mark.pools("host", "staging")

SHORT = datetime.timedelta(seconds=0.2)
SMALL, LARGE = 10, 200_000  # Elements: an eager message, and one of several chunks.


class Slot:
    """A strided tensor where the pool has its tensors."""

    def __init__(self, values):
        self._host = torch.zeros(2 * len(values), dtype=values.dtype)[::2].copy_(values)
        self._twin = device.Twin(self._host) if device.KIND else None
        self.tensor = self._twin.view_like(self._host) if self._twin else self._host

    def holds(self, values):
        if self._twin:
            self._twin.download()
        return torch.equal(self._host, values)


def full(seed, count):
    return Slot(ramp(seed, count))


def empty(count):
    return Slot(torch.zeros(count))


def neighbours(rank, size):
    return (rank - 1) % size, (rank + 1) % size


def completes_without_wait(rank, size):
    left, right = neighbours(rank, size)
    for count in (0, SMALL, LARGE):
        slot = empty(count)
        works = [dist.irecv(slot.tensor, left), dist.isend(full(rank, count).tensor, right)]
        eventually(lambda works=works: all(work.is_completed() for work in works))
        assert slot.holds(ramp(left, count))


def any_order_of_posting_and_waiting(rank, size):
    """Far more large messages than slots, each pair with its own tag."""
    left, right = neighbours(rank, size)
    counts = [LARGE // 4, SMALL, 3000] * 5
    slots = [empty(count) for count in counts]
    posts = [(dist.irecv, slot.tensor, left, tag) for tag, slot in enumerate(slots)]
    posts += [(dist.isend, full(rank + tag, n).tensor, right, tag) for tag, n in enumerate(counts)]
    shuffled = random.Random(rank)
    shuffled.shuffle(posts)
    works = [post(tensor, peer, tag=tag - 3) for post, tensor, peer, tag in posts]
    shuffled.shuffle(works)
    for work in works:
        work.wait()
    assert all(slots[tag].holds(ramp(left + tag, n)) for tag, n in enumerate(counts))


def one_tag_keeps_its_order(rank, size):
    """Enough of them to use up the window, and on shm the ring."""
    left, right = neighbours(rank, size)
    counts = [SMALL, SMALL, 500, 20_000, SMALL] * 40
    works = [dist.isend(full(rank + i, n).tensor, right) for i, n in enumerate(counts)]
    for i, count in enumerate(counts):
        slot = empty(count)
        dist.irecv(slot.tensor, left).wait()
        assert slot.holds(ramp(left + i, count))
    for work in works:
        work.wait()


def futures_and_their_callbacks(rank, size):
    left, right = neighbours(rank, size)
    first, second = empty(LARGE), empty(LARGE)

    def pass_on(future):
        works = [
            dist.isend(future.value()[0], right, tag=1),
            dist.irecv(second.tensor, left, tag=1),
        ]
        return [work.wait() for work in works]

    forwarded = dist.irecv(first.tensor, left).get_future().then(pass_on)
    sent = dist.isend(full(rank, LARGE).tensor, right)
    forwarded.wait()
    sent.wait()
    assert sent.get_future().done() and second.holds(ramp((rank - 2) % size, LARGE))


def several_threads(rank, size):
    left, right = neighbours(rank, size)

    def circulate(tag):
        for count in (SMALL, LARGE // 8) * 5:
            slot = empty(count)
            sent = dist.isend(full(rank + tag, count).tensor, right, tag=tag)
            dist.irecv(slot.tensor, left, tag=tag).wait()
            sent.wait()
            assert slot.holds(ramp(left + tag, count))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(circulate, range(3)))


def bad_arguments(rank, size):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for text, call in {
        "passed peer 9, but the group has": lambda: backend.send([torch.ones(1)], 9, 0),
        "passed peer -1": lambda: backend.recv([torch.ones(1)], -1, 0),
        "overlaps itself": lambda: dist.irecv(torch.ones(1).expand(5), rank),
    }.items():
        with pytest.raises(dist.DistBackendError, match=text):
            call()


@pytest.mark.parametrize(
    "scenario",
    [
        completes_without_wait,
        any_order_of_posting_and_waiting,
        one_tag_keeps_its_order,
        futures_and_their_callbacks,
        several_threads,
        bad_arguments,
    ],
)
def test_scenario(ranks, scenario):
    ranks.run(scenario)


def any_source(rank, size):
    for count in (SMALL, LARGE):
        if rank > 0:
            dist.send(full(rank, count).tensor, 0, tag=count)
            continue
        slots = [empty(count) for _ in range(1, size)]
        sources = [dist.recv(slot.tensor, tag=count) for slot in slots]
        assert sorted(sources) == list(range(1, size))
        assert all(slot.holds(ramp(r, count)) for r, slot in zip(sources, slots, strict=True))


def oldest_match_comes_first(rank, size):
    """Receives from one rank and from any share a tag, before the sends come and after."""
    posts = [(0, 2), (None, 1), (0, 1), (None, 2), (None, 1), (0, 2)]  # A source and a tag.
    slots = [empty(SMALL) for _ in posts]
    for receives_first in (True, False):
        works = []
        for receives in (receives_first, not receives_first):
            if rank == 1 and receives:
                pairs = zip(slots, posts, strict=True)
                works = [dist.irecv(slot.tensor, source, tag=tag) for slot, (source, tag) in pairs]
            elif rank == 0 and not receives:
                by_tag = sorted(enumerate(posts), key=lambda entry: entry[1][1])
                for i, (_, tag) in by_tag:
                    dist.send(full(i + receives_first, SMALL).tensor, 1, tag=tag)
            dist.barrier()
        for i, work in enumerate(works):
            assert work.wait() and slots[i].holds(ramp(i + receives_first, SMALL))


def small_sends_need_no_receive(rank, size):
    """For more than the window, so that its credits have to come back."""
    left, right = neighbours(rank, size)
    for i in range(200):
        slot = empty(500)
        dist.send(full(rank + i, 500).tensor, right)
        dist.barrier()
        dist.recv(slot.tensor, left)
        assert slot.holds(ramp(left + i, 500))


def independent_of_collectives(rank, size):
    """A message passes while rank 0 is in a collective, which passes while another is pending."""
    slots, total = [empty(LARGE), empty(LARGE)], ramp(rank, 1000)
    if rank == 0:
        works = [dist.irecv(slot.tensor, 1, tag=tag) for tag, slot in enumerate(slots)]
    elif rank == 1:
        dist.send(full(1, LARGE).tensor, 0, tag=1)
    dist.all_reduce(total)
    assert torch.equal(total, ramp_sum(range(size), 1000))
    if rank == 1:
        dist.send(full(0, LARGE).tensor, 0)
    elif rank == 0:
        assert all(w.wait() and slots[tag].holds(ramp(tag, LARGE)) for tag, w in enumerate(works))


def mismatches_raise_and_drop_the_message(rank, size):
    for sent, expected, text in [
        (ramp(0, SMALL), torch.zeros(SMALL + 1), "sent 10 x float32, but rank 1 expected 11 x"),
        (ramp(0, LARGE), torch.zeros(SMALL), "sent 200000 x float32, but rank 1 expected 10 x"),
        (ramp(0, LARGE), torch.zeros(LARGE, dtype=torch.int32), "expected 200000 x int32"),
    ]:
        slot = Slot(expected if rank else sent)
        if rank == 0 and len(sent) == SMALL:
            dist.send(slot.tensor, 1)
        elif rank < 2:
            with pytest.raises(dist.DistBackendError, match=text):
                (dist.recv if rank else dist.send)(slot.tensor, 1 - rank)
            assert slot.holds(expected if rank else sent)
    completes_without_wait(rank, size)


def ends_in_error(rank, size, group, receive, text):
    """Rank 0 receives alone, and fails. What rank 1 sends late is not written."""
    slot = empty(LARGE)
    dist.all_reduce(torch.ones(1), group=group)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=text):
            receive(slot.tensor)
    dist.barrier()
    too_late = r"earlier error|aborted|gave this group up"
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match=too_late):
            dist.send(full(1, LARGE).tensor, 0, group)
    with pytest.raises(dist.DistBackendError, match=too_late):
        dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    assert slot.holds(torch.zeros(LARGE))
    dist.destroy_process_group(group)


def group_timeout(rank, size, through_future=False):
    group = dist.new_group()

    def receive(tensor):
        group.set_timeout(SHORT)
        work = dist.irecv(tensor, 1, group, tag=5)
        time.sleep(2 * SHORT.total_seconds())
        assert not work.is_completed()  # Nobody has been waiting for it.
        (work.get_future() if through_future else work).wait()

    text = r"recv from rank 1 with tag 5 .* timeout of 200 ms on rank 0: rank 1 made no matching"
    ends_in_error(rank, size, group, receive, text)


def group_timeout_of_a_future(rank, size):
    group_timeout(rank, size, through_future=True)


def wait_timeout(rank, size):
    group = dist.new_group()
    text = r"recv from any rank .* wait\(\) reached its timeout of 200 ms"
    ends_in_error(rank, size, group, lambda t: dist.irecv(t, group=group).wait(SHORT), text)


def abort_releases_a_waiter(rank, size):
    group = dist.new_group()

    def receive(tensor):
        threading.Timer(0.1, group.abort).start()
        dist.recv(tensor, 1, group)

    ends_in_error(rank, size, group, receive, "the group was aborted")


def pending_messages_outlive_the_group(rank, size):
    """Those that can never match fail, although each rank waits for the next."""
    left, right = neighbours(rank, size)
    group, slot = dist.new_group(), empty(LARGE)
    dist.all_reduce(torch.ones(1), group=group)
    time.sleep(0.05 * rank)
    matched = [
        dist.irecv(slot.tensor, left, group),
        dist.isend(full(rank, LARGE).tensor, right, group),
    ]
    unmatched = [
        dist.irecv(empty(SMALL).tensor, left, group, tag=1),
        dist.irecv(empty(SMALL).tensor, None, group, tag=2),
        dist.isend(full(rank, LARGE).tensor, right, group, tag=3),
    ]
    dist.destroy_process_group(group)
    assert all(work.wait() for work in matched) and slot.holds(ramp(left, LARGE))
    for work in unmatched:
        with pytest.raises(dist.DistBackendError, match="destroyed the group or exited"):
            work.wait()
    with pytest.raises(dist.DistBackendError, match="the group was destroyed"):
        group.send([torch.ones(1)], right, 0).wait()


def callbacks_stay_out_of_other_calls(rank, size):
    slots = [empty(SMALL), empty(SMALL)]
    if rank == 0:
        future = dist.irecv(slots[0].tensor, 1).get_future().then(lambda _: threading.get_ident())
    dist.barrier()
    if rank == 0:
        dist.recv(slots[1].tensor, 1, tag=1)
        assert future.wait() != threading.get_ident()
    elif rank == 1:
        time.sleep(0.05)
        for tag, slot in enumerate(slots):
            dist.send(slot.tensor, 0, tag=tag)


def sender_leaves_first(rank, size):
    group, slot = dist.new_group(), empty(SMALL)
    dist.all_reduce(torch.ones(1), group=group)
    if rank == 0:
        dist.send(full(0, SMALL).tensor, 1, group)
        dist.destroy_process_group(group)
    dist.barrier()
    if rank == 1:
        dist.recv(slot.tensor, 0, group)
        assert slot.holds(ramp(0, SMALL))
        with pytest.raises(dist.DistBackendError, match="rank 0 destroyed the group or exited"):
            dist.recv(slot.tensor, 0, group)
    if rank > 0:
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    "scenario",
    [
        any_source,
        independent_of_collectives,
        mismatches_raise_and_drop_the_message,
        wait_timeout,
        pending_messages_outlive_the_group,
    ],
)
def test_scenario_with_peers(peers, scenario):
    peers.run(scenario)


@pytest.mark.pools("host")
@pytest.mark.parametrize(
    "scenario",
    [
        oldest_match_comes_first,
        small_sends_need_no_receive,
        group_timeout,
        group_timeout_of_a_future,
        abort_releases_a_waiter,
        callbacks_stay_out_of_other_calls,
        sender_leaves_first,
    ],
)
def test_scenario_on_the_host(peers, scenario):
    peers.run(scenario)


def peak_memory(rank, size):
    left, right = neighbours(rank, size)
    source, target = torch.ones(1 << 12, 1 << 11).t(), torch.ones(1 << 11, 1 << 12)

    def ring():
        sent = dist.isend(source, right)
        dist.barrier()
        dist.irecv(target, left).wait()
        sent.wait()

    return added_memory(ring)[1]


@pytest.mark.pools("host")
def test_a_large_message_takes_little_staging(ranks):
    assert max(ranks.run(peak_memory)) < 8 << 20  # Of 32 MiB.


def one_work_for_each(rank, size):
    left, right = neighbours(rank, size)
    batch = [
        dist.P2POp(dist.irecv, torch.ones(3), left),
        dist.P2POp(dist.isend, torch.ones(3), right),
    ]
    return [work.wait() for work in dist.batch_isend_irecv(batch)]


def test_a_batch_has_a_work_for_each_message_as_on_gloo(ranks):
    assert ranks.run(one_work_for_each) == [[True, True]] * ranks.size


def monitored_barrier(rank, size):
    """Through the group's method, since torch 2.13 has the function for gloo alone."""
    group = dist.new_group()
    time.sleep(0.05 * rank)
    entered = time.monotonic()
    group.monitored_barrier(datetime.timedelta(seconds=20))
    left = time.monotonic()
    if rank != 1:
        text = "rank 1 did not reach monitored_barrier within its timeout of 500 ms"
        with pytest.raises(dist.DistBackendError, match=text):
            group.monitored_barrier(datetime.timedelta(seconds=0.5))
    dist.barrier()
    dist.destroy_process_group(group)
    return entered, left


@pytest.mark.pools("host")
def test_monitored_barrier_holds_everyone_and_names_the_late(peers):
    entered, left = zip(*peers.run(monitored_barrier), strict=True)
    assert min(left) >= max(entered)
