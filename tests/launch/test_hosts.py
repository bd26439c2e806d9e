"""Several hosts, and containers, made of namespaces. These need root."""

import datetime
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import collectives
import test_messages
import test_timeouts
from support import launch, programs
from support.hosts import OVER_VETH, Spread, two_hosts
from support.launch import Plain, forked_python, job
from support.pool import Pool, eventually
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, ramp
from test_any_layout import FORMS, Case, Rank, run_case
from test_errors import mismatch

pytestmark = pytest.mark.usefixtures("namespaces")


@pytest.fixture(scope="module")
def hosts(namespaces, tmp_path_factory):
    if not shutil.which("ip"):
        pytest.skip("making hosts needs iproute2")
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def transports(rank, size):
    local = dist.new_subgroups(2)[0]
    programs.check_sum(local)
    info = collectives.info()
    return info.cpu.transport, info.hosts, collectives.info(local).cpu.transport


def sent_on_the_link(rank, size):
    """This host's bytes in an all_reduce of 8 MiB, by the kernel's count and by this rank's."""

    def counts():
        dist.barrier()
        line = next(x for x in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in x)
        counted = int(line.split(":")[1].split()[8]), collectives.info().bytes_between_hosts
        dist.barrier()
        return torch.tensor(counted)

    before = counts()
    dist.all_reduce(ramp(rank, 2 << 20))
    return (counts() - before).tolist()


def check_contract(pool, transport):
    assert pool.run(transports) == [(f"shm+{transport}", ((0, 1), (2, 3)), "shm")] * 4
    for by_kernel, own in pool.run(sent_on_the_link):
        assert 8 << 20 < by_kernel < 1.15 * (8 << 20) and 0 <= own - (4 << 20) < 1024
    layouts = [CHANNELS_LAST, CONTIGUOUS, NARROWED, CHANNELS_LAST]
    ranks = tuple(Rank(layout, layout, async_op=layout is NARROWED) for layout in layouts)
    for form in [form for form in FORMS if "stacked" not in form]:
        shapes = tuple((2 + r % 2 * ("uneven" in form), 3, 131, 147) for r in range(4))
        for dtype in (torch.float32, torch.bfloat16):
            pool.run(run_case, Case(form, dtype, shapes, ranks, root=2, workspace="1M"))
    assert all("rank 3 passed [30" in text for text in pool.run(mismatch, "passed [30, 10"))


def messages_arrive_before_their_receives(rank, size):
    peer = (rank + size // 2) % size  # The peer is on the other host.
    for count, source in itertools.product((4, 100_000), (peer, None)):
        received, sent = torch.zeros(count), dist.isend(ramp(rank, count), peer)
        time.sleep(0.05)
        dist.barrier()
        assert dist.recv(received, source) == peer and sent.wait()
        assert torch.equal(received, ramp(peer, count))


def check_messages_and_faults(pool):
    for scenario in [
        messages_arrive_before_their_receives,
        test_messages.any_order_of_posting_and_waiting,
        test_messages.any_source,
        test_messages.pending_messages_outlive_the_group,
        test_messages.abort_releases_a_waiter,
        test_timeouts.late_rank_learns_of_the_timeout,
        test_timeouts.peer_destroys_the_group,
    ]:
        pool.run(scenario)


def later_failure_spares_an_earlier_call(rank, size):
    """The last rank is suspended in one call, while rank 0 completes that and aborts the next."""
    group, tensor, pids = dist.new_group([0, size - 1]), ramp(rank, 4), [None] * size
    if rank == size - 1:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        time.sleep(0.2)
    dist.all_gather_object(pids, os.getpid())
    if rank == 0:
        time.sleep(0.05)
        os.kill(pids[-1], signal.SIGSTOP)
        threading.Timer(0.4, os.kill, [pids[-1], signal.SIGCONT]).start()
        work = dist.all_reduce(tensor, group=group, async_op=True)
    if rank in (0, size - 1):
        assert work.wait() and torch.equal(tensor, ramp(0, 4) + ramp(size - 1, 4))
    if rank == 0:
        threading.Timer(0.1, group.abort).start()
        with pytest.raises(dist.DistBackendError, match="the group was aborted"):
            dist.barrier(group)
    dist.barrier()
    if rank == size - 1:
        with pytest.raises(dist.DistBackendError, match="the group was aborted on rank 0"):
            dist.barrier(group)
    if rank in (0, size - 1):
        dist.destroy_process_group(group)


def linked_files_of_mpich(rank, size):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "/dev/shm/mpich_" in line and "(deleted)" not in line]


def test_gloo_between_hosts(hosts):
    with Pool(Spread(hosts), 4) as pool:
        check_contract(pool, "gloo")
        check_messages_and_faults(pool)


def test_mpi_between_hosts(hosts, mpi):
    with Pool(Spread(hosts, mpi), 4) as pool:
        check_contract(pool, "mpi")
        check_messages_and_faults(pool)
        pool.run(later_failure_spares_an_earlier_call)
        # An abort on one host gives the ranks of the other no chance to remove anything.
        assert pool.run(linked_files_of_mpich) == [[]] * 4


def test_exit_leaves_no_message_for_ucx_to_warn_of(hosts, named_mpi):
    output = Spread(hosts, named_mpi("mpich")).run(2, *job(programs.ends_with_work_pending)).check()
    assert output.count("received") == 2 and "UCX" not in output, output


def sent_by_interface():
    lines = Path("/proc/self/net/dev").read_text().splitlines()[2:]
    return {line.split(":")[0].strip(): int(line.split(":")[1].split()[8]) for line in lines}


def chooses_its_networks():
    """No host knows the other's name, and its own means 127.0.1.1."""
    rank = programs.start()

    def interfaces_used(**env):
        os.environ.update({"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": ""} | env)
        group = dist.new_group(pg_options=collectives.Options(cpu="gloo"))
        before, total, message = sent_by_interface(), ramp(rank, 2 << 20), ramp(rank, 2 << 20)
        dist.all_reduce(total, group=group)
        (dist.recv if rank else dist.send)(message, 1 - rank, group)
        assert torch.equal(total, message + ramp(1, 2 << 20))
        dist.destroy_process_group(group)
        dist.barrier()
        return [name for name, n in sorted(sent_by_interface().items()) if n > before[name] + 2e6]

    assert interfaces_used() == interfaces_used(NCCL_SOCKET_IFNAME="=ib,absent") == ["eth0"]
    assert interfaces_used(NCCL_SOCKET_IFNAME="ib") == ["ib0"]
    assert interfaces_used(NCCL_SOCKET_IFNAME="^lo,eth") == ["ib0"]
    assert interfaces_used(GLOO_SOCKET_IFNAME="eth0", NCCL_SOCKET_IFNAME="ib") == ["eth0"]
    assert interfaces_used(GLOO_SOCKET_IFNAME="eth0,ib0") == ["eth0", "ib0"]
    assert interfaces_used(GLOO_SOCKET_IFNAME="ib0,eth0" if rank else "ib0") == ["ib0"]
    refused = rf"cannot connect to rank {1 - rank} at 127.0.0.1, port \d+: Connection refused"
    with pytest.raises(dist.DistBackendError, match=refused):
        interfaces_used(GLOO_SOCKET_IFNAME="lo")


def test_addresses_need_no_names_and_follow_the_variables(tmp_path, hosts, named_mpi):
    with two_hosts(tmp_path) as own:
        own.link("ib0", ["10.78.0.1", "10.78.0.2"])
        first, second = (
            own.named(index, {index: "127.0.1.1"}, *forked_python(), *job(chooses_its_networks))
            for index in (0, 1)
        )
        script = f"case $PMI_RANK in 0) {shlex.join(first)};; *) {shlex.join(second)};; esac"
        command = [*Spread(own, named_mpi("mpich")).command(2), "sh", "-c", script]
        launch.run(command, OVER_VETH | {"MASTER_ADDR": ""}).check()


def loses_its_link(folder, in_mid_transfer):
    rank, tensor = programs.start(), torch.ones(1 << 24)
    group = dist.new_group(pg_options=collectives.Options(workspace=1))

    def meet(name):
        Path(folder, f"{name} {rank}").touch()
        eventually(lambda: len(list(Path(folder).glob(f"{name} *"))) == 4)

    def cut_the_link():
        meet("ready")
        if rank == 0:
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        meet("down")

    dist.all_reduce(torch.ones(1 << 16), group=group)  # It connects the ranks.
    group.set_timeout(datetime.timedelta(seconds=2))
    if not in_mid_transfer:
        cut_the_link()
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if in_mid_transfer:
        eventually(lambda: tensor[0] == 4)
        cut_the_link()
    with pytest.raises(dist.DistBackendError) as raised:
        work.wait()
    programs.say(f"rank {rank} got {raised.value}")
    meet("failed")  # So that no rank sees another exit first.
    os._exit(0)


@pytest.mark.parametrize("in_mid_transfer", [False, True])
def test_link_that_goes_down_gives_every_rank_an_error_that_names_the_other_host(
    tmp_path, hosts, in_mid_transfer
):
    with two_hosts(tmp_path) as own:
        output = Spread(own).run(4, *job(loses_its_link, str(tmp_path), in_mid_transfer)).check()
    words = "arrived, and then stopped answering" if in_mid_transfer else "never arrived"
    for rank, others in enumerate([{"2", "3"}] * 2 + [{"0", "1"}] * 2):
        error = rf"rank {rank} got .*timeout of 2 s on rank .: ranks? ([\d-]+) {words}"
        found = re.search(error, output)
        assert found, output
        blamed = set(found[1].split("-"))
        # In a transfer, the error names only those of the other host that a rank was awaiting.
        assert blamed <= others if in_mid_transfer else blamed == others, output


def with_dev_shm(size):
    """A command prefix that gives a /dev/shm of its own, which is full."""
    script = f"mount -t tmpfs -o size={size} tmpfs /dev/shm && fallocate -l {size} /dev/shm/full"
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def test_containers_that_share_a_name_but_not_memory_are_different_hosts():
    output = Plain(prefixes=[with_dev_shm("4k")]).run(2, *job(programs.says_its_transport)).check()
    assert output.count("gloo, no MPI") == 2 and "the ranks are on 2 hosts" in output
    assert "Warning" not in output


def test_full_dev_shm_does_not_matter():
    class Cramped(Plain):
        def command(self, size):
            return [*with_dev_shm("4k"), *super().command(size)]

    output = Cramped().run(2, *job(programs.moves_more_than_the_workspace)).check()
    assert output.count("shm, no MPI") == 2


def test_ranks_that_may_not_read_each_other_stage_instead():
    apart = Plain(prefixes=[[], ["unshare", "--pid", "--fork"]])
    program, env = job(programs.moves_more_than_the_workspace), {"DENSECOLL_SHM_READ": "on"}
    ended = apart.run(2, *program, env=env, fresh=True)
    assert ended.check().count("is not permitted") == 2
