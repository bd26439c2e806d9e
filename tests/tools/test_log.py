"""DENSECOLL_LOG."""

import re

import pytest
import torch
import torch.distributed as dist

from collectives import Options
from support import log
from support.tensors import all_gather_flat


def logged(rank, size, level, reduce=None):
    images = torch.ones(16, 8, 32, 32).half().to(memory_format=torch.channels_last)
    with log.captured() as written:
        options = Options(log=level, workspace="64K", reduce=reduce)
        group = dist.new_group(group_desc="tp", pg_options=options)
        dist.all_reduce(images, group=group)
        all_gather_flat(torch.ones(2 * size), torch.ones(2), group=group, async_op=True).wait()
        dist.barrier(group)
        with pytest.raises(dist.DistBackendError):
            dist.broadcast(torch.ones(1 + rank), 0, group)
        dist.destroy_process_group(group)
        return written.lines()


@pytest.mark.pools("flat")
def test_debug_gives_a_line_at_each_end_of_a_collective(peers):
    transport = peers.name if peers.name in ("shm", "gloo") else "mpi"
    everyones = peers.run(logged, " Debug")
    made = f'rank 0: made group "tp" of ranks 0-{peers.size - 1}: {transport} (DENSECOLL_CPU='
    assert everyones[0].pop(0).startswith(made)
    for rank, lines in enumerate(everyones):
        images, few = "131072 x float16", f"{2 * peers.size} x float32"
        own = f"{1 + rank} x float32"
        wanted = [
            rf"all_reduce #1 {{}} starts: {images}",
            rf"all_reduce #1 {{}} ends: {images}, {transport}, two-shot, \d+ chunks of \d+ B, "
            r"storage order; bytes packed 0, passed through \d+, staged [1-9]\d*; \d+ us",
            rf"all_gather #2 {{}} starts: {few}",
            rf"all_gather #2 {{}} ends: {few}, {transport}, inline, logical .*",
            r"barrier #3 {} starts",
            rf"barrier #3 {{}} ends: {transport}; bytes packed 0, passed through 0, .*; \d+ us",
            rf"broadcast #4 {{}} starts: {own}",
            rf"broadcast #4 {{}} ends: {own}, {transport}; failed: rank 0 passed 1 x .*",
        ]
        for line, pattern in zip(lines, wanted, strict=True):
            assert re.fullmatch(f"rank {rank}: " + pattern.format('in group "tp"'), line), line


def logged_messages(rank, size):
    """The group's ranks 0 and 1 are the job's last two. It has no description."""
    with log.captured() as written:
        group = dist.new_group([size - 2, size - 1], pg_options=Options(log="debug"))
        if rank < size - 2:
            return None
        if rank == size - 2:
            dist.send(torch.ones(5), size - 1, group, tag=7)
        else:
            dist.recv(torch.ones(5), None, group, tag=7)
        name = group.group_name
        dist.destroy_process_group(group)
        return [
            re.sub(r"\d+ us", "T us", line).replace(f'"{name}"', "G") for line in written.lines()
        ]


@pytest.mark.min_ranks(3)
@pytest.mark.pools("shm")
def test_messages_are_logged_with_global_ranks_under_one_name(ranks):
    *_, (made, *sent), received = ranks.run(logged_messages)
    first, second = ranks.size - 2, ranks.size - 1
    assert made.startswith(f"rank {first}: made group G of ranks {first}-{second}: shm")
    assert sent == [
        f"rank {first}: send to rank {second} with tag 7 in group G starts: 5 x float32",
        f"rank {first}: send to rank {second} with tag 7 in group G ends: 5 x float32; T us",
    ]
    assert received == [
        f"rank {second}: recv from any rank with tag 7 in group G starts: 5 x float32",
        f"rank {second}: recv from rank {first} with tag 7 in group G ends: 5 x float32; T us",
    ]


@pytest.mark.pools("cluster")
def test_names_the_hosts_and_both_transports(peers):
    made, _, summed, *_ = peers.run(logged, "debug")[0]
    hosts = {3: "1 to 2 ranks ([0], [1, 2])", 4: "2 ranks ([0, 3], [1, 2])"}[peers.size]
    assert f"on 2 hosts of {hosts}: shm+gloo (the ranks are on 2 hosts" in made
    assert "x float16, shm+gloo, two-level pairwise, " in summed


@pytest.mark.pools("shm")
@pytest.mark.parametrize(("level", "lines"), [(None, 0), ("0", 0), ("info", 1)])
def test_other_levels(peers, level, lines):
    assert sum(map(len, peers.run(logged, level))) == lines


def first_call(lines):
    return next(line for line in lines if 'all_reduce #1 in group "tp" ends' in line)


@pytest.mark.pools("agreeing", "staging")
def test_names_the_route_of_a_gpu(peers):
    route = {"agreeing": "nccl, native", "aware": "mpi with device pointers, two-shot"}
    route["staged_cluster"] = "shm+gloo through pinned memory, two-level pairwise"
    line = first_call(peers.run(logged, "debug")[1])
    assert route.get(peers.name, " through pinned memory, two-shot") in line


@pytest.mark.pools("mpi", "aware", "staged_mpi")
def test_names_a_sum_that_mpi_does_in_float32(peers):
    route = {"aware": " with device pointers", "staged_mpi": " through pinned memory"}
    line = first_call(peers.run(logged, "debug", "native")[1])
    assert f"x float16, mpi{route.get(peers.name, '')}, native in float32, " in line
