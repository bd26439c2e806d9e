"""collectives.fsdp and collectives.ddp."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import collectives
from support import device, models, sharding, tensors
from support.models import ConvNet, SparseEmbedding, Transformer, here
from support.pool import group_with
from test_training import replicated, tolerance_of, train

pytestmark = pytest.mark.models(usually="shm-2,mpich-3")
BF16, FP32 = torch.bfloat16, torch.float32


def gradients_of(model, rank, syncs):
    """After a backward pass for each of `syncs`."""
    model.zero_grad()
    for step, sync in enumerate(syncs):
        model.set_requires_gradient_sync(sync)
        inputs, labels = models.batch(Transformer, step, rank)
        models.loss_of(model(inputs), labels).backward()
    return {name: each.grad.to_local() for name, each in model.named_parameters()}


@models.computing()
def same_bits_as_stock_fsdp2(rank, size, dtype, make_mesh, prepare):
    from collectives import fsdp

    mesh = make_mesh()
    stock, ours = (
        sharding.fully_sharded(models.build(Transformer), mesh, dtype, FP32) for _ in "ab"
    )
    fsdp.enable(ours)
    for model in (stock, ours):
        for module in (*model.blocks, model):
            prepare(module)
    # Gradients that were accumulated without a sync are float32, and must not be rounded.
    for syncs, travels in ([True], dtype), ([False, True], FP32), ([True, True], dtype):
        with mock.patch.object(fsdp, "reduce_scatter", wraps=fsdp.reduce_scatter) as spy:
            got = gradients_of(ours, rank, syncs)
        assert {call.args[0].dtype for call in spy.call_args_list} == (
            {travels} if size > 1 else set()
        )
        models.assert_within(got, gradients_of(stock, rank, syncs), tolerance_of(FP32) * 100)


def in_rank_order():
    return DeviceMesh.from_group(group_with(reduce="exact"), here().type, mesh_dim_names=("exact",))


def as_it_is(module):
    pass


def with_a_divisor(module):
    module.set_gradient_divide_factor(5)


def with_sums_only(module):
    module.set_force_sum_reduction_for_comms(True)


@pytest.mark.models(usually="shm-1,shm-2,mpich-3")
@pytest.mark.parametrize(
    ("dtype", "prepare"), [(BF16, as_it_is), (BF16, with_a_divisor), (torch.half, with_sums_only)]
)
def test_fsdp2_has_the_bits_of_a_float32_reduce_scatter(ranks, dtype, prepare):
    ranks.run(same_bits_as_stock_fsdp2, dtype, in_rank_order, prepare)


@pytest.mark.models(usually="gloo-4", size=4)
def test_hsdp_has_the_bits_of_a_float32_reduce_scatter(ranks):
    ranks.run(same_bits_as_stock_fsdp2, BF16, sharding.grid, as_it_is)


class Branch(nn.Linear):
    def forward(self, x, is_used):
        return x + super().forward(x) if is_used else x * 1


@models.computing()
def only_rank_0_accumulates(rank, size):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    gradients = []
    for prepare in (as_it_is, collectives.fsdp.enable):
        model = models.build(lambda: Branch(6, 6))
        fully_shard(model, mesh=in_rank_order(), mp_policy=MixedPrecisionPolicy(BF16, FP32))
        prepare(model)
        for step in range(2):
            model.set_requires_gradient_sync(step == 1)
            x = tensors.ramp(rank + step, 4, 6).to(here()).requires_grad_()
            model(x, is_used=step == 1 or rank == 0).square().sum().backward()
        gradients.append({name: p.grad.full_tensor() for name, p in model.named_parameters()})
    models.assert_within(*gradients, tolerance_of(FP32))


@pytest.mark.models(usually="shm-2")
def test_fsdp2_when_only_some_ranks_have_accumulated_gradients(peers):
    peers.run(only_rank_0_accumulates)


@models.computing()
def other_policies_and_mistakes(rank, size):
    from collectives import fsdp

    for dtype in (None, BF16):
        mesh = in_rank_order()
        stock, ours = (sharding.fully_sharded(models.build(Transformer), mesh, dtype) for _ in "ab")
        fsdp.enable(ours)
        got, want = (gradients_of(model, rank, [True]) for model in (ours, stock))
        models.assert_within(got, want, tolerance_of(dtype or FP32))
    with pytest.raises(ValueError, match=r"Call fully_shard\(\) before"):
        fsdp.enable(nn.Linear(2, 2))
    if not device.KIND:
        gloo = dist.new_group(backend="gloo")
        model = sharding.fully_sharded(
            Transformer(), DeviceMesh.from_group(gloo, "cpu", mesh_dim_names=("gloo",))
        )
        with pytest.raises(ValueError, match="group has the backend gloo"):
            fsdp.enable(model)
        dist.destroy_process_group(gloo)


@pytest.mark.models(usually="shm-2")
def test_fsdp2_with_other_policies_and_mistakes(ranks):
    ranks.run(other_policies_and_mistakes)


@models.computing()
def ddp_hook(rank, size):
    def combine(gradients):
        return tensors.reduced([gradient.to(BF16) for gradient in gradients], "AVG")

    parallel = replicated(ConvNet, rank, gradient_as_bucket_view=True)
    parallel.register_comm_hook(None, collectives.ddp.bf16_hook)
    want = models.alone(ConvNet, size, combine=combine)
    models.assert_same_training(train(parallel, ConvNet, rank), want, tolerance_of(BF16))

    group = group_with(reduce="exact")
    parallel = replicated(SparseEmbedding, rank, process_group=group)
    parallel.register_comm_hook(group, collectives.ddp.bf16_hook)
    got, want = train(parallel, SparseEmbedding, rank), models.alone(SparseEmbedding, size)
    models.assert_same_training(got, want, tolerance_of(BF16, exact=False))

    bucket = mock.Mock(buffer=lambda: torch.ones(3, dtype=torch.float64))
    with pytest.raises(TypeError, match=r"has some of torch\.float64"):
        collectives.ddp.bf16_hook(None, bucket)


def test_ddp_hook_rounds_each_gradient_and_then_their_average(ranks):
    ranks.run(ddp_hook)


@models.computing()
def ddp_hook_in_the_python_reducer(rank, size):
    from torch._dynamo import compiled_autograd, config

    def loss_of(model, rank):
        return model(tensors.ramp(rank, 4, 6).to(here()) / 7).square().sum()

    def layer():
        return models.build(lambda: nn.Linear(6, 3))

    each = [torch.autograd.grad(loss_of(m := layer(), r), m.weight)[0] for r in range(size)]
    want = tensors.reduced([gradient.cpu().to(BF16) for gradient in each], "AVG").float()
    whole_graph = torch.compile(backend="aot_eager", fullgraph=True)
    for backward in (contextlib.nullcontext, lambda: compiled_autograd._enable(whole_graph)):
        torch.compiler.reset()
        with config.patch(optimize_ddp="python_reducer"):
            parallel = nn.parallel.DistributedDataParallel(layer())
            parallel.register_comm_hook(None, collectives.ddp.bf16_hook)
            loss = loss_of(torch.compile(parallel, backend="aot_eager"), rank)
            with backward():
                loss.backward()
        got = parallel.module.weight.grad.cpu()
        models.assert_within({"weight": got}, {"weight": want}, tolerance_of(BF16))


@pytest.mark.models(usually="shm-2")
def test_ddp_hook_in_compiled_ddp(ranks):
    ranks.run(ddp_hook_in_the_python_reducer)
