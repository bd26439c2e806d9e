"""What a group passes on to torch's NCCL backend, and what torch's own machinery expects of it."""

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
from collectives._torch import nccl2_factory, nccl_connects_at_once
from collectives._transports import _nccl
from support import device, launch, nccl, tensors
from support.device import Twin, stalled
from support.operands import Operand, backend_of, small_group
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED, guarded, ramp, ramp_sum

SHAPES = [(2, 3, 4, 5), (1, 7, 3, 3), (0, 2, 2, 2), (3, 2, 5, 4), (2, 2, 2, 2)]


def coalesced(rank, size, form, shapes, dtypes, options):
    """Returns NCCL's calls, its groups and the memory added. Neighbours differ in layout."""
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

    nccl.take_calls()
    added = device.added_memory(call)
    for (host, *_), (twin, *_), want in zip(hosts, twins, wants, strict=True):
        twin.download()
        assert torch.equal(host, want)
    calls = nccl.take_full_calls()
    return [call.name for call in calls], len({call.launch for call in calls}), added


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("form", ["all_gather", "reduce_scatter", "all_reduce"])
def test_a_coalesced_list_is_one_nccl_group(peers, form):
    name, floats = form.title().replace("_", ""), [torch.float32] * 5
    # torch refuses an all_reduce of mixed dtypes.
    for dtypes in [floats, *[[torch.bfloat16] * 3 + floats] * (form != "all_reduce")]:
        for names, groups, _ in peers.run(coalesced, form, SHAPES, dtypes, {"workspace": 512}):
            assert set(names) == {name} and (groups == 1 or nccl2_factory())  # It groups none.


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize("form", ["all_gather", "reduce_scatter", "all_reduce"])
def test_with_an_agreement_a_coalesced_list_stays_within_the_workspace(peers, form):
    options = {"workspace": "4K", "agree": "always"}
    for *_, added in peers.run(coalesced, form, [(4, 4, 8, 8)] * 3, [torch.float32] * 3, options):
        assert added <= 2 * 4096  # A call that is asynchronous may outgrow its first block once.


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
    group, operand = dist.new_group(), Operand(ramp(rank, 40, 50))
    group._enable_collectives_timing()  # Before the group has NCCL.
    for tensor in (operand.tensor, torch.ones(8, device=device.here())):
        work = dist.all_reduce(tensor, group=group, async_op=True)
        work.wait()
        assert WorkResult(work.get_future_result().wait()) == WorkResult.SUCCESS
        assert work._get_duration() > 0
    if hasattr(work, "_get_sequence_number"):  # torch 2.11 lacks it.
        assert work._get_sequence_number() == 2
    assert backend_of(group).get_error() == ErrorType.SUCCESS


def memory_of_nccl(rank, size):
    backend = backend_of(group := dist.new_group())
    assert nccl_connects_at_once() or not backend.supports_tensor_alloc(device.here())
    dist.all_reduce(torch.ones(1), group=group)
    with torch.cuda.device(device.here()):
        before = device.mock.counts()
        pool = torch.cuda.MemPool(backend.mem_allocator)
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(8, device=device.here())
        backend.register_mem_pool(pool)
        dist.all_reduce(tensor, group=group)
        assert tensor.tolist() == [size] * 8
        backend.deregister_mem_pool(pool)
        assert backend.supports_tensor_alloc(device.here())
        made = device.mock.counts() - before
        assert made["ncclCommRegister"] >= 1 <= made["ncclCommDeregister"], made
        del tensor, pool


def private_methods(rank, size):
    backend = backend_of(group := dist.new_group(timeout=datetime.timedelta(seconds=30)))
    dist.all_reduce(torch.ones(1), group=group)
    with torch.cuda.device(device.here()):
        assert backend.comm_ptr if nccl2_factory() else backend._comm_ptr()
    assert nccl2_factory() or backend._is_initialized()
    assert not hasattr(backend, "_group_start")
    before = device.mock.counts()
    backend.suspend()
    backend.resume()
    assert backend.memory_stats()
    made = device.mock.counts() - before
    assert made["ncclCommSuspend"] == made["ncclCommResume"] == 1


def timeouts_reach_nccl(rank, size):
    backend, seconds = backend_of(group := dist.new_group()), datetime.timedelta(seconds=1)
    backend._set_default_timeout(40 * seconds)
    backend._add_ephemeral_timeout(5 * seconds)  # Before the group has NCCL.
    tensor = torch.ones(8, device=device.here())
    with stalled():
        first = dist.all_reduce(tensor, group=group, async_op=True)
        backend._add_ephemeral_timeout(7 * seconds)
        second = dist.all_reduce(tensor, group=group, async_op=True)
    second.wait()
    assert (first.timeout, second.timeout) == (45 * seconds, 52 * seconds)


@pytest.mark.mock
@pytest.mark.pools("nccl")
@pytest.mark.parametrize(
    "scenario", [result_and_duration, memory_of_nccl, private_methods, timeouts_reach_nccl]
)
def test_nccl_answers_for_the_group(peers, scenario):
    if scenario in (private_methods, timeouts_reach_nccl) and torch.__version__ < "2.14":
        pytest.skip("this torch cannot show them")
    peers.run(scenario)


def lacks_nccl(rank, size):
    backend = backend_of(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    with pytest.raises(dist.DistBackendError, match="mem_allocator needs NCCL, but the group uses"):
        _ = backend.mem_allocator
    assert not hasattr(backend, "_comm_ptr")


@pytest.mark.pools("staged")
def test_nccls_features_say_when_the_group_does_not_use_it(ranks):
    ranks.run(lacks_nccl)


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
    if rank not in survivors:
        return
    if device.KIND:
        group.bound_device_id = device.here()  # torch gives the new group that device alone.
        nccl.take_events()
    shrunk = dist.shrink_group([size - 1], group, c10d.SHRINK_ABORT)
    if device.KIND and rank == 0:  # A batch needs only its own ranks, since NCCL is connected.
        both = torch.empty(2, device=device.here())
        posts = zip((dist.isend, dist.irecv), both.split(1), strict=True)
        dist.batch_isend_irecv([dist.P2POp(*post, rank, shrunk) for post in posts])[0].wait()
    total = ramp(rank, 20, 30).t()
    dist.all_reduce(total, group=shrunk)
    assert shrunk.size() == size - 1 and torch.equal(total.t(), ramp_sum(survivors, 20, 30))
    assert not device.KIND or ("Shrink" in (events := nccl.take_events()) and "Init" not in events)


@pytest.mark.pools("host")
def test_shrink_group(peers):
    peers.run(keeping_in_step, shrinks)


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_shrink_group_shrinks_nccls_communicator(peers):
    peers.run(keeping_in_step, shrinks)


def shrinks_after_one_rank_aborted(rank, size):
    group, survivors = small_group(), list(range(size - 1))
    dist.barrier()
    if rank not in survivors:
        return
    nccl.take_events()
    if rank == 0:
        backend_of(group).abort()
    group.bound_device_id = device.here()
    total = ramp(rank, 20, 30).t()
    dist.all_reduce(total, group=dist.shrink_group([size - 1], group, c10d.SHRINK_ABORT))
    assert torch.equal(total.t(), ramp_sum(survivors, 20, 30))
    assert nccl.take_events() == ["Abort", "Init"]


@pytest.mark.mock
@pytest.mark.pools("nccl")
def test_no_rank_shrinks_nccl_unless_all_can(peers):
    peers.run(keeping_in_step, shrinks_after_one_rank_aborted)


def sparse_on_the_device(rank, size, has_route):
    group = dist.new_group()
    if has_route:
        dist.all_reduce(ramp(rank, 4), group=group)
    dense = ramp(rank, 6, 5) * (torch.arange(6)[:, None] % 3 == rank % 3)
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
        mock.patch.object(_nccl, "_has_made_one", False),
    ):
        assert _nccl.create_lazy(members, dist.HashStore(), None).global_rank == rank
        whole = _nccl.create_lazy(mock.Mock(rank=rank, size=size, global_ranks=[]), None, None)
    assert whole.options.global_ranks_in_group == list(range(size)) and len(FirstWins.made) == 3


@pytest.mark.pools("shm")
def test_the_flight_recorder_gets_the_global_rank_if_a_subgroup_comes_first(peers):
    peers.run(subgroup_comes_first)


def beside_torchs_nccl():
    device.install()
    torch.cuda.set_device(device.here())
    dist.init_process_group("cpu:densecoll,cuda:nccl")
    rank = dist.get_rank()
    for group in (dist.group.WORLD, dist.new_group([0, 1])):
        dist.barrier(group)
        on_cpu, on_gpu = ramp(rank, 20, 30).t(), ramp(rank, 600).to(device.here())
        for tensor in (on_cpu, on_gpu):
            dist.all_reduce(tensor, group=group)
        assert torch.equal(on_cpu.t(), ramp_sum(range(2), 20, 30))
        assert torch.equal(on_gpu.cpu(), ramp_sum(range(2), 600))
        info = collectives.info(group)
        assert info.cpu.transport == "shm" and info.cuda is None
    dist.destroy_process_group()


def test_densecoll_for_the_cpu_beside_torchs_nccl(device_env):
    env = {
        **device_env,
        "TORCH_DIST_USE_NCCL2": "0",
    }  # The other class takes the GPU from the rank.
    launch.Plain().run(2, *launch.job(beside_torchs_nccl), env=env).check()
