"""The calls that NCCL gets from collectives.all_gather, reduce_scatter and all_to_all."""

import functools

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import Options
from support import device, nccl, tensors
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, ramp, ramp_sum

pytestmark = [pytest.mark.mock, pytest.mark.pools("nccl")]

# A part is several times the workspace, so a call that is staged in chunks shows as several.
BYTES = 8 << 10
OUTERMOST = [((2, 4, 16, 16), 0), ((1, 8, 16, 16), -4)]


def on_device(values, layout=CONTIGUOUS):
    host = tensors.guarded(values.shape, values.dtype, layout, values)
    return device.Twin(host).view_like(host)


def observed(rank, size, shape, dim, layouts, options):
    """For each function and gradient: NCCL's calls, and the bytes staged. Checks the results."""
    group = dist.new_group(pg_options=Options(**{"cuda_workspace": BYTES // 2, **options}))
    dist.all_to_all_single(ramp(0, size), ramp(rank, size), group=group)
    layout, everyone, found = layouts[rank % len(layouts)], range(size), {}

    def observe(name, call, want):
        nccl.take_calls()
        before = collectives.info(group).cuda.staged_bytes
        result = call()
        staged = collectives.info(group).cuda.staged_bytes - before
        found[name] = nccl.take_calls(), staged
        assert torch.equal(result.detach().cpu(), want), name
        return result

    def whole(sender):
        return torch.cat([ramp(sender * size + r, *shape) for r in everyone], dim)

    part = ramp(rank, *shape)
    gathered = torch.cat([ramp(r, *shape) for r in everyone], dim)
    total = ramp_sum([r * size + rank for r in everyone], *shape)
    exchanged = torch.cat([ramp(r * size + rank, *shape) for r in everyone], dim)
    functions = {
        "all_gather": (collectives.all_gather, [dim], part, gathered, whole(rank), total),
        "reduce_scatter": (collectives.reduce_scatter, [dim], whole(rank), total, part, gathered),
        "all_to_all": (collectives.all_to_all, [dim, dim], *[whole(rank), exchanged] * 2),
    }
    for name, (function, dims, x, want, gradient, want_gradient) in functions.items():
        x, gradient = on_device(x, layout).requires_grad_(), on_device(gradient, layout)
        result = observe(name, functools.partial(function, x, *dims, group=group), want)
        backward = functools.partial(result.grad_fn.apply, gradient)
        with torch.no_grad():
            observe(f"{name} gradient", lambda backward=backward: backward()[0], want_gradient)
    dist.destroy_process_group(group)
    return found


def flat_calls():
    gather, scatter = [("AllGather", BYTES)], [("ReduceScatter", BYTES)]
    return {
        "all_gather": gather,
        "all_gather gradient": scatter,
        "reduce_scatter": scatter,
        "reduce_scatter gradient": gather,
    }


@pytest.mark.parametrize(("shape", "dim"), OUTERMOST)
def test_contiguous_tensors_take_one_call_and_no_copy(peers, shape, dim):
    for found in peers.run(observed, shape, dim, [CONTIGUOUS], {}):
        for name, calls in flat_calls().items():
            assert found[name] == (calls, 0)
        for calls, staged in (found["all_to_all"], found["all_to_all gradient"]):
            assert sorted(calls) == sorted([("Send", BYTES), ("Recv", BYTES)] * peers.size)
            assert staged == 0


@pytest.mark.parametrize(("shape", "dim"), OUTERMOST)
def test_the_calls_do_not_depend_on_a_ranks_strides(peers, shape, dim):
    for found in peers.run(observed, shape, dim, [CHANNELS_LAST, CONTIGUOUS, NARROWED], {}):
        for name, calls in flat_calls().items():
            assert found[name][0] == calls


@pytest.mark.parametrize("shape", [(2, 4, 16, 16), (1, 8, 16, 16)])
def test_an_inner_dimension_goes_in_chunks_even_if_it_is_outermost_in_memory(peers, shape):
    layouts = [tensors.Layout.dense(1, 0, 2, 3), CONTIGUOUS, CHANNELS_LAST]
    for found in peers.run(observed, shape, 1, layouts, {}):
        for name in flat_calls():
            assert max(size for _, size in found[name][0]) <= BYTES // 4 // peers.size


def test_with_an_agreement_channels_last_takes_one_call_and_no_copy(peers):
    for found in peers.run(observed, *OUTERMOST[0], [CHANNELS_LAST], {"agree": "always"}):
        for name, calls in flat_calls().items():
            assert found[name] == (calls, 0)


def rows_become_columns(rank, size):
    """A row for each rank is cut along dimension 0, and joined along 1 after a dimension of 1."""
    x, group = on_device(ramp(rank, size, 4, 16, 32)), dist.new_group()
    collectives.all_to_all(x, 0, 0, group=group)
    nccl.take_calls()
    result = collectives.all_to_all(x, 0, 1, group=group)
    want = torch.cat([ramp(r, size, 4, 16, 32)[rank, None] for r in range(size)], 1)
    assert torch.equal(result.cpu(), want)
    calls = nccl.take_calls()
    dist.destroy_process_group(group)
    return calls


def test_all_to_all_between_two_dimensions_is_one_all_to_all(peers):
    assert peers.run(rows_become_columns) == [[("AlltoAll", BYTES)]] * peers.size


def transposes(rank, size, layouts):
    group = dist.new_group(pg_options=Options(cuda_workspace="16K"))
    x = on_device(ramp(rank, 2, 4 * size, 16, 16), layouts[rank % len(layouts)])
    out = collectives.all_to_all(x, 1, 2, group=group)
    nccl.take_calls()
    added = device.added_memory(lambda: collectives.all_to_all(x, 1, 2, out=out, group=group))
    want = torch.cat([ramp(r, 2, 4 * size, 16, 16).chunk(size, 1)[rank] for r in range(size)], 2)
    assert torch.equal(out.cpu(), want)
    return nccl.take_calls(), added


def test_an_inner_all_to_all_makes_one_call_for_each_chunk(peers):
    for calls, added in peers.run(transposes, [CHANNELS_LAST, CONTIGUOUS, NARROWED]):
        assert {name for name, _ in calls} == {"AlltoAll"} and added <= 16 << 10
        assert sum(count for _, count in calls) == BYTES and len(calls) <= 2 * peers.size + 1
