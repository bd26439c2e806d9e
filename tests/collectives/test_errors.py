"""Bad input and ranks that disagree: all raise, nothing is written, and the group stays usable."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

import collectives
from support import device, tensors
from support.tensors import all_gather_flat, ramp, ramp_sum, reduce_scatter_flat

SUM, MAX, BAND = dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.BAND

with_agreement = pytest.mark.pools("host", "staging", "agreeing")


def fails(rank, size, call, group=None):
    """The message of call(memory), which must leave that memory as it was."""
    memory = ramp(rank, 4000)
    with pytest.raises(dist.DistBackendError) as raised:
        call(memory)
    assert torch.equal(memory, ramp(rank, 4000))
    dist.all_reduce(memory, group=group)
    assert torch.equal(memory, ramp_sum(range(size), 4000))
    return str(raised.value)


def freed():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return tensor


def lists(m, size):
    return list(m[: 100 * size].chunk(size))


@device.on_twins
def coalesced(totals):
    dist.group.WORLD.allreduce_coalesced(totals).wait()


BAD_CALLS = {
    "but the group has": lambda m, size: dist.all_gather(lists(m, size + 1), torch.ones(100)),
    "own entry in the output list has 100": lambda m, size: dist.all_gather(
        lists(m, size), torch.ones(99)
    ),
    "own entry in the input list has 100": lambda m, size: dist.reduce_scatter(
        m[-99:], lists(m, size)
    ),
    "the output needs": lambda m, size: all_gather_flat(m[: 100 * size + 1], torch.ones(100)),
    "the input needs": lambda m, size: reduce_scatter_flat(m[:100], torch.ones(100 * size - 1)),
    "both int32 and float32": lambda m, size: all_gather_flat(
        m[: 100 * size], torch.ones(100, dtype=torch.int32)
    ),
    "overlaps itself, as an expanded": lambda m, size: dist.all_reduce(m[:50].expand(2, 50)),
    "an output that overlaps itself": lambda m, size: dist.all_reduce(m.unfold(0, 10, 7)),
    "an input and an output that overlap": lambda m, size: all_gather_flat(
        m[: 100 * size], m[1:101]
    ),
    "exactly this rank's part": lambda m, size: dist.reduce_scatter(
        lists(m, size)[dist.get_rank()].view(10, 10).t(), lists(m, size)
    ),
    "BAND, which means nothing on float32": lambda m, size: dist.all_reduce(m, BAND),
    "AVG, which means nothing on bool": lambda m, size: dist.all_reduce(
        m.view(torch.bool), dist.ReduceOp.AVG
    ),
    "PREMUL_SUM, which means nothing on int32": lambda m, size: dist.all_reduce(
        m.view(torch.int32), tensors.reduce_op("PREMUL_SUM", 2.0)
    ),
    "MAX, which means nothing on complex64": lambda m, size: reduce_scatter_flat(
        m[:100].view(torch.complex64), torch.ones(50 * size, dtype=torch.complex64), MAX
    ),
    "SUM, which means nothing on bits16": lambda m, size: dist.all_reduce(m.view(torch.bits16)),
    "passed root 9": lambda m, size: dist.broadcast(m, group_src=9),
    "2 tensors where one is needed": lambda m, size: dist.group.WORLD.allreduce([m, m]),
    "on meta, for which this build": lambda m, size: dist.group.WORLD._get_backend(
        torch.device("cpu")
    ).allreduce([m.to("meta")]),
    "passed root 7": lambda m, size: dist.reduce(m, group_dst=7),
    "which means nothing on float32": lambda m, size: dist.reduce(m, 0, BAND),
    "a list of 7 tensors": lambda m, size: dist.all_to_all(lists(m, size), [torch.ones(100)] * 7),
    "sends 99 elements to itself, but expects 100": lambda m, size: dist.all_to_all(
        lists(m, size), [torch.ones(99)] * size
    ),
    "overlap. Pass a clone()": lambda m, size: dist.all_to_all_single(m[:120], m[1:121]),
    "that add up to the 120 rows of its input": lambda m, size: dist.all_to_all_single(
        m[:120], torch.ones(120), None, [121] + [0] * (size - 1)
    ),
    "output_split_sizes [-1": lambda m, size: dist.all_to_all_single(
        m[:120], torch.ones(120), [-1, 121, 0, 0][:size]
    ),
    "no dimension to split": lambda m, size: dist.all_to_all_single(m[0], torch.ones(())),
    "tensors 0 and 2 that overlap": lambda m, size: coalesced([m[:10], m[20:30], m[9:11]]),
    "as an expanded tensor does": lambda m, size: coalesced([m[:10], m[20:21].expand(5)]),
    "storage has been freed": lambda m, size: dist.all_reduce(freed()),
}


def bad_call(rank, size, text):
    return fails(rank, size, lambda memory: BAD_CALLS[text](memory, size))


@pytest.mark.parametrize("text", BAD_CALLS)
def test_bad_input(ranks, text):
    for rank, message in enumerate(ranks.run(bad_call, text)):
        assert message.startswith("densecoll: ") and f"rank {rank} " in message
        assert text in message


def one_tensor_for_all_outputs(rank, size):
    return fails(rank, size, lambda m: dist.all_gather([m[:100]] * size, torch.ones(100)))


def test_outputs_that_overlap_each_other(peers):
    assert "outputs 0 and 1 that overlap" in peers.run(one_tensor_for_all_outputs)[0]


def uneven(m, counts):
    return list(m[: sum(counts)].split(counts))


# The last rank makes one call and the others another. `odd` is true on the last.
MISMATCHES = {
    "passed 120 x float32": lambda m, odd, size: dist.all_reduce(m[: 120 if odd else 80]),
    "passed 3 x float32": lambda m, odd, size: dist.all_reduce(m[: 3 if odd else 4000]),
    "passed 0 x float32": lambda m, odd, size: dist.all_reduce(m[: 0 if odd else 5]),
    "passed 4000 x int32": lambda m, odd, size: dist.broadcast(
        m.view(torch.int32) if odd else m, 0
    ),
    "passed 4000 x float32 with MAX": lambda m, odd, size: dist.all_reduce(m, MAX if odd else SUM),
    "passed 4000 x float32 with root 1": lambda m, odd, size: dist.broadcast(m, int(odd)),
    "called barrier": lambda m, odd, size: dist.barrier() if odd else dist.all_reduce(m),
    "passed 7 x float32 per rank": lambda m, odd, size: all_gather_flat(
        m[: (7 if odd else 70) * size], torch.ones(7 if odd else 70)
    ),
    "passed 4000 x float32 with root 0": lambda m, odd, size: dist.reduce(m, int(not odd)),
    "called gather": lambda m, odd, size: (
        dist.gather(m[:5], None, 0) if odd else dist.all_to_all_single(m[:120], torch.ones(120))
    ),
    "sends 6 x float32 to rank 0, which expects 5": lambda m, odd, size: dist.gather(
        torch.ones(5 + odd), uneven(m, [5] * size) if dist.get_rank() == 0 else None, 0
    ),
    "sends 300 x float32 to rank 0, which expects 200": lambda m, odd, size: dist.all_to_all(
        uneven(m, [200] * size), [torch.ones(200 + 100 * (odd and r == 0)) for r in range(size)]
    ),
    "passed int32": lambda m, odd, size: dist.all_to_all_single(
        *(t.view(torch.int32) if odd else t for t in (m[:120], torch.ones(120)))
    ),
    "passed a list of 3 tensors": lambda m, odd, size: coalesced(uneven(m, [9] * (2 + odd))),
    "passed a list of 2 tensors": lambda m, odd, size: coalesced(uneven(m, [900, 9 + odd])),
    "passed [30, 10": lambda m, odd, size: dist.all_gather(
        parts := uneven(m, ([30, 10] if odd else [10, 30]) + [20] * (size - 2)),
        torch.ones_like(parts[dist.get_rank()]),
        async_op=True,
    ).wait(),
}


def mismatch(rank, size, text):
    return fails(rank, size, lambda memory: MISMATCHES[text](memory, rank == size - 1, size))


@pytest.mark.parametrize("text", MISMATCHES)
@with_agreement
def test_mismatch(peers, text):
    if text == "called barrier" and peers.name in ("agreeing", "staged_mpi"):
        pytest.skip("barriers and CUDA tensors take different transports here")
    for message in peers.run(mismatch, text):
        assert f"rank {peers.size - 1} {text}" in message


def bad_on_rank_0(rank, size):
    return fails(rank, size, lambda m: dist.all_reduce(m, BAND if rank == 0 else SUM))


@with_agreement
def test_bad_input_on_one_rank_raises_on_all(peers):
    own, *others = peers.run(bad_on_rank_0)
    assert "means nothing" in own
    assert all("rank 0 passed bad arguments to all_reduce" in message for message in others)


def bad_dim_on_rank_0(rank, size):
    if rank > 0:
        return fails(rank, size, lambda m: collectives.all_gather(m[:10], out=m[-10 * size :]))
    with pytest.raises(IndexError, match="dim is 5"):
        collectives.all_gather(torch.ones(10), 5)
    dist.all_reduce(ramp(rank, 4000))  # The second half of fails().


@pytest.mark.pools("host")
def test_argument_that_the_package_refuses_on_one_rank_raises_on_all(peers):
    for message in peers.run(bad_dim_on_rank_0)[1:]:
        assert "rank 0 passed bad arguments to all_gather" in message


def unreadable_on_rank_0(rank, size):
    with FakeTensorMode():
        fake = torch.ones(4000)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    return fails(rank, size, lambda m: backend.allreduce([m if rank else fake]).wait())


@pytest.mark.pools("shm")
def test_tensor_that_torch_cannot_read_on_one_rank_raises_on_all(peers):
    assert "rank 0 passed bad arguments" in peers.run(unreadable_on_rank_0)[1]


def bad_list_on_the_root(rank, size):
    parts = [torch.ones(100)] * (size + 1) if rank == 0 else None
    return fails(rank, size, lambda m: dist.scatter(m[:100], parts, 0))


@with_agreement
def test_bad_list_on_the_root_raises_on_all(peers):
    own, *others = peers.run(bad_list_on_the_root)
    assert f"a list of {peers.size + 1} tensors" in own
    assert all("rank 0 passed bad arguments to scatter" in message for message in others)


def mismatch_in_named_group(rank, size):
    group = dist.new_group(group_desc="tp")
    dist.all_reduce(torch.ones(1), group=group)
    message = fails(
        rank, size, lambda m: dist.all_reduce(m[: 12 if rank == 1 else 8], SUM, group), group
    )
    dist.destroy_process_group(group)
    return message


@with_agreement
def test_whole_message(peers):
    parties = {
        2: "rank 0 passed 8 x float32, rank 1 passed 12 x float32",
        3: "rank 1 passed 12 x float32, ranks 0, 2 passed 8 x float32",
        4: "rank 1 passed 12 x float32, ranks 0, 2-3 passed 8 x float32",
    }
    want = f'densecoll: all_reduce #2 in group "tp": {parties[peers.size]}.'
    assert peers.run(mismatch_in_named_group) == [want] * peers.size


def mismatch_after_a_second_thread(rank, size):
    group = dist.new_group()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(dist.barrier, group).result() if rank == 1 else dist.barrier(group)
    parts = [torch.ones(9 + (peer != rank)) for peer in range(size)]
    calls = [
        lambda m: dist.all_reduce(m[: 12 if rank == 1 else 8], SUM, group),
        lambda m: collectives.all_gather(m[:6].view(2 + rank % 2, -1), group=group),
        lambda m: dist.all_to_all(uneven(m, [9] * size), parts, group),
    ]
    messages = [fails(rank, size, call, group) for call in calls]
    dist.destroy_process_group(group)
    return messages


@pytest.mark.pools("host")
def test_every_rank_hears_that_two_threads_have_used_the_group(peers):
    for messages in peers.run(mismatch_after_a_second_thread):
        for message in messages:
            assert "Two threads have used this group on rank 1," in message


def group_with_settings(rank, size, workspaces):
    with (
        mock.patch.dict(os.environ, DENSECOLL_WORKSPACE=workspaces[rank > 0]),
        pytest.raises((dist.DistBackendError, ValueError)) as raised,
    ):
        dist.new_group()
    return str(raised.value)


def test_settings_must_match(peers):
    for message in peers.run(group_with_settings, ["1K", "2K"]):
        assert (
            "DENSECOLL_WORKSPACE must be the same on all ranks, but is 1024 on rank 0;" in message
        )


def test_bad_setting_on_one_rank_raises_on_all(peers):
    for message in peers.run(group_with_settings, ["lots", "2K"]):
        assert "DENSECOLL_WORKSPACE is 'lots'" in message
