"""What a group passes on to torch's NCCL backend, and what torch's own machinery expects of it."""

import contextlib
import datetime
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, WorkResult
from torch.distributed import _functional_collectives as funcol
from torch.distributed import distributed_c10d as c10d

import collectives
from collectives._transports import _nccl
from support import device, launch, tensors
from support.device import Twin
from support.operands import Operand, backend_of, small_group
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, guarded, ramp, ramp_sum

SHAPES = [(2, 3, 4, 5), (1, 7, 3, 3), (0, 2, 2, 2), (3, 2, 5, 4), (2, 2, 2, 2)]


def coalesced(rank, size, form, shapes, dtypes, options):
    """Returns NCCL's calls and the memory added. Neighbours differ in layout, in list and job."""
    group, layouts = small_group(**options), [CONTIGUOUS, CHANNELS_LAST, NARROWED]
    hosts, wants = [], []
    for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=False)):
        whole = (size * shape[0], *shape[1:])
        values = [
            (ramp(r + i, *(whole if form == "reduce_scatter" else shape)) % 17).to(dtype)
            for r in range(size)
        ]
        want = torch.cat(values) if form == "all_gather" else sum(values)
        wants.append(want.tensor_split(size)[rank] if form == "reduce_scatter" else want)
        source = guarded(values[rank].shape, dtype, layouts[(rank + i) % 3], values[rank])
        output = guarded(wants[-1].shape, dtype, layouts[(rank + 2 * i) % 3])
        hosts.append([source] if form == "all_reduce" else [output, source])
    twins = [[Twin(host) for host in pair] for pair in hosts]
    function = {
        "all_gather": tensors.all_gather_flat,
        "reduce_scatter": tensors.reduce_scatter_flat,
        "all_reduce": dist.all_reduce,
    }[form]

    def call():
        with c10d._coalescing_manager(group, async_ops=True) as manager:
            for pair, on_device in zip(hosts, twins, strict=True):
                function(*map(Twin.view_like, on_device, pair), group=group)
        manager.wait()

    device.nccls[-1].take_calls()
    added = device.added_memory(call)
    for (host, *_), (twin, *_), want in zip(hosts, twins, wants, strict=True):
        twin.download()
        assert torch.equal(host, want)
    return [name for name, _, _ in device.nccls[-1].take_calls()], added


@pytest.mark.lazy
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("form", ["all_gather", "reduce_scatter", "all_reduce"])
def test_a_coalesced_list_is_one_nccl_group(peers, form):
    def calls(shapes, dtypes, **options):
        results = peers.run(coalesced, form, shapes, dtypes, options)
        assert all(names == results[0][0] for names, _ in results)
        return results[0][0], max(added for _, added in results)

    group, floats = f"{form} group", [torch.float32] * 5
    for agree in ("auto", "always"):
        assert calls(SHAPES, floats, workspace="1M", agree=agree)[0] == [group]
    if form != "all_reduce":  # torch refuses that one with mixed dtypes.
        mixed = [torch.bfloat16] * 3 + floats
        assert calls(SHAPES, mixed, workspace="1M")[0] == [group] * (1 + (form != "all_gather"))
    each = (
        1024 * {"all_gather": peers.size, "reduce_scatter": peers.size + 1, "all_reduce": 1}[form]
    )
    names, added = calls([(4, 4, 4, 4)] * 5, floats, workspace=2 * each)
    assert names[:2] == [group] * 2 and set(names[2:]) == {form} and added <= 2 * each


def registered_works(rank, size):
    group, operand = small_group(), Operand(ramp(rank, 4, 5))
    count = torch._C._distributed_c10d._get_work_registry_size
    before = count()
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        work = dist.all_reduce(operand.tensor, group=group, async_op=True)
        during = count()
        work.wait()
        after = count()
    operand.read()
    return during - before, after - before


@pytest.mark.pools("nccl", "staging")
def test_wait_takes_a_work_out_of_torchs_registry(ranks):
    assert ranks.run(registered_works) == [(1, 0)] * ranks.size


def result_and_duration(rank, size):
    group, operand = (
        dist.new_group(pg_options=collectives.Options(cuda_workspace="4K")),
        Operand(ramp(rank, 40, 50)),
    )
    group._enable_collectives_timing()  # Before the group has NCCL.
    work = dist.all_reduce(operand.tensor, group=group, async_op=True)
    work.wait()
    operand.read()
    assert work._get_duration() == 8000  # The stand-in takes a millisecond for each byte.
    assert WorkResult(work.get_future_result().wait()) == WorkResult.SUCCESS
    nothing = dist.all_reduce(operand.tensor[:0], group=group, async_op=True)
    assert WorkResult(nothing.get_future_result().wait()) == WorkResult.SUCCESS
    assert backend_of(group).get_error() == ErrorType.SUCCESS
    device.nccls[-1].fail()
    assert WorkResult(work.get_future_result().wait()) == WorkResult.TIMEOUT
    assert backend_of(group).get_error() == ErrorType.TIMEOUT


def memory_of_nccl(rank, size):
    backend = backend_of(group := dist.new_group())
    assert not backend.supports_tensor_alloc(device.here())
    with pytest.raises(dist.DistBackendError, match=r"mem_allocator needs NCCL.*Pass device_id="):
        _ = backend.mem_allocator
    dist.all_reduce(torch.ones(1), group=group)
    device.nccls[-1].take_calls()
    assert backend.supports_tensor_alloc(device.here())
    with contextlib.suppress(TypeError):  # A torch without CUDA has no class for the result.
        _ = backend.mem_allocator
    assert backend.allocate_tensor(7, dtype=torch.half, device=device.here()).nbytes == 14
    backend.register_mem_pool(5, symm=True)
    assert device.nccls[-1].take_calls() == [
        ("mem_allocator", 0, False),
        ("allocate_tensor", 7, False),
        ("register_mem_pool", 5, True),
    ]


@pytest.mark.lazy
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("scenario", [result_and_duration, memory_of_nccl])
def test_nccl_answers_for_the_group(peers, scenario):
    peers.run(scenario)


def errors_on_the_host(rank, size):
    late, aborted = (dist.new_group() for _ in range(2))
    backends = [group._get_backend(torch.device("cpu")) for group in (late, aborted)]
    assert [backend.get_error() for backend in backends] == [ErrorType.SUCCESS] * 2
    dist.barrier()
    if rank == 0:
        backends[0].set_timeout(datetime.timedelta(milliseconds=50))
        with pytest.raises(dist.DistBackendError, match="timeout"):
            dist.barrier(late)
        backends[1].abort()
        assert [b.get_error() for b in backends] == [ErrorType.TIMEOUT, ErrorType.COMM_ERROR]
    dist.barrier()


@pytest.mark.pools("shm", "gloo")
def test_get_error_without_nccl(peers):
    peers.run(errors_on_the_host)


def keeping_in_step(rank, size, shrink):
    """torch names groups by a count, which in 2.14 a shrink raises only on the survivors."""
    count = c10d._world.group_count
    shrink(rank, size)
    c10d._world.group_count = count + 10


def shrinks(rank, size):
    """The last rank takes no part."""
    group, survivors = dist.new_group(), list(range(size - 1))
    dist.all_reduce(torch.ones(1), group=group)
    nccl = device.nccls[-1] if device.lazy else None
    spare = dist.new_group(survivors)
    if rank not in survivors:
        return
    if nccl:
        dist.all_reduce(torch.ones(1), group=spare)
        nccl.set_shrunk(device.nccls[-1])
        nccl.take_calls(), device.nccls[-1].take_calls()
        group.bound_device_id = device.here()  # torch gives the new group that device alone.
    with mock.patch.object(_nccl, "create", side_effect=AssertionError("NCCL was made anew")):
        shrunk = dist.shrink_group([size - 1], group, c10d.SHRINK_ABORT)
        if nccl:  # A batch needs only its own ranks, since NCCL is connected.
            nothing = torch.empty(0, device=device.here())
            dist.batch_isend_irecv(
                [dist.P2POp(f, nothing, rank, shrunk) for f in (dist.isend, dist.irecv)]
            )
        total = ramp(rank, 20, 30).t()
        dist.all_reduce(total, group=shrunk)
    assert shrunk.size() == size - 1 and torch.equal(total.t(), ramp_sum(survivors, 20, 30))
    if nccl:
        assert nccl.take_calls() == [("shrink", size - 1, True), ("shutdown", 0, False)]
        assert len(device.nccls[-1].take_calls()) == (size > 2)


@pytest.mark.lazy
@pytest.mark.pools("nccl", "host")
def test_shrink_group(peers):
    peers.run(keeping_in_step, shrinks)


def shrinks_after_one_rank_aborted(rank, size):
    group, survivors = small_group(), list(range(size - 1))
    nccl = device.nccls[-1]
    dist.barrier()
    if rank not in survivors:
        return
    nccl.take_calls()
    if rank == 0:
        backend_of(group).abort()
    group.bound_device_id = device.here()
    total = ramp(rank, 20, 30).t()
    dist.all_reduce(total, group=dist.shrink_group([size - 1], group, c10d.SHRINK_ABORT))
    assert torch.equal(total.t(), ramp_sum(survivors, 20, 30))
    assert nccl.take_calls() == [("abort", 0, False)]


@pytest.mark.lazy
@pytest.mark.pools("nccl")
def test_no_rank_shrinks_nccl_unless_all_can(peers):
    peers.run(keeping_in_step, shrinks_after_one_rank_aborted)


def sparse_on_the_device(rank, size, has_route):
    group = dist.new_group()
    if has_route:
        dist.all_reduce(ramp(rank, 4), group=group)
    dense = ramp(rank, 6, 5) * (torch.arange(6)[:, None] % 3 == rank % 3)
    with device.sparse_tensors():
        tensor = dense.to_sparse(1).to(device.here())
        work = backend_of(group).allreduce([tensor])
        assert work.wait(datetime.timedelta(seconds=30))
        result = work.get_future().wait()[0].cpu().to_dense()
    want = sum(ramp(r, 6, 5) * (torch.arange(6)[:, None] % 3 == r % 3) for r in range(size))
    assert torch.equal(result, want)
    dist.destroy_process_group(group)


@pytest.mark.pools("nccl")
@pytest.mark.parametrize("has_route", [False, True])
def test_sparse_all_reduce_takes_a_timeout(ranks, has_route):
    ranks.run(sparse_on_the_device, has_route)


class FirstWins:
    """Has ProcessGroupNCCL's constructor, and its idea of the global rank."""

    Options = types.SimpleNamespace
    made = ()

    def __init__(self, store, rank, size, options):
        FirstWins.made += (self,)
        self.rank, self.options, self.shutdown = rank, options, mock.Mock()
        self.global_rank = FirstWins.made[0].rank


def subgroup_comes_first(rank, size):
    members = mock.Mock(rank=0, size=1, global_ranks=[rank])
    FirstWins.made = ()
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", FirstWins, create=True),
        mock.patch.multiple(
            _nccl,
            nccl_factory=lambda: None,
            nccl_takes_first_rank=lambda: True,
            _has_made_one=False,
        ),
    ):
        assert _nccl.create(members, device=None, options=None).global_rank == rank
        whole = _nccl.create(mock.Mock(rank=rank, size=size, global_ranks=[]), None, None)
    assert whole.options.global_ranks_in_group == list(range(size)) and len(FirstWins.made) == 3


@pytest.mark.pools("shm")
def test_the_flight_recorder_gets_the_global_rank_if_a_subgroup_comes_first(peers):
    peers.run(subgroup_comes_first)


def standing_in_for_torchs_nccl():
    """So that torch's own set-up of "nccl" runs, for the lazy device."""

    class Maker(type):
        def __call__(cls, store, rank, size, options):
            gloo = dist.ProcessGroupGloo(store, rank, size)
            device.nccls.append(device.lazy.StrictNccl(gloo, device.here()))
            return device.nccls[-1]

        def __instancecheck__(cls, backend):
            return isinstance(backend, device.lazy.StrictNccl)

    nccl = Maker("ProcessGroupNCCL", (), {"Options": types.SimpleNamespace})
    return mock.patch.multiple(
        c10d, create=True, ProcessGroupNCCL=nccl, is_nccl_available=lambda: True
    )


def beside_torchs_nccl():
    device.install()
    with standing_in_for_torchs_nccl() if device.lazy else contextlib.nullcontext():
        dist.init_process_group(f"cpu:densecoll,{device.here().type}:nccl")
        rank = dist.get_rank()
        for group in (dist.group.WORLD, dist.new_group([0, 1])):
            on_cpu, on_gpu = ramp(rank, 20, 30).t(), ramp(rank, 600).to(device.here())
            for tensor in (on_cpu, on_gpu):
                dist.all_reduce(tensor, group=group)
            assert torch.equal(on_cpu.t(), ramp_sum(range(2), 20, 30))
            assert torch.equal(on_gpu.cpu(), ramp_sum(range(2), 600))
            info = collectives.info(group)
            assert info.cpu.transport == "shm" and info.cuda is None
        dist.destroy_process_group()


def test_densecoll_for_the_cpu_beside_torchs_nccl(device_env):
    env = {**device_env, "TORCH_DIST_USE_NCCL2": "0"}  # The class for which there is a stand-in.
    launch.Plain().run(2, *launch.job(beside_torchs_nccl), env=env).check()
