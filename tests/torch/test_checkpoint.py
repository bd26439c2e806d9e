"""Training that is saved under one sharding and resumed under another goes on as if alone."""

import pytest

from support import device, models, sharding
from support.models import Transformer

pytestmark = pytest.mark.models(usually="shm-2,mpich-3")


# Each spreads a model, and returns it with the number of this rank's replica.
def fsdp2(model, rank):
    return sharding.fully_sharded(model, sharding.line()), rank


def tensor_parallel(model, rank):
    return sharding.tensor_parallel(model, sharding.line()), 0


def unsharded(model, rank):
    return model, 0


def hsdp(model, rank):
    return sharding.fully_sharded(model, sharding.grid()), rank


def fsdp2_with_tensor_parallel(model, rank):
    return sharding.fully_sharded_tensor_parallel(model, sharding.grid()), rank // 2


@models.computing()
def resume(rank, size, folder, before, after, in_background=False):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    single = models.build(Transformer)
    single_optimizer = models.sgd(single, momentum=0.5)

    def start(spread, seed):
        model, replica = spread(models.build(Transformer, seed), rank)
        return model, models.sgd(model, momentum=0.5), replica

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    def train(spread, model, optimizer, replica, steps):
        replicas = {fsdp2: size, hsdp: size, fsdp2_with_tensor_parallel: 2}.get(spread, 1)
        got = models.record(model, models.as_replica(model, Transformer, replica), steps, optimizer)
        backward = models.as_all_replicas(single, replicas)
        models.assert_same_training(got, models.record(single, backward, steps, single_optimizer))

    model, optimizer, replica = start(before, seed=0)
    train(before, model, optimizer, replica, steps=[0, 1])
    if in_background:
        dcp.async_save(state_of(model, optimizer), checkpoint_id=folder).result()
        # torch's thread for this waits for a stream of device 0.
        faults = device.mock.take_faults() if device.mock else []
        assert all(fault.startswith("a context on device 0") for fault in faults), faults
    else:
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)

    # Only the checkpoint can give this one the right weights, and any momentum.
    model, optimizer, replica = start(after, seed=1)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(after, model, optimizer, replica, steps=[2, 3])


def test_from_fsdp2_to_tensor_parallel(ranks, tmp_path):
    ranks.run(resume, tmp_path, fsdp2, tensor_parallel)


def test_from_tensor_parallel_to_fsdp2_saved_in_the_background(ranks, tmp_path):
    ranks.run(resume, tmp_path, tensor_parallel, fsdp2, True)


def test_from_fsdp2_to_whole_copies(ranks, tmp_path):
    ranks.run(resume, tmp_path, fsdp2, unsharded)


@pytest.mark.models(usually="gloo-4", size=4)
def test_from_fsdp2_with_tensor_parallel_to_hsdp(ranks, tmp_path):
    ranks.run(resume, tmp_path, fsdp2_with_tensor_parallel, hsdp)
