"""Ranks that stay alive across tests, since starting Python and torch takes seconds."""

import contextlib
import datetime
import functools
import os
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait

import torch
import torch.distributed as dist

import collectives
from support import device, launch, programs

_PATIENCE_S = 120


class Pool:
    def __init__(self, launcher, size, env=None, preload=()):
        self.launcher, self.size, self._imports = launcher, size, preload
        self._env = {**launcher.env, **(env or {})}
        self._stack = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._stack is None:
            return
        with self._stack:
            for connection in self._connections:
                connection.send(None)
            assert self._job.process.wait(_PATIENCE_S) == 0, self._job.output

    def _start(self):
        with contextlib.ExitStack() as stack:
            address = stack.enter_context(tempfile.TemporaryDirectory()) + "/pool"
            listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            listener.settimeout(1)
            command = [*self.launcher.command(self.size), *launch.forked_python(*self._imports)]
            command += launch.job(serve, address)
            self._job = stack.enter_context(launch.Job(command, self._env))
            by_rank, deadline = {}, time.monotonic() + _PATIENCE_S
            while len(by_rank) < self.size:
                alive = self._job.process.poll() is None
                assert alive and time.monotonic() < deadline, self._job.output
                with contextlib.suppress(TimeoutError):
                    connection = stack.enter_context(Connection(listener.accept()[0].detach()))
                    by_rank[connection.recv()] = connection
            self._connections = [by_rank[rank] for rank in range(self.size)]
            self._stack = stack.pop_all()

    def run(self, function, *arguments):
        """Calls function(rank, size, *arguments) on every rank, and returns the results."""
        if self._stack is None:
            self._start()
        results = {}
        try:
            for connection in self._connections:
                connection.send((function, arguments))
            # In the order of arrival, since the others may be waiting for a rank that has failed.
            while waiting := [c for r, c in enumerate(self._connections) if r not in results]:
                ready = wait(waiting, _PATIENCE_S)
                assert ready, f"only ranks {sorted(results)} answered"
                rank = self._connections.index(ready[0])
                error, results[rank] = ready[0].recv()
                assert error is None, f"rank {rank}: {error}"
        except (AssertionError, EOFError, OSError) as error:
            # The ranks may be out of step, so the next call gets new ones.
            output = self._job.output
            self._stack.close()
            self._stack = None
            raise AssertionError(f"{error}\n{output}") from None
        return [results[rank] for rank in range(self.size)]


def serve(address):
    programs.state_host()
    if device.KIND:
        device.install()
        device.mirror_collectives()
        # Some tests make NCCL's watchdog fire. It must neither end the rank nor wait for a dump.
        os.environ.update(
            TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
            TORCH_NCCL_DUMP_ON_TIMEOUT="0",
            TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="10",
        )
    if device.KIND and "RANK" not in os.environ:
        torch.cuda.set_device(device.here())  # MPI_Init can make a context on the current device.
    dist.init_process_group("densecoll", timeout=datetime.timedelta(seconds=30))
    with Client(address) as connection:
        connection.send(dist.get_rank())
        while request := connection.recv():
            function, arguments = request
            try:
                answer = None, function(dist.get_rank(), dist.get_world_size(), *arguments)
                faults = device.mock.take_faults() if device.mock else []
                assert not faults, f"the mock GPU reports: {faults}"
            except BaseException:
                answer = traceback.format_exc(), None
            connection.send(answer)
    dist.destroy_process_group()


def group_with(hosts=None, **options):
    """On a rank: a group of all ranks with these options, made once. `hosts` names each rank's."""
    return _group_with(hosts, **options)


@functools.cache
def _group_with(hosts, **options):
    options["host_id"] = hosts and hosts[dist.get_rank()]
    options["cuda_workspace"] = options.get("workspace")
    return dist.new_group(
        pg_options=collectives.Options(**options), timeout=datetime.timedelta(seconds=30)
    )


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def groups_operands(group=None):
    """On a rank: whether the group's reductions may be grouped, by host or in a tree."""
    info = collectives.info(group)
    in_a_tree = info.cpu.transport != "shm" and dist.get_world_size(group) > 3 and not device.KIND
    return in_a_tree or info.bytes_between_hosts is not None


def reduces_in_any_order(dtype, group=None):
    """On a rank: whether reductions of that type are grouped, or left to MPI or NCCL."""
    if reduces_by_nccl():
        return dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    if groups_operands(group):
        return dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    by_mpi = collectives.info(group).cpu.transport == "mpi" and not device.KIND
    return by_mpi and dtype in (torch.float32, torch.float64)


def reduces_by_nccl():
    """On a rank: whether reductions are by default NCCL's, in its order and at the data's width."""
    return os.environ.get("DENSECOLL_CUDA") == "nccl"
