"""Messages on NCCL, a route that a message chooses, and groups that are bound to a device."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import collectives
from collectives import Options
from collectives._extension import _C
from collectives._transports import _nccl
from support import device, launch, nccl
from support.tensors import ramp, ramp_sum

pytestmark = pytest.mark.pools("nccl")

send, recv = device.on_twins(dist.send), device.on_twins(lambda *a: dist.recv(*a) and None)


def refusals(rank, size):
    tensor = torch.empty(4, device=device.here())
    dist.all_reduce(tensor)
    own = dist.P2POp(dist.isend, tensor, rank)
    for text, call in [
        ("NCCL cannot receive from any rank", lambda: dist.irecv(tensor)),
        ("only in batch_isend_irecv", lambda: dist.isend(tensor, rank)),
        ("do not match its receives from itself", lambda: dist.batch_isend_irecv([own])),
    ]:
        with pytest.raises(dist.DistBackendError, match=text):
            call()


def test_what_nccl_cannot_do_is_refused_with_the_reason(ranks):
    ranks.run(refusals)


def tagged(rank, size):
    tensor = ramp(rank, 30, 40).t()
    if rank < 2:
        (recv if rank else send)(tensor, 1 - rank, None, 7 + rank)
        assert torch.equal(tensor.t(), ramp(0, 30, 40))


def test_tags_are_ignored_as_by_torchs_backend(peers):
    peers.run(tagged)


def one_message(rank, size, strided):
    group = dist.new_group(pg_options=Options(cuda_workspace="8K"))
    dist.all_reduce(torch.ones(1), group=group)
    nccl.take_calls()
    host, before = ramp(rank, 50, 50).t() if strided else ramp(rank, 50, 50), _C.cuda_launches()
    if rank < 2:
        (recv if rank else send)(host, 1 - rank, group)
        assert torch.equal(host.t() if strided else host, ramp(0, 50, 50))
    return nccl.take_calls(), _C.cuda_launches() - before


@pytest.mark.mock
@pytest.mark.parametrize("strided", [False, True])
def test_a_message_is_one_call_whatever_its_layout(peers, strided):
    wanted = [([(name, 10_000)], strided) for name in ("Send", "Recv")]
    assert peers.run(one_message, strided)[:2] == wanted


def message_comes_first(rank, size, gpus, any_source):
    """The other ranks pass no CUDA tensor until the first two are done."""
    with (
        mock.patch.object(_nccl, "gpu_name", lambda _: gpus[rank]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        group, tensor = dist.new_group(pg_options=Options(cuda="auto")), ramp(rank, 30, 40).t()
        if rank < 2:
            (recv if rank else send)(tensor, None if rank and any_source else 1 - rank, group)
            assert torch.equal(tensor.t(), ramp(0, 30, 40))
        dist.all_gather_object([None] * size, None)
        if gpus[:size] == "aba":
            with pytest.raises(dist.DistBackendError, match=r"share a GPU\. Set DENSECOLL_CUDA"):
                dist.all_reduce(tensor, group=group)
            return None
        total = ramp(rank, 100)
        dist.all_reduce(total, group=group)
        assert torch.equal(total, ramp_sum(range(size), 100))
    return collectives.info(group).cuda.transport


@pytest.mark.mock
def test_a_message_between_two_ranks_can_choose_the_route(peers):
    assert peers.run(message_comes_first, "abcd", False) == ["nccl"] * peers.size
    assert peers.run(message_comes_first, "aabb", True) == ["host"] * peers.size
    if peers.size == 3:
        peers.run(message_comes_first, "aba", False)


def last_rank_is_idle(rank, size):
    """Its parts of an all_to_all in chunks are all empty, and that is the group's first call."""
    nccl.take_events()
    group, sizes = dist.new_group(), [int(size - 1 not in (rank, peer)) for peer in range(size)]
    x = ramp(rank, 2, sum(sizes)).to(device.here())
    got = collectives.all_to_all(x, 1, 1, split_sizes=sizes, concat_sizes=sizes, group=group).cpu()
    assert nccl.take_events() == ["Init"]
    for peer in range(got.shape[1]):
        assert torch.equal(got[:, peer], ramp(peer, 2, size - 1)[:, rank])


@pytest.mark.mock
def test_nccl_is_connected_by_a_rank_that_has_nothing_to_move(peers):
    peers.run(last_rank_is_idle)


def bound_to_a_device():
    device.install()
    dist.init_process_group("densecoll", device_id=device.here())
    assert collectives.info().cuda.transport == "nccl"
    assert not device.mock or nccl.take_events() == ["Init"]
    assert torch.cuda.current_device() == 0  # On the mock, a context there would be a fault.
    torch.cuda.set_device(device.here())
    with mock.patch("torch.distributed.device_mesh.new_group", side_effect=AssertionError):
        mesh = DeviceMesh(device.here().type, [[0], [1]])  # So it has to split.
    all_reduce = device.mirrored(dist.all_reduce)
    rank = dist.get_rank()
    groups = [(mesh.get_group(0), [0, 1]), (mesh.get_group(1), [rank]), (dist.new_group([1]), [1])]
    for group, members in groups:
        if rank in members:
            assert collectives.info(group).cuda is not None
            total = ramp(rank, 20, 30).t()
            all_reduce(total, group=group)
            assert torch.equal(total.t(), ramp_sum(members, 20, 30))
    dist.destroy_process_group()


def test_device_id_connects_at_once_and_a_mesh_splits(device_env):
    env = {**device_env, "DENSECOLL_CUDA": "nccl"}
    launch.Plain().run(2, *launch.job(bound_to_a_device), env=env).check()
