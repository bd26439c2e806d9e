"""collectives.dtensor.redistribute: values, gradients, layouts, memory and compiled code."""

import functools
import itertools
import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

import collectives
from support import dtensors, models
from support.dtensors import noise, placements, spread

pytestmark = pytest.mark.models(usually="shm-2,gloo-4")


def redistribute(x, placed):
    return collectives.dtensor.redistribute(x, placements(placed))


def assert_is(got, whole, placed):
    """Compares this rank's own shard, so that replicas which differ cannot hide."""
    assert got.placements == placements(placed)
    assert got.shape == whole.shape
    settled = [p if isinstance(p, int) else "R" for p in placed]
    local = got.detach().redistribute(placements=placements(settled)).to_local()
    torch.testing.assert_close(local, spread(whole, got.device_mesh, settled).to_local())


def changes(mesh, *choices):
    """Each pair of placements in which no axis becomes partial."""
    every = list(dtensors.every_placement(mesh, *choices))
    for before, after in itertools.product(every, every):
        if all(
            a == b or isinstance(a, int) or a == "R" for b, a in zip(before, after, strict=True)
        ):
            yield before, after


@models.computing()
def every_change(rank, size):
    # On four ranks, nested or not, 5 leaves an empty shard. 1 and 0 leave one on any number.
    wholes = [
        noise(5, 7, 3),
        noise(2, 5, 3, 1).permute(0, 3, 1, 2),
        noise(3, 8, 4).permute(2, 1, 0),
        noise(3, 0, 2),
    ]
    for mesh in dtensors.meshes():
        for turn, (before, after) in enumerate(changes(mesh, 0, 1, 2, "R", "sum")):
            for whole in wholes if mesh.ndim == 1 else [wholes[turn % 7 % 4]]:
                x = spread(whole, mesh, before).requires_grad_()
                kept = x.to_local().detach().clone()
                got = redistribute(x, after)
                assert_is(got, whole, after)
                assert torch.equal(x.to_local(), kept)
                # The gradient need not be placed as the result is.
                arrives = [(0, "sum", "R", 2, 1)[(turn + 2 * a) % 5] for a in range(mesh.ndim)]
                (gradient,) = torch.autograd.grad(got, x, spread(whole + 1, mesh, arrives))
                pairs = zip(before, arrives, strict=True)
                assert_is(gradient, whole + 1, ["R" if b == "sum" != a else b for b, a in pairs])


def test_every_change_and_its_gradient(ranks):
    ranks.run(every_change)


@models.computing()
def kinds_of_tensors(rank, size):
    for mesh in dtensors.meshes():
        whole = noise(5, 3, 2)
        for op, after in itertools.product(("avg", "max"), (0, "R")):
            got = redistribute(spread(whole, mesh, [op] * mesh.ndim), [after] * mesh.ndim)
            assert_is(got, whole, [after] * mesh.ndim)
        scalar = redistribute(spread(noise(), mesh, ["sum"] * mesh.ndim), ["R"] * mesh.ndim)
        assert_is(scalar, noise(), ["R"] * mesh.ndim)
        for tensor in (whole > 0, whole.bfloat16(), torch.complex(whole, -whole)):
            x = spread(tensor, mesh, [0] * mesh.ndim)
            for after, means in [(-2, 1), ("R", "R")]:
                got = redistribute(x, [after] * mesh.ndim).to_local()
                assert torch.equal(got, spread(tensor, mesh, [means] * mesh.ndim).to_local())
        x = spread(whole, mesh, [0] * mesh.ndim)
        for view in (lambda t: t[..., ::2], lambda t: t[..., :1].expand(5, 3, 4)):
            assert_is(redistribute(view(x), [1] * mesh.ndim), view(whole), [1] * mesh.ndim)
        pending = x.redistribute(placements=placements(["R"] * mesh.ndim), async_op=True)
        assert_is(redistribute(pending, [1] * mesh.ndim), whole, [1] * mesh.ndim)

        cubes = (redistribute(x.requires_grad_(), [1] * mesh.ndim) ** 3).sum()
        (first,) = torch.autograd.grad(cubes, x, create_graph=True)
        assert_is(torch.autograd.grad(first.sum(), x)[0], 6 * whole, [0] * mesh.ndim)


def test_ops_dtypes_views_and_second_derivatives(ranks):
    ranks.run(kinds_of_tensors)


def planning(rank, size):
    """Plans for a mesh of 2 x 3 x 2, followed on the indices that each of its ranks would hold."""
    from collectives.dtensor import _plan, _reshard
    from collectives.dtensor._plan import PARTIAL, REPLICATED

    sizes = (2, 3, 2)
    call = _reshard._Call((13, 25), (), (), "", sizes, (), (), False, ())

    @functools.cache
    def held(state, at):
        return set(itertools.product(*call.block(state, at)))

    ranks = list(itertools.product(*map(range, sizes)))
    sources = itertools.product((0, 1, REPLICATED, PARTIAL), repeat=3)
    targets = itertools.product((0, 1, REPLICATED), repeat=3)
    for state, target in list(itertools.product(sources, targets))[rank::size]:
        in_result = False
        for axis, following in _plan.steps(state, target, sizes):
            for at in ranks:
                group = [(*at[:axis], index, *at[axis + 1 :]) for index in range(sizes[axis])]
                assert held(following, at) <= set().union(*(held(state, peer) for peer in group))
            assert not in_result or following[axis] == REPLICATED, "only those work in place"
            in_result = _plan.lies_within(following, target)
            assert in_result == all(held(following, at) <= held(target, at) for at in ranks)
            state = following
        assert state == target


@pytest.mark.models(usually="shm-2")
def test_plans_for_a_mesh_of_three_dimensions(ranks):
    ranks.run(planning)


def allocated_by(call, *arguments):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        result = call(*arguments)
    return result, sum(max(0, event.self_cpu_memory_usage) for event in profile.events())


def memory_and_layout(rank, size):
    whole = noise(2, 41, 37, 11).permute(0, 3, 1, 2)
    cases = {
        1: [([1], [2]), ([3], ["R"]), (["sum"], [2]), (["avg"], ["R"])],
        2: [
            ([1, 2], [1, 3]),
            ([1, 2], ["R", "R"]),
            ([2, 2], ["R", "R"]),
            ([1, 2], [2, 1]),
            ([2, 2], [3, 3]),
            (["sum", "sum"], [2, "R"]),
            (["sum", "sum"], [2, 2]),
            (["sum", 1], ["R", 2]),
        ],
    }
    for mesh in dtensors.meshes():
        for before, after in cases[mesh.ndim]:
            x = spread(whole, mesh, before).requires_grad_()
            gradient = spread(whole, mesh, after)
            torch.autograd.grad(redistribute(x, after), x, gradient)  # Makes the workspace.
            got, forward = allocated_by(redistribute, x, after)
            (back,), backward = allocated_by(torch.autograd.grad, got, x, gradient)
            assert forward == got.to_local().nbytes, (before, after)
            if (before, after) != (["avg"], ["R"]):  # That gradient stays where it is.
                assert backward == back.to_local().nbytes, (before, after)
            for tensor in (got, got.to_local(), back, back.to_local()):
                assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.pools("shm", "gloo")
def test_only_the_result_is_allocated_and_it_keeps_the_layout(ranks):
    ranks.run(memory_and_layout)


@models.computing()
def unusual_meshes(rank, size):
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    whole, grid = noise(8, 5), dtensors.meshes()[-1]
    strided = [_StridedShard(0, split_factor=2), Shard(0)]  # As FSDP2 over tensor parallel has.
    x = distribute_tensor(whole, grid, strided, src_data_rank=None).requires_grad_()
    got = redistribute(x, [1, 0])
    assert_is(got, whole, [1, 0])
    got.backward(got.detach())
    assert torch.equal(x.grad.to_local(), x.to_local())
    assert torch.equal(collectives.dtensor.redistribute(got, strided).to_local(), x.to_local())

    # An axis that takes no part may have shards of any size.
    rows = whole[:6] if grid.get_local_rank(0) else whole[6:]
    shards = placements([0, "sum"])
    x = DTensor.from_local(rows, grid, shards, shape=whole.shape, stride=whole.stride())
    assert torch.equal(redistribute(x, [0, "R"]).to_local(), 2 * rows)

    # This mesh's ranks are not in order, so it goes one axis at a time.
    table, names = grid.mesh.t().contiguous(), ("down", "across")
    groups = [grid.get_group(1), grid.get_group(0)]
    turned = DeviceMesh.from_group(groups, grid.device_type, table, mesh_dim_names=names)
    for before, after in changes(turned, 0, 1, "R", "sum"):
        assert_is(redistribute(spread(whole[:5], turned, before), after), whole[:5], after)


@pytest.mark.models(usually="gloo-4", size=4)
def test_strided_shards_irregular_shards_and_a_transposed_mesh(ranks):
    ranks.run(unusual_meshes)


@models.computing()
def beside_the_programs_calls(rank, size):
    """A call on the default group comes first on rank 0 and last elsewhere, as a thread's may."""
    whole, grid, total = noise(6, 5), dtensors.meshes()[-1], torch.tensor([rank + 1])
    for before, after in ([0, 1], [1, 0]), (["sum", "sum"], [0, 1]):
        early = dist.all_reduce(total, async_op=True) if rank == 0 else None
        assert_is(redistribute(spread(whole, grid, before), after), whole, after)
        (early or dist.all_reduce(total, async_op=True)).wait()
    assert total.item() == size * sum(range(size + 1))


@pytest.mark.pools("host")
@pytest.mark.models(usually="gloo-4", size=4)
def test_the_default_group_is_left_to_the_program(ranks):
    ranks.run(beside_the_programs_calls)


@models.computing()
def refusing(rank, size):
    from torch.distributed.tensor import DTensor, Shard

    whole, mesh = noise(4, 3), dtensors.meshes()[0]
    x = spread(whole, mesh, [0])
    with pytest.raises(TypeError, match="x must be a DTensor"):
        redistribute(whole, [0])
    for wrong in (Shard(0), [0], None):
        with pytest.raises(TypeError, match="placements must be a list"):
            collectives.dtensor.redistribute(x, wrong)
    with pytest.raises(ValueError, match="placements has 2 entries"):
        redistribute(x, [0, 1])
    with pytest.raises(IndexError, match="x has 2 dimensions"):
        redistribute(x, [2])
    with pytest.raises(RuntimeError, match="Can not redistribute from"):  # torch's own error.
        redistribute(x, ["max"])
    local = whole if rank == 0 else x.to_local()
    bad = DTensor.from_local(local, mesh, x.placements, shape=x.shape, stride=x.stride())
    error, words = (ValueError, "shard on this rank") if rank == 0 else (dist.DistError, "rank 0")
    with pytest.raises(error, match=words):
        redistribute(bad, [1])
    assert_is(redistribute(x, [1]), whole, [1])


@pytest.mark.pools("host", "agreeing", "staging")  # On "nccl", the peers learn of it later.
def test_bad_arguments_are_named(peers):
    peers.run(refusing)


@models.computing()
def compiling(rank, size):
    mesh, functions = dtensors.meshes()[-1], collectives.dtensor

    def block(x):
        x = redistribute(x.sin(), [2] * mesh.ndim)
        x = functions.interpolate(x.cos(), scale_factor=2, mode="bilinear")
        x = functions.squeeze(redistribute(x, [0] * mesh.ndim), 0)
        return redistribute(x.sin(), [-1] * mesh.ndim)

    def checkpointed(x):
        return checkpoint(block, x, use_reentrant=False)

    whole = noise(1, 3, 5, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    want = torch.nn.functional.interpolate(whole.sin().cos(), scale_factor=2, mode="bilinear")
    want = want[0].sin()
    (gradient,) = torch.autograd.grad(want, whole, want)
    for function in (block, checkpointed):
        torch.compiler.reset()
        x = spread(whole, mesh, [1] * mesh.ndim).requires_grad_()
        got = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
        assert_is(got, want.detach(), [2] * mesh.ndim)
        assert_is(torch.autograd.grad(got, x, got.detach())[0], gradient, [1] * mesh.ndim)


@pytest.mark.models(usually="shm-2")
def test_the_functions_compile_into_one_graph(ranks):
    ranks.run(compiling)


def benchmarking(rank, size, path):
    from collectives.bench import arguments, ranks

    words = f"redistribute --dim=0,-1 -b 24K -e 24K -n 1 --layout mixed --json {path}"
    assert ranks.measure(arguments.read(words.split())) == 0


@pytest.mark.models(usually="shm-2")
def test_the_benchmark(peers, tmp_path):
    peers.run(benchmarking, tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["from_dim"], row["to_dim"], row["backend"], row["wrong"]) for row in rows] == [
        (*dims, *contender)
        for dims in [(0, 3), (3, 0)]
        for contender in [("densecoll", 0), ("dtensor", None)]
    ]
