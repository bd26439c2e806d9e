"""What NCCL is asked to do for `dtype` and `wire_dtype`, on one host and on several."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
import test_conversions
from support import device, nccl
from support.launch import Plain
from support.pool import Pool, group_with
from support.tensors import ramp

pytestmark = [pytest.mark.mock, pytest.mark.xdist_group("eight on NCCL")]

SIZE = 8
COUNT = 1 << 15
BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(scope="module")
def eight(device_env):
    with Pool(Plain(), SIZE, {"DENSECOLL_CUDA": "nccl", **device_env}) as pool:
        yield pool


@pytest.mark.parametrize("form", ["reduce_scatter", "all_reduce"])
@settings(max_examples=12)
@given(data=st.data())
def test_random_case_on_two_hosts(eight, form, data):
    case = data.draw(test_conversions.cases(form, SIZE))
    workspace = "64K" if case.workspace == "3K" else "16M"
    case = replace(case, hosts="aaaabbbb", workspace=workspace, reduce="auto")
    eight.run(test_conversions.run_case, case)


def on_device(values):
    return device.Twin(values).view_like(values)


def calls_and_memory(rank, size, hosts):
    """For each function: the bytes of each kind of NCCL's calls, and the most that is allocated."""
    group = group_with(hosts=hosts, workspace="32K")
    x, half = on_device(ramp(rank, COUNT)), on_device(ramp(rank, COUNT, dtype=BF16))
    part, found = on_device(ramp(rank, COUNT // size)), []
    for call in [
        lambda: collectives.reduce_scatter(half, out=part, dtype=FP32, group=group),
        lambda: collectives.all_reduce(x, out=x, wire_dtype=BF16, group=group),
        lambda: collectives.all_gather(half[: COUNT // size], out=x, dtype=FP32, group=group),
    ]:
        call()
        nccl.take_calls()
        memory, moved = device.added_memory(call), {}
        for kind, count in nccl.take_calls():
            moved[kind] = moved.get(kind, 0) + count * size
        found.append((moved, memory))
    return found


HALVES, FLOATS = 2 * COUNT, 4 * COUNT
WIDENED = {"ReduceScatter": FLOATS, "AllGather": HALVES}


@pytest.mark.parametrize(
    ("hosts", "scattered", "reduced"),
    [
        ("aaaaaaaa", {"AlltoAll": HALVES}, {"AlltoAll": HALVES, "AllGather": HALVES}),
        # Each link carries 12 parts of bfloat16, where a ring of float32 would carry 7 of that.
        ("aabbccdd", {"AlltoAll": HALVES}, WIDENED),
        ("aaaabbbb", {"ReduceScatter": FLOATS}, WIDENED),
    ],
)
def test_the_form_with_fewer_bytes_on_a_link_runs_within_the_workspace(
    eight, hosts, scattered, reduced
):
    for found in eight.run(calls_and_memory, hosts):
        assert [moved for moved, _ in found] == [scattered, reduced, {"AllGather": HALVES}]
        assert max(memory for _, memory in found) <= 32 << 10
