"""Trains with each of torch's kinds of parallelism, and compares with a single process."""

import functools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support import device, models, sharding, tensors
from support.models import ConvNet, SparseEmbedding, Transformer

# Three ranks give uneven shards, and sums whose order shows.
pytestmark = pytest.mark.models(usually="shm-2,mpich-3")
on_a_grid = pytest.mark.models(usually="gloo-4", size=4)
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
inner_transports = pytest.mark.parametrize("inner", [None, "shm"], ids=["alike", "shm_inside"])


def tolerance_of(dtype, exact=True):
    """On a GPU, neither NCCL's sums nor the model's own kernels promise the same bits."""
    return 0 if exact and not device.KIND else 4 * torch.finfo(dtype).eps


def train(parallel, kind, replica, **options):
    model = parallel.module if isinstance(parallel, DistributedDataParallel) else parallel
    return models.record(model, models.as_replica(parallel, kind, replica), **options)


def replicated(kind, rank, **options):
    # Each rank starts from other weights, until DDP broadcasts rank 0's.
    return DistributedDataParallel(models.build(kind, seed=rank), bucket_cap_mb=0.001, **options)


@models.computing()
def ddp(rank, size, as_views):
    parallel = replicated(ConvNet, rank, gradient_as_bucket_view=as_views)
    models.assert_same_training(train(parallel, ConvNet, rank), models.alone(ConvNet, size))
    assert not parallel.module[1][0].weight.grad.is_contiguous()


@pytest.mark.parametrize("as_views", [False, True], ids=["copies", "bucket_views"])
def test_ddp_on_a_channels_last_conv_net(ranks, as_views):
    ranks.run(ddp, as_views)


@models.computing()
def ddp_with_compression(rank, size, dtype):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    def hook(group, bucket):
        # Without NCCL, DDP refuses a hook that is named bf16_compress_hook, whatever the backend.
        name = "bf16_compress_hook" if dtype == torch.bfloat16 else "fp16_compress_hook"
        return getattr(default_hooks, name)(group, bucket)

    def combine(gradients):
        return tensors.reduced([gradient.to(dtype) / size for gradient in gradients], "SUM")

    parallel = replicated(ConvNet, rank)
    parallel.register_comm_hook(None, hook)
    want = models.alone(ConvNet, size, combine=combine)
    models.assert_same_training(train(parallel, ConvNet, rank), want, tolerance_of(dtype))


@halves
def test_ddp_with_a_compression_hook(ranks, dtype):
    ranks.run(ddp_with_compression, dtype)


@models.computing()
def ddp_with_sparse_gradients(rank, size):
    parallel = replicated(SparseEmbedding, rank)
    got = train(parallel, SparseEmbedding, rank)
    models.assert_same_training(got, models.alone(SparseEmbedding, size))
    assert parallel.module.rows.weight.grad.is_sparse


def test_ddp_with_a_sparse_embedding(ranks):
    ranks.run(ddp_with_sparse_gradients)


@models.computing()
def fsdp2(rank, size, dtype):
    model = sharding.fully_sharded(models.build(Transformer), sharding.line(), dtype)
    average = functools.partial(tensors.reduced, op="AVG")
    want = models.alone(Transformer, size, dtype=dtype, combine=average)
    # FSDP2 leaves the average of bfloat16 to the backend. float16 it divides and rounds itself.
    tolerance = tolerance_of(dtype, exact=dtype == torch.bfloat16)
    models.assert_same_training(train(model, Transformer, rank), want, tolerance)


@halves
def test_fsdp2_in_half_precision(ranks, dtype):
    ranks.run(fsdp2, dtype)


@models.computing()
def fsdp2_with_a_divisor(rank, size):
    model = sharding.fully_sharded(models.build(Transformer), sharding.line())
    for module in (*model.blocks, model):
        module.set_gradient_divide_factor(5)  # FSDP2 then reduces with PREMUL_SUM.
    want = models.alone(Transformer, size, combine=lambda gradients: sum(gradients) / 5)
    models.assert_same_training(train(model, Transformer, rank), want)


def test_fsdp2_with_a_gradient_divide_factor(peers):
    peers.run(fsdp2_with_a_divisor)


@models.computing()
def fsdp1(rank, size):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    parallel = FullyShardedDataParallel(
        models.build(Transformer),
        auto_wrap_policy=ModuleWrapPolicy([models.Block]),
        device_id=models.here(),
        use_orig_params=True,
    )
    unsharded = functools.partial(
        FullyShardedDataParallel.summon_full_params, parallel, writeback=False, with_grads=True
    )
    got = train(parallel, Transformer, rank, unsharded=unsharded)
    models.assert_same_training(got, models.alone(Transformer, size))


def test_fsdp1(ranks):
    ranks.run(fsdp1)


@models.computing()
def tensor_parallel(rank, size, sequence):
    model = sharding.tensor_parallel(models.build(Transformer), sharding.line(), sequence)
    models.assert_same_training(train(model, Transformer, 0), models.alone(Transformer, 1))


@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "tensor_and_sequence"])
def test_tensor_parallel(ranks, sequence):
    ranks.run(tensor_parallel, sequence)


@models.computing()
def hsdp(rank, size, inner):
    model = sharding.fully_sharded(models.build(Transformer), sharding.grid(inner))
    models.assert_same_training(train(model, Transformer, rank), models.alone(Transformer, size))


@on_a_grid
@inner_transports
def test_hsdp(ranks, inner):
    ranks.run(hsdp, inner)


@models.computing()
def fsdp2_with_tensor_parallel(rank, size, inner):
    model = sharding.fully_sharded_tensor_parallel(models.build(Transformer), sharding.grid(inner))
    models.assert_same_training(train(model, Transformer, rank // 2), models.alone(Transformer, 2))


@on_a_grid
@inner_transports
def test_fsdp2_with_tensor_parallel(ranks, inner):
    ranks.run(fsdp2_with_tensor_parallel, inner)


@models.computing()
def pipeline(rank, size, microbatches=5):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    blocks = list(models.build(ConvNet).named_children())
    first, last = (len(blocks) * stage // size for stage in (rank, rank + 1))
    part = nn.Sequential(OrderedDict(blocks[first:last]))
    outputs = []
    part.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    stage = PipelineStage(part, rank, size, models.here())
    schedule = Schedule1F1B(stage, microbatches, loss_fn=models.loss_of)

    def backward(step):
        batches = [models.batch(ConvNet, step, index) for index in range(microbatches)]
        images, labels = map(torch.cat, zip(*batches, strict=True))
        losses = []
        schedule.step(*([images] if stage.is_first else []), target=labels, losses=losses)
        return dict(enumerate(losses))

    got, want = models.record(part, backward), models.alone(ConvNet, microbatches)
    models.assert_within(got, want)
    if not stage.is_last and not device.IS_MOCK:  # On a GPU, only cuDNN keeps the layout.
        assert not any(output.is_contiguous() for output in outputs)
    return set(got), set(want)


@pytest.mark.models(usually="shm-2,mpich-3,gloo-4")
def test_channels_last_1f1b_pipeline(peers):
    compared, wanted = zip(*peers.run(pipeline), strict=True)
    assert set().union(*compared) == wanted[0]
