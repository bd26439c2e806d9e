"""Blocking calls with `out`, which skip the dispatcher and reuse the plans of earlier calls."""

import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from collectives._api import _ops
from support.pool import group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Scene, ramp, ramp_sum

only_directly = mock.patch.object(_ops, "call", side_effect=AssertionError("not a direct call"))


def check_each_function(rank, size, shape, dim, layout, step, group):
    everyone, whole_shape = range(size), list(shape)
    whole_shape[dim] *= size

    def whole(sender):
        return ramp(sender + step, *whole_shape)

    parts = [whole(r).chunk(size, dim)[rank] for r in everyone]
    total = sum(map(whole, everyone))
    gathered = torch.cat([ramp(r + step, *shape) for r in everyone], dim)
    for function, dims, x, want in [
        (all_gather, [dim], ramp(rank + step, *shape), gathered),
        (reduce_scatter, [dim], whole(rank), sum(parts)),
        (all_to_all, [dim, 2], whole(rank), torch.cat(parts, 2)),
        (all_reduce, [], whole(rank), total),
    ]:
        scene = Scene(torch.float32)
        out = scene.output(want, layout)
        assert function(scene.input(x, layout), *dims, out=out, group=group) is out
        scene.check()
    x = scene.output(total, layout, before=whole(rank))
    all_reduce(x, out=x, group=group)
    scene.check()


def plans_serve_other_tensors(rank, size):
    """The peers' layouts change from step to step, and with them the wire order of one plan."""
    with only_directly:
        for shape, dim in ((2, 3, 4, 5), 0), ((1, 3, 4, 5), -3), ((2, 3, 70, 90), 1):
            for step, theirs in enumerate([CHANNELS_LAST, CONTIGUOUS, CHANNELS_LAST, NARROWED]):
                group = group_with(workspace="64K") if step == 3 else None
                layout = theirs if rank else CHANNELS_LAST
                check_each_function(rank, size, shape, dim, layout, step, group)


def test_a_plan_serves_other_tensors(ranks):
    ranks.run(plans_serve_other_tensors)


def a_plan_waives_no_check(rank, size):
    memory = ramp(rank, 100)
    for _ in range(2):
        all_reduce(memory[:10], out=memory[50:60])
        all_reduce(memory[:10], out=memory[:10])
    before = memory.clone()
    with pytest.raises(dist.DistBackendError, match="an input and an output that overlap"):
        all_reduce(memory[:10], out=memory[5:15])
    freed = torch.ones(10)
    freed.untyped_storage().resize_(0)
    with pytest.raises(dist.DistBackendError, match="storage has been freed"):
        all_reduce(freed, out=memory[50:60])
    with pytest.raises(ValueError, match="with out has no gradient"):
        all_reduce(torch.ones(10, requires_grad=True), out=memory[50:60])
    with pytest.raises(dist.DistBackendError, match="with MAX"):
        all_reduce(
            memory[:10], out=memory[:10], op=dist.ReduceOp.SUM if rank else dist.ReduceOp.MAX
        )
    with pytest.raises(TypeError, match="op must be"):
        all_reduce(memory[:10], out=memory[:10], op=None)
    assert torch.equal(memory, before)
    all_reduce(torch._neg_view(ramp(rank, 10)), out=memory[50:60])
    assert torch.equal(memory[50:60], -ramp_sum(range(size), 10))
    with torch.inference_mode():
        x = ramp(rank, 10)
        assert torch.equal(all_reduce(x, out=x), ramp_sum(range(size), 10))


def a_lazy_clone_gets_its_own_memory(rank, size):
    x, total = ramp(rank, 64), ramp_sum(range(size), 64)
    for _ in range(2):
        clone, out = torch._lazy_clone(x), torch._lazy_clone(x)
        assert torch.equal(all_reduce(clone, out=clone), total)
        assert torch.equal(all_reduce(x, out=out), total)
        assert torch.equal(x, ramp(rank, 64))


def keeps_its_place_behind_asynchronous_calls(rank, size):
    x, out = ramp(rank, 1000), torch.empty(1000)
    for delay in (0, 0.1):
        time.sleep(delay * rank)
        dist.all_reduce(x.copy_(ramp(rank, 1000)), async_op=True)
        with only_directly:
            all_reduce(x, out=out)
        assert torch.equal(out, size * ramp_sum(range(size), 1000))


def is_profiled_without_the_dispatcher(rank, size):
    x = ramp(rank, 10)
    with torch.profiler.profile() as profile:
        all_reduce(x, out=x)
    # An event of gloo's could end after the profiler has freed its record.
    assert [event.name for event in profile.events()] == ["densecoll:all_reduce"]


def keeps_the_timeout(rank, size):
    group, x = dist.new_group(), ramp(rank, 10)
    all_reduce(x, out=x, group=group)
    group.set_timeout(datetime.timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timeout of 200 ms .* never arrived"):
            all_reduce(x, out=x, group=group)
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.pools("shm", "gloo")
@pytest.mark.parametrize(
    "scenario",
    [
        a_plan_waives_no_check,
        a_lazy_clone_gets_its_own_memory,
        keeps_its_place_behind_asynchronous_calls,
        is_profiled_without_the_dispatcher,
        keeps_the_timeout,
    ],
)
def test_scenario(peers, scenario):
    peers.run(scenario)
