"""collectives.all_reduce, and float32 that travels as a half type: `dtype` and `wire_dtype`."""

import re
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives import all_gather, all_reduce, reduce_scatter
from collectives.bench.measure import added_memory
from support import models, tensors
from support.models import here
from support.pool import group_with, reduces_by_nccl, reduces_in_any_order
from support.tensors import CHANNELS_LAST, CONTIGUOUS, Layout, Scene, ramp

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMS = ["all_gather", "reduce_scatter", "all_reduce"]


@dataclass(frozen=True)
class Case:
    form: str
    given: torch.dtype
    asked: torch.dtype | None  # `dtype` or `wire_dtype`.
    shape: tuple  # Of a part, before `sizes` changes it.
    layouts: tuple  # Of each rank's x, and of its out. An out of None is x itself, or a new tensor.
    dim: int = 0
    sizes: tuple | None = None
    op: str = "SUM"
    workspace: str = "3K"
    reduce: str = "auto"
    async_op: bool = False
    hosts: str | None = None


@st.composite
def cases(draw, form, size):
    shape = draw(tensors.shapes(draw(st.sampled_from([100, 3000, 40_000])))) or (1,)
    half = draw(st.sampled_from([BF16, FP16]))
    others = [(FP32, None), (half, None)] if form == "all_reduce" else [(half, FP32)] * 2
    pair = st.tuples(tensors.layouts(len(shape)), st.none() | tensors.layouts(len(shape)))
    return Case(
        form,
        *draw(st.sampled_from([(FP32, half), (FP32, half), *others, (half, half)])),
        shape,
        (draw(pair),) * size if draw(st.booleans()) else draw(st.tuples(*[pair] * size)),
        draw(st.integers(0, len(shape) - 1)),
        None if form == "all_reduce" else draw(st.none() | st.tuples(*[st.integers(0, 4)] * size)),
        draw(st.sampled_from(tensors.ops_for(FP32))),
        "3K" if torch.Size(shape).numel() <= 3000 else draw(st.sampled_from(["256K", "16M"])),
        draw(st.sampled_from(["auto", "auto", "exact", "native"])),
        draw(st.booleans()),
    )


def group_of(case):
    can_be_native = collectives.info().cpu.transport == "mpi"
    reduce = "auto" if case.reduce == "native" and not can_be_native else case.reduce
    return group_with(hosts=case.hosts, workspace=case.workspace, reduce=reduce)


def run_case(rank, size, case):
    group, scene, everyone = group_of(case), Scene(case.given), range(size)
    wire = case.given if case.asked in (None, FP32) else case.asked
    result_type = case.given if case.form == "all_reduce" else case.asked
    factors = [0.5 * (r + 1) for r in everyone]
    # NCCL's own reductions of a half type round at each step.
    op = "MAX" if case.asked is None and reduces_by_nccl() else case.op
    op = "SUM" if op == "PRODUCT" and size > 4 else op
    op = "SUM" if op == "AVG" and reduces_by_nccl() and case.hosts else op  # NCCL multiplies.
    any_order = case.reduce != "exact" and reduces_in_any_order(FP32, group)

    def part(sender, index):
        shape = list(case.shape)
        shape[case.dim] = case.sizes[index] if case.sizes else shape[case.dim]
        values = tensors.operands(shape, case.given, sender * size + index, any_order)
        # What rounding removes must not reach the result.
        return values * 1.0001 if any_order and wire != case.given else values

    def reduction_of(parts):
        return tensors.reduced([each.to(wire).float() for each in parts], op, factors)

    how = {"group": group, "async_op": case.async_op}
    if case.form != "all_gather":
        how["op"] = tensors.reduce_op(op, factors[rank])
    if case.form == "all_gather":
        x, want = part(rank, rank), torch.cat([part(r, r) for r in everyone], case.dim).to(wire)
    elif case.form == "reduce_scatter":
        x = torch.cat([part(rank, r) for r in everyone], case.dim)
        want = reduction_of([part(r, rank) for r in everyone])
    else:
        x, want = part(rank, 0), reduction_of([part(r, 0) for r in everyone]).to(wire)
    want, (x_layout, out_layout) = want.to(result_type), case.layouts[rank]
    if case.form == "all_reduce":
        how["wire_dtype"] = case.asked
    else:
        how |= {"dim": case.dim, "sizes": case.sizes, "dtype": case.asked}
    if case.form == "all_reduce" and out_layout is None:
        x = out = scene.output(want, x_layout, before=x)
    else:
        x = scene.input(x, x_layout)
        out = out_layout and scene.output(want, out_layout, dtype=result_type)
    result = getattr(collectives, case.form)(x, out=out, **how)
    result = result.wait() if case.async_op else result
    scene.check()
    assert torch.equal(result, want) and result.dtype == result_type


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=25)
@given(data=st.data())
def test_random_case(ranks, form, data):
    ranks.run(run_case, data.draw(cases(form, ranks.size)))


def image_cases(size, **more):
    """Large enough for panels, for zero-copy and for several chunks."""
    flipped = Layout.dense(3, 2, 1, 0)
    for form in FORMS:
        for given_type, asked in [(FP32, BF16), (BF16, FP32 if form != "all_reduce" else BF16)]:
            for layouts in (
                [(CONTIGUOUS, CONTIGUOUS)],
                [(CHANNELS_LAST, CHANNELS_LAST)],
                [(CHANNELS_LAST, CONTIGUOUS), (flipped, None)],
            ):
                each = tuple(layouts[r % len(layouts)] for r in range(size))
                yield Case(form, given_type, asked, (1, 20, 70, 90), each, workspace="2M", **more)


def large_images(rank, size):
    for case in image_cases(size):
        run_case(rank, size, case)


@pytest.mark.pools("shm", "mpich", "nccl", "cluster")
def test_large_images(peers):
    peers.run(large_images)


def bytes_on_the_wire(rank, size):
    """For each function, the bytes that it moves on float32, and then with conversion."""
    x, group = ramp(rank, 64 * size, 1024), group_with(reduce="exact")
    half, counters = x.to(BF16), ("staged_bytes", "passed_through_bytes")

    def moved(function, x, **how):
        before = collectives.info(group).cpu
        function(x, group=group, **how)
        return sum(
            collectives.info(group).cpu.__dict__[name] - before.__dict__[name] for name in counters
        )

    return [
        (moved(all_gather, x), moved(all_gather, half, dtype=FP32)),
        (moved(reduce_scatter, x), moved(reduce_scatter, half, dtype=FP32)),
    ]


@pytest.mark.pools("gloo")
def test_half_the_bytes_travel(peers):
    for gathered, scattered in peers.run(bytes_on_the_wire):
        # all_gather also stages this rank's own part, which it has to widen.
        assert gathered[1] <= gathered[0] / 2 and scattered[1] == scattered[0] / 2


def peak_memory(rank, size):
    x = torch.ones(4, 96, 128, 256).to(memory_format=torch.channels_last)
    half = x.to(BF16)
    calls = [
        lambda: all_gather(x, 1, dtype=BF16),
        lambda: reduce_scatter(half, 1, dtype=FP32),
        lambda: all_reduce(x, wire_dtype=BF16),
    ]
    return [extra - result.nbytes for result, extra in map(added_memory, calls)]


@pytest.mark.pools("shm")
def test_no_converted_copy_is_made(peers):
    assert max(map(max, peers.run(peak_memory))) < 16 << 20  # A copy in bfloat16 would be 24 MiB.


def bad_arguments(rank, size):
    x = ramp(rank, 2 * size, 3)
    for text, call in {
        "dtype is torch.float64, but x is torch.float32": lambda: all_gather(x, dtype=torch.double),
        "dtype is torch.float16, but x is torch.bfloat16": lambda: all_gather(
            x.to(BF16), dtype=FP16
        ),
        "dtype is torch.float32, but x is torch.int64": lambda: reduce_scatter(
            x.long(), dtype=FP32
        ),
        "dtype must be a torch.dtype, not 'bf16'": lambda: reduce_scatter(x, dtype="bf16"),
        "wire_dtype is torch.float32, but x is": lambda: all_reduce(x.half(), wire_dtype=FP32),
        "but must be torch.bfloat16": lambda: reduce_scatter(x, out=x[:2].clone(), dtype=BF16),
        "out has shape": lambda: all_reduce(x, out=x.flatten()),
        "x must be a tensor": lambda: all_reduce([x]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(text)):
            call()
    with pytest.raises(dist.DistBackendError, match="To work in place, pass one tensor as both"):
        all_reduce(x[1:], out=x[:-1])
    with pytest.raises(dist.DistBackendError, match="BAND, which means nothing on bfloat16"):
        all_reduce(x, op=dist.ReduceOp.BAND, wire_dtype=BF16)
    out = torch.zeros_like(x)
    with pytest.raises(dist.DistBackendError, match=r"x bfloat16 as the wire_dtype of float32"):
        all_reduce(x, out=out, wire_dtype=BF16) if rank else all_reduce(x.to(BF16))
    with pytest.raises(dist.DistBackendError, match=r"per rank for a float32 result"):
        reduce_scatter(x.to(BF16), dtype=FP32 if rank else None)
    assert not out.any() and torch.equal(x, ramp(rank, 2 * size, 3))


@pytest.mark.pools("shm")
def test_bad_arguments(peers):
    peers.run(bad_arguments)


@models.computing()
def gradients(rank, size, async_op):
    """Whole numbers are exact in every type, so each gradient is that of plain torch."""
    average, weights = dist.ReduceOp.AVG, [r + 2.0 for r in range(size)]
    premul = tensors.reduce_op("PREMUL_SUM", weights[rank])

    def weighted(xs):
        return sum(weight * x for weight, x in zip(weights, xs, strict=True))

    for given_type, asked in (FP32, BF16), (FP16, FP32):
        wire = asked if given_type == FP32 else given_type
        for function, how, reference in [
            (all_gather, {"dim": 1, "dtype": asked}, lambda xs, r: torch.cat(xs, 1)),
            (reduce_scatter, {"dtype": asked}, lambda xs, r: sum(xs).chunk(size)[r]),
            (
                reduce_scatter,
                {"dtype": asked, "op": average},
                lambda xs, r: sum(xs).chunk(size)[r] / size,
            ),
            (all_reduce, {}, lambda xs, r: sum(xs)),
            (all_reduce, {"wire_dtype": wire, "op": average}, lambda xs, r: sum(xs) / size),
            (all_reduce, {"wire_dtype": wire, "op": premul}, lambda xs, r: weighted(xs)),
        ]:
            xs = [
                (ramp(r, 2 * size, 5) % 3 * size).to(here()).requires_grad_() for r in range(size)
            ]
            x = xs[rank].detach().to(given_type).requires_grad_()
            result = function(x, async_op=async_op, **how)
            result = result.wait() if async_op else result
            wanted = [reference(xs, r) for r in range(size)]
            seeds = [(ramp(r, *result.shape) % 4 * size).to(here()) for r in range(size)]
            torch.testing.assert_close(result.float(), wanted[rank])
            (got,) = torch.autograd.grad(result, x, seeds[rank].to(result))
            torch.testing.assert_close(got, torch.autograd.grad(wanted, xs[rank], seeds)[0].to(x))
    with pytest.raises(RuntimeError, match="all_reduce has no gradient when op is MIN"):
        all_reduce(xs[rank], op=dist.ReduceOp.MIN).sum().backward()


@pytest.mark.models(usually="shm-2,mpich-3")
@pytest.mark.parametrize("async_op", [False, True])
def test_gradients(ranks, async_op):
    ranks.run(gradients, async_op)


def returns_before_the_peers_call(rank, size):
    x, side = ramp(rank, 40, 30).t(), group_with(workspace="3K")
    if rank > 0:
        dist.barrier(side)
    pending = all_gather(x, 1, dtype=BF16, async_op=True)
    if rank == 0:
        assert not pending.is_completed()
        dist.barrier(side)
    want = torch.cat([ramp(r, 40, 30).t() for r in range(size)], 1).to(BF16)
    assert torch.equal(pending.get_future().wait(), want) and torch.equal(pending.wait(), want)
    assert pending.is_completed()
    failing = all_reduce(torch.ones(1 + rank), async_op=True)
    for wait in failing.get_future().wait, failing.wait:
        with pytest.raises(RuntimeError, match="rank 0 passed 1 x float32"):
            wait()


@pytest.mark.pools("shm")
def test_async_op_returns_before_the_peers_call(peers):
    peers.run(returns_before_the_peers_call)
