"""Whole programs in which a rank dies, stops or leaves. Each runs in fresh processes."""

import datetime
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from collectives import Options
from support.pool import eventually
from support.programs import say, start


def _report(call):
    began = time.monotonic()
    try:
        call()
    except dist.DistBackendError as error:
        say(f"rank {dist.get_rank()} after {time.monotonic() - began:.2f} s: {error}")


def _everyones_pid():
    pids = [torch.zeros((), dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(pids, torch.tensor(os.getpid()))
    return [int(pid) for pid in pids]


def _in_mid_transfer(number, seconds=600):
    """Starts a collective, in the middle of which rank 1 sends itself that signal."""
    group, tensor = dist.new_group(pg_options=Options(workspace=1)), torch.ones(1 << 24)
    group.set_timeout(datetime.timedelta(seconds=seconds))
    dist.barrier()
    work = dist.all_reduce(tensor, group=group, async_op=True)
    while tensor[0] == 1 and not work.is_completed():
        time.sleep(0.001)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), number)
    return work


def killed_inside_a_transfer():
    start()
    _in_mid_transfer(signal.SIGKILL).wait()


def stopped_inside_a_transfer():
    rank, pids = start(), _everyones_pid()
    work = _in_mid_transfer(signal.SIGSTOP, seconds=1)
    _report(work.wait)
    written = work.result()[0].clone()
    if rank == 0:
        os.kill(pids[1], signal.SIGCONT)
    dist.barrier()
    assert torch.equal(work.result()[0], written), "written after the error"


def stopped_while_the_root_awaits_its_read():
    """The root waits for rank 2 to read its tensor, and rank 1 waits for the root.

    The tensor is so long that rank 2 stops well before its end. Its later pages are never touched.
    """
    rank, pids = start(), _everyones_pid()
    group, tensor = dist.new_group(pg_options=Options(shm_read="on")), torch.empty(1 << 28)
    group.set_timeout(datetime.timedelta(seconds=1))
    tensor[0] = rank
    work = dist.broadcast(tensor, 0, group, async_op=True)
    if rank == 2:
        while tensor[0] == rank and not work.is_completed():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGSTOP)
    _report(work.wait)
    os.kill(pids[2], signal.SIGCONT)
    dist.barrier()


def stopped_inside_mpi(how):
    start(600)
    work = _in_mid_transfer(signal.SIGSTOP, seconds=2 if how == "timeout" else 600)
    if how == "Ctrl-C":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    work.wait(datetime.timedelta(seconds=0.3 if how == "wait" else 0))


def sender_stops_after_its_request():
    """The receiver has given MPI its tensor by the time that it gives up."""
    rank, pids = start(), _everyones_pid()
    group, tensor = dist.new_group(), torch.full((1 << 20,), float(rank))
    if rank == 1:
        work = dist.isend(tensor, 0, group)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        dist.barrier()
        eventually(lambda: Path(f"/proc/{pids[1]}/stat").read_text().split(") ")[1][0] == "T")
        work = dist.irecv(tensor, 1, group)
    _report(lambda: work.wait(datetime.timedelta(seconds=0.3 if rank == 0 else 20)))
    os.kill(pids[1], signal.SIGCONT)
    dist.barrier()
    say("survived with", tensor.unique().tolist())


def aborts_a_collective_that_is_moving():
    rank, tensor = start(), torch.ones(1 << 23)
    group = dist.new_group(pg_options=Options(workspace="64K"))
    work = dist.all_reduce(tensor, group=group, async_op=True)
    while tensor[0] == 1 and not work.is_completed():
        time.sleep(0.001)
    if rank == 0:
        group.abort()
    _report(work.wait)
    dist.barrier()
    _report(lambda: dist.barrier(group))
    dist.barrier()
    say("survived with", tensor.unique().tolist())


def killed_while_another_is_late():
    """Rank 2 dies inside the collective, and rank 1 does not come while rank 0 lives."""
    rank, pids = start(600), _everyones_pid()
    if rank == 1:
        time.sleep(600)
    if rank == 2:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
    _report(dist.barrier)
    os.kill(pids[1], signal.SIGKILL)


def leaves_before_a_barrier():
    if start(600) != 1:
        dist.barrier()


def leaves_before_a_new_group():
    if start(600) == 1:
        sys.exit(0)
    dist.new_group()


def interrupted_in_new_group():
    if start(600) == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            dist.new_group()
        except KeyboardInterrupt:
            say("interrupted")
    dist.barrier()


def raises_after_mpi4py_started_mpi(joined):
    from mpi4py import MPI

    if joined or MPI.COMM_WORLD.rank == 0:
        start(600)
    if MPI.COMM_WORLD.rank == 1:
        raise KeyError("the cause")
    time.sleep(600)


def killed_inside_large_transfers(kind):
    """Nearly all the time, a chunk is on its way in a socket."""
    rank, sent, received = start(600), torch.ones(1 << 22), torch.ones(1 << 22)
    dist.barrier()
    if rank == 1:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
    while kind == "broadcast":
        dist.broadcast(sent, 1)
    while True:
        work = dist.isend(sent, (rank + 1) % 3)
        dist.recv(received, (rank - 1) % 3)
        work.wait()


def raises_before_joining():
    if os.environ["PMI_RANK"] == "1":
        raise KeyError("the cause")
    start(600)


def calls_os_exit(others):
    from collectives._bootstrap import _pmi, _shutdown

    _shutdown._PATIENCE = datetime.timedelta(seconds=1 if others == "compute" else 60)
    if start(600) == 1:
        os._exit(0)
    if others == "do so too":
        # Rank 1 exits as soon as this returns.
        _pmi.running_mpi().finalize(_shutdown._PATIENCE, "finalizing")
        time.sleep(0.5)
        say("rank 0 was not killed")
        os._exit(0)
    time.sleep(600) if others == "compute" else dist.barrier()
