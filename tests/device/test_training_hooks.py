"""What collectives.fsdp and collectives.ddp ask of NCCL."""

import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import collectives
from support import models, nccl, sharding
from support.models import Transformer

pytestmark = [pytest.mark.mock, pytest.mark.models(usually=""), pytest.mark.pools("nccl")]


def calls_in_backward(model, rank):
    inputs, labels = models.batch(Transformer, 0, rank)
    loss = models.loss_of(model(inputs), labels)
    nccl.take_calls()
    loss.backward()
    return {name for name, _ in nccl.take_calls()}


@models.computing()
def sharded(rank, size, shards):
    from collectives import fsdp

    names = f"copies of {shards}", f"{shards} shards"
    mesh = init_device_mesh("cuda", (size // shards, shards), mesh_dim_names=names)
    model = sharding.fully_sharded(models.build(Transformer), mesh, torch.bfloat16, torch.float32)
    fsdp.enable(model)
    return calls_in_backward(model, rank)


@models.computing()
def replicated(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(models.build(Transformer))
    model.register_comm_hook(None, collectives.ddp.bf16_hook)
    return calls_in_backward(model, rank)


def test_the_hooks_reduce_by_all_to_all(peers):
    for calls in peers.run(sharded, peers.size) + peers.run(replicated):
        assert calls - {"AllGather"} == {"AlltoAll"}


def frees_gradients_early(rank, size):
    """The mock runs torch's operators at once, and so cannot show the race itself."""
    from collectives import fsdp

    in_type, freed = fsdp._Staging.in_type, []

    def watched(staging, dtype):
        before = staging.memory is not None and weakref.ref(staging.memory)
        memory = in_type(staging, dtype)
        freed.extend([before() is None] if before else [])
        return memory

    with mock.patch.object(fsdp._Staging, "in_type", watched):
        assert sharded(rank, size, shards=1) == {"AllReduce"}
    return set(freed)


def test_a_shard_group_of_one_rank_keeps_the_gradients_that_another_stream_copies(peers):
    assert peers.run(frees_gradients_early) == [{False}] * peers.size
