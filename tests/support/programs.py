"""Whole programs, for the tests of starting and ending. Each runs in fresh processes."""

import datetime
import os
import resource
import signal
import socket
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def state_host():
    """Puts this rank on the host that its letter in TEST_HOSTS names, if that is set."""
    if hosts := os.environ.get("TEST_HOSTS"):
        from collectives._bootstrap import _launchers

        rank = os.environ.get("RANK") or _launchers.detect().rank
        os.environ["DENSECOLL_HOST_ID"] = hosts[int(rank)]


def start(timeout_s=30, **how):
    state_host()
    dist.init_process_group("densecoll", timeout=datetime.timedelta(seconds=timeout_s), **how)
    return dist.get_rank()


def check_sum(group=None):
    size = dist.get_world_size(group)
    tensor = torch.arange(1000.0) + dist.get_rank(group)
    dist.all_reduce(tensor, group=group)
    assert torch.equal(tensor, size * torch.arange(1000.0) + sum(range(size)))


def swap_with_the_other_rank():
    peer, received = 1 - dist.get_rank(), torch.full((1 << 20,), -1)
    sent = torch.full_like(received, dist.get_rank())
    return received, [dist.irecv(received, peer), dist.isend(sent, peer)]


def plain():
    rank = start()
    check_sum()
    say("rank", rank, "local", os.environ["LOCAL_RANK"])


def says_its_transport(**how):
    import collectives

    start(**how)
    check_sum()
    loaded = "libmpi" in Path("/proc/self/maps").read_text()
    say(collectives.info().cpu.transport + (", MPI loaded" if loaded else ", no MPI"))
    say(collectives.info())


def _spawned(rank, address):
    says_its_transport(init_method=address, rank=rank, world_size=2)


def spawns(address):
    torch.multiprocessing.spawn(_spawned, (address,), 2)


def mpi_for_a_subgroup():
    from collectives import Options, info

    rank = start()
    assert info().cpu.transport == "shm" and os.environ["LOCAL_RANK"] == str(rank)
    group = dist.new_group([1, 2], pg_options=Options(cpu="mpi"))
    if rank > 0:
        check_sum(group)
        assert info(group).cpu.transport == "mpi"


def on_hosts_of_different_names():
    socket.gethostname = lambda: f"host-{os.getpid()}"
    plain()


def says_where_it_listens():
    def files():
        return {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}

    inherited = files()  # Hydra leaves its own listener open.
    start()
    own = files() - inherited
    for table in Path("/proc/self/net").glob("tcp*"):
        for _, local, _, state, *rest in map(str.split, table.read_text().splitlines()):
            if state == "0A" and f"socket:[{rest[5]}]" in own:
                say("listening on", local.split(":")[0])


def restarts():
    for _ in range(3):
        start()
        check_sum()
        check_sum(dist.new_group())
        dist.destroy_process_group()


def reversed_ranks(path):
    from collectives._bootstrap._launchers import detect

    launcher = detect()
    rank = start(init_method=f"file://{path}", rank=1 - launcher.rank, world_size=2)
    whole = torch.zeros(2, 100)
    dist.all_gather(list(whole), torch.full((100,), float(rank)))
    assert whole[:, 0].tolist() == [0, 1]


def beside_gloo():
    dist.init_process_group("gloo")
    check_sum(dist.new_group(backend="densecoll"))
    dist.destroy_process_group()


def part_of_the_job(path):
    from collectives._bootstrap._launchers import detect

    dist.init_process_group("gloo", f"file://{path}", rank=detect().rank, world_size=2)
    dist.new_group([0], backend="densecoll")
    dist.barrier()


def with_mpi4py(order):
    if order == "after":
        start()
    from mpi4py import MPI

    if order != "after":
        start()
    assert MPI.COMM_WORLD.size == dist.get_world_size()
    # A receive of the user's that is pending meanwhile must not catch our messages.
    received = bytearray(1)
    request = MPI.COMM_WORLD.Irecv(received, MPI.ANY_SOURCE, MPI.ANY_TAG)
    check_sum(dist.new_group())
    dist.all_reduce(torch.ones(50_000).half(), async_op=True).wait()
    MPI.COMM_WORLD.Send(b"x", 1 - MPI.COMM_WORLD.rank)
    request.Wait()
    assert received == b"x"
    if order != "finalized by the user":
        dist.all_reduce(torch.ones(1 << 20), async_op=True)
    else:
        dist.destroy_process_group()
        assert MPI.COMM_WORLD.allreduce(1) == 2
        MPI.Finalize()


def single_threaded_mpi():
    import mpi4py

    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI  # noqa: F401

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start()
        dist.destroy_process_group(dist.new_group())
    assert sum("MPI_THREAD_MULTIPLE" in str(warning.message) for warning in caught) == 1
    assert dist.all_reduce(torch.ones(1000), async_op=True).is_completed()
    check_sum()
    received, works = swap_with_the_other_rank()
    while not all([work.is_completed() for work in works]):
        pass
    assert received[-1] == 1 - dist.get_rank()
    # Rank 0 serves its receive from inside the barrier.
    work = dist.send(received, 0) if dist.get_rank() else dist.irecv(received, 1)
    dist.barrier()
    assert not work or (work.wait() and received[-1] == 0)


def single_threaded_sender_goes_away():
    """Rank 1 makes no call until rank 0 has received from rank 2 too."""
    import mpi4py

    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI  # noqa: F401

    rank, store = start(20), dist.distributed_c10d._get_default_store()
    first, second = (torch.full((1 << 20,), float(rank))[::2] for _ in range(2))
    if rank == 1:
        work = dist.isend(first, 0)
        store.set("sent", "")
        store.wait(["received"])
        work.wait()
    elif rank == 2:
        store.wait(["sent"])
        dist.send(second, 0)
    else:
        work = dist.irecv(first, 1)
        dist.recv(second, 2)
        store.set("received", "")
        assert work.wait() and first.eq(1).all() and second.eq(2).all()


def ends_with_work_pending():
    rank = start()
    time.sleep(0.3 * rank)
    work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
    work.get_future().then(lambda future: say("sum", int(future.value()[0][-1])))
    received, works = swap_with_the_other_rank()
    works[0].get_future().then(lambda _: say("received", int(received[-1])))
    dist.irecv(torch.ones(1), tag=1)  # Which nobody sends.


def one_rank_fails(how):
    rank, other = start(600), dist.new_group()
    if rank == 0:
        time.sleep(600) if how == "exit 3" else dist.barrier()
    if how != "exit 0":
        dist.barrier(other, async_op=True)  # Which rank 0 never joins.
    if how == "raise":
        raise KeyError("the cause")
    sys.exit(int(how[-1]))


def rank_0_finishes_first():
    if start() > 0:
        time.sleep(1.5)
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        check_sum(group)
    dist.destroy_process_group()


def timeout_is_caught():
    rank = start()
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        try:
            dist.all_reduce(torch.ones(1000), group=group)
        except dist.DistBackendError as error:
            say(error)
    dist.barrier()
    check_sum(dist.new_group())
    dist.destroy_process_group()


def _tiny_workspace():
    from collectives import Options

    return Options(workspace=1)


def killed_inside_a_message():
    """Rank 0 is sending to the rank that dies, and rank 2 is waiting to hear from it."""
    rank, tensor = start(), torch.zeros(1 << 25)[::2]
    groups = [dist.new_group(pg_options=_tiny_workspace()) for _ in range(2)]
    if rank == 0:
        dist.send(tensor.fill_(1), 1, groups[0])
    elif rank == 2:
        dist.recv(tensor, 1, groups[1])
    dist.irecv(tensor, 0, groups[0])
    while tensor[0] == 0:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)


def sends_and_ends_abruptly():
    rank, numbers = start(), torch.arange(20)
    if rank == 0:
        for number in numbers:
            dist.send(number, 1)
        os._exit(0)
    time.sleep(0.3)
    for number in numbers.zero_():
        dist.recv(number, 0)
    assert torch.equal(numbers, torch.arange(20))


def calls_every_operation():
    rank, parts = start(), list(torch.zeros(2, 3, 4).transpose(1, 2))
    mine = torch.arange(12.0).view(3, 4).t() + rank
    dist.all_gather(parts, mine)
    dist.reduce_scatter(mine, parts)
    dist.all_to_all(parts, [mine, mine + 1])
    dist.gather(mine, parts if rank == 0 else None, 0)
    dist.scatter(mine, parts if rank == 0 else None, 0)
    dist.reduce(mine, 1)
    dist.broadcast(mine, 1)
    assert torch.equal(mine, 4 * torch.arange(12.0).view(3, 4).t() + 2)
    assert all(work.wait() for work in swap_with_the_other_rank()[1])
    check_sum(dist.new_group())
    dist.barrier()
    try:
        dist.all_reduce(torch.ones(1 + rank))
    except RuntimeError as error:
        say(error)


def asks_mpi_about_cuda(switches):
    from collectives._transports import _cuda_aware, _libmpi

    start()
    for env in ({}, switches):
        say(_cuda_aware.detect(_libmpi.already_loaded().path, "auto", env))


def leaves_at_once():
    if start() == 0:
        os._exit(0)


def crashes_before_joining_once():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
        time.sleep(2)
        sys.exit(1)
    says_its_transport()


def leaves_while_its_child_lives():
    if start(600) == 0:
        if (child := os.fork()) == 0:
            time.sleep(600)
        dist.destroy_process_group()
        return say("child", child)
    try:
        dist.barrier()
    except dist.DistBackendError as error:
        say(error)


def aborts_a_transfer_that_is_moving():
    start()
    tensor = torch.ones(1 << 24)
    group = dist.new_group(pg_options=_tiny_workspace())
    work = dist.all_reduce(tensor, group=group, async_op=True)
    while tensor[0] == 1:
        time.sleep(0.001)
    try:
        work.wait(datetime.timedelta(milliseconds=1 if dist.get_rank() == 0 else 0))
    except dist.DistBackendError:
        say("stopped", "early" if (tensor[:-100] == 1).any() else "late")


def without_room_for_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    says_its_transport()


def moves_more_than_the_workspace():
    says_its_transport()
    size, rank = dist.get_world_size(), dist.get_rank()
    values = torch.arange(1 << 23)
    parts = [torch.empty_like(values) for _ in range(size)]
    dist.all_gather(parts, values + rank)
    assert all(torch.equal(part, values + r) for r, part in enumerate(parts))


def loads_data_in_workers():
    start()
    check_sum()
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(range(8), 4, num_workers=2):
            total = batch.clone()
            dist.all_reduce(total, async_op=True).wait()
            assert torch.equal(total, batch * dist.get_world_size())


def forks():
    start()
    dist.barrier(async_op=True).wait()
    if (child := os.fork()) == 0:
        for call in (dist.barrier, swap_with_the_other_rank):
            try:
                call()
            except dist.DistBackendError as error:
                say(error)
        sys.exit(0)  # With every exit handler.
    assert os.waitpid(child, 0)[1] == 0
    check_sum()


def uses_each_native_collective():
    start()
    flat_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    flat_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    # The images are too large to go inline.
    images = torch.ones(6, 8, 48, 32).to(memory_format=torch.channels_last)
    calls = {
        "gather": lambda: flat_gather(images, images[:2].clone()),
        "scatter": lambda: flat_scatter(images[:2].clone(), images),
        "sum": lambda: dist.all_reduce(images),
        "max": lambda: dist.all_reduce(images, dist.ReduceOp.MAX),
        "half": lambda: dist.all_reduce(images.half()),
    }
    for name, call in calls.items():
        say("calling", name, images.data_ptr())
        call()


def group_for_another_backend():
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    say(
        dist.group.WORLD.name(),
        sorted(name for name in sys.modules if name.startswith("collectives")),
    )
