"""Ways to make groups, to combine backends, and to watch them."""

import copy
import ctypes
import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import collectives
from support import launch, programs
from support.pool import eventually
from support.tensors import ramp, ramp_sum

pytestmark = pytest.mark.pools("host")


def use(group, members):
    """A collective and a ring of messages, among these global ranks."""
    rank, place = dist.get_rank(), group.rank()
    total, received = ramp(rank, 40, 500).t(), torch.zeros(20_000)
    assert members[place] == rank and group.size() == len(members)
    works = [
        group.allreduce([total]),
        group.send([ramp(rank, 20_000)], (place + 1) % len(members), 0),
        group.recv([received], (place - 1) % len(members), 0),
    ]
    assert all(work.wait() for work in works)
    assert torch.equal(total.t(), ramp_sum(members, 40, 500))
    assert torch.equal(received, ramp(members[place - 1], 20_000))


def overlapping_groups_from_threads(rank, size):
    memberships = [list(range(size)), list(range(size))[:2], list(range(size))[-2:], [size - 1]]
    groups = [(dist.new_group(members), members) for members in memberships]
    mine = [(group, members) for group, members in groups if rank in members]
    with ThreadPoolExecutor(len(mine)) as threads:
        list(threads.map(lambda pair: [use(*pair) for _ in range(10)], mine))
    for group, _ in mine:
        dist.destroy_process_group(group)


def locally_synchronized(rank, size):
    dist.barrier()
    # Each rank makes only its own group. torch 2.15 needs all to have made equally many.
    members = list(range(1, size)) if rank else [0]
    group = dist.new_group(members, use_local_synchronization=True)
    use(group, members)
    dist.destroy_process_group(group)


def two_dimensional_mesh(rank, size):
    shape = (2, size // 2) if size % 2 == 0 else (1, size)
    override = {1: ("densecoll", collectives.Options(cpu="gloo"))}
    mesh = init_device_mesh("cpu", shape, backend_override=override)
    grid = torch.arange(size).view(shape)
    assert collectives.info(mesh.get_group(1)).cpu.transport == "gloo"
    use(mesh.get_group(0), grid[:, rank % shape[1]].tolist())
    use(mesh.get_group(1), grid[rank // shape[1]].tolist())
    dist.destroy_process_group(mesh.get_group(1))


def split(rank, size):
    """By the group's method, since before 2.15 the function needs an accelerator."""
    parent = dist.new_group(pg_options=collectives.Options(reduce="exact", cpu="gloo"))
    members = list(range(size))[size > 1 :]
    options = copy.deepcopy(parent._get_backend(torch.device("cpu")).options)
    for opts, transport in [
        (options, "gloo"),
        (collectives.Options(cpu="shm", host_id="one"), "shm"),
    ]:
        group = parent.split_group(members, opts=opts, group_name=transport)
        assert (group is not None) == (rank in members)
        if group:
            assert collectives.info(group).cpu.transport == transport
            use(group, members)
            inner = group.split_group([group.rank()], group_name=f"{transport}-{rank}")
            use(inner, [rank])
            inner.shutdown(), group.shutdown()
    dist.barrier()
    dist.destroy_process_group(parent)


def backend_strings(rank, size):
    for backend in ("cpu:densecoll", "cpu:densecoll,cuda:gloo", "cpu:densecoll,cuda:densecoll"):
        group = dist.new_group(backend=backend)
        use(group, list(range(size)))
        dist.barrier(group)
        assert collectives.info(group).cpu.transport == collectives.info().cpu.transport
        dist.destroy_process_group(group)


def options_of_another_backend(rank, size):
    group = dist.new_group(pg_options=dist.ProcessGroupGloo._Options())
    use(group, list(range(size)))
    dist.destroy_process_group(group)


def profiled(rank, size):
    tensor, parts = ramp(rank, 6, size).t(), list(torch.zeros(size, size, 6))
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor)
        dist.all_gather(parts, tensor, async_op=True).wait()
        dist.all_to_all_single(parts[0], tensor)
        works = [dist.isend(tensor, rank), dist.irecv(parts[0], rank)]
        assert all(work.wait() for work in works)
        dist.barrier()
    events = [event for event in profile.events() if event.name.startswith("densecoll:")]
    names = ["all_reduce", "all_gather", "all_to_all", "send", "recv", "barrier"]
    assert [event.name for event in events] == [f"densecoll:{name}" for name in names]
    assert [event.input_shapes for event in events] == [[[size, 6]]] * 5 + [[]]


@pytest.mark.parametrize(
    "scenario",
    [
        overlapping_groups_from_threads,
        locally_synchronized,
        two_dimensional_mesh,
        split,
        backend_strings,
        options_of_another_backend,
        profiled,
    ],
)
def test_scenario(ranks, scenario):
    ranks.run(scenario)


def holdings():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed tensors leave gaps in glibc's heap, with any backend.
    status = Path("/proc/self/status").read_text()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:densecoll"),
        "MiB": int(re.search(r"VmRSS:\s+(\d+)", status)[1]) >> 10,
    }


def create_and_destroy(rank, size):
    store = dist.distributed_c10d._get_default_store()

    def rounds(count):
        for _ in range(count):
            group = dist.new_group()
            use(group, list(range(size)))
            dist.destroy_process_group(group)
        dist.barrier()
        keys = store.num_keys()
        dist.barrier()
        return keys

    keys, before = rounds(10), holdings()
    before["MiB"] += 8  # A group that leaked its staging would add over 50.
    keys = rounds(200) - keys
    eventually(lambda: all(now <= before[name] for name, now in holdings().items()))
    return keys


@pytest.mark.pools("shm", "gloo", "mvapich", "openmpi")
def test_200_groups_leave_nothing_behind(peers):
    assert max(peers.run(create_and_destroy)) <= 0


def test_detailed_debugging():
    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    output = launch.Plain().run(2, *launch.job(programs.calls_every_operation), env=env).check()
    assert output.count("Detected mismatch between collectives") == 2
