"""collectives.all_gather, reduce_scatter and all_to_all, and pack and unpack."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import collectives
from collectives import all_gather, all_to_all, reduce_scatter
from collectives.bench.measure import added_memory
from support import models, tensors
from support.models import here
from support.pool import group_with
from support.tensors import CHANNELS_LAST, NARROWED, Layout, Scene, ramp, ramp_sum


@dataclass(frozen=True)
class Case:
    form: str
    dtype: torch.dtype
    shape: tuple  # Of a part, before `sizes` changes it.
    dims: tuple
    sizes: tuple | None
    layouts: tuple  # Of each rank's x.
    out: Layout | None
    op: str


@st.composite
def cases(draw, form, size):
    shape = draw(tensors.shapes(1500)) or (1,)
    dim = st.integers(-len(shape), len(shape) - 1)
    layout = tensors.layouts(len(shape))
    return Case(
        form,
        draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.complex64])),
        shape,
        (draw(dim), draw(dim)),
        draw(st.none() | st.tuples(*[st.integers(0, 4)] * size)),
        (draw(layout),) * size if draw(st.booleans()) else draw(st.tuples(*[layout] * size)),
        draw(st.none() | layout),
        draw(st.sampled_from(["SUM", "AVG"])),
    )


def run_case(rank, size, case):
    (dim, other), scene, everyone = case.dims, Scene(case.dtype), range(size)
    sizes = None if case.form == "all_to_all" else case.sizes
    how = {"group": group_with(workspace="3K", reduce="exact")}

    def part(sender, index):
        shape = list(case.shape)
        shape[dim] = sizes[index] if sizes else shape[dim]
        return tensors.operands(shape, case.dtype, sender * size + index)

    mine, arriving = [part(rank, r) for r in everyone], [part(r, rank) for r in everyone]
    if case.form == "all_gather":
        x, want = mine[rank], torch.cat([part(r, r) for r in everyone], dim)
        how |= {"dim": dim, "sizes": sizes}
    elif case.form == "reduce_scatter":
        x, want = torch.cat(mine, dim), tensors.reduced(arriving, case.op)
        how |= {"dim": dim, "sizes": sizes, "op": tensors.reduce_op(case.op)}
    else:
        x, want = torch.cat(mine, dim), torch.cat(arriving, other)
        how |= {"split_dim": dim, "concat_dim": other}
    x, out = scene.input(x, case.layouts[rank]), case.out and scene.output(want, case.out)
    result = getattr(collectives, case.form)(x, out=out, **how)
    scene.check()
    assert torch.equal(result, want) and (out is None or result is out)
    if out is None and min(x.shape) > 1:
        assert result.permute(case.layouts[rank].order).is_contiguous()


@pytest.mark.parametrize("form", ["all_gather", "reduce_scatter", "all_to_all"])
@given(data=st.data())
def test_random_case(ranks, form, data):
    ranks.run(run_case, data.draw(cases(form, ranks.size)))


def formats_of_thin_shards(rank, size):
    """A shard with one channel, or none, is also contiguous."""
    sizes = [(2 + r) % 3 for r in range(size)]
    for form in (torch.channels_last, torch.contiguous_format):
        whole = torch.zeros(2, sum(sizes) + 1, 3, 4).to(memory_format=form)
        for x in (whole[:, : sizes[rank]], torch.empty(2, 1, 3, 4, memory_format=form)):
            result = all_gather(x, 1, sizes=None if x._base is None else sizes)
            assert result.is_contiguous(memory_format=form)
        for dim in (1, 2, 3):
            shape = [sizes[rank] + 1 if d == dim else 3 for d in range(4)]
            shape[dim] *= rank > 0
            extents = [(n + 1) * (r > 0) for r, n in enumerate(sizes)]
            result = all_gather(torch.empty(shape, memory_format=form), dim, sizes=extents)
            assert result.is_contiguous(memory_format=form)
    z = torch.complex(ramp(0, 3), ramp(1, 3)).conj()
    assert torch.equal(all_gather(z, out=z.new_empty(3 * size)), z.repeat(size))
    assert all_gather(ramp(rank, 4, 8, 1).transpose(1, 2), 1).is_contiguous()
    assert all_gather(ramp(rank, 4, 1).expand(4, 3), 0).is_contiguous()


def bad_arguments(rank, size):
    x, gloo = ramp(rank, 2 * size + 1, 4), dist.new_group(backend="gloo")
    wide = torch.zeros(len(x), 4 * size)
    calls = {
        "dim is 2, but x has 2 dimensions": lambda: all_gather(x, 2),
        "dim is 0, but x has 0": lambda: reduce_scatter(x[0, 0]),
        "dim must be an int": lambda: all_gather(x, (0,)),
        "x must be a tensor": lambda: all_gather([x]),
        "split_dim is -3": lambda: all_to_all(x, -3, 0),
        "concat_dim is 5": lambda: all_to_all(x, 0, 5),
        "along split_dim 0, which": lambda: all_to_all(x, 0, 1),
        "along dim 0, which .* Pass sizes": lambda: reduce_scatter(x),
        "sizes add up to": lambda: reduce_scatter(x, sizes=[2] * size),
        rf"sizes\[{rank}\] is 3, but on that rank x has 4": lambda: all_gather(
            x, 1, sizes=[3] * size
        ),
        "sizes is .* one entry for each": lambda: all_gather(x, 1, sizes=[4] * (size + 1)),
        "sizes is .* none negative": lambda: all_gather(x, 1, sizes=[-4] * size),
        "sizes must be a sequence of ints": lambda: all_gather(x, 1, sizes=[4.0] * size),
        "op must be a torch.distributed.ReduceOp": lambda: reduce_scatter(wide, 1, op="sum"),
        "out has shape": lambda: all_gather(x, 1, out=wide.t()),
        "out is torch.float64 on cpu": lambda: all_gather(x, 1, out=wide.double()),
        "with out has no gradient": lambda: all_gather(x.clone().requires_grad_(), 1, out=wide),
        "group has the backend gloo": lambda: all_gather(x, group=gloo),
        "group must be a process group": lambda: all_gather(x, group=-100),
        "group is a DeviceMesh of 2": lambda: all_gather(
            x, group=init_device_mesh("cpu", (1, size))
        ),
    }
    for text, call in calls.items():
        with pytest.raises((IndexError, TypeError, ValueError), match=text):
            call()
    assert not wide.any()
    with pytest.raises(dist.DistBackendError, match=r"rank 0 passed \[4, 8"):
        all_gather(x[:1], sizes=[1 if r == rank else 2 for r in range(size)])
    dist.destroy_process_group(gloo)


@pytest.mark.pools("shm")
@pytest.mark.parametrize("scenario", [formats_of_thin_shards, bad_arguments])
def test_scenario(peers, scenario):
    peers.run(scenario)


def peak_memory(rank, size):
    x = torch.ones(4, 96, 128, 128).to(memory_format=torch.channels_last)
    calls = [
        lambda: all_gather(x, 1),
        lambda: reduce_scatter(x, 2 - size % 2),
        lambda: all_to_all(x, 1, -1),
    ]
    return [extra - result.nbytes for result, extra in map(added_memory, calls)]


@pytest.mark.pools("shm")
def test_only_the_result_and_the_workspace_are_allocated(peers):
    assert max(map(max, peers.run(peak_memory))) < 16 << 20  # A copy of x would be 24 MiB.


def calls_of(rank, size, group):
    """For each form: the call, and what it gives for a list of every rank's x."""
    sizes = [6 * size - 2 * (size - 1), *[2] * (size - 1)]
    shard = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    average = dist.ReduceOp.AVG
    return [
        (lambda x: all_gather(x, -1, group=group), lambda xs, r: torch.cat(xs, -1)),
        (
            lambda x: all_gather(x[:, shard], 1, group=group, sizes=sizes),
            lambda xs, r: torch.cat([x.split(sizes, 1)[i] for i, x in enumerate(xs)], 1),
        ),
        (
            lambda x: reduce_scatter(x, 1, op=average, group=group, sizes=sizes),
            lambda xs, r: (sum(xs) / size).split(sizes, 1)[r],
        ),
        (
            lambda x: all_to_all(x, 1, 2, group=group),
            lambda xs, r: torch.cat([x.chunk(size, 1)[r] for x in xs], 2),
        ),
    ]


def inputs_of(size, rows=2):
    shape = (rows, 6 * size, 3, 5)
    images = [
        ramp(r, *shape).double().to(here(), memory_format=torch.channels_last) for r in range(size)
    ]
    return [x.requires_grad_() for x in images]


def check_with_gradients(rank, size, call, reference, rows=2):
    def loss(result, r):
        return (result.square() * ramp(r, *result.shape).to(result)).sum()

    xs = inputs_of(size, rows)
    result = call(xs[rank])
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result, reference(xs, rank))
    (want,) = torch.autograd.grad(sum(loss(reference(xs, r), r) for r in range(size)), xs[rank])
    torch.testing.assert_close(torch.autograd.grad(loss(result, rank), xs[rank])[0], want)


@models.computing()
def gradients(rank, size):
    premul = tensors.reduce_op("PREMUL_SUM", rank + 2.0)
    weighted = (
        lambda x: reduce_scatter(x, 1, op=premul),
        lambda xs, r: sum((i + 2) * x for i, x in enumerate(xs)).chunk(size, 1)[r],
    )
    for call, reference in [*calls_of(rank, size, None), weighted]:
        check_with_gradients(rank, size, call, reference)
    x = inputs_of(size)[rank]
    (first,) = torch.autograd.grad(all_gather(x, 1).pow(3).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * size * x)
    with pytest.raises(RuntimeError, match="no gradient when op is MAX"):
        reduce_scatter(x, 1, op=dist.ReduceOp.MAX).sum().backward()
    saved = torch.zeros(size, device=here())
    product = (x.sum() * saved).sum()
    all_gather(saved[:1] + 1, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@models.computing()
def operators_pass_opcheck(rank, size):
    x, name, ops = inputs_of(size)[rank], dist.group.WORLD.group_name, torch.ops.densecoll
    whole, total, check = (0, []), (rank, "SUM", 1.0), torch.library.opcheck
    check(ops.all_gather, (x, *whole, 2, [3] * size, *total, None, name))
    check(ops.reduce_scatter, (x, 1, [6] * size, *whole, rank, "AVG", 1.0, None, name))
    check(ops.all_reduce, (x.float(), *whole, *whole, *total, torch.float16, name))
    check(ops.all_to_all, (x, 1, [6] * size, 3, [5] * size, *total, None, name))


@models.computing()
def compiled(rank, size, backend):
    options = models.QUICK_INDUCTOR if backend == "inductor" else None
    mesh = init_device_mesh(here().type, (size,))
    groups = [None, mesh, dist.group.WORLD, mesh]
    forms = [calls_of(rank, size, group)[i] for i, group in enumerate(groups)]

    def all_forms(x):
        unused = all_gather(x, 0)  # Only rank 0 needs it, but every rank must make the call.
        results = [call(x).sum((1, 2, 3), keepdim=True) for call, _ in forms]
        return sum(results) + (unused.detach().sum() * 0 if rank == 0 else 0)

    def reference(xs, r):
        return sum(plain(xs, r).sum((1, 2, 3), keepdim=True) for _, plain in forms)

    torch.compiler.reset()
    program = torch.compile(all_forms, backend=backend, fullgraph=True, options=options)
    for rows in (2,) if backend == "inductor" else (2, 3):  # The second has a dynamic shape.
        check_with_gradients(rank, size, program, reference, rows)
    if backend != "inductor":
        scatter = torch.compile(reduce_scatter, backend=backend, fullgraph=True, dynamic=True)
        total = scatter(ramp(rank, 3 * size).to(here())).cpu()
        assert torch.equal(total, ramp_sum(range(size), 3 * size).chunk(size)[rank])
        out = torch.zeros(5, 2 * size, device=here()).t()
        into = torch.compile(lambda x: all_gather(x, out=out), backend=backend, fullgraph=True)
        into(ramp(rank, 2, 5).to(here()))
        assert torch.equal(out.cpu(), torch.cat([ramp(r, 2, 5) for r in range(size)]))


@pytest.mark.models(usually="shm-2,mpich-3")
def test_gradients(ranks):
    ranks.run(gradients)


@pytest.mark.models(usually="shm-2")
def test_opcheck(ranks):
    ranks.run(operators_pass_opcheck)


@pytest.mark.models(usually="shm-2")
@pytest.mark.parametrize("backend", ["aot_eager", models.INDUCTOR])
def test_compiled_in_one_graph(ranks, backend):
    ranks.run(compiled, backend)


@pytest.mark.parametrize("layout", [CHANNELS_LAST, NARROWED])
def test_pack_and_unpack(layout):
    values, scene = ramp(0, 2, 3, 5, 7, dtype=torch.half), Scene(torch.half)
    flat = collectives.pack(scene.input(values, layout))
    assert torch.equal(flat, values.flatten())
    out, again = scene.output(values, layout), torch.zeros(6, 35, dtype=torch.half)
    assert collectives.unpack(flat, out) is out and collectives.pack(out, again) is again
    scene.check()
    assert torch.equal(again.flatten(), flat)


def test_pack_takes_parameters_and_lazy_conjugates():
    z = torch.complex(ramp(0, 3, 4), ramp(1, 3, 4)).requires_grad_().t().conj()
    assert torch.equal(collectives.pack(z), z.flatten())


@pytest.mark.parametrize(
    ("text", "call"),
    {
        "out must be contiguous, with the 12": lambda m: collectives.pack(m[:12], m[20:44:2]),
        "flat must be contiguous, with the 5": lambda m: collectives.unpack(m[:4], m[20:25]),
        "out is torch.int32": lambda m: collectives.pack(m[:4], m[4:8].view(torch.int32)),
        "out overlaps the tensor": lambda m: collectives.pack(m[:8:2], m[2:6]),
        "overlaps itself": lambda m: collectives.unpack(m[:4], m[9].expand(4)),
        "out is lazily": lambda m: collectives.unpack(m[:4], torch._neg_view(m[4:8])),
        "passed a sparse": lambda m: collectives.pack(m[:4].to_sparse(), m[4:8]),
    }.items(),
)
def test_bad_input_to_pack_and_unpack(text, call):
    memory = ramp(0, 50)
    with pytest.raises(ValueError, match=text):
        call(memory)
    assert torch.equal(memory, ramp(0, 50))
