"""What each route for a GPU's tensors does with them, and how one is chosen."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import Options
from collectives._extension import _C
from collectives._transports import _gpu, _nccl
from support import device, nccl, tensors
from support.operands import synchronize
from support.tensors import (
    CHANNELS_LAST,
    CONTIGUOUS,
    NARROWED,
    all_gather_flat,
    guarded,
    ramp,
    reduce_scatter_flat,
)

SHAPE = (2, 4, 16, 32)
BYTES = 16 << 10


def on_device(layout, images=1, dtype=torch.float32, shape=SHAPE):
    host = guarded((images * shape[0], *shape[1:]), dtype, layout)
    return device.Twin(host.zero_()).view_like(host)


def calls_of(size, layout, group, dtype=torch.float32, shape=SHAPE):
    piece, whole, other = (on_device(layout, n, dtype, shape) for n in (1, size, size))
    parts = [on_device(layout, 1, dtype, shape) for _ in range(size)]
    return {
        "flat gather": lambda: all_gather_flat(whole, piece, group=group),
        "flat scatter": lambda: reduce_scatter_flat(piece, whole, group=group),
        "list gather": lambda: dist.all_gather(parts, piece, group=group),
        "list scatter": lambda: dist.reduce_scatter(piece, parts, group=group),
        "all_reduce": lambda: dist.all_reduce(piece, group=group),
        "broadcast": lambda: dist.broadcast(piece, 0, group=group),
        "reduce": lambda: dist.reduce(piece, 0, group=group),
        "all_to_all": lambda: dist.all_to_all_single(whole, other, group=group),
    }


def schedule(rank, size, layout, options, dtype=torch.float32):
    """For each form: NCCL's calls, the kernels launched, and the bytes staged."""
    group = dist.new_group(pg_options=Options(cuda_workspace=BYTES // 2, **options))
    dist.all_to_all_single(torch.ones(size), torch.ones(size), group=group)
    found = {}
    for name, call in calls_of(size, layout, group, dtype).items():
        nccl.take_calls()
        before, launches = collectives.info(group).cuda.staged_bytes, _C.cuda_launches()
        call()
        staged = collectives.info(group).cuda.staged_bytes - before
        found[name] = nccl.take_calls(), _C.cuda_launches() - launches, staged
    synchronize()
    dist.destroy_process_group(group)
    assert nccl.take_events() == ["Destroy"]
    return found


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("reduce", ["auto", "exact"])
def test_nccl_calls_do_not_depend_on_layout(peers, reduce):
    plain, *others = (
        {
            name: calls
            for name, (calls, _, _) in peers.run(schedule, layout, {"reduce": reduce})[0].items()
        }
        for layout in (CONTIGUOUS, CHANNELS_LAST, NARROWED)
    )
    assert others == [plain, plain]
    assert plain["flat gather"] == [("AllGather", BYTES)]
    assert plain["broadcast"] == [("Broadcast", BYTES)]
    assert plain["all_to_all"] == [("AlltoAll", BYTES)]
    if reduce == "auto":
        assert plain["flat scatter"] == [("ReduceScatter", BYTES)]
        assert plain["all_reduce"] == [("AllReduce", BYTES)]
        assert plain["reduce"] == [("Reduce", BYTES)]
        return
    assert {name for name, _ in plain["flat scatter"]} == {"AlltoAll"}
    assert sum(count for _, count in plain["flat scatter"]) == BYTES
    for form in ("all_reduce", "reduce"):
        names = [name for name, _ in plain[form]]
        assert 2 * names.count("AlltoAll") == 2 * names.count("AllGather") == len(names) > 2


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize(
    ("layout", "agree"),
    [(CONTIGUOUS, "auto"), (CHANNELS_LAST, "always"), (CHANNELS_LAST, "assume")],
)
def test_dense_single_tensors_go_to_nccl_uncopied(peers, layout, agree):
    for found in peers.run(schedule, layout, {"agree": agree}, torch.bfloat16):
        for name in ("flat gather", "flat scatter", "all_reduce", "broadcast"):
            calls, launches, staged = found[name]
            assert (len(calls), launches, staged) == (1, 0, 0), name


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_a_list_takes_one_launch_per_chunk(peers):
    for found in peers.run(schedule, CONTIGUOUS, {}):
        for calls, launches, _ in (found["list gather"], found["list scatter"]):
            assert launches == len(calls) > 1


def memory_used(rank, size, agree, layout=NARROWED):
    group = dist.new_group(pg_options=Options(cuda_workspace="256K", workspace="256K", agree=agree))
    dist.all_to_all_single(torch.ones(size), torch.ones(size), group=group)
    calls = calls_of(size, layout, group, shape=(16, 4, 64, 64))
    used = {name: device.added_memory(call) for name, call in calls.items()}
    synchronize()
    dist.destroy_process_group(group)
    return used


@pytest.mark.pools("staging")
@pytest.mark.parametrize("agree", ["auto", "always"])
def test_staging_is_the_workspace(peers, agree):
    for used in peers.run(memory_used, agree):
        assert max(used.values()) <= 256 << 10, used


@pytest.mark.pools("nccl")
@pytest.mark.parametrize(
    ("agree", "layout"), [("auto", NARROWED), ("auto", CHANNELS_LAST), ("always", NARROWED)]
)
def test_nccl_stages_beyond_the_workspace_only_what_the_docs_list(peers, agree, layout):
    """Those calls copy each tensor that is only read or has gaps. A part is 1 MiB."""
    size, has_gaps = peers.size, layout == NARROWED
    for rank, used in enumerate(peers.run(memory_used, agree, layout)):
        copies = {
            "flat gather": size * has_gaps,
            "flat scatter": size,
            "all_reduce": has_gaps,
            "broadcast": has_gaps or rank == 0,
            "reduce": has_gaps or rank > 0,
            "all_to_all": size + size * has_gaps,
        }
        beyond = {name: count >> 20 for name, count in used.items() if count > 256 << 10}
        assert beyond == {name: n for name, n in copies.items() if n and agree == "auto"}, used


def route_of(rank, size):
    group = dist.new_group()
    assert collectives.info(group).cuda is None
    for call in calls_of(size, CONTIGUOUS, group).values():
        call()
    return collectives.info(group)


@pytest.mark.pools("staging")
def test_only_a_cuda_aware_mpi_is_given_the_tensors(peers):
    for info in peers.run(route_of):
        assert info.cuda.transport == ("mpi" if peers.name in ("aware", "staged_mpi") else "host")
        assert (info.cuda.passed_through_bytes > 0) == (peers.name == "aware")
        assert info.cpu.staged_bytes == info.cpu.passed_through_bytes == 0


def warnings_and_reason(options):
    _gpu._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            group = dist.new_group(pg_options=options)
            total = ramp(dist.get_rank(), 100)
            dist.all_reduce(total, group=group)
            assert torch.equal(total, tensors.ramp_sum(range(dist.get_world_size()), 100))
    return [str(warning.message) for warning in caught], collectives.info(group).cuda


def last_rank_is_not_aware(rank, size):
    return warnings_and_reason(Options(mpi_cuda="off" if rank == size - 1 else "on"))


@pytest.mark.pools("aware", "staged_mpi")
def test_all_ranks_stage_if_one_must_and_warn_once(peers):
    for (warning,), route in peers.run(last_rank_is_not_aware):
        assert f"not CUDA-aware on rank {peers.size - 1}: DENSECOLL_MPI_CUDA is off" in warning
        assert route.passed_through_bytes == 0


def automatic(rank, size, gpus, has_nccl):
    with (
        mock.patch.object(_nccl, "gpu_name", lambda _: str(rank % gpus)),
        mock.patch.object(_nccl, "is_available", lambda: has_nccl or rank > 0),
    ):
        if not has_nccl:
            with pytest.raises(dist.DistBackendError, match="DENSECOLL_CUDA=nccl cannot work"):
                dist.all_reduce(torch.ones(1), group=dist.new_group())
        return warnings_and_reason(Options(cuda="auto"))


@pytest.mark.pools("nccl")
def test_automatic_choice(peers):
    for caught, route in peers.run(automatic, peers.size, True):
        assert (caught, route.transport) == ([], "nccl")
    for (warning,), route in peers.run(automatic, peers.size - 1, True):
        assert route.transport == "host" and f"ranks 0, {peers.size - 1} share a GPU" in warning
    for (warning,), route in peers.run(automatic, peers.size, False):
        assert route.transport == "host" and "torch has no NCCL on rank 0" in warning


def mixed_devices(rank, size):
    ours = on_device(CONTIGUOUS)
    dist.all_reduce(ours)
    with pytest.raises(dist.DistBackendError, match="passed tensors on both cpu and"):
        all_gather_flat.__wrapped__(on_device(CONTIGUOUS, size), torch.ones(SHAPE))
    if torch.cuda.device_count() > 1:
        other = torch.device("cuda", (ours.device.index + 1) % torch.cuda.device_count())
        if device.mock:
            earlier = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
            device.mock.allow_contexts(*earlier, other.index)
        with pytest.raises(dist.DistBackendError, match="Each rank has one device"):
            dist.all_reduce(torch.empty(4, device=other))
    if os.environ["DENSECOLL_CUDA"] == "host" and size > 1:
        with pytest.raises(dist.DistBackendError, match="rank 0 passed 4096 x float32 on the CPU"):
            dist.all_reduce.__wrapped__(ours if rank else torch.ones(SHAPE))
    total = ramp(rank, 100)
    dist.all_reduce(total)
    assert torch.equal(total, tensors.ramp_sum(range(size), 100))


@pytest.mark.pools("nccl", "agreeing", "staging")
def test_mixed_devices_are_refused(ranks):
    ranks.run(mixed_devices)


def trains_on_the_gpu(rank, size):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 4, 3).to(
        device.here(), torch.float64, memory_format=torch.channels_last
    )
    batches = torch.randn(size, 2, 3, 8, 8).to(device.here(), torch.float64)
    (want,) = torch.autograd.grad(model(batches.flatten(0, 1)).square().mean(), model.weight)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(batches[rank]).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, want)


@pytest.mark.pools("nccl", "staging")
def test_data_parallel_training(ranks):
    ranks.run(trains_on_the_gpu)


def test_build_without_cuda_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(_gpu._C, "has_kernels", lambda _: False)
    chooser = _gpu.Chooser(mock.Mock(), {"cuda": "host"}, None, "densecoll")
    with pytest.raises(dist.DistBackendError, match=r"without nvcc.*CUDA_HOME.*--force-reinstall"):
        chooser.choose(torch.device("cuda", 0), None, False)


def premul_calls(rank, size):
    piece, whole = (on_device(CONTIGUOUS, n, torch.bfloat16) for n in (1, size))
    group = dist.new_group()
    op = tensors.reduce_op("PREMUL_SUM", 0.5 + rank)
    nccl.take_calls()
    dist.all_reduce(piece, op, group)
    reduce_scatter_flat(piece, whole, op, group)
    return [name for name, _ in nccl.take_calls()]


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_premul_sum_of_bfloat16_needs_no_exchange_of_factors(peers):
    assert peers.run(premul_calls) == [["AllReduce", "ReduceScatter"]] * peers.size
