"""DENSECOLL_REDUCE=native: the results, the calls that MPI gets, and other transports."""

import ctypes
import itertools
import math
import os
import subprocess
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import collectives
from collectives import Options
from collectives.bench.measure import added_memory
from support import device, launch, tensors
from support.pool import group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, ramp, ramp_sum
from test_any_layout import SCATTERS, Case, Rank, cases, run_case

FORMS = [*SCATTERS, "all_reduce", "reduce"]
HALVES = [torch.float16, torch.bfloat16]
over_mpi = pytest.mark.pools("mpi", "aware", "staged_mpi")


@over_mpi
@pytest.mark.parametrize("form", FORMS)
@given(data=st.data())
def test_random_sum(ranks, form, data):
    dtype = data.draw(
        st.sampled_from([*HALVES, *HALVES, torch.float32, torch.float64, torch.int32])
    )
    op = data.draw(st.sampled_from(["SUM", "AVG"]))
    case = data.draw(cases(form, ranks.size))
    ranks.run(run_case, replace(case, dtype=dtype, op=op, reduce="native"))


@over_mpi
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_dense_ranks_beside_strided_ones_and_in_place(ranks, form, dtype):
    """In one chunk and in many. In the uneven form, rank 1 has an empty block."""
    rows = [(2 + r) % 3 if "uneven" in form else 2 for r in range(ranks.size)]
    shapes = tuple((n, 3, 13, 11) for n in rows)
    dense, strided = Rank(CONTIGUOUS, CONTIGUOUS), Rank(NARROWED, CHANNELS_LAST)
    in_place = replace(dense, in_place=True)
    for choices, workspace in itertools.product(
        [(dense, in_place) * 2, (in_place, strided, dense, strided)], ["3K", "16M"]
    ):
        case = Case(form, dtype, shapes, choices, "AVG", ranks.size - 1, workspace, "native")
        ranks.run(run_case, case)


def peak_memory(rank, size):
    group = dist.new_group(pg_options=Options(reduce="native", workspace="1M"))
    whole = ramp(rank, 4 << 10, dtype=torch.bfloat16).repeat(size << 10, 1)[:, 1:]
    part = whole[: 1 << 10].clone()
    calls = [
        lambda: tensors.reduce_scatter_flat(part, whole, group=group),
        lambda: dist.reduce(whole, size - 1, group=group),
        lambda: dist.all_reduce(whole, group=group),
    ]
    peaks = [added_memory(call)[1] for call in calls]
    dist.destroy_process_group(group)
    assert torch.equal(part[-1], ramp_sum(range(size), 4 << 10, dtype=torch.bfloat16)[1:])
    return max(peaks)


@pytest.mark.pools("mpi")
def test_no_whole_tensor_is_widened(peers):
    assert max(peers.run(peak_memory)) < 8 << 20  # In float32, one rank's part is 16 MiB.


# ---- The calls that MPI gets.

SHAPE = (2, 4, 16, 32)
COUNT = math.prod(SHAPE)
WORKSPACE = 16 << 10
MPI_TYPES = {torch.float64: "MPI_DOUBLE", torch.int64: "MPI_INT64_T"}


def take_reductions():
    take = ctypes.CDLL(None).take_reductions
    take.restype = ctypes.c_char_p
    lines = map(str.split, take().decode().splitlines())
    return [(name, datatype, *map(int, counts)) for name, datatype, *counts in lines]


def reductions_of(group, dtype, op, layout):
    """For each MPI function that a form should use: the calls that the form makes."""
    rank, size, op = dist.get_rank(), dist.get_world_size(), tensors.reduce_op(op)

    def tensor(rows):
        shape = (rows, *SHAPE[1:])
        return tensors.guarded(shape, dtype, layout, ramp(rank, *shape, dtype=dtype))

    uneven = [tensor(2 * peer) for peer in range(size)]
    forms = {
        "MPI_Allreduce": (dist.all_reduce, tensor(2)),
        "MPI_Reduce": (dist.reduce, tensor(2), size - 1),
        "MPI_Reduce_scatter_block": (tensors.reduce_scatter_flat, tensor(2), tensor(2 * size)),
        "MPI_Reduce_scatter": (dist.reduce_scatter, tensor(2 * rank), uneven),
    }
    found = {}
    for name, (collective, *arguments) in forms.items():
        device.on_twins(collective)(*arguments, op, group)
        found[name] = take_reductions()
    return found


def check_sums(group, dtype, op):
    rank, size = dist.get_rank(), dist.get_world_size()
    mixed = [NARROWED, CONTIGUOUS, CHANNELS_LAST][rank]
    found, *others = (
        reductions_of(group, dtype, op, layout) for layout in (CONTIGUOUS, CHANNELS_LAST, mixed)
    )
    assert others == [found, found]
    for name, calls in found.items():
        assert {call[:2] for call in calls} == {(name, MPI_TYPES.get(dtype, "MPI_FLOAT"))}, calls
        totals = [sum(column) for column in zip(*(call[2:] for call in calls), strict=True)]
        uneven = name == "MPI_Reduce_scatter"
        assert totals == ([peer * COUNT for peer in range(size)] if uneven else [COUNT])
        blocks = size if name == "MPI_Reduce_scatter_block" else 1
        largest = max(sum(call[2:]) for call in calls) * blocks * max(dtype.itemsize, 4)
        assert largest <= WORKSPACE // 2


def traced_ranks():
    device.install()
    if device.KIND:
        torch.cuda.set_device(device.here())
    dist.init_process_group("densecoll")
    small = {"workspace": WORKSPACE, "cuda_workspace": WORKSPACE}
    on_device = {
        "device pointers": {"cuda": "mpi"},
        "pinned, beside shm": {"cuda": "mpi", "mpi_cuda": "off", "cpu": "shm"},
        "pinned": {"cuda": "host"},
    }
    for route, options in (on_device if device.KIND else {"cpu": {}}).items():
        group = dist.new_group(pg_options=Options(reduce="native", **small, **options))
        for dtype, op in [
            (torch.float16, "SUM"),
            (torch.bfloat16, "AVG"),
            (torch.float32, "SUM"),
            *[(torch.float64, "AVG")] * (route != "device pointers"),
            (torch.int64, "SUM"),
        ]:
            check_sums(group, dtype, op)
        info = collectives.info(group)
        assert ((info.cuda or info.cpu).passed_through_bytes > 0) == ("pinned" not in route)

        default = dist.new_group(pg_options=Options(**small, **options))
        left_to_kernels = [
            (group, torch.float32, "MAX"),
            (group, torch.bfloat16, "MIN"),
            (group, torch.float16, "PRODUCT"),
            (group, torch.int64, "AVG"),
            (group, torch.bool, "SUM"),
            (group, torch.float8_e5m2, "SUM"),
            # MVAPICH's reduce_scatter of these writes past the end of a device buffer.
            *[(group, torch.float64, "SUM")] * (route == "device pointers"),
            (default, torch.bfloat16, "SUM"),
            *[(default, torch.float32, "SUM")] * (route != "cpu"),
        ]
        for members, dtype, op in left_to_kernels:
            found = reductions_of(members, dtype, op, CONTIGUOUS)
            assert not any(found.values()), (route, dtype, op, found)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def tracer(tmp_path_factory):
    library = tmp_path_factory.mktemp("tracer") / "trace.so"
    source = launch.TESTS / "native" / "trace_mpi.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


def run_traced(mpi, tracer, env):
    preload = f"LD_PRELOAD={tracer}:{os.environ.get('LD_PRELOAD', '')}"
    program = ["env", preload, *launch.forked_python(), *launch.job(traced_ranks)]
    launch.run([*mpi.command(2), *program], {**mpi.env, **env}).check()


def test_mpi_gets_blocking_sums_in_chunks_whatever_the_layouts(mpi, tracer):
    run_traced(mpi, tracer, {})


def test_mpi_gets_the_same_sums_of_cuda_tensors(aware_mpi, tracer, device_env):
    run_traced(aware_mpi, tracer, device_env)


# ---- Other transports.


def chosen_transports(rank, size):
    return [
        collectives.info(group_with(cpu="auto", reduce=reduce)).cpu for reduce in ("auto", "native")
    ]


@pytest.mark.pools("mpi")
def test_under_mpirun_one_host_takes_mpi_and_not_shm(peers):
    for default, ours in peers.run(chosen_transports):
        assert (default.transport, ours.transport) == ("shm", "mpi")
        assert ours.reason.startswith("DENSECOLL_REDUCE=native, and an MPI launcher")


def without_mpi(rank, size, cpu, text):
    with pytest.warns(UserWarning, match=f"DENSECOLL_REDUCE=native acts as auto.*{text}"):
        group = dist.new_group(pg_options=Options(cpu=cpu, reduce="native"))
    total = ramp(rank, 10_000, dtype=torch.bfloat16)
    dist.all_reduce(total, group=group)
    assert torch.equal(total, ramp_sum(range(size), 10_000, dtype=torch.bfloat16))
    if os.environ.get("DENSECOLL_CUDA") == "nccl" and device.mock:
        last = device.mock.take_nccl_calls()[-1]
        assert (last.name, last.count, last.dtype) == ("AllReduce", len(total), total.dtype)
    dist.destroy_process_group(group)


@pytest.mark.pools("shm", "staged", "nccl")
def test_without_mpi_it_warns_and_acts_as_auto(peers):
    peers.run(without_mpi, "auto", "uses shm .*not mpi, since the ranks must be started")
    peers.run(without_mpi, "gloo", r"uses gloo \(DENSECOLL_CPU=gloo")
