"""collectives.dtensor.enable(): which stock calls take our paths, and when."""

import concurrent.futures
import contextlib
import copy
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import squeeze
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import interpolate, scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import collectives
from support import dtensors, models, sharding
from support.dtensors import noise, placements, spread

pytestmark = pytest.mark.models(usually="shm-2")


@contextlib.contextmanager
def counting():
    """Yields a mock that counts the redistributions that take our path, on any thread."""
    from collectives.dtensor import _reshard

    with mock.patch.object(_reshard, "_Call", wraps=_reshard._Call) as ours:
        yield ours


def model(x):
    """Its functions were imported before enable(). torch alone refuses to squeeze a sharded dim."""
    x = interpolate(x.sin(), size=(7, 6), mode="bilinear", align_corners=True)
    x = scaled_dot_product_attention(x, x, value=x, is_causal=True)
    if hasattr(x, "placements"):
        x = x.redistribute(x.device_mesh, placements([0] * x.device_mesh.ndim))
    return squeeze(x, 0).cos()


def problem():
    whole = noise(1, 3, 5, 4).requires_grad_()
    want = model(whole)
    return whole, want.detach(), torch.autograd.grad(want.sum(), whole)[0]


@models.computing()
def stock_calls(rank, size):
    from torch.nn.attention.bias import causal_upper_left

    whole, want, gradient = problem()
    with collectives.dtensor.enable():
        assert torch.equal(model(whole), want)
        for mesh in dtensors.meshes():
            for dim in (1, 2):
                x = spread(whole, mesh, [dim] * mesh.ndim).requires_grad_()
                got = model(x)
                got.sum().backward()
                assert_close(got.full_tensor(), want)
                assert_close(x.grad.full_tensor(), gradient)
                got = F.scaled_dot_product_attention(x, x, x, causal_upper_left(5, 5))
                assert got.placements == x.placements
                right = F.scaled_dot_product_attention(whole, whole, whole, is_causal=True)
                assert_close(got.full_tensor(), right)
            assert_close(torch.nn.Upsample(9)(x).full_tensor(), F.interpolate(whole, 9))
            tall = noise(1, size, 1)
            for call in (
                lambda t: t.squeeze(),
                lambda t: t.squeeze(0, 2),
                lambda t: t.squeeze(dim=(0, 1)),
                lambda t: t.squeeze(1),
                lambda t: torch.squeeze(input=t, axis=0),
            ):
                for dim in (0, 1):
                    got = call(spread(tall, mesh, [dim] * mesh.ndim))
                    assert torch.equal(got.full_tensor(), call(tall))


def test_stock_calls_equal_the_unsharded_ones(ranks):
    ranks.run(stock_calls)


@models.computing()
def redistributing(rank, size):
    from torch.distributed.tensor import DTensor

    mesh, whole = dtensors.meshes()[0], noise(5, 7).t()
    x, rows, columns = spread(whole, mesh, [0]), placements([0]), placements([1])
    y, half = spread(whole, mesh, [1]), {"forward_dtype": torch.float16}

    def through_from_local():
        leaf = noise(2, size).requires_grad_()
        DTensor.from_local(leaf, mesh, rows).backward(spread(noise(2 * size, size), mesh, [1]))
        return leaf.grad

    for count, call in [
        (1, lambda: x.redistribute(mesh, placements([-1])).to_local()),
        (1, x.full_tensor),
        (1, lambda: x.softmax(0).to_local()),  # The operator redistributes by itself.
        (1, lambda: x.redistribute(placements=columns, **half).to_local()),
        (1, lambda: x.redistribute(placements=columns, async_op=True).to_local() + 0),
        (0, lambda: x.redistribute(placements=placements(["R"]), async_op=True).to_local() + 0),
        (1, lambda: y.redistribute(placements=placements(["R"]), async_op=True).to_local() + 0),
        (1, through_from_local),
    ]:
        want = call()
        with collectives.dtensor.enable(), counting() as ours:
            got = call()
        assert ours.call_count == count
        assert_close(got, want)
        assert got.is_contiguous() or not want.is_contiguous()

    group = dist.new_group(backend="gloo")
    foreign = spread(whole, DeviceMesh.from_group(group, "cpu", mesh_dim_names=("gloo",)), [0])
    with collectives.dtensor.enable(), counting() as ours:
        assert torch.equal(foreign.unsqueeze(0).squeeze(0).full_tensor(), whole.cpu())
        with pytest.raises(RuntimeError, match="Can not redistribute from"):
            x.redistribute(placements=placements(["max"]))
    assert ours.call_count == 0
    dist.destroy_process_group(group)


def test_redistributions_are_ours_where_they_can_be(peers):
    peers.run(redistributing)


@models.computing()
def nested_unevenly(rank, size):
    mesh = sharding.grid()
    mesh._flatten()  # torch then gathers along both axes at once.
    for rows, count in (5, 1), (8, 0):
        x = spread(whole := noise(rows, 3), mesh, [0, 0])
        with collectives.dtensor.enable(), counting() as ours:
            got = x.redistribute(placements=placements(["R", "R"]), async_op=True).to_local() + 0
        assert torch.equal(got, whole) and ours.call_count == count


@pytest.mark.models(usually="gloo-4", size=4)
def test_an_asynchronous_gather_of_nested_uneven_shards_is_ours(ranks):
    ranks.run(nested_unevenly)


@models.computing()
def switching(rank, size):
    from torch.distributed.tensor import DTensor, _api, _dispatch, _redistribute

    from collectives.dtensor import _stock_calls

    enable, x = collectives.dtensor.enable, spread(noise(1, 4, 3), dtensors.meshes()[0], [1])
    module = torch.utils.checkpoint
    owners = [DTensor, _api, _dispatch, _redistribute, module._CheckpointFrame]
    owners += [module.CheckpointFunction]

    def state():
        return [dict(vars(owner)) for owner in owners], torch.compiler.config.cache_key_tag

    def strategy():
        with mock.patch.object(_stock_calls, "scaled_dot_product_attention") as ours:
            F.scaled_dot_product_attention(x, x, x)
        return ours.call_args.kwargs["strategy"]

    before = state()
    process = enable()
    try:
        with pytest.raises(KeyError), enable(attention="ring"):
            assert strategy() == "ring"
            raise KeyError
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            assert thread.submit(strategy).result() == "gather"
        assert not torch.overrides.has_torch_function([noise(1)])
    finally:
        process.disable()
    assert state() == before
    with pytest.raises(ValueError, match="attention is 'star'"):
        enable(attention="star")
    assert state() == before


def test_enable_nests_reaches_all_threads_and_is_undone(ranks):
    ranks.run(switching)


@models.computing()
def going_backward(rank, size):
    mesh, (whole, _, gradient) = dtensors.meshes()[0], problem()
    for reentrant, attention in [(False, "ring"), (True, "ulysses")]:
        x = spread(whole, mesh, [2]).requires_grad_()
        with collectives.dtensor.enable(attention=attention):
            loss = checkpoint(model, x, use_reentrant=reentrant).sum()
        loss.backward()
        assert_close(x.grad.full_tensor(), gradient)

    with collectives.dtensor.enable():
        got = x.redistribute(placements=placements([1]))
    with counting() as ours:
        (back,) = torch.autograd.grad(got, x, got.detach())
    assert ours.call_count == 1
    assert_close(back.full_tensor(), whole)

    # Hooks, and other libraries' checkpoints, run inside a DTensor's own backward().
    seen, thin = [], spread(noise(1, 3), mesh, [0])
    x.register_hook(lambda _: seen.append(thin.squeeze(0).full_tensor()))
    with collectives.dtensor.enable():
        x.sum().backward()
        torch.autograd.backward(x.sum())
        torch.autograd.grad(x.sum(), x)
        (2 * x).backward(x.detach(), inputs=[x])
    assert_close(seen, [noise(3)] * 4)


def test_backward_and_recomputation_take_the_same_paths(peers):
    peers.run(going_backward)


@models.computing()
def bystanders(rank, size):
    from collectives.dtensor import _stock_calls

    class Answers(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func.__name__, types

    x = spread(noise(1, 4, 3), dtensors.meshes()[0], [1])
    with collectives.dtensor.enable():
        assert torch.add(x, torch.ones(1).as_subclass(Answers)) == ("add", (Answers,))
        assert torch.equal(copy.deepcopy(torch.nn.Parameter(x)).to_local(), x.to_local())

        # Inside context_parallel, a shard's positions are not those that its placement says.
        from torch.distributed.tensor.experimental import context_parallel

        with context_parallel(x.device_mesh, buffers=[noise(4 * size)], buffer_seq_dims=[0]):
            assert _stock_calls.attention(None, x, x, x, strategy="gather") is NotImplemented


def test_other_subclasses_and_context_parallel_are_left_alone(ranks):
    ranks.run(bystanders)


@models.computing()
def training(rank, size):
    from torch.distributed.tensor import parallel

    net, kind = models.build(models.Transformer), models.Transformer
    styles = {
        "up": parallel.ColwiseParallel(use_local_output=False),
        "down": parallel.RowwiseParallel(),
    }
    with collectives.dtensor.enable():
        for block in net.blocks:
            parallel.parallelize_module(block, dtensors.meshes()[0], styles)
        got = models.record(net, models.as_replica(net, kind, 0))
    models.assert_same_training(got, models.alone(kind, 1))


def test_tensor_parallel_trains_as_one_process_does(ranks):
    ranks.run(training)


@models.computing()
def compiling(rank, size):
    mesh, (whole, want, gradient) = dtensors.meshes()[0], problem()
    x = spread(whole, mesh, [2]).requires_grad_()
    torch.compiler.reset()
    with collectives.dtensor.enable():
        checkpointed = functools.partial(checkpoint, model, use_reentrant=False)
        got = torch.compile(lambda t: checkpointed(t), backend="aot_eager", fullgraph=True)(x)
    got.sum().backward()
    assert_close(got.full_tensor(), want)
    assert_close(x.grad.full_tensor(), gradient)


def test_stock_calls_compile_into_one_graph(ranks):
    ranks.run(compiling)


@models.computing()
def compiling_in_turn(rank, size, cache):
    """The graph does not communicate, and so is cached. Each of two ranks pads another side."""
    whole = noise(1, 2, 3, 2 * size)
    x = spread(whole, dtensors.meshes()[0], [3])

    def pad(x):
        return F.pad(x, (1, 1))

    torch.compiler.reset()
    compiled = torch.compile(pad, fullgraph=True, options=models.QUICK_INDUCTOR)
    with (
        collectives.dtensor.enable(),
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache),
        concurrent.futures.ThreadPoolExecutor(1) as thread,  # It has a cache_key_tag of its own.
    ):
        for turn in range(size):
            if turn == rank:
                got = thread.submit(models.computing()(compiled), x).result()
            dist.barrier()
    assert_close(got.full_tensor(), pad(whole))


@pytest.mark.real_gpu
@pytest.mark.models(usually="shm-2", size=2)
def test_no_rank_loads_the_cached_graph_of_another(peers, tmp_path):
    peers.run(compiling_in_turn, str(tmp_path))


@models.computing()
def differentiating_twice(rank, size):
    mesh, whole, weight = dtensors.meshes()[0], noise(2, 4, 4, 4), noise(2, 4, 8, 8)

    def penalty_gradient(x, weight):
        loss = (F.interpolate(x.requires_grad_(), scale_factor=2.0) * weight).pow(2).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad((first * x).sum(), x)[0]

    want = penalty_gradient(whole.clone(), weight)
    with collectives.dtensor.enable():
        for of_x, of_weight in ("R", "R"), ("R", 1), (0, 1), (2, 1):
            got = penalty_gradient(spread(whole, mesh, [of_x]), spread(weight, mesh, [of_weight]))
            assert_close(got.full_tensor(), want)
        for dim, attention in (1, "gather"), (2, "gather"), (2, "ring"), (2, "ulysses"):
            x = spread(whole, mesh, [dim]).requires_grad_()
            with collectives.dtensor.enable(attention=attention):
                loss = F.scaled_dot_product_attention(x, x, x).sum()
            with pytest.raises(RuntimeError, match="derivative"):
                (first,) = torch.autograd.grad(loss, x, create_graph=True)
                torch.autograd.grad((first * x).sum(), x)


def test_a_second_derivative_is_right_or_refused(peers):
    peers.run(differentiating_twice)


@models.computing()
def masking(rank, size):
    mesh, whole = dtensors.meshes()[0], noise(1, size, 4 * size, 4 * size)
    want = F.scaled_dot_product_attention(whole, whole, whole, whole)
    with collectives.dtensor.enable():
        for dim, mask in (1, spread(whole, mesh, [3])), (2, whole):
            x = spread(whole, mesh, [dim])
            got = F.scaled_dot_product_attention(x, x, whole, mask)
            assert got.placements == x.placements
            assert_close(got.full_tensor(), want)


def test_attention_takes_masks_that_are_plain_or_have_to_be_gathered(peers):
    peers.run(masking)
