"""The halo exchange on plain tensors."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import collectives
from support import models
from support.dtensors import noise
from test_dtensor_spatial import channels_last, draws

pytestmark = pytest.mark.models(usually="shm-3,gloo-4")


@models.computing()
def exchanging_halos(rank, size):
    dice = random.Random(size)
    for case in range(30):
        sizes, widths, periodic = draws(dice, size, 0, 3), draws(dice, 2, 0, 7), dice.random() < 0.5
        sizes, dim = [2] * size if case % 5 == 0 or not any(sizes) else sizes, dice.randint(-2, 1)
        whole = noise(sum(sizes), 2, 3, 4).movedim(0, dim).requires_grad_()

        def extended(peer, whole=whole, sizes=sizes, widths=widths, periodic=periodic, dim=dim):
            at = torch.arange(sum(sizes[:peer]) - widths[0], sum(sizes[: peer + 1]) + widths[1])
            inside = ((at >= 0) & (at < sum(sizes)) | periodic).to(whole.device)
            return (whole.movedim(dim, -1)[..., at % sum(sizes)] * inside).movedim(-1, dim)

        sum((peer + 1) * extended(peer).square().sum() for peer in range(size)).backward()
        x = channels_last(whole.detach().split(sizes, dim)[rank]).requires_grad_()
        told = None if len(set(sizes)) == 1 else "auto" if case % 2 else sizes
        got = collectives.halo_exchange(x, dim, widths, sizes=told, periodic=periodic)
        ((rank + 1) * got.square().sum()).backward()
        assert_close(got, extended(rank))
        assert_close(x.grad, whole.grad.split(sizes, dim)[rank])
        assert got.movedim(1, -1).is_contiguous() or min(x.shape) < 2

    # In a new group's first call, the ranks after the second have nothing to send or receive.
    group, sizes = dist.new_group(), [1, 1, *[0] * size][:size]
    x = noise(sizes[rank], 2, seed=rank)
    got = collectives.halo_exchange(x, 0, (0, 1), group=group, sizes=sizes)
    dist.barrier()
    assert_close(got[-1:], noise(1, 2, seed=1) * (rank == 0 < size - 1))
    dist.destroy_process_group(group)

    def stencil(x):
        return collectives.halo_exchange(x.sin(), 1, 1, periodic=True).cos()

    torch.compiler.reset()
    x = noise(3, 4, seed=rank).requires_grad_()
    results = [f(x) for f in (stencil, torch.compile(stencil, backend="aot_eager", fullgraph=True))]
    assert_close(*[(y, torch.autograd.grad(y, x, y)) for y in results])


def test_halo_exchange_and_its_gradient(ranks):
    ranks.run(exchanging_halos)
