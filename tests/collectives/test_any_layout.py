"""Random collectives, with a layout per rank and a tiny workspace, beside plain torch."""

import functools
import math
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from support import tensors
from support.pool import group_with, groups_operands, reduces_by_nccl, reduces_in_any_order
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, Layout, guarded

GATHERS = ["all_gather", "all_gather_uneven", "all_gather_flat", "all_gather_stacked"]
SCATTERS = ["reduce_scatter", "reduce_scatter_uneven", "reduce_scatter_flat"]
FORMS = [*GATHERS, *SCATTERS, "all_reduce", "broadcast", "reduce"]


@dataclass(frozen=True)
class Rank:
    """What each rank chooses for itself."""

    single: Layout
    blocks: Layout
    in_place: bool = False
    async_op: bool = False
    reshaped: bool = False  # The single tensor has the same count in another shape.


@dataclass(frozen=True)
class Case:
    form: str
    dtype: torch.dtype
    shapes: tuple  # Of each rank's block.
    ranks: tuple
    op: str = "SUM"
    root: int = 0
    workspace: str = "16M"
    reduce: str = "auto"
    shm_read: str = "auto"
    agree: str = "auto"
    hosts: str | None = None  # A letter for each rank's.


@st.composite
def cases(draw, form, size):
    reduces = "reduce" in form
    dtypes = [dtype for dtype in tensors.DTYPES if tensors.ops_for(dtype) or not reduces]
    dtype = draw(st.sampled_from([torch.float32, torch.int64]) | st.sampled_from(dtypes))
    ops = tensors.ops_for(dtype) if reduces else ["SUM"]
    if form == "all_reduce" and dtype.is_complex:
        ops.remove("PRODUCT")  # torch refuses it.
    workspace = draw(st.sampled_from(["1", "3K", "16M"]))
    shape = draw(tensors.shapes({"1": 600, "3K": 4000, "16M": 8000}[workspace]))
    if "uneven" in form or "flat" in form:
        shape = shape or (1,)
    shapes = [shape] * size
    if "uneven" in form:
        shapes = [(draw(st.integers(0, shape[0] + 2)), *shape[1:]) for _ in range(size)]
    single, blocks = (tensors.layouts(len(shape) + extra) for extra in (0, "stacked" in form))
    rare = st.sampled_from([False, False, False, True])
    rank = st.builds(Rank, single, blocks, rare, rare, rare)
    ranks = [draw(rank)] * size if draw(st.booleans()) else [draw(rank) for _ in range(size)]
    op, root = draw(st.sampled_from(ops)), draw(st.integers(0, size - 1))
    reduce = draw(st.sampled_from(["auto", "exact"])) if reduces else "auto"
    agree = draw(st.sampled_from(["auto", "assume" if len(set(ranks)) == 1 else "always"]))
    return Case(form, dtype, tuple(shapes), tuple(ranks), op, root, workspace, reduce, agree=agree)


def summands(shape, dtype, seed):
    """Values whose sums are exact in float32, in any order, and must be rounded for a half type."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-(1 << 14), 1 << 14, shape, generator=generator) / 16).to(dtype)


@functools.lru_cache(maxsize=16)
def remembered(make, *arguments):
    """Cases in a row often differ only in layout, and large data is slow to make."""
    return make(*arguments)


def run_case(rank, size, case):
    mine, dtype, shape = case.ranks[rank], case.dtype, case.shapes[rank]
    factors = [0.5 + r for r in range(size)]
    op = tensors.reduce_op(case.op, factors[rank])
    options = {name: getattr(case, name) for name in ("workspace", "reduce", "shm_read", "agree")}
    group = group_with(case.hosts, **options)
    how = {"group": group, "async_op": mine.async_op}

    def data(sender, block):
        seed = sender * size + block
        if "reduce" not in case.form:
            return remembered(tensors.noise, case.shapes[block], dtype, seed)
        if case.reduce == "native" and dtype.is_floating_point:
            return summands(case.shapes[block], dtype, seed)
        any_order = case.reduce == "auto" and reduces_in_any_order(dtype, group)
        if any_order and groups_operands(group) and case.op != "PRODUCT":
            return remembered(summands, case.shapes[block], dtype, seed)
        values = remembered(tensors.operands, case.shapes[block], dtype, seed, any_order)
        # NCCL averages by multiplying each input by a rounded 1 / size.
        by_nccl = case.reduce == "auto" and reduces_by_nccl()
        if by_nccl and case.op == "AVG" and (any_order or dtype.is_complex):
            return (values.to(torch.complex128 if dtype.is_complex else float) * size).to(dtype)
        return values

    def total(block):
        return tensors.reduced([data(r, block) for r in range(size)], case.op, factors)

    if case.form in ("all_reduce", "broadcast", "reduce"):
        tensor = guarded(shape, dtype, mine.single, data(rank, 0))
        if case.form == "all_reduce":
            views, results = [tensor], [(tensor, total(0))]
            call = lambda: dist.all_reduce(tensor, op, **how)  # noqa: E731
        elif case.form == "reduce":
            views, results = [tensor], [(tensor, total(0))] * (rank == case.root)
            call = lambda: dist.reduce(tensor, case.root, op, **how)  # noqa: E731
        else:
            views, results = [tensor], [(tensor, data(case.root, 0))]
            call = lambda: dist.broadcast(tensor, case.root, **how)  # noqa: E731
    else:
        if "stacked" in case.form:
            many = guarded((size, *shape), dtype, mine.blocks)
            blocks = list(many.unbind())
        elif "flat" in case.form:
            many = guarded((size * shape[0], *shape[1:]), dtype, mine.blocks)
            blocks = [many.narrow(0, r * shape[0], shape[0]) for r in range(size)]
        else:
            many = blocks = [guarded(s, dtype, mine.blocks) for s in case.shapes]
        single = guarded(shape[::-1] if mine.reshaped else shape, dtype, mine.single)
        single = blocks[rank] if mine.in_place else single
        views, is_list = [single, *blocks], isinstance(many, list)
        if case.form in GATHERS:
            tensors.copy_bits(single, data(rank, rank))
            results = [(block, data(r, r)) for r, block in enumerate(blocks)]
            gather = dist.all_gather if is_list else tensors.all_gather_flat
            call = lambda: gather(many, single, **how)  # noqa: E731
        else:
            for r, block in enumerate(blocks):
                tensors.copy_bits(block, data(rank, r))
            results = [(single, total(rank))]
            scatter = dist.reduce_scatter if is_list else tensors.reduce_scatter_flat
            call = lambda: scatter(single, many, op, **how)  # noqa: E731

    # Every byte of every storage is compared, so inputs and guard bytes are too.
    by_storage = {view.untyped_storage().data_ptr(): view for view in views}
    memories = [tensors.memory_of(view) for view in by_storage.values()]
    before = [memory.clone() for memory in memories]
    for view, values in results:
        tensors.copy_bits(view, values)
    wanted = [memory.clone() for memory in memories]
    for memory, saved in zip(memories, before, strict=True):
        memory.copy_(saved)
    if work := call():
        work.wait()
    for memory, want in zip(memories, wanted, strict=True):
        tensors.assert_same_bytes(memory, want)


@pytest.mark.parametrize("form", FORMS)
@given(data=st.data())
def test_random_case(ranks, form, data):
    ranks.run(run_case, data.draw(cases(form, ranks.size)))


@pytest.mark.parametrize("form", [form for form in FORMS if "stacked" not in form])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_several_chunks_of_the_default_workspace(ranks, form, dtype):
    shapes = [(2 + r % 2 * ("uneven" in form), 3, 331, 347) for r in range(ranks.size)]
    assert math.prod(shapes[0]) * dtype.itemsize > 1 << 20
    mixed = [CHANNELS_LAST, CONTIGUOUS, NARROWED, CHANNELS_LAST]
    for layouts in ([CONTIGUOUS] * 4, [CHANNELS_LAST] * 4, mixed):
        choices = tuple(Rank(layout, layout) for layout in layouts)
        case = Case(form, dtype, tuple(shapes), choices, root=ranks.size // 2)
        ranks.run(run_case, case)
        if ranks.name == "nccl" or layouts is not mixed:
            ranks.run(run_case, replace(case, agree="always" if layouts is mixed else "assume"))


@pytest.mark.parametrize("form", [form for form in FORMS if "stacked" not in form])
@pytest.mark.parametrize("shm_read", ["on", "off"])
@pytest.mark.pools("shm")
def test_large_dense_blocks_read_in_place_or_staged(peers, form, shm_read):
    shapes = tuple((3 - r % 4 * ("uneven" in form), 3, 131, 137) for r in range(peers.size))
    for layout, workspace in [(CONTIGUOUS, "16M"), (CHANNELS_LAST, "1M")]:
        ranks = tuple(Rank(layout, layout, in_place=r == 1) for r in range(4))
        case = Case(form, torch.float32, shapes, ranks, root=1, workspace=workspace)
        peers.run(run_case, replace(case, shm_read=shm_read))


@pytest.mark.parametrize("form", [form for form in FORMS if "stacked" not in form])
def test_ranks_that_ask_for_different_wire_orders(ranks, form):
    """Large planes, and in the uneven forms blocks whose first dimension is 1 or 0."""
    shapes = [(2 - r % 3 * ("uneven" in form), 3, 129, 131) for r in range(ranks.size)]
    channels_then_batch = Layout.dense(2, 3, 1, 0)
    layouts = [CHANNELS_LAST, channels_then_batch, CONTIGUOUS, NARROWED]
    for odd in ({}, {"in_place": True}, {"reshaped": True}):
        choices = [Rank(layouts[r - 1], layout) for r, layout in enumerate(layouts)]
        choices[ranks.size - 1] = replace(choices[ranks.size - 1], **odd)
        ranks.run(run_case, Case(form, torch.float16, tuple(shapes), tuple(choices)))


@pytest.mark.parametrize("dtype", tensors.DTYPES, ids=str)
def test_every_dtype_and_operator(ranks, dtype):
    choices = (Rank(CHANNELS_LAST, NARROWED), Rank(CONTIGUOUS, CONTIGUOUS)) * 2
    case = Case("all_gather", dtype, ((2, 3, 5, 7),) * ranks.size, choices)
    ranks.run(run_case, case)
    for op in tensors.ops_for(dtype):
        ranks.run(run_case, replace(case, form="reduce_scatter", op=op))
        if not (dtype.is_complex and op == "PRODUCT"):
            ranks.run(run_case, replace(case, form="all_reduce", op=op, reduce="exact"))
