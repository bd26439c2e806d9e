"""Large kernels on torch's intra-op threads."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
import test_conversions
from collectives._bootstrap import _cores
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Scene, ramp


@pytest.mark.parametrize(
    ("own", "others", "share"),
    [
        ("ff", [], 8),
        ("ff", ["ff"], 4),
        ("ff", ["ff", "0f"], 2),
        ("0f", ["f0"], 4),
        ("3", ["3"] * 4, 1),
    ],
)
def test_a_rank_shares_its_cores_with_those_that_may_run_on_them(own, others, share):
    claims = [["here", mask, {}] for mask in (own, *others)] + [["there", own, {}]]
    with mock.patch.object(_cores, "_fewest", None):
        _cores.divide(claims[0], claims)
        assert _cores.spare() == share
        _cores.divide(claims[0], claims[:1])  # A group of this rank alone.
        assert _cores.spare() == share


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/task", {"job/cpu.max": "650000 100000", "job/task/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/outside/the/container",
            {"cpu/cpu.cfs_quota_us": "325000", "cpu/cpu.cfs_period_us": "50000"},
        ),
    ],
)
def test_ranks_share_a_cgroups_quota(monkeypatch, tmp_path, line, files):
    for name, text in {"own": f"4:cpuset:/\n{line}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_cores, "_fewest", None)
    monkeypatch.setattr(_cores.os, "sched_getaffinity", lambda _: range(64))
    own = _cores.claim()
    _cores.divide(own, [own, own, [own[0], own[1], {}]])
    assert _cores.spare() == 3


def spare_after_a_subgroup(rank, size):
    with mock.patch.object(_cores, "_fewest", None):  # As if the default group were gloo's.
        group, _ = dist.new_subgroups(1)
        dist.destroy_process_group(group)
        return _cores.spare()


@pytest.mark.pools("shm")
def test_a_subgroup_does_not_take_the_cores_of_the_other_ranks(peers):
    assert peers.run(spare_after_a_subgroup) == [1] * peers.size


@contextlib.contextmanager
def cores(count):
    """Three threads leave uneven parts."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with mock.patch.object(_cores, "spare", lambda: count):
            yield
    finally:
        torch.set_num_threads(before)


def same_results_on_three_threads(rank, size):
    with cores(3):
        for case in test_conversions.image_cases(size):
            layouts, shape = case.layouts[0], (1, 50, 70, 91)
            if case.layouts[-1] == layouts != (CONTIGUOUS, CONTIGUOUS):
                continue
            test_conversions.run_case(rank, size, replace(case, shape=shape, workspace="15M"))
        values = ramp(rank, 3, 50, 70, 91)
        for layout in CONTIGUOUS, CHANNELS_LAST, NARROWED:
            scene = Scene(torch.float32)
            flat = collectives.pack(scene.input(values, layout))
            collectives.unpack(flat, scene.output(values, layout))
            scene.check()
            assert torch.equal(flat, values.flatten())


@pytest.mark.pools("shm")
def test_threads_change_no_result(ranks):
    ranks.run(same_results_on_three_threads)


def starts_a_team(rank, size, count, async_op):
    """OpenMP gives each calling thread a team of its own, which takes two more threads.

    The group's own thread may start too.
    """
    x = torch.ones(1 << 20)
    with cores(count), ThreadPoolExecutor(1) as pool:
        group = dist.new_group()
        dist.barrier(group, async_op=True).wait()

        def call():
            before = set(os.listdir("/proc/self/task"))
            work = dist.all_reduce(x, group=group, async_op=async_op)
            work and work.wait()
            return len(set(os.listdir("/proc/self/task")) - before)

        started = pool.submit(call).result()
    dist.destroy_process_group(group)
    return started >= 2


@pytest.mark.pools("shm")
@pytest.mark.parametrize(
    ("count", "async_op", "team"), [(3, False, True), (2, False, False), (3, True, False)]
)
def test_only_a_blocking_call_with_spare_cores_uses_threads(peers, count, async_op, team):
    assert peers.run(starts_a_team, count, async_op) == [team] * peers.size
