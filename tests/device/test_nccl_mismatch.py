"""Ranks that make different calls on NCCL, where no agreement precedes a call."""

import datetime
import re

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import Options
from collectives._torch import nccl2_factory
from support import device, launch, nccl
from support.operands import backend_of, small_group, synchronize
from support.pool import eventually
from support.programs import say, start
from support.tensors import all_gather_flat

pytestmark = pytest.mark.mock
on_nccl = pytest.mark.pools("nccl")
DIFFER = "the ranks made different calls on NCCL. "


def on_gpu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to(device.here())


def gather(group, flat):
    size = dist.get_world_size()
    if flat:
        all_gather_flat(on_gpu(4 * size), on_gpu(4), group)
    else:
        dist.all_gather([on_gpu(4) for _ in range(size)], on_gpu(4), group)


def gather_uneven(group, odd):
    counts = [2 + odd, *[4] * (dist.get_world_size() - 1)]
    dist.all_gather([on_gpu(n) for n in counts], on_gpu(counts[dist.get_rank()]), group)


def all_to_all(group, odd):
    size = dist.get_world_size()
    inputs = [on_gpu(4 + odd), *[on_gpu(4) for _ in range(size - 1)]]
    dist.all_to_all([on_gpu(4) for _ in range(size)], inputs, group)


def coalesced(group, odd):
    with dist._coalescing_manager(group):
        for count in (4, 4 + odd):
            dist.distributed_c10d.all_reduce(on_gpu(count), group=group)


def refused(group, odd):
    if not odd:
        return dist.all_reduce(on_gpu(4), group=group)
    with pytest.raises(dist.DistBackendError, match="overlap"):
        dist.all_reduce(on_gpu(1).expand(4), group=group)


def captured(group, odd):
    x = on_gpu(4 + odd)
    device.captured(lambda: dist.all_reduce(x, group=group))


def captured_alone(group, odd):
    x = on_gpu(4)
    (device.captured if odd else lambda call: call())(lambda: dist.all_reduce(x, group=group))


def message(group, odd, batched=False):
    if dist.get_rank() < 2:
        op = dist.P2POp(dist.isend if odd else dist.irecv, on_gpu(4 + odd), 1 - odd, group)
        dist.batch_isend_irecv([op]) if batched else op.op(op.tensor, op.peer, group)


# Rank 1 is the odd one, and "~" stands for the others. The group has made one call before.
CASES = {
    "In all_reduce #2, rank 1 passed 5 x float32, ~ passed 4 x float32.": lambda group, odd: (
        dist.all_reduce(on_gpu(4 + odd), group=group)
    ),
    "rank 1 passed 4 x int32, ~ passed 4 x float32.": lambda group, odd: dist.all_reduce(
        on_gpu(4, dtype=torch.int32 if odd else torch.float32), group=group, async_op=True
    ),
    "rank 1 passed 0 x float32, ~ passed 4 x float32.": lambda group, odd: dist.all_reduce(
        on_gpu(0 if odd else 4), group=group
    ),
    "rank 1 passed 4 x float32 with MAX, ~ passed 4 x float32 with SUM.": lambda group, odd: (
        dist.all_reduce(on_gpu(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, group)
    ),
    "rank 1 passed 4 x float32 with root 1, ~ passed 4 x float32 with root 0.": lambda group, odd: (
        dist.broadcast(on_gpu(4), int(odd), group)
    ),
    "In call #2, rank 1 called broadcast, ~ called all_reduce.": lambda group, odd: (
        dist.broadcast(on_gpu(4), 0, group) if odd else dist.all_reduce(on_gpu(4), group=group)
    ),
    "In call #2, rank 1 called barrier, ~ called all_reduce.": lambda group, odd: (
        dist.barrier(group) if odd else dist.all_reduce(on_gpu(4), group=group)
    ),
    "per rank in the flat form, ~ passed 4 x float32 per rank in the list form.": gather,
    "rank 1 passed [3, 4": gather_uneven,
    "rank 1 sends 5 x float32 to rank 0, which expects 4.": all_to_all,
    "to go in chunks, ~ passed": lambda group, odd: (
        collectives.all_to_all(on_gpu(1, 4 * dist.get_world_size()), 1, 1, group=group)
        if odd
        else dist.all_to_all_single(*on_gpu(2, 4 * dist.get_world_size()), group=group)
    ),
    "The lists must match in size and dtype, tensor by tensor.": coalesced,
    "rank 1 passed shape [4, 2] with dim 0; ~ passed shape [2, 4] with dim 0.": lambda group, odd: (
        collectives.all_gather(on_gpu(4, 2) if odd else on_gpu(2, 4), group=group)
    ),
    "rank 1 passed bad arguments to all_reduce and raised the reason, ~ passed 4 x": refused,
    "#2, rank 1 passed 5 x float32, ~ passed 4 x float32.": captured,
    "rank 1 passed 4 x float32 in a graph capture, ~ passed 4 x float32 eagerly.": captured_alone,
    "In message #1 between them, rank 1 sent 5 x float32, but rank 0 expected 4 x": message,
    "rank 1 sent 5 x float32, but rank 0 expected 4 x float32.": lambda group, odd: message(
        group, odd, batched=True
    ),
}


def connected_group(**options):
    group = small_group(**options)
    synchronize()
    dist.barrier()
    return group


def error_of(*calls):
    with pytest.raises(dist.DistBackendError) as raised:
        for call in calls:
            call()
    return str(raised.value)


def mismatch_before_a_barrier(rank, size, text, options):
    group, aborts = connected_group(**options), nccl.aborts()
    with device.mock.skipping_nccl():  # The calls end at once, and with wrong values.
        error = error_of(lambda: CASES[text](group, rank == 1), lambda: dist.barrier(group))
    eventually(lambda: nccl.aborts() > aborts)
    later = error_of(lambda: dist.all_reduce(on_gpu(4), group=group))
    dist.destroy_process_group(group)
    return error, later


def check_mismatch(peers, text, **options):
    others = ", ".join(["0", *(["2"] if peers.size == 3 else ["2-3"])])
    for errors in peers.run(mismatch_before_a_barrier, text, options):
        for error in errors:
            assert DIFFER in error and text.replace("~", f"ranks {others}") in error


@on_nccl
@pytest.mark.min_ranks(3)
@pytest.mark.parametrize("text", CASES)
def test_every_rank_is_told_who_passed_what_by_the_next_barrier(peers, text):
    check_mismatch(peers, text)


@on_nccl
@pytest.mark.min_ranks(3)
@pytest.mark.parametrize("options", [{"cpu": "gloo"}, {"agree": "always"}], ids=str)
@pytest.mark.parametrize("function", ["called barrier", "between them"])
def test_the_check_also_runs_over_gloo_and_beside_an_agreement(peers, function, options):
    check_mismatch(peers, next(text for text in CASES if function in text), **options)


def stuck_in_nccl(rank, size, then):
    group, aborts = connected_group(), nccl.aborts()
    work = dist.all_reduce(on_gpu(4 + rank), group=group, async_op=True)
    if then == "destroy":
        error = error_of(lambda: dist.destroy_process_group(group))
    elif then == "wait":
        error = error_of(lambda: work.wait(datetime.timedelta(seconds=60)))
    else:  # A program that waits for the GPU makes no call, and only an abort releases it.
        eventually(lambda: nccl.aborts() > aborts)
        error = error_of(work.wait)
    dist.destroy_process_group(group)
    return error, nccl.aborts() - aborts


@on_nccl
@pytest.mark.parametrize("then", ["nothing", "wait", "destroy"])
def test_a_stuck_communicator_is_aborted(peers, then):
    for error, aborts in peers.run(stuck_in_nccl, then):
        assert f"{DIFFER}In all_reduce #2, rank 0 passed 4 x float32, rank 1 passed 5" in error
        assert aborts == 1


def one_call_too_many(rank, size, peers_leave):
    group = connected_group()
    error = None
    if rank == 1:
        backend_of(group).set_timeout(datetime.timedelta(seconds=60 if peers_leave else 0.2))
        call = lambda: dist.all_reduce(on_gpu(4), group=group)  # noqa: E731
        error = error_of(call, lambda: dist.destroy_process_group(group))
    if not peers_leave:
        dist.all_gather_object([None] * size, None)
    try:
        dist.destroy_process_group(group)
    except dist.DistBackendError as also:  # A peer that has not left yet is told too.
        assert DIFFER in str(also)
        dist.destroy_process_group(group)
    return error


@on_nccl
def test_a_call_that_the_peers_left_without_making_raises(peers):
    error = peers.run(one_call_too_many, True)[1]
    assert re.search(r"Rank 1 called all_reduce #2, but rank \d destroyed the group", error)


@on_nccl
def test_destroying_waits_for_the_peers_calls_only_until_the_timeout(peers):
    error = peers.run(one_call_too_many, False)[1]
    assert "reached the timeout of 200 ms waiting for all others to call all_reduce #2" in error


def runs_ahead(rank, size):
    """The others make no call until rank 1 has made all of its own."""
    group, x, aborts = connected_group(), on_gpu(4), nccl.aborts()
    for turn in (rank == 1, rank != 1):
        with device.mock.skipping_nccl():
            for _ in range(3000 if turn else 0):
                dist.all_reduce(x, group=group)
            synchronize()
        dist.all_gather_object([None] * size, None)
    dist.barrier(group)
    dist.destroy_process_group(group)
    return nccl.aborts() - aborts


@on_nccl
def test_a_caller_never_waits_for_its_peers(peers):
    assert not any(peers.run(runs_ahead))


def lawful_differences(rank, size):
    group, aborts = connected_group(), nccl.aborts()
    if rank == 0:  # It declares a shape, which the others do not.
        collectives.all_gather(on_gpu(2, 4), group=group)
    else:
        all_gather_flat(on_gpu(8 * size), on_gpu(8), group)
    dist.all_reduce(on_gpu(4, 2).t() if rank else on_gpu(8), group=group, async_op=rank == 1)
    dist.all_reduce(on_gpu(4), dist._make_nccl_premul_sum(rank + 1.0), group)
    # Before torch 2.15, single messages and batches have a communicator each, and no common order.
    if rank < 2 and not nccl2_factory():
        post = dist.isend if rank else dist.irecv
        post(on_gpu(1), 1 - rank, group).wait()  # This makes the pair's communicator.
        dist.batch_isend_irecv([dist.P2POp(post, on_gpu(1), 1 - rank, group)])[0].wait()
        calls = [
            lambda: post(on_gpu(3), 1 - rank, group),
            lambda: dist.batch_isend_irecv([dist.P2POp(post, on_gpu(5), 1 - rank, group)])[0],
        ]
        for work in [call() for call in (reversed(calls) if rank else calls)]:
            work.wait()
    dist.barrier(group)
    dist.destroy_process_group(group)
    return nccl.aborts() - aborts


@on_nccl
def test_lawful_differences_pass(peers):
    assert not any(peers.run(lawful_differences))


def unchecked(rank, size):
    calls = []
    for agree in ("auto", "off"):
        group = small_group(agree=agree)
        x = on_gpu(2, 30, 30, 3).permute(0, 3, 1, 2)
        before = collectives.info(group).cuda.packed_bytes
        nccl.take_calls()
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        packed = collectives.info(group).cuda.packed_bytes - before
        calls.append((nccl.take_calls(), packed))
        if agree == "off":
            with device.mock.skipping_nccl():
                dist.all_reduce(on_gpu(4 + rank), group=group)
            dist.barrier(group)
        dist.destroy_process_group(group)
    return calls


@on_nccl
def test_turning_the_check_off_changes_nothing_on_the_wire(peers):
    for checked, off in peers.run(unchecked):
        assert checked == off and off[1] > 0


def ends_after(difference, thread_level):
    if thread_level:
        import mpi4py

        mpi4py.rc.thread_level = thread_level
        from mpi4py import MPI  # noqa: F401
    device.install()
    rank = start(pg_options=Options(cuda="nccl"))
    dist.all_reduce(on_gpu(4))
    synchronize()
    with device.mock.skipping_nccl():
        dist.all_reduce(on_gpu(4 + difference * rank))
    say("the program has ended")


@pytest.mark.parametrize(
    ("launcher", "thread_level"), [("gloo", None), ("mpi", None), ("mpi", "funneled")]
)
@pytest.mark.parametrize("difference", [0, 1])
def test_a_job_that_ends_at_once_exits_with_0_only_if_its_calls_matched(
    any_mpi, device_env, launcher, thread_level, difference
):
    launcher = any_mpi if launcher == "mpi" else launch.Plain(launcher)
    ended = launcher.run(2, *launch.job(ends_after, difference, thread_level), env=device_env)
    assert (ended.status != 0) == difference, ended.output
    assert ended.output.count("the program has ended") == 2
    named = "rank 0 passed 4 x float32, rank 1 passed 5 x float32."
    assert (named in ended.output) == difference
