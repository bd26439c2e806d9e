"""collectives.info(), and what groups cost while they are idle."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import Options
from collectives._transports import _gpu
from support.tensors import all_gather_flat

pytestmark = pytest.mark.pools("host")

BYTES = 1 << 20


def traffic(rank, size, shm_read, strided):
    group = dist.new_group(pg_options=Options(shm_read=shm_read))
    piece = torch.ones(BYTES // 2)[::2] if strided else torch.ones(BYTES // 4)
    all_gather_flat(torch.empty(size * BYTES // 4), piece, group=group)
    route = collectives.info(group).cpu
    dist.destroy_process_group(group)
    return route.transport, route.packed_bytes, route.passed_through_bytes, route.staged_bytes


@pytest.mark.pools("flat")
def test_contiguous_tensors_pass_through(peers):
    name = peers.launcher.env["DENSECOLL_CPU"]
    for transport, packed, passed_through, staged in peers.run(traffic, "on", False):
        if name == "shm" and staged:
            assert "not permitted" in peers.run(reason, "on")[0]
            pytest.skip("this kernel does not permit process_vm_readv")
        assert (transport, packed, staged) == (name, 0, 0)
        # MPI's own all_gather takes the whole output. The others send and receive each block.
        assert passed_through == (peers.size if name == "mpi" else 2 * (peers.size - 1)) * BYTES


def test_strided_tensors_are_packed(peers):
    assert [route[1] for route in peers.run(traffic, "on", True)] == [BYTES] * peers.size


@pytest.mark.pools("shm")
def test_without_reads_shm_stages_each_block_once(peers):
    assert set(peers.run(traffic, "off", False)) == {("shm", 0, 0, BYTES)}


@pytest.mark.pools("shm")
def test_all_ranks_take_the_measured_way_and_its_trials_are_not_counted(peers):
    (route,) = set(peers.run(traffic, "auto", False))
    (why,) = set(peers.run(reason, "auto"))
    reads = "measured faster" in why
    assert route[2:] == ((2 * (peers.size - 1) * BYTES, 0) if reads else (0, BYTES))


def reason(rank, size, on_rank_0):
    group = dist.new_group(pg_options=Options(shm_read=on_rank_0 if rank == 0 else "on"))
    return collectives.info(group).cpu.reason


@pytest.mark.pools("shm")
def test_one_rank_can_turn_reads_off_for_all(peers):
    want = "DENSECOLL_CPU=shm; reading the peers' tensors is turned off"
    assert set(peers.run(reason, "off")) == {want}


def other_groups(rank, size):
    with pytest.raises(ValueError, match="group has the backend gloo"):
        collectives.info(dist.new_group(backend="gloo"))
    if (outside := dist.new_group([0])) == dist.GroupMember.NON_GROUP_MEMBER:
        with pytest.raises(TypeError, match="a process group that this rank belongs to"):
            collectives.info(outside)


@pytest.mark.pools("shm")
def test_groups_that_are_not_ours(peers):
    peers.run(other_groups)


def segments():
    """By inode: the mode, the size and the allocated bytes."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and "memfd:densecoll" in os.readlink(link):
            status = link.stat()
            found[status.st_ino] = status.st_mode & 0o777, status.st_size, status.st_blocks * 512
    return found


def resident():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def hundred_idle_groups(rank, size):
    before, memory, threads = segments(), resident(), len(os.listdir("/proc/self/task"))
    groups = [dist.new_group() for _ in range(100)]
    for group in groups:
        dist.all_reduce(torch.ones(100), group=group)
    added = [segment for inode, segment in segments().items() if inode not in before]
    assert len(added) == 100
    for mode, reserved, allocated in added:
        assert mode == 0o600 and reserved <= 16 << 20 and allocated <= size * (32 << 10)
    assert resident() - memory < 16 << 20
    assert len(os.listdir("/proc/self/task")) <= threads  # So nothing can be using the CPU.
    for group in groups:
        dist.destroy_process_group(group)
    assert segments().keys() == before.keys()


@pytest.mark.pools("shm")
def test_idle_groups_are_private_small_and_have_no_thread(peers):
    peers.run(hundred_idle_groups)


def threads_of_more_groups(rank, size):
    def threads():
        names = [task / "comm" for task in Path("/proc/self/task").iterdir()]
        return sum("gloo" in name.read_text() for name in names)

    before = threads()
    groups = [dist.new_group() for _ in range(5)]
    for group in groups:
        dist.all_reduce(torch.ones(1 << 16), group=group)
    added = threads() - before
    for group in groups:
        dist.destroy_process_group(group)
    return added


@pytest.mark.pools("gloo")
def test_an_idle_gloo_group_has_one_thread(peers):
    assert peers.run(threads_of_more_groups) == [5] * peers.size


def test_the_warning_of_staging_comes_once_and_names_global_ranks():
    _gpu._warn_once.cache_clear()
    with (
        mock.patch.multiple(_gpu, _libmpi=mock.DEFAULT, check_kernels=mock.DEFAULT),
        mock.patch.object(_gpu._cuda_aware, "detect", return_value=(True, "it says yes")),
        pytest.warns(UserWarning) as caught,
    ):
        for global_ranks in [2, 5], [3, 7]:
            members = mock.Mock(**{"label.global_ranks": global_ranks})
            members.exchange = lambda mine: [mine, [False, "it says no", True]]
            settings = {"cuda": "mpi", "mpi_cuda": "auto", "workspace": 1}
            chooser = _gpu.Chooser(members, settings, None, None)
            chooser._ask_mpi()
            reason = chooser.choose(torch.device("cuda"), None, False).reason
            assert f"not CUDA-aware on rank {global_ranks[1]}: it says no" in reason
    assert ["not CUDA-aware on rank 5:" in str(warning.message) for warning in caught] == [True]
