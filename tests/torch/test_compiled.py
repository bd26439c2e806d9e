"""The package's collectives under torch.compile: checkpoints, their order, and async_op."""

import functools

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import collectives
from support import models
from support.models import here
from support.tensors import ramp

pytestmark = pytest.mark.models(usually="shm-2")


def compiled(function, backend):
    torch.compiler.reset()
    options = models.QUICK_INDUCTOR if backend == "inductor" else None
    return torch.compile(function, backend=backend, fullgraph=True, options=options)


def block(x):
    whole = collectives.all_gather(x.sin(), 1, async_op=True).wait().cos()
    rows = collectives.all_to_all(collectives.all_reduce(whole).sin(), 0, 1)
    return collectives.reduce_scatter(rows.tanh(), 1).exp()


@models.computing()
def inside_checkpoints(rank, size, backend):
    recomputing = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE
    )

    def plain(x):
        return block(x).sum() + block(2 * x).square().sum()

    def checkpointed(x):
        first = checkpoint(block, x, use_reentrant=False)
        second = checkpoint(block, 2 * x, use_reentrant=False, context_fn=recomputing)
        return first.sum() + second.square().sum()

    x = (ramp(rank, 2 * size, 3) / 50).to(here()).requires_grad_()
    want = torch.autograd.grad(plain(x), x)
    for program in compiled(checkpointed, backend), checkpointed:
        torch.testing.assert_close(torch.autograd.grad(program(x), x), want)


def test_inside_activation_checkpoints(ranks):
    ranks.run(inside_checkpoints, "aot_eager")


@models.computing()
def order_under_inductor(rank, size):
    """Rank 0 could lower its peak memory by putting the first call last."""
    from torch._inductor import config

    def program(x, y):
        large = collectives.all_gather(x)
        scratch = collectives.all_gather(y)
        small = collectives.reduce_scatter(scratch)
        return (large, small) if rank == 0 else (small, scratch)

    x, y = ramp(rank, 5000).to(here()), ramp(rank, 4000).to(here())
    with (
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        torch.testing.assert_close(compiled(program, "inductor")(x, y), program(x, y))
    assert config.reorder_for_peak_memory


@pytest.mark.real_gpu
def test_inductor_keeps_the_order_and_its_own_settings(peers):
    peers.run(order_under_inductor)
