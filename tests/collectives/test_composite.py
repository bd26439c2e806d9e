"""The coalesced forms, `_coalescing_manager`, and sparse all_reduce."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

from support import device, tensors
from support.pool import group_with
from support.tensors import (
    CHANNELS_LAST,
    CONTIGUOUS,
    NARROWED,
    Scene,
    all_gather_flat,
    ramp,
    ramp_sum,
    reduce_scatter_flat,
)

# Runs of small tensors, which are fused, between large and empty ones.
SHAPES = [(1, 1, 1, 1), (2, 3, 5, 7), (0, 3, 2, 2), (2, 3, 70, 90), (1, 2, 3, 4), (3, 3, 3, 3)]
LAYOUTS = [CHANNELS_LAST, NARROWED, CONTIGUOUS]


def each(rank, count):
    """The index, shape and layout of a rank's tensors."""
    return [(i, shape, LAYOUTS[(i + rank) % 3]) for i, shape in enumerate(SHAPES[-count:])]


@device.on_twins
def managed(call, outputs, inputs, async_ops, names_device):
    where = outputs[0].device if names_device else None
    with _coalescing_manager(device=where, async_ops=async_ops) as manager:
        for operands in zip(outputs, *filter(None, [inputs]), strict=True):
            call(*operands)
    manager.wait()


def all_reduce_many(rank, size, count, *how):
    scene = Scene(torch.float16)
    totals = [
        scene.output(
            ramp_sum(range(i, size + i), *shape).half(), layout, ramp(rank + i, *shape).half()
        )
        for i, shape, layout in each(rank, count)
    ]
    managed(dist.all_reduce, totals, None, *how)
    scene.check()


def all_gather_many(rank, size, count, *how):
    scene, outputs, inputs = Scene(torch.float32), [], []
    for i, shape, layout in each(rank, count):
        outputs.append(scene.output(torch.cat([ramp(r + i, *shape) for r in range(size)]), layout))
        inputs.append(scene.input(ramp(rank + i, *shape), LAYOUTS[i % 3]))
    managed(all_gather_flat, outputs, inputs, *how)
    scene.check()


def reduce_scatter_many(rank, size, count, *how):
    scene, outputs, inputs = Scene(torch.float32), [], []
    for i, (rows, *rest), layout in each(rank, count):
        total = ramp_sum(range(i, size + i), size * rows, *rest)
        outputs.append(scene.output(total[rank * rows : (rank + 1) * rows], layout))
        inputs.append(scene.input(ramp(rank + i, size * rows, *rest), LAYOUTS[i % 3]))
    managed(reduce_scatter_flat, outputs, inputs, *how)
    scene.check()


@pytest.mark.parametrize("form", [all_reduce_many, all_gather_many, reduce_scatter_many])
def test_coalescing_manager(ranks, form):
    for how in [(6, False, False), (6, True, True), (1, True, False), (2, False, True)]:
        ranks.run(form, *how)


def all_gather_lists(rank, size):
    scene = Scene(torch.float32)
    inputs = [scene.input(ramp(rank + i, *shape), layout) for i, shape, layout in each(rank, 6)]
    outputs = [
        [scene.output(ramp(r + i, *shape), layout) for i, shape, layout in each(rank + 1, 6)]
        for r in range(size)
    ]

    def gather(outputs, inputs):
        assert len(dist.all_gather_coalesced(outputs, inputs, async_op=True).wait()) == 6 * size

    device.on_twins(gather)(outputs, inputs)
    scene.check()


def dtypes_differ_within_a_list(rank, size):
    dtypes = [torch.float32, torch.int32, torch.int32, torch.bfloat16, torch.float64]
    totals = [ramp(rank, 9, dtype=dtype) for dtype in dtypes]
    device.on_twins(lambda ts: dist.group.WORLD.allreduce_coalesced(ts).wait() and None)(totals)
    assert all(torch.equal(t, ramp_sum(range(size), 9, dtype=t.dtype)) for t in totals)


def other_collectives_under_the_manager(rank, size):
    def both(shared, total):
        with _coalescing_manager(device=shared.device, async_ops=True) as manager:
            dist.broadcast(shared, size - 1, async_op=True)
            dist.all_reduce(total)
        (work,) = manager.works
        assert len(work.get_future().wait()) == 2

    shared, total = ramp(rank, 300, 40).t(), ramp(rank, 5000)
    device.on_twins(both)(shared, total)
    assert torch.equal(shared.t(), ramp(size - 1, 300, 40))
    assert torch.equal(total, ramp_sum(range(size), 5000))


@pytest.mark.parametrize(
    "scenario", [all_gather_lists, dtypes_differ_within_a_list, other_collectives_under_the_manager]
)
def test_scenario(ranks, scenario):
    ranks.run(scenario)


def sparse_of(rank, shape, sparse_dims, dtype):
    """Uncoalesced, with entries that other ranks have too. Rank 1 has none."""
    generator = torch.Generator().manual_seed(rank)
    entries = 0 if rank == 1 else 40 + rank
    indices = [torch.randint(n, (entries,), generator=generator) for n in shape[:sparse_dims]]
    values = tensors.operands((entries, *shape[sparse_dims:]), torch.float64, rank) * 100
    return torch.sparse_coo_tensor(
        torch.stack(indices), values.to(dtype), shape, check_invariants=True
    )


def sparse_all_reduce(rank, size, shape, sparse_dims, dtype, op):
    parts = [sparse_of(r, shape, sparse_dims, dtype) for r in range(size)]
    want = tensors.reduced([part.coalesce().to_dense() for part in parts], op)
    mine = parts[rank].to(device.here()) if device.KIND else parts[rank]
    all_reduce = getattr(dist.all_reduce, "__wrapped__" if device.KIND else "__call__")
    work = all_reduce(mine, tensors.reduce_op(op), group_with(workspace="3K"), async_op=True)
    (result,) = work.get_future().wait()
    for tensor in (result, mine):
        assert tensor.is_coalesced() and tensor.sparse_dim() == sparse_dims
        assert torch.equal(tensor.cpu().to_dense(), want)


@pytest.mark.pools("host", "nccl")
def test_sparse_all_reduce_is_the_dense_one(ranks):
    for case in [
        ((30,), 1, torch.float32, "SUM"),
        ((20, 5, 3), 1, torch.bfloat16, "AVG"),
        ((6, 7, 2), 2, torch.float16, "SUM"),
        ((6, 7), 2, torch.int64, "SUM"),
    ]:
        ranks.run(sparse_all_reduce, *case)


def sparse_errors(rank, size):
    def fails(tensor, op=dist.ReduceOp.SUM):
        before = tensor.clone()
        with pytest.raises(dist.DistBackendError) as raised:
            dist.all_reduce(tensor, op)
        assert torch.equal(tensor.to_dense(), before.to_dense())
        return str(raised.value)

    dense = ramp(rank, 4, 6)
    assert "MAX on a sparse tensor" in fails(dense.to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(dist.DistBackendError, match="uint16, which torch cannot coalesce"):
        dist.all_reduce(dense.to_sparse().to(torch.uint16))
    assert "called sparse all_reduce" in fails(dense if rank else dense.to_sparse())
    assert "sparse dimensions, must match" in fails(dense.to_sparse(1 + (rank > 0)))
    assert "sparse dimensions, must match" in fails((dense.t() if rank else dense).to_sparse())


@pytest.mark.pools("host")
def test_sparse_tensors_that_differ_raise_on_all_ranks(peers):
    peers.run(sparse_errors)


def many_columns(rank, size):
    matrix = ramp(rank, 6, 300)
    columns = list(matrix.t())
    with pytest.raises(dist.DistBackendError, match="passed tensors 171 and 300 that overlap"):
        dist.group.WORLD.allreduce_coalesced([*columns, matrix[1::2, 171]]).wait()
    dist.group.WORLD.allreduce_coalesced(columns).wait()
    assert torch.equal(matrix, ramp_sum(range(size), 6, 300))


@pytest.mark.pools("shm")
def test_one_overlap_among_many_columns_is_found(peers):
    peers.run(many_columns)
