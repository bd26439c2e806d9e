"""The gloo transport connects two ranks only when they need each other.

Among eight ranks, set-up connects those at distances 1, 2 and 4. So ranks 0 and 3 have never met.
"""

import contextlib
import datetime
import os
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from collectives import Options
from support.hosts import Spread, two_hosts
from support.launch import Plain, job
from support.pool import Pool, eventually
from support.programs import check_sum, say, start
from support.tensors import ramp
from support.threads import no_new_threads

pytestmark = pytest.mark.xdist_group("eight_on_gloo")

SIZE = 8
NEIGHBOURS = [{rank ^ step for step in (1, 2, 4)} for rank in range(SIZE)]
ESTABLISHED, LISTENING = "01", "0A"
SHORT = datetime.timedelta(seconds=2)


@pytest.fixture(scope="module")
def eight():
    with Pool(Plain("gloo"), SIZE) as pool:
        yield pool


def sockets(state):
    """The local and remote addresses of this process's TCP sockets in that state."""
    links = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    return {(row[1], row[2]) for row in rows if row[3] == state and f"socket:[{row[9]}]" in links}


def peers_of_each(sockets_of_each):
    owners = {ends: rank for rank, all_ends in enumerate(sockets_of_each) for ends in all_ends}
    return [{owners[remote, local] for local, remote in ends} for ends in sockets_of_each]


def sockets_at_each_stage(rank, size):
    dist.barrier()
    before, stages = sockets(ESTABLISHED), []

    def count():
        dist.barrier()
        stages.append(sockets(ESTABLISHED) - before)
        dist.barrier()

    group = dist.new_group()
    dist.barrier(group)
    count()
    message = ramp(rank, 10)
    if rank in (0, 3):
        dist.recv(message, 0, group) if rank else dist.send(message, 3, group)
        assert torch.equal(message, ramp(0, 10))
    count()
    dist.destroy_process_group(group)
    eventually(lambda: sockets(ESTABLISHED) <= before)
    return stages


def test_a_rank_has_sockets_only_to_the_peers_that_it_has_used(eight):
    made, sent = map(peers_of_each, zip(*eight.run(sockets_at_each_stage), strict=True))
    assert made == NEIGHBOURS
    more = {0: {3}, 3: {0}}
    assert sent == [peers | more.get(rank, set()) for rank, peers in enumerate(NEIGHBOURS)]


def sockets_of_a_cluster(rank, size):
    dist.barrier()
    before = sockets(ESTABLISHED)
    group, stages = dist.new_group(pg_options=Options(cpu="auto", host_id=rank // 4)), []
    for count in 1, 1 << 20:
        dist.all_reduce(torch.ones(count), group=group)
        (dist.send if rank % 2 else dist.recv)(torch.ones(count), rank ^ 1, group)  # On its host.
        dist.barrier()
        stages.append(sockets(ESTABLISHED) - before)
        dist.barrier()
    dist.destroy_process_group(group)
    eventually(lambda: sockets(ESTABLISHED) <= before)
    return stages


def test_a_cluster_connects_its_leaders_and_then_its_rails(eight):
    small, large = map(peers_of_each, zip(*eight.run(sockets_of_a_cluster), strict=True))
    assert small == [{4}, set(), set(), set(), {0}, set(), set(), set()]
    assert large == [{(rank + 4) % SIZE} for rank in range(SIZE)]


def sends_before_the_receiver_calls(rank, size):
    group, messages = dist.new_group(), [ramp(rank + tag, 10 + tag) for tag in range(20)]
    for work in [dist.isend(message, (rank + 3) % size, group) for message in messages]:
        work.wait()
    if rank == 0:
        dist.destroy_process_group(group)
    dist.barrier()
    for tag, message in enumerate(messages if rank else ()):
        assert dist.recv(message, group=group) == (rank - 3) % size
        assert torch.equal(message, ramp((rank - 3) % size + tag, 10 + tag))
    if rank != 0:
        dist.destroy_process_group(group)


def test_first_messages_keep_their_order_and_need_no_call_of_the_receiver(eight):
    eight.run(sends_before_the_receiver_calls)


def all_connect_at_once(rank, size):
    for _ in range(3):
        group, output = dist.new_group(), torch.empty(size, 100_000)
        dist.all_to_all_single(
            output, torch.stack([ramp(rank + r * size, 100_000) for r in range(size)]), group=group
        )
        dist.destroy_process_group(group)
        assert all(torch.equal(output[r], ramp(r + rank * size, 100_000)) for r in range(size))


def test_a_collective_connects_the_pairs_that_it_needs(eight):
    eight.run(all_connect_at_once)


def misses_a_departed_rank(rank, size):
    group = dist.new_group()
    if rank == 0:
        dist.destroy_process_group(group)
    dist.barrier()
    if rank in (3, 5):
        with pytest.raises(dist.DistBackendError, match="rank 0 destroyed the group or exited"):
            (dist.send if rank == 3 else dist.recv)(torch.ones(1 << 20), 0, group)
    dist.barrier()
    if rank != 0:
        dist.destroy_process_group(group)


def test_a_rank_that_left_is_named_to_peers_that_it_never_met(eight):
    eight.run(misses_a_departed_rank)


def hears_of_an_abort(rank, size):
    group = dist.new_group()
    work = dist.irecv(torch.ones(3), rank % (size - 1) + 1, group) if rank else None
    dist.barrier()
    if rank == 0:
        group.abort()
    else:
        with pytest.raises(dist.DistBackendError, match="the group was aborted on rank 0"):
            work.wait()
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_failure_reaches_every_rank(eight):
    eight.run(hears_of_an_abort)


def lacks_a_thread_to_connect(rank, size, count):
    group = dist.new_group()
    if rank == 3:
        with no_new_threads():
            dist.barrier()
            dist.barrier()
    else:
        dist.barrier()
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="rank 3 could not start a thread"):
                dist.send(torch.ones(count), 3, group)
        dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("count", [1, 1 << 20])
def test_a_peer_that_has_no_thread_to_connect_says_so(eight, count):
    eight.run(lacks_a_thread_to_connect, count)


@contextlib.contextmanager
def few_descriptors(spare):
    """Leaves this process only `spare` descriptors, unless that is None."""
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    if spare is not None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(held.pop())
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def rank_3_lacks_descriptors(rank, size, what, spare, hosts):
    options = Options(cpu="auto", host_id=rank % hosts) if hosts > 1 else None
    group, x = dist.new_group(pg_options=options), torch.ones(size << 17)
    calls = {
        "all_to_all": lambda: dist.all_to_all_single(torch.empty_like(x), x, group=group),
        "send to it": lambda: dist.send(x, 3, group),
        "new_group": dist.new_group,
    }
    with few_descriptors(spare if rank == 3 else None):
        dist.barrier()
        if what != "send to it" or rank == 0:
            with pytest.raises(dist.DistBackendError, match="rank 3 has too many open files"):
                calls[what]()
                dist.barrier(group)  # For a rank that has had all of its data.
        dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("what", "spare", "hosts"),
    [("all_to_all", 0, 1), ("all_to_all", 1, 2), ("send to it", 0, 1), ("new_group", 0, 1)],
)
def test_every_rank_hears_which_one_lacks_descriptors(eight, what, spare, hosts):
    eight.run(rank_3_lacks_descriptors, what, spare, hosts)


def connects_after_a_child_has_ended(rank, size):
    group = dist.new_group()
    if (child := os.fork()) == 0:
        dist.destroy_process_group(group)
        del group
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    received = torch.empty(10)
    sent = dist.isend(ramp(rank, 10), (rank + 3) % size, group)
    dist.recv(received, (rank - 3) % size, group)
    assert sent.wait() and torch.equal(received, ramp((rank - 3) % size, 10))
    dist.destroy_process_group(group)


def test_a_forked_child_leaves_its_parents_sockets_alone(eight):
    eight.run(connects_after_a_child_has_ended)


def turns_strangers_away(rank, size):
    before = sockets(LISTENING)
    group = dist.new_group()
    [(address, _)] = sockets(LISTENING) - before
    wrong_token = struct.pack("iIQq", -1, 16, 0, (rank + 3) % size)
    for greeting in (b"GET / HTTP/1.1\r\n\r\n", wrong_token):
        with socket.create_connection(("127.0.0.1", int(address[-4:], 16)), 30) as stranger:
            stranger.sendall(greeting)
            assert stranger.recv(1) == b""
    check_sum(group)
    dist.destroy_process_group(group)


def test_a_socket_without_the_groups_token_is_closed(eight):
    eight.run(turns_strangers_away)


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def meets_a_stopped_rank(rank, size, how):
    group, pids = dist.new_group(pg_options=Options(agree="assume")), [None] * size
    dist.all_gather_object(pids, os.getpid())
    dist.barrier()
    tensor = torch.ones(1 << 16)
    if rank == 0:
        os.kill(pids[3], signal.SIGSTOP)
        try:
            eventually(lambda: state_of(pids[3]) == "T")
            if how == "timeout":
                group.set_timeout(SHORT)
                with pytest.raises(dist.DistBackendError, match=r"send to rank 3 .*timeout of 2 s"):
                    dist.send(tensor, 3, group)
            else:
                threading.Timer(0.5, group.abort).start()
                with pytest.raises(dist.DistBackendError, match="aborted on rank 0"):
                    dist.broadcast(tensor[:4], 3, group)
        finally:
            os.kill(pids[3], signal.SIGCONT)
    dist.barrier()
    if rank == 3:
        with pytest.raises(dist.DistBackendError, match=f"another rank gave this group up.*{how}"):
            dist.recv(tensor, 6, group)
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("how", ["timeout", "abort"])
def test_connecting_to_a_stopped_rank_can_be_given_up(eight, how):
    eight.run(meets_a_stopped_rank, how)


def report(call, *arguments):
    with pytest.raises(dist.DistBackendError) as raised:
        call(*arguments)
    say(raised.value)


def meets_a_killed_rank():
    rank = start()
    dist.barrier()
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank in (0, 6):
        report(dist.recv if rank else dist.send, torch.ones(1 << 20), 3)


def test_a_killed_rank_is_named_to_peers_that_it_never_met():
    output = Plain("gloo").run(SIZE, *job(meets_a_killed_rank)).output
    for call in ("send to", "recv from"):
        assert re.search(f"{call} rank 3 .*rank 3 destroyed the group or exited", output), output


def meets_a_rank_over_a_dead_link(folder):
    """Ranks 0 to 3 are on one host, whose link rank 0 takes down once all have made the groups."""
    rank = start()
    groups = {1: dist.new_group(), 7: dist.new_group()}
    Path(folder, str(rank)).touch()
    if rank == 0:
        eventually(lambda: len(os.listdir(folder)) == SIZE)
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        Path(folder, "down").touch()
    eventually(Path(folder, "down").exists)
    if rank in groups:
        groups[rank].set_timeout(SHORT)
        report(dist.recv, torch.ones(3), {1: 4, 7: 2}[rank], groups[rank])
    os._exit(0)


@pytest.mark.usefixtures("namespaces")
def test_a_dead_link_names_the_peer_that_was_never_met(tmp_path, tmp_path_factory):
    if not shutil.which("ip"):
        pytest.skip("making hosts needs iproute2")
    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        output = Spread(hosts).run(SIZE, *job(meets_a_rank_over_a_dead_link, str(tmp_path))).check()
    assert re.search(r"connect to rank 4 at 10.77.0.2, port \d+: Network is unreachable", output)
    assert "recv from rank 2" in output, output


def test_gloo_that_numbers_sockets_by_rank_is_refused():
    env = {"GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER": "1"}
    output = Plain("gloo").run(2, *job(start), env=env).output
    assert output.count("Unset GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER.") == 2, output


def batch_threads(rank, size):
    """The caller's policy, and a count, since older versions of gloo leave the thread unnamed."""
    count = 0
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # The thread has ended.
            count += os.sched_getscheduler(int(thread)) == os.SCHED_BATCH
    return os.sched_getscheduler(0), count


def test_gloos_thread_alone_preempts_no_sender(eight):
    assert eight.run(batch_threads) == [(os.SCHED_OTHER, 1)] * SIZE
